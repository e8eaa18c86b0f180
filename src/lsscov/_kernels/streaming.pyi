from .._typing import Floats

def compute_redshift_space_xi(
    table: Floats,
    step: float,
    s_perp: Floats,
    s_par: Floats,
    b_values: Floats,
    f_values: Floats,
    fog_variances: Floats,
    out: Floats,
) -> None: ...
