"""One line of interpretation for each source that is read, for the commands to print."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..data.bins import Bins

_LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


@contextmanager
def report_interpretations(listener: Callable[[str], None] | None) -> Iterator[None]:
    """Pass each line to `listener` while the context is active."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def report_interpretation(name: str, describe: Callable[[], str]) -> None:
    """Report how the source `name` was read. `describe` is called only if there is a listener."""
    if (listener := _LISTENER.get()) is not None:
        listener(f"{name}: {describe()}")


def format_names(names: list[str]) -> str:
    """Join at most 6 names."""
    return ", ".join(names if len(names) <= 6 else [*names[:5], f"and {len(names) - 5} more"])


def format_bins(bins: Bins) -> str:
    """Describe the number of bins, and the range, unit and edges of each coordinate."""
    import numpy as np  # commands import this module before they need NumPy

    parts = [f"{len(bins)} bins"]
    axes = np.full(len(bins), "") if bins.axes is None else bins.axes
    for axis in [] if bins.x is None else dict.fromkeys(axes.tolist()):
        rows = np.flatnonzero((axes == axis) & ~np.isnan(bins.coordinates[:, 0]))
        if rows.size:
            x, bounds = bins.coordinates[rows, 0], bins.bounds[rows, 0]
            unit = "" if bins.units is None else f" {bins.units[rows[0]]}".rstrip()
            edges = f"edges {bounds.min():.5g} to {bounds.max():.5g}"
            edges = "edges unknown" if np.isnan(bounds).any() else edges
            parts.append(f"{axis or 'x'} from {x.min():.5g} to {x.max():.5g}{unit} ({edges})")
    return ", ".join(parts if len(parts) > 1 else [*parts, "no x"])
