from .._typing import AnyArray, Floats

def compute_fit_variances(
    chi_squares: Floats, seeds: AnyArray, design: Floats, out: Floats
) -> None: ...
