"""SACC and 2pt files as templates for a covariance: matching bins to their points."""

import os
from collections.abc import Sequence

import numpy as np

from .._kernels.ordering import compute_natural_key
from .._typing import AnyArray, Floats, Indices, PathLike
from ..data.alignment import match_coordinates
from ..data.bins import W_LABEL, Bins
from ..data.edges import convert_angles
from .files import read_content
from .formats.sacc import SaccFile
from .formats.two_point import TwoPointFile
from .registry import detect_format, open_document

type Tracer = str | int | tuple[str | int, str | int]

_TEMPLATE_FILE_CLASSES: dict[str, type[SaccFile | TwoPointFile]] = {
    "SACC": SaccFile,
    "2pt FITS": TwoPointFile,
}
# In bin widths. An area-weighted or geometric mean is within 0.26, even in a bin of one decade.
_MAX_CENTRE_OFFSET = 0.27


class PointFile:
    """A SACC or 2pt file. Its arrays describe the points in file order; unknown bounds are NaN."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        with open_document(read_content(self.path), self.path) as document:
            if (format_name := detect_format(document).name) not in _TEMPLATE_FILE_CLASSES:
                raise ValueError(f"{self.path} is neither a SACC nor a 2pt FITS file.")
            self.template = _TEMPLATE_FILE_CLASSES[format_name](document)
        schema = self.template.table.schema
        assert schema is not None and schema.series is not None
        assert schema.grid is not None and schema.grid.means is not None
        self.series, self.x, self.bounds = (
            schema.series,
            schema.grid.means,
            schema.grid.bounds[:, 0],
        )
        self.statistics = np.strings.partition(self.series, ":")[0]
        self._units = np.asarray(schema.grid.unit)

    def get_unit(self, statistic: str) -> str | None:
        """Return the unit of a statistic's angles; None for multipoles."""
        return str(self._units[self.statistics == statistic][0]) or None

    def get_limits(self, statistic: str) -> Floats | None:
        """Return (lower, upper) for each point of a statistic, if the file has them."""
        limits = self.bounds[self.statistics == statistic]
        return None if np.isnan(limits).any() else limits

    def find_w_statistic(self, requested: str | None = None) -> str:
        """Return the name of the statistic that is w(theta)."""
        present = list(dict.fromkeys(self.statistics.tolist()))
        matches = [
            name
            for name in ([requested] if requested else self.template.w_statistics)
            if name in present
        ]
        if len(matches) != 1:
            raise ValueError(f"{self.path} has {present}; name its w(theta) with statistic=.")
        return matches[0]

    def list_pairs(self, statistic: str) -> list[tuple[str, ...]]:
        """Return the pairs of tracers of a statistic."""
        names = dict.fromkeys(self.series[self.statistics == statistic].tolist())
        return [tuple(name.split(":")[1:]) for name in names]

    def list_tracers(self, statistic: str) -> list[str]:
        """Return the tracers of a statistic, in natural order."""
        return sorted(
            {name for pair in self.list_pairs(statistic) for name in pair}, key=compute_natural_key
        )

    def match_bins(
        self, bins: Bins, tracers: Sequence[Tracer] | None, statistic: str | None, trim: bool
    ) -> tuple[Indices, Indices]:
        """Return the indices of the points that `bins` describe, and that of each one's bin."""
        labels = self._translate_labels(bins, tracers, statistic)
        covered = {label.partition(":")[0] for label in labels.tolist()}
        points, bin_indices = list[int](), list[int]()
        for name in dict.fromkeys(self.series[np.isin(self.statistics, list(covered))].tolist()):
            statistic_name, *pair = name.split(":")
            # w_ab is w_ba, which is not true of every statistic.
            swapped = (
                ":".join([statistic_name, *pair[::-1]])
                if statistic_name in self.template.w_statistics
                else name
            )
            candidates = np.flatnonzero((labels == name) | (labels == swapped))
            scale, start = self._compute_unit_scale(statistic_name, bins), len(bin_indices)
            series_points = np.flatnonzero(self.series == name)
            matches, is_covered = self._match_points(series_points, bins.take(candidates), scale)
            for point, match in zip(series_points.tolist(), matches.tolist(), strict=True):
                if match >= 0 and candidates[match] not in bin_indices:
                    points.append(point)
                    bin_indices.append(int(candidates[match]))
                elif match >= 0 or is_covered or not trim:
                    raise ValueError(
                        f"the point of {name} at {self.x[point]:g} "
                        f"{self.get_unit(statistic_name) or ''} in {self.path} has no bin of its "
                        "own in the covariance. Check the edges, their unit and the tracers; "
                        "trim=True omits points that were cut."
                    )
            if self.get_limits(statistic_name) is None:
                self._check_bin_widths(
                    name, scale * self.x[points[start:]], bins, bin_indices[start:]
                )
        if not points:
            raise ValueError(
                f"no point of {self.path} is among the covariance's {sorted(covered)}."
            )
        order = np.argsort(points)
        return np.array(points)[order], np.array(bin_indices)[order]

    def _compute_unit_scale(self, statistic: str, bins: Bins) -> float:
        """Return the factor that converts the file's x to the unit of `bins`."""
        unit = self.get_unit(statistic)
        if unit and not bins.unit:
            if np.isin(np.array([]) if bins.labels is None else bins.labels, self.series).any():
                return 1.0  # the bins come from such a file, with pair_list angles and multipoles
            raise ValueError(f"{self.path} has angles in {unit}; give the covariance's with unit=.")
        if bins.unit and not unit:
            raise ValueError(f"{self.path} gives no unit for {statistic}; set TUNIT of its ANG.")
        return convert_angles(1.0, unit, bins.unit)

    def _check_bin_widths(self, name: str, x: Floats, bins: Bins, bin_indices: list[int]) -> None:
        """Raise unless each mean angle is near its bin's centre, and no bin is skipped."""
        is_mismatch = len(bin_indices) > 2 and np.diff(np.sort(bin_indices)).min() > 1
        if bins.limits is not None and bin_indices:
            lower, upper = bins.limits[bin_indices].T
            is_mismatch = (
                is_mismatch
                or (np.abs((x - lower) / (upper - lower) - 0.5) > _MAX_CENTRE_OFFSET).any()
            )
        if is_mismatch:
            raise ValueError(
                f"the angles of {name} in {self.path} are not those of the covariance's bins, "
                "which are narrower or shifted. Use the edges of the measurement."
            )

    def _match_points(self, points: Indices, bins: Bins, scale: float) -> tuple[Indices, bool]:
        """Return each point's index in `bins`, or -1; and whether an unmatched one is in a bin."""
        if not len(bins):
            return np.full(len(points), -1), False
        x = scale * self.x[points]
        targets = Bins(x).replace(bounds=scale * self.bounds[points, None])
        matches = match_coordinates(bins.replace(units=None, axes=None), targets)
        is_inside = (bins.bounds[:, 0, :1] < x) & (x < bins.bounds[:, 0, 1:])
        return matches, bool((is_inside.any(axis=0) & (matches < 0)).any())

    def _translate_labels(
        self, bins: Bins, tracers: Sequence[Tracer] | None, statistic: str | None
    ) -> AnyArray:
        """Return the name that each bin's series has in this file."""
        labels = np.array([""]) if bins.labels is None else bins.labels
        if tracers is None and np.isin(labels, self.series).any():
            return labels
        name = self.find_w_statistic(statistic)
        available = self.list_tracers(name)
        if np.strings.startswith(labels, f"{W_LABEL}:").all():
            pairs = [tuple(map(int, label.split(":")[1:])) for label in labels.tolist()]
            names, count = (
                available if tracers is None else list(map(str, tracers)),
                1 + max(map(max, pairs)),
            )
            if len(names) != count:
                raise ValueError(
                    f"the covariance has {count} redshift bins, and {self.path} has {available}. "
                    "Give tracers=, with one name for each of the covariance's."
                )
            return np.array([f"{name}:{names[a]}:{names[b]}" for a, b in pairs])
        columns = np.unique(bins.blocks, return_inverse=True)[1]
        if tracers is None or len(tracers) != columns.max() + 1:
            raise ValueError(
                f"the covariance does not say which tracers its {columns.max() + 1} column(s) are "
                f"of. Give tracers=, with a name or a pair for each, from {available}."
            )
        pair_list = [one if isinstance(one, tuple | list) else (one, one) for one in tracers]
        return np.asarray(np.array([f"{name}:{a}:{b}" for a, b in pair_list])[columns])
