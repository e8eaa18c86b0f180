from .._typing import Floats

def integrate_over_discs(
    cubics: Floats,
    log_first: float,
    step: float,
    radii: Floats,
    r: Floats,
    points: Floats,
    weights: Floats,
    out: Floats,
) -> None: ...
