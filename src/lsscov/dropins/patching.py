"""Replacing NumPy's and SciPy's functions by the drop-ins. This module imports neither library."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

from .fallback import originals

# For each library module, the functions to replace and the module of `dropins` that has each.
TARGETS = {
    "numpy": {
        "loadtxt": "text",
        "genfromtxt": "text_missing",
        "savetxt": "text_output",
        "cov": "covariance",
        "corrcoef": "covariance",
    },
    "scipy.special": dict.fromkeys(["j0", "j1", "jv", "jn", "spherical_jn"], "bessel"),
}
# Each maps the qualified name and the drop-in to a callable that is installed instead.
decorators: list[Callable[[str, Any], Any]] = []
_installed: dict[tuple[str, str], Any] = {}
_active_patches: set[Patch] = set()


class Patch:
    """The handle that `patch_libraries` returns. As a context manager, it calls `undo` on exit."""

    def undo(self) -> None:
        """Restore the original functions, unless another patch is still active."""
        _active_patches.discard(self)
        if _active_patches:
            return
        if _import_hook in sys.meta_path:
            sys.meta_path.remove(_import_hook)
        for (module_name, name), replacement in _installed.items():
            module = sys.modules.get(module_name)
            if getattr(module, name, None) is replacement:
                setattr(module, name, originals[module_name, name])
        _installed.clear()
        originals.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_libraries() -> Patch:
    """Replace functions of NumPy and SciPy by lsscov's drop-ins, in the whole process.

    The functions are `loadtxt`, `genfromtxt`, `savetxt`, `cov` and `corrcoef` of `numpy`, and
    `j0`, `j1`, `jv`, `jn` and `spherical_jn` of `scipy.special`. A library that is not yet imported
    is patched when it is. A name bound earlier by ``from ... import`` keeps the original.

    Returns
    -------
    Patch
        Its `undo` method restores the originals, as does leaving a ``with`` block on it. Patches
        nest: the originals return when every one is undone.
    """
    patch = Patch()
    _active_patches.add(patch)
    if _import_hook not in sys.meta_path:
        sys.meta_path.insert(0, _import_hook)
    _import_hook.patch_imported_modules()
    return patch


class _Replacement(functools.partial[Any]):
    """A drop-in with the name, documentation, equality, hash and pickle of the original.

    Astropy and unyt look up the function that NumPy passes to ``__array_function__``, which is
    always the original, in tables that they may have built from the patched module.
    """

    __wrapped__: Any

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __reduce__(self) -> tuple[Any, ...] | str:
        module_name, name = vars(self)["location"]
        if getattr(sys.modules[module_name], name) is self:
            return str(name)
        from pkgutil import resolve_name

        return resolve_name, (f"{module_name}:{name}",)


def _create_replacement(module_name: str, name: str, original: Any) -> Any:
    source = importlib.import_module(f"{__package__}.{TARGETS[module_name][name]}")
    drop_in = getattr(source, name)
    for decorator in decorators:
        drop_in = decorator(f"{module_name}.{name}", drop_in)
    if isinstance(drop_in, sys.modules["numpy"].ufunc):
        return drop_in
    replacement = functools.update_wrapper(_Replacement(drop_in), original, updated=())
    vars(replacement).update(__module__=module_name, location=(module_name, name))
    return replacement


class _ImportHook(threading.local):
    """A meta path finder that applies the patches after the import of a library.

    The drop-ins import other modules of lsscov, which may be the ones that are importing the
    library. Patching therefore waits until the outermost import of either has finished.
    """

    depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in TARGETS and not name.startswith("lsscov."):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None

    def patch_imported_modules(self) -> None:
        if self.depth or not _active_patches:
            return
        self.depth += 1
        try:
            for module_name, names in TARGETS.items():
                module = sys.modules.get(module_name)
                # A module that another thread is still importing lacks some of its names.
                if module is None or not vars(module).keys() >= names.keys():
                    continue
                for name in names:
                    if (key := (module_name, name)) not in originals:
                        original = getattr(module, name)
                        replacement = _create_replacement(module_name, name, original)
                        if key not in originals:  # another thread may have patched it meanwhile
                            originals[key], _installed[key] = original, replacement
                            setattr(module, name, replacement)
        finally:
            self.depth -= 1


class _NotifyingLoader:
    """Tells the hook when a module is imported. The module itself gets the real loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        _import_hook.depth += 1
        try:
            self.loader.exec_module(module)
        finally:
            _import_hook.depth -= 1
        _import_hook.patch_imported_modules()


_import_hook = _ImportHook()
