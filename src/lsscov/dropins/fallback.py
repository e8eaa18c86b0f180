"""Access to the NumPy and SciPy functions that the drop-ins replace, even while patched.

A drop-in calls `get_original` whenever it delegates a call, and does nothing else for the report
of ``lsscov run --report``: the report wraps the drop-ins, and counts a call as accelerated if
`get_original` was not called during it.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

# The functions that are currently replaced, by (module name, function name).
originals: dict[tuple[str, str], Any] = {}
# Each is called with the reason for a fallback. Empty unless a report is requested.
listeners: list[Callable[[str], None]] = []


def get_original(module_name: str, function_name: str, reason: str) -> Any:
    """Return the unpatched function of "numpy" or "scipy.special", importing it if necessary.

    `reason` is a constant phrase for the report, such as "complex input".
    """
    if listeners:
        for listener in listeners:
            listener(reason)
    if module_name not in sys.modules:
        importlib.import_module(module_name)  # which applies any pending patch
    if originals and (original := originals.get((module_name, function_name))) is not None:
        return original
    return getattr(sys.modules[module_name], function_name)
