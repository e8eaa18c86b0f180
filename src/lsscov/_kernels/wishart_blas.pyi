from .._typing import Floats

def compute_fit_variances(
    chi_squares: Floats, normals: Floats, design: Floats, out: Floats
) -> None: ...
