"""Options and output that the subcommands share."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from . import arguments
from .parsing import Option

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..covariance.base import Covariance
    from ..covariance.corrections import Corrections

# The values of all the running command's options, except its outputs.
INPUT_ARGUMENTS: ContextVar[list[Any]] = ContextVar("INPUT_ARGUMENTS")

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
Threads = Annotated[int | None, Option(help="Threads; by default OMP_NUM_THREADS, or every CPU.")]
Plot = Annotated[
    Path | None, Option(is_output=True, help="Draw the figure here (.png, .pdf or .svg).")
]
Like = Annotated[
    Path | None, Option(help="Write a copy of this SACC or 2pt file, with our covariance.")
]
Regularize = Annotated[
    bool,
    Option(
        "--regularize",
        argument="regularize_covariance",
        help="Regularise the covariance, which needs far fewer mocks.",
    ),
]
Trim = Annotated[bool, Option("--trim", help="Omit its points that were cut.")]
N_PARAMS = Option("--n-params", "-p", help="Parameters fitted, nuisance included.")

_PROGRESS_DELAY_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 10.0


class AngleUnit(StrEnum):
    """The unit of every angle given."""

    rad = "rad"
    deg = "deg"
    arcmin = "arcmin"
    arcsec = "arcsec"


class CovarianceOptions(NamedTuple):
    """The origin of a covariance file, and the block to take from it."""

    n_mocks: Annotated[
        int | None, Option(help="The mocks behind a covariance whose file does not record them.")
    ] = None
    exact: Annotated[bool, Option("--exact", help="Or: it is exact, as an analytic one is.")] = (
        False
    )
    rows: Annotated[
        tuple[int, int] | None,
        Option(metavar="FIRST END", help="Take this block of it, from 0 and without END."),
    ] = None

    def read_covariance(self, path: Path, options: dict[str, Any]) -> Covariance:
        """Read a covariance whose origin its file or these options must give."""
        from ..mocks.selection import SourceOptions
        from ..serialization import read_recorded_covariance

        covariance, record = read_recorded_covariance(path, self.n_mocks, SourceOptions(**options))
        n_mocks = covariance.noise.n_mocks
        if self.exact and n_mocks is not None:
            raise ValueError(f"{path} is from {n_mocks} mocks; drop --exact.")
        if n_mocks is None and not record and not self.exact:
            raise ValueError(
                f"{path} does not say how many mocks it came from; give --n-mocks, or --exact if "
                "it is analytic or already includes the factors."
            )
        if self.rows is None:
            return covariance
        start, stop = self.rows
        if not 0 <= start < stop <= covariance.n_bins:
            raise ValueError(
                f"--rows is {start} {stop}; give an increasing pair from 0 to {covariance.n_bins}."
            )
        return covariance.select(slice(start, stop))


def reject_unused(groups: Iterable[Any], reason: str) -> None:
    """Raise if any option of these groups was given, since it would have no effect."""
    for group in groups:
        for name, default in group._field_defaults.items():
            if getattr(group, name) != default:
                raise ValueError(f"--{name.replace('_', '-')} {reason}. Drop it.")


def check_matrix_suffix(path: Path, like: Path | None) -> None:
    """Raise if `path` names a format that cannot be written."""
    from ..io.matrices import check_text_suffix

    if like is None and path.suffix.lower() not in (".npy", ".h5", ".hdf5"):
        check_text_suffix(path, ".txt, .npy or .h5; SACC and 2pt files need --like")


def build_factor_fields(factors: Corrections) -> dict[str, Any]:
    """Return every factor that exists for these counts."""
    from ..exceptions import TooFewMocksError

    names = ["n_params", "hartlap", "m1_exact", "m2_exact", "D"]
    names += [] if factors.overlap is None else ["overlap", "n_effective"]
    fields = {name: getattr(factors, name) for name in names}
    fields["error_growth_percent"] = 100 * (factors.V**0.5 - 1)
    published = ["A", "B", "m1", "m2"]
    try:
        return fields | {name: getattr(factors, name) for name in published}
    except TooFewMocksError as error:
        return fields | dict.fromkeys(published) | {"note": str(error)}


def load_result[T](path: Path, kind: type[T]) -> T:
    """Load a stored result, which must be an instance of `kind`."""
    from .. import serialization

    stored = serialization.load(path)
    if not isinstance(stored, kind):
        raise ValueError(f"{path} holds {stored!r}, where an {kind.__name__} is needed.")
    return stored


def check_outputs(files: Iterable[Path | None], plot: Path | None, overwrite: bool) -> None:
    """Raise, before any work, if an output cannot be written or would replace an input."""
    from ..io.files import check_writable

    outputs = [path for path in (*files, plot) if path is not None]
    if len({os.path.realpath(path) for path in outputs}) < len(outputs):
        raise ValueError("two outputs have the same name; give each its own.")
    existing = set(map(_get_file_identity, outputs)) - {None}
    for source in _list_input_files() if existing else ():
        if _get_file_identity(source) in existing:
            raise ValueError(
                f"{source} is an input, so it cannot be an output. Choose another name."
            )
    for path in outputs:
        check_writable(path, overwrite)
    if plot is not None:
        from ..plot.figure import get_figure_format

        get_figure_format(plot)


def _list_input_files() -> Iterator[str]:
    """Yield the files that options name, as FILE:COLUMNS, NAME=FILE, a glob or a directory."""
    from ..io.paths import expand_paths, find_archive

    for value in INPUT_ARGUMENTS.get([]):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Path) or type(item) is str:
                for text in filter(None, {str(item), str(item).partition("=")[2]}):
                    path = os.path.expanduser(arguments.split_file_and_columns(text)[0])
                    with suppress(OSError, ValueError):  # the command reports a missing input
                        archive = find_archive(path)
                        yield from [archive.path] if archive else expand_paths([path])


def escape_controls(text: str) -> str:
    """Escape control characters, so that a file's name cannot send commands to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _get_file_identity(path: str | Path) -> tuple[int, int] | None:
    """Return the device and inode, with one system call, since there may be 1e5 inputs."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def save_figure(figure: Figure, path: Path) -> None:
    """Save a figure whose path `check_outputs` has accepted."""
    from ..plot.figure import save_figure

    save_figure(figure, path, overwrite=True)


def print_report(fields: Mapping[str, Any], as_json: bool) -> None:
    """Print results. A value that is a mapping is a table, with a sequence for each column."""
    if as_json:
        import json

        print(json.dumps(_convert_to_json(fields), indent=2))
        return
    width = max(len(name) for name, value in fields.items() if not isinstance(value, Mapping))
    for name, value in fields.items():
        if isinstance(value, Mapping):
            _print_table(name, value)
        elif value is not None:
            print(f"{name:<{width}}  {_format_cell(value)}")


def _print_table(title: str, table: Mapping[str, Sequence[Any]]) -> None:
    columns = [[name, *map(_format_cell, values)] for name, values in table.items()]
    if len(columns[0]) > 1:
        widths = [max(map(len, cells)) for cells in columns]
        print(f"\n{title}")
        for row in zip(*columns, strict=True):
            print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))
        print()


def _format_cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join("open" if item is None else _format_cell(item) for item in value) or "none"
    text = f"{value:.6g}" if isinstance(value, float) else "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)


def _convert_to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def show_progress(unit: str) -> Iterator[Callable[[int, int | None], None]]:
    """Report progress on stderr after the first second: a bar on a terminal, lines in a log."""
    deadline = time.monotonic() + _PROGRESS_DELAY_SECONDS
    bar: Any = None

    def update_progress(done: int, total: int | None) -> None:
        nonlocal deadline, bar
        if time.monotonic() < deadline:
            return
        if not sys.stderr.isatty():
            print(f"{done} of {total or '?'} {unit}", file=sys.stderr, flush=True)
            deadline = time.monotonic() + _LOG_INTERVAL_SECONDS
            return
        if bar is None:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(unit, total=total)
        bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield update_progress
