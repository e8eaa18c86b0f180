"""The options for reading mocks, and for writing their covariance."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from . import arguments, common
from .parsing import Argument, Option

if TYPE_CHECKING:
    from ..covariance.base import Covariance
    from ..data.binned import BinnedData
    from ..mocks.mockset import MockSet

Sources = Annotated[
    list[str],
    Argument(
        metavar="[SOURCES]", help="Mock files, a quoted glob, a directory, an archive or a stack."
    ),
]


class InputOptions(NamedTuple):
    """What to take from each mock or measurement."""

    x_column: Annotated[
        str | None, Option(help="The column(s) of x, or 'none'; by default the header decides.")
    ] = None
    columns: Annotated[
        str | None, Option(help="Columns to join, such as 1,2 or P0,P2; by default all data.")
    ] = None
    x_range: Annotated[
        tuple[float, float] | None, Option(metavar="LO HI", help="Keep the bins in this range.")
    ] = None
    cut: Annotated[
        list[str] | None,
        Option(
            metavar="BLOCK=LO,HI", help="Or a range for one block, as P2=0.02,0.15; repeatable."
        ),
    ] = None
    x_file: Annotated[
        str | None,
        Option(argument="x", help="For mocks with no x: a table that starts with it, or its key."),
    ] = None
    edges: Annotated[
        str | None, Option(help=f"The bins' edges, if x does not tell: {arguments.GRID_HELP}")
    ] = None
    key: Annotated[
        str | None, Option(help="The array, extension or result in a file with several.")
    ] = None
    stacked: Annotated[
        bool | None, Option(help="Whether each row of a file is a mock, where that is ambiguous.")
    ] = None
    mock_axis: Annotated[
        int | None, Option(help="The axis of a stack that has the mocks; 1 if each column is one.")
    ] = None

    def parse_cuts(self) -> Any:
        """Return the `x_range` of `read_mocks`: None, (lo, hi), or a dict by block."""
        if self.cut and self.x_range:
            raise ValueError("give --x-range for all blocks, or --cut for each, not both.")
        return dict(map(arguments.parse_block_cut, self.cut)) if self.cut else self.x_range

    def apply_cuts[T: BinnedData](self, values: T) -> T:
        """Return `values` after --x-range or --cut."""
        cuts = self.parse_cuts()
        return values if cuts is None else values.cut(cuts) if self.cut else values.cut(*cuts)

    def build_arguments(self) -> dict[str, Any]:
        """Return the options of `read_mocks`."""
        options = {"x_range": self.parse_cuts(), "key": self.key, "stacked": self.stacked}
        options["mock_axis"] = self.mock_axis
        if self.x_column is not None:
            is_none = self.x_column.lower() in ("", "none")
            options["x_column"] = None if is_none else arguments.parse_columns(self.x_column)
        if self.columns is not None:
            options["columns"] = arguments.parse_columns(self.columns)
        if self.edges is not None:
            options["edges"] = arguments.parse_grid(self.edges, "--edges")
        if self.x_file is not None:
            is_key = not Path(self.x_file).exists() and not Path(self.x_file).suffix
            options["x"] = self.x_file if is_key else arguments.read_coordinates(self.x_file)
        return options


class OutlierPolicy(StrEnum):
    """What to do with an extreme outlier."""

    RAISE = "raise"
    DROP = "drop"
    KEEP = "keep"


class MockOptions(NamedTuple):
    """Which mocks make up the sample."""

    join: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SOURCE",
            argument="join_vectors",
            help="One part of a joint vector, as pre='pre_*.txt'; repeatable. Mocks are matched "
            "by the number in their names.",
        ),
    ] = None
    outliers: Annotated[
        OutlierPolicy, Option(help="What to do with an extreme outlier, such as a summary file.")
    ] = OutlierPolicy.RAISE

    def parse_parts(self, sources: list[str]) -> dict[str, str]:
        """Return the source of each part of --join, which excludes other `sources`."""
        if bool(sources) == bool(self.join):
            raise ValueError("give the mocks' files, or else --join NAME=SOURCE for each part.")
        parts = dict(text.partition("=")[::2] for text in self.join or [])
        if len(parts) < len(self.join or []) or not all([*parts, *parts.values()]):
            raise ValueError(f"--join is {self.join}; give NAME=SOURCE, with distinct names.")
        return parts

    def read_mocks(self, sources: list[str], inputs: InputOptions, threads: int | None) -> MockSet:
        """Read the mocks into memory, joining the parts of --join."""
        from ..mocks.reading import read_mocks

        if self.parse_parts(sources):
            joint = self.join_parts(inputs, threads)
            return read_mocks(joint, outliers=self.outliers.value)
        with common.show_progress("mocks") as progress:
            options: Any = inputs.build_arguments() | {"outliers": self.outliers.value}
            return read_mocks(sources, threads=threads, progress=progress, **options)

    def join_parts(self, inputs: InputOptions, threads: int | None) -> MockSet:
        """Read and join the parts of --join. Outliers remain, since all parts must drop them."""
        from ..mocks.joining import join_vectors
        from ..mocks.reading import read_mocks

        options, parts = inputs.build_arguments(), {}
        options["outliers"] = "keep" if self.outliers is OutlierPolicy.KEEP else "raise"
        for name, source in self.parse_parts([]).items():
            with common.show_progress("mocks") as progress:
                options["x_range"] = _get_part_cuts(inputs, name)
                parts[name] = read_mocks(source, threads=threads, progress=progress, **options)
        return inputs.apply_cuts(join_vectors(parts))


def _get_part_cuts(inputs: InputOptions, name: str) -> Any:
    """Return the cuts that can be applied to one part as it is read, which removes empty bins."""
    cuts = inputs.parse_cuts()
    if not inputs.cut:
        return cuts
    own_keys = [key for key in cuts if str(key).startswith(f"{name}:")]
    return cuts.get(name) or {key.removeprefix(f"{name}:"): cuts[key] for key in own_keys} or None


class MatrixContent(StrEnum):
    """What an output matrix holds."""

    SAMPLE = "sample"
    PRECISION = "precision"
    EFFECTIVE = "effective"


class OutputOptions(NamedTuple):
    """Where a covariance is written."""

    n_params: Annotated[int | None, common.N_PARAMS] = None
    output: Annotated[
        list[Path] | None,
        Option(
            "--output", "-o", is_output=True,
            help="The result (.npz), or a matrix (.txt, .npy, .h5, or with --like); repeatable.",
        ),
    ] = None  # fmt: skip
    matrix: Annotated[
        MatrixContent,
        Option(
            help="What a matrix holds: the sample covariance; its inverse with Hartlap's factor; "
            "or the covariance with every factor, for a Gaussian likelihood."
        ),
    ] = MatrixContent.SAMPLE
    like: common.Like = None
    lsstypes: Annotated[bool, Option("--lsstypes", help="Write an .h5 matrix for lsstypes.")] = (
        False
    )
    tracers: Annotated[
        str | None, Option(help="With --like, each column's tracers: lens0,lens0:lens1,...")
    ] = None
    unit: Annotated[common.AngleUnit | None, Option(help="With --like, the unit of x.")] = None
    trim: common.Trim = False
    plot: common.Plot = None
    as_json: common.AsJson = False
    overwrite: common.Overwrite = False
    derivatives: Annotated[
        Path | None,
        Option(
            help="A table of the model's derivatives after the cuts, one parameter a row. It gives "
            "calibrated errors, and a regularised covariance needs it for --matrix effective."
        ),
    ] = None

    def read_derivatives(self) -> Any:
        """Return the table of --derivatives, if it was given."""
        from ..io.registry import read_table

        return None if self.derivatives is None else read_table(self.derivatives).values

    @property
    def matrix_paths(self) -> list[Path]:
        """The outputs that are not lsscov's own .npz files."""
        return [path for path in self.output or [] if path.suffix.lower() != ".npz"]

    def check_outputs(self) -> None:
        """Raise, before any work, if an output could not be written."""
        common.check_outputs(self.output or [], self.plot, self.overwrite)
        if (
            self.matrix is not MatrixContent.SAMPLE or self.like or self.lsstypes
        ) and not self.matrix_paths:
            raise ValueError(
                "--matrix, --like and --lsstypes are not for an .npz; add an output with -o."
            )
        if self.matrix is MatrixContent.EFFECTIVE and not (self.n_params or self.derivatives):
            raise ValueError(
                "--matrix effective depends on the fit; give --n-params or --derivatives."
            )
        for path in self.matrix_paths:
            common.check_matrix_suffix(path, self.like)

    def write_results(self, result: Covariance, extra_fields: dict[str, Any]) -> None:
        """Write the files, and print the counts and factors."""
        fields = {} if self.like else self._build_factor_fields(result, result.n_bins)
        if (derivatives := self.read_derivatives()) is not None:
            errors = result.calibrate_errors(derivatives)
            table = {
                "parameter": list(range(len(errors.sigma))),
                "half_width_68": errors.compute_intervals(),
            }
            extra_fields = extra_fields | {"calibrated_errors": table}
        # The .npz is first: if a matrix is then rejected, the mocks need not be read again.
        for path in self.output or []:
            if path not in self.matrix_paths:
                result.save(path, overwrite=self.overwrite)
        for path in self.matrix_paths:
            from ..serialization import write_covariance

            names = self.tracers.split(",") if self.tracers else []
            pairs = [(name.partition(":")[0], name.rpartition(":")[2]) for name in names]
            n_bins = write_covariance(
                path, result, matrix=self.matrix.value, n_params=self.n_params, like=self.like,
                tracers=pairs or None, unit=self.unit and self.unit.value, trim=self.trim,
                derivatives=derivatives, lsstypes=self.lsstypes, overwrite=self.overwrite,
            )  # fmt: skip
            if self.like:  # its cuts change the factors
                fields = self._build_factor_fields(result, n_bins) | {"points_written": n_bins}
        if self.plot is not None:
            from ..plot import mocks

            origin = "exact" if result.noise.n_mocks is None else f"{result.noise.n_mocks} mocks"
            figure = mocks.plot_correlation(result.correlation, f"{origin}, {result.n_bins} bins")
            common.save_figure(figure, self.plot)
        common.print_report(fields | extra_fields, self.as_json)

    def _build_factor_fields(self, result: Covariance, n_bins: int) -> dict[str, Any]:
        from ..exceptions import TooFewMocksError

        noise = result.noise
        fields: dict[str, Any] = {"n_mocks": noise.n_mocks, "n_bins": n_bins}
        if noise.needs_derivatives:
            return fields | {"estimator": "regularized"}
        if self.n_params is not None:
            return fields | common.build_factor_fields(
                noise.compute_corrections(n_bins, self.n_params)
            )
        try:
            return fields | {"hartlap": noise.compute_corrections(n_bins, 1).hartlap}
        except TooFewMocksError as error:
            return fields | {"hartlap": None, "note": str(error)}
