"""The vectorised kernels, each loaded on first use in the fastest supported build."""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

from .cpu import get_instruction_sets

LEVEL = os.environ.get("LSSCOV_SIMD") or get_instruction_sets()[-1]
if LEVEL not in get_instruction_sets():
    raise ValueError(
        f"LSSCOV_SIMD is {LEVEL!r}, but this processor supports only {get_instruction_sets()}; "
        "choose one of those, or unset it."
    )

if TYPE_CHECKING:
    from . import annuli as annuli
    from . import bessel as bessel
    from . import cdm as cdm
    from . import chi2 as chi2
    from . import digest as digest
    from . import discs as discs
    from . import gram as gram
    from . import grid as grid
    from . import projection as projection
    from . import regression as regression
    from . import special as special
    from . import streaming as streaming
    from . import wishart as wishart
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        module = globals()[name] = importlib.import_module(f"{__package__}.{name}_{LEVEL}")
        return module
