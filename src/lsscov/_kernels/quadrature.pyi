from .._typing import Floats

class Window:
    intervals: Floats
    width: float
    def __init__(self, spans: Floats, width: float) -> None: ...
    def evaluate(self, K: Floats) -> Floats: ...

def compute_gauss_legendre(order: int) -> tuple[Floats, Floats]: ...
def compute_windowed_nodes(
    breaks: Floats,
    coefficients: Floats,
    outer: Window,
    inner: Window,
    frequency: float,
    max_nodes: float,
) -> tuple[Floats, Floats] | None: ...
