"""Covariance matrices for galaxy clustering."""

from typing import Any

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use.
_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    return _import_attribute(name)
