"""Joint data vectors: the concatenation of several statistics of each realisation."""

import re
from collections.abc import Mapping, Sequence
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from ..data.binned import Measurement
from ..data.bins import Bins, concatenate_bins
from ..exceptions import AlignmentError
from .mockset import MockSet

_DIGITS = re.compile(r"\d+")
_ROW_NAME = re.compile(r"row \d+( of .*)?")


@overload
def join_vectors(parts: Mapping[str, Measurement]) -> Measurement: ...
@overload
def join_vectors(parts: Mapping[str, MockSet | ArrayLike]) -> MockSet: ...
def join_vectors(parts: Mapping[str, MockSet | Measurement | ArrayLike]) -> MockSet | Measurement:
    """Concatenate data vectors, such as pre- and post-reconstruction, P and xi, or NGC and SGC.

    Mocks from files are matched by the realisation number in their names, and rows of arrays by
    their index. A realisation that one part lacks is an error.

    Parameters
    ----------
    parts : dict of str to MockSet, or dict of str to Measurement
        The vectors, in the order of the result. An array of shape (n_mocks, n_bins) counts as a
        `MockSet`. Each key becomes the prefix of its blocks' labels, as in "pre:P0".

    Returns
    -------
    MockSet or Measurement
        The mocks are in the order of the first part.
    """
    if not isinstance(parts, Mapping) or not parts or not all(isinstance(k, str) for k in parts):
        raise ValueError("parts must be a dict from names to vectors, as {'pre': a, 'post': b}.")
    measurements = {name: part for name, part in parts.items() if isinstance(part, Measurement)}
    if len(measurements) == len(parts):
        bins = [_prefix_labels(part.bins, name) for name, part in measurements.items()]
        return concatenate_measurements(list(measurements.values()), bins)
    if measurements:
        raise ValueError(f"{list(measurements)} are measurements; join them apart from the mocks.")
    sets = {name: p if isinstance(p, MockSet) else MockSet(p) for name, p in parts.items()}
    first_name, first = next(iter(sets.items()))
    columns = [first.values]
    for name, mocks in list(sets.items())[1:]:
        columns.append(mocks.values[_match_realisations(first, mocks, (first_name, name))])
    bins = [_prefix_labels(mocks.bins, name) for name, mocks in sets.items()]
    return first.with_values(np.hstack(columns), concatenate_bins(bins))


def concatenate_measurements(
    parts: Sequence[Measurement], bins: Sequence[Bins] | None = None
) -> Measurement:
    """Concatenate measurements, with their own bins or with `bins`."""
    means = [part.mean_x for part in parts if part.mean_x is not None]
    return Measurement(
        " + ".join(part.name for part in parts),
        np.concatenate([part.values for part in parts]),
        np.concatenate(means) if len(means) == len(parts) else None,
        concatenate_bins(bins or [part.bins for part in parts]),
    )


def _prefix_labels(bins: Bins, prefix: str) -> Bins:
    if bins.labels is not None:
        return bins.replace(labels=f"{prefix}:" + bins.labels)
    numbers = np.unique(bins.blocks, return_inverse=True)[1]
    labels = f"{prefix}:block " + numbers.astype(str) if numbers.any() else prefix
    return bins.replace(labels=np.full(len(bins), labels))


def _match_realisations(first: MockSet, other: MockSet, names: tuple[str, str]) -> list[int]:
    """Return the row of `other` that holds each realisation of `first`."""
    numbers = [_parse_realisations(*pair) for pair in zip((first, other), names, strict=True)]
    if len({bool(_ROW_NAME.fullmatch(mocks.get_name(0))) for mocks in (first, other)}) > 1:
        # Rows count from 0, and files from any number.
        numbers = [[(key[0] - min(keys)[0], *key[1:]) for key in keys] for keys in numbers]
    rows = [dict(zip(keys, range(len(keys)), strict=True)) for keys in numbers]
    for own, mocks in enumerate((first, other)):
        if missing := [row for key, row in rows[own].items() if key not in rows[1 - own]]:
            raise AlignmentError(
                f"{names[1 - own]!r} has no mock of the same realisation as "
                f"{mocks.get_name(missing[0])} in {names[own]!r}; {len(missing)} of its "
                f"{len(mocks)} mocks have no counterpart. Give every part the same realisations."
            )
    return [rows[1][key] for key in numbers[0]]


def _parse_realisations(mocks: MockSet, part_name: str) -> list[tuple[int, ...]]:
    """Return the numbers in each mock's name that differ between the mocks."""
    found = [tuple(map(int, _DIGITS.findall(name))) for name in mocks.names]
    if len(mocks) == 1:
        return [(0,)]
    if len(set(map(len, found))) == 1:
        # A number that is repeated, as in 12/pk_12.txt, counts once.
        varying = dict.fromkeys(c for c in zip(*found, strict=True) if len(set(c)) > 1)
        realisations = list(zip(*varying, strict=True))
        if len(set(realisations)) == len(mocks):
            return realisations
    raise AlignmentError(
        f"the names in {part_name!r}, such as {mocks.get_name(0)} and "
        f"{mocks.get_name(len(mocks) - 1)}, do not give each mock its own realisation number. To "
        "match by row, pass MockSet(mocks.values, bins=mocks.bins)."
    )
