from collections.abc import Callable

import numpy as np

MAX_ORDER: int

def evaluate_slice(call_address: int, indices: slice) -> None: ...
def create_ufuncs(
    thread_runner: Callable[[int, int, float], None],
    scipy_jv_getter: Callable[[bool], np.ufunc],
    listeners: list[Callable[[str], None]],
) -> tuple[np.ufunc, np.ufunc, np.ufunc, np.ufunc, np.ufunc]: ...
