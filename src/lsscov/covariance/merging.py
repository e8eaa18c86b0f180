"""Merging the estimates from the parts of a set of mocks."""

from collections.abc import Iterable

import numpy as np

from .._kernels import simd
from .._utils.moments import Moments
from ..data.alignment import check_same_bins
from .accumulator import AccumulationState
from .estimate import Estimate
from .noise import WishartNoise
from .provenance import ProvenanceRecord

_OVERLAP_REMEDY = "Make parts that do not overlap."


def merge_estimates(
    estimates: Iterable[Estimate], names: Iterable[str] | None = None, *, partial: bool = False
) -> Estimate:
    """Return the estimate from all the mocks of several, such as the parts of a job array.

    Different bins are an error, and so is a mock that is in two of the estimates.

    Parameters
    ----------
    estimates : iterable of Estimate
        Each must have its mean. A generator keeps only one in memory at a time.
    names : iterable of str, optional
        A name for each estimate, for messages.
    partial : bool
        Whether some of the parts that ``estimate(..., part=)`` defined may be missing.

    Returns
    -------
    Estimate
    """
    state, entry_owners, remaining_names = None, list[str](), iter(names or ())
    for index, estimate in enumerate(estimates):
        name = next(remaining_names, f"estimate {index}")
        moments = _recover_moments(estimate, name)
        if state is None:
            state, first_name = AccumulationState(estimate.bins, "keep", None), name
        check_same_bins(estimate.bins, state.bins, (name, first_name))
        record = estimate.provenance or _build_summary_record(moments)
        known, added = state.provenance.sample[:, 0], record.sample[:, 0]  # both are sorted
        is_shared = known.searchsorted(added, "left") != known.searchsorted(added, "right")
        state.merge_sums(moments, record)
        entry_owners += [name] * (len(state.provenance.names) - len(entry_owners))
        if is_shared.any() and state.provenance.is_identifying(state.n_mocks**2, len(state.bins)):
            _check_entries(state, entry_owners)
            mock = record.format_sampled_mock(int(is_shared.argmax()))
            raise ValueError(
                f"a mock would be counted twice: {mock} in {name} is also in an earlier part. "
                f"{_OVERLAP_REMEDY}"
            )
    if state is None:
        raise ValueError("there are no estimates to merge. Check the list or the glob.")
    _check_entries(state, entry_owners)
    if not partial:
        _check_complete(state.provenance)
    return state.build_estimate(in_place=True)


def _recover_moments(estimate: Estimate, name: str) -> Moments:
    is_sample = isinstance(estimate, Estimate) and estimate.noise == WishartNoise(estimate.n_mocks)
    if not is_sample or estimate.mean is None:
        raise ValueError(
            f"{name} must be the sample covariance of one set of mocks, with its mean. Merge "
            "before combining overlapping sets or transforming."
        )
    moments = Moments(np.array(estimate.mean))
    np.multiply(estimate.covariance, estimate.n_mocks - 1, out=moments.products)
    moments.weight = estimate.n_mocks
    return moments


def _build_summary_record(moments: Moments) -> ProvenanceRecord:
    """Identify an estimate that does not list its mocks by its mean, which detects a copy."""
    record = ProvenanceRecord(0)
    identity = int(simd.digest.compute_fingerprints(moments.origin[None])[0])
    record.append_entries([""], np.array([[identity, 0, moments.weight, 0]], dtype=np.uint64))
    return record


def _check_entries(state: AccumulationState, owners: list[str]) -> None:
    """Raise if two estimates list the same file, or overlapping rows of one array."""
    record = state.provenance
    pairs = [pair for pair in record.find_repeated_entries() if owners[pair[0]] != owners[pair[1]]]
    is_same_item = any(record.names[first] == record.names[second] != "" for first, second in pairs)
    if is_same_item or (pairs and record.is_identifying(len(owners) ** 2, len(state.bins))):
        first, second = (f"{record.format_entry(i)} in {owners[i]}" for i in pairs[0])
        raise ValueError(
            f"a mock would be counted twice: as {first}, and as {second}. {_OVERLAP_REMEDY}"
        )


def _check_complete(record: ProvenanceRecord) -> None:
    for part_count, mock_count in np.unique(record.parts[:, 1:], axis=0).tolist():
        indices = record.parts[(record.parts[:, 1:] == (part_count, mock_count)).all(axis=1), 0]
        occurrences = np.bincount(indices, minlength=part_count)
        if missing := np.flatnonzero(occurrences < occurrences.max()).tolist():
            raise ValueError(
                f"{len(missing)} of the {part_count} parts of a source of {mock_count} mocks are "
                f"missing: {missing[:20]}, counting from 0. Add them, or pass partial=True to "
                "merge the others."
            )
