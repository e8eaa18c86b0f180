"""The options that describe annuli, a survey and its spectra, and the objects built from them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from . import arguments, common
from .arguments import GRID_HELP, TABLE_HELP
from .parsing import Option

if TYPE_CHECKING:
    from .._typing import Floats
    from ..angular.geometry import Survey, ThetaBins
    from ..angular.limber import Limber

# The relative change in sigma above which the exact projection replaces Limber's by default.
_MAX_LIMBER_ERROR = 0.01

P2 = Annotated[
    str | None, Option("--p2", help=f"A table of K and P2, without shot noise: {TABLE_HELP}")
]
RA = Annotated[float | None, Option(help="Add the hierarchical four-point term: r_a.")]
RB = Annotated[float | None, Option(help="Its r_b.")]
Q = Annotated[float | None, Option("--q", help="Its three-point amplitude, for shot noise.")]


class Annuli(NamedTuple):
    """The bins in angle."""

    edges: Annotated[str | None, Option(help=f"Edges of the annuli: {GRID_HELP}")] = None
    unit: Annotated[
        common.AngleUnit | None,
        Option(help="The unit of the angles, unless a file gives it."),
    ] = None

    def build_bins(self, limits: Floats | None = None, file_unit: str | None = None) -> ThetaBins:
        """Return the annuli of --edges, or else of a file's (lower, upper) `limits`."""
        import numpy as np

        from ..angular.geometry import ThetaBins
        from ..data.edges import convert_angles

        unit: Any = self.unit.value if self.unit else file_unit
        if unit is None:
            raise ValueError("give --unit, the unit of the angles.")
        if self.edges is not None:
            return ThetaBins(arguments.parse_grid(self.edges, "--edges"), unit)
        if limits is None:
            raise ValueError("give --edges: the annuli are not known, nor evenly spaced.")
        edges = np.unique(convert_angles(limits, file_unit or unit, unit))
        return ThetaBins(edges[np.diff(edges, prepend=-1) > 1e-6 * edges], unit)

    def read_w(self, text: str) -> tuple[ThetaBins, Floats]:
        """Read a measurement of w; return its annuli and its values."""
        import numpy as np

        from ..angular.geometry import ThetaBins
        from ..data.edges import convert_angles, find_enclosing_limits
        from ..mocks.reading import read_data

        path, columns = arguments.split_file_and_columns(text)
        options: dict[str, Any] = {"x_column": columns.pop(0)} if len(columns) > 1 else {}
        data = read_data(path, columns=columns or None, **options)
        if data.x is None or data.bins.blocks.any():
            found = [] if data.labels is None else list(dict.fromkeys(data.labels.tolist()))
            raise ValueError(
                f"{path} must give one w at increasing angles. Choose it, as in {path}:1, "
                f"from {found}."
            )
        # With --edges, --unit is the unit of those instead.
        if self.unit and self.edges is None and data.unit not in (None, self.unit.value):
            raise ValueError(
                f"--unit is {self.unit.value}, but {path} states that its angles are in "
                f"{data.unit}. Drop --unit, or correct the file's header."
            )
        all_annuli = self.build_bins(data.bins.limits, data.unit)
        theta = convert_angles(data.x, data.unit or all_annuli.unit, all_annuli.unit)
        limits = find_enclosing_limits(all_annuli.edges, theta, data.bins.blocks)
        if not np.array_equal(limits[1:, 0], limits[:-1, 1]):
            raise ValueError(f"the angles of {path} skip some annuli. Check --edges.")
        return ThetaBins(np.append(limits[:, 0], limits[-1, 1]), all_annuli.unit), data.values


class Footprint(NamedTuple):
    """The survey's area or mask, and its density."""

    area_deg2: Annotated[float | None, Option(help="The area in square degrees.")] = None
    area_sr: Annotated[float | None, Option(help="Or in steradians.")] = None
    mask: Annotated[
        Path | None, Option(help="Or a HEALPix map of the coverage, from 0 to 1: FITS or .npy.")
    ] = None
    nest: Annotated[
        bool | None, Option(help="Whether that map is NESTED, if no FITS header states it.")
    ] = None
    density_arcmin2: Annotated[
        str | None,
        Option(help="Galaxies per square arcminute in each redshift bin; inf for no noise."),
    ] = None
    density_sr: Annotated[str | None, Option(help="Or per steradian.")] = None

    def build_survey(self) -> Survey:
        """Return the survey that these options describe."""
        from ..angular.geometry import Survey

        if sum(area is not None for area in (self.area_deg2, self.area_sr, self.mask)) != 1:
            raise ValueError("give exactly one of --area-deg2, --area-sr and --mask.")
        if (self.density_arcmin2 is None) == (self.density_sr is None):
            raise ValueError(
                "give exactly one of --density-arcmin2 and --density-sr (inf for no noise)."
            )
        return Survey(
            area_deg2=self.area_deg2,
            area_sr=self.area_sr,
            mask=self.mask,
            nest=self.nest,
            density_arcmin2=arguments.parse_scalar_or_list(
                self.density_arcmin2, "--density-arcmin2"
            ),
            density_sr=arguments.parse_scalar_or_list(self.density_sr, "--density-sr"),
        )


class Projection(NamedTuple):
    """The projection of P(k) onto the sky."""

    nz: Annotated[
        str | None, Option(help="z and dN/dz: FILE, or FILE:COLUMNS to choose redshift bins.")
    ] = None
    nz_lower_edges: Annotated[
        bool, Option("--nz-lower-edges", help="That z is each bin's lower edge.")
    ] = False
    omega_m: Annotated[float | None, Option(help="The matter density; needed with n(z).")] = None
    omega_lambda: Annotated[float | None, Option(help="By default, a flat universe's.")] = None
    evolution: Annotated[
        str, Option(help="a in P(k, z) = P(k) / (1 + z)^a, or 'linear' for linear growth.")
    ] = "0"
    bias: Annotated[
        str | None, Option(help="The bias of each redshift bin; without it, P is the galaxies'.")
    ] = None
    rsd: Annotated[
        bool | None,
        Option(help="Linear RSD in the exact projection; by default if --bias is given."),
    ] = None
    limber: Annotated[
        bool | None,
        Option(help="Use Limber's equation; by default only if it changes sigma by 1% or less."),
    ] = None

    def read_distributions(self, count: int, default: str | None = None) -> tuple[Floats, Floats]:
        """Return z and dN/dz of `count` redshift bins, from --nz or else from `default`."""
        from ..io.distributions import read_nz

        text = self.nz or default
        if text is None or self.omega_m is None:
            raise ValueError("projecting P(k) onto the sky needs both --nz and --omega-m.")
        path, columns = arguments.split_file_and_columns(text)
        columns = columns[1:] if columns[:1] == [0] else columns  # FILE:X,Y, as for other tables
        z, nz = read_nz(path, columns or None, lower_edges=self.nz_lower_edges)
        if (found := len(nz) if nz.ndim > 1 else 1) != count:
            raise ValueError(
                f"{path} gives {found} redshift bin(s), where {count} are needed. Choose the "
                f"columns of dN/dz, as in {path}:1."
            )
        return z, nz

    def choose_projection(
        self,
        distributions: tuple[Floats, Floats],
        compute_sigma: Callable[[Limber], Floats] | None,
    ) -> tuple[Limber, str]:
        """Return the projection that the options or `compute_sigma` select, and a description.

        Without `compute_sigma`, the default is Limber's equation.
        """
        from ..angular.exact import ExactProjection, is_flat
        from ..angular.limber import Limber

        settings: dict[str, Any] = {"omega_m": self.omega_m, "omega_lambda": self.omega_lambda}
        if self.bias is not None:
            settings["bias"] = arguments.parse_scalar_or_list(self.bias, "--bias")
        settings["evolution"] = self.evolution.lower()
        with suppress(ValueError):  # Limber rejects any text but 'linear'
            settings["evolution"] = float(self.evolution)
        limber = Limber(*distributions, **settings)
        if self.limber and self.rsd:
            raise ValueError("Limber's equation has no RSD; drop --limber or --rsd.")
        is_requested = self.limber is False or bool(self.rsd)
        if not is_requested and (self.limber or compute_sigma is None):
            return limber, "Limber"
        if not is_requested and not is_flat(limber.omega_m, limber.omega_lambda):
            return limber, "Limber, since the exact projection needs a flat universe"
        exact = ExactProjection(*distributions, **settings, rsd=self.rsd)
        description = "exact, with RSD" if exact.rsd else "exact, without RSD"
        if is_requested or compute_sigma is None:
            return exact, description
        error = float(abs(compute_sigma(limber) / compute_sigma(exact) - 1).max())
        if error <= _MAX_LIMBER_ERROR:
            return limber, f"Limber; it changes sigma by at most {error:.1%}"
        return exact, f"{description}; --limber would change sigma by up to {error:.1%}"


class FourPoint(NamedTuple):
    """The terms beyond the Gaussian one."""

    r_a: RA = None
    r_b: RB = None
    q: Q = None
    t4bar: Annotated[
        Path | None, Option(help="Add a tabulated T4bar: rows of K and then T(K, each K).")
    ] = None
    rank_one: Annotated[
        float | None, Option(help="Add the rank-one term of this strength, R times mean P2.")
    ] = None

    def read_terms(self) -> dict[str, Any]:
        """Return the arguments of `total_w_covariance` that were given."""
        terms = {name: value for name, value in self._asdict().items() if value is not None}
        if self.t4bar is not None:
            from ..io.registry import read_table

            rows = read_table(self.t4bar).values
            terms["t4bar"] = (rows[:, 0], rows[:, 1:])
        return terms
