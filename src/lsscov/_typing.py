"""Type aliases that all layers share."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]
type AnyArray = NDArray[Any]
type PathLike = str | os.PathLike[str]
# Called with the number of items processed, and their total if it is known.
type Progress = Callable[[int, int | None], None]
