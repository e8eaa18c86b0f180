from .._typing import AnyArray, Floats

def accumulate(
    arrays: list[AnyArray],
    is_float32: bool,
    weights: Floats | None,
    origin: Floats,
    offset: Floats,
    total_weight: float,
    products: Floats,
    strip_index: int = 0,
    n_strips: int = 1,
    syrk: int = 0,
    final_scale: float = 0,
) -> float: ...
def is_within_limit(covariance: Floats, origin: Floats, limit: float) -> bool: ...
def has_large_value(array: AnyArray, is_float32: bool, limit: float) -> bool: ...
def merge(products: Floats, other: Floats, shift: Floats, factor: float) -> None: ...
def mirror(
    upper: Floats, scale: float, out: Floats, strip_index: int = 0, n_strips: int = 1
) -> None: ...
