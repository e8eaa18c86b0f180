"""Quadrature rules that project xi(s, mu) onto multipoles or wedges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import eval_legendre

from .._kernels.quadrature import compute_gauss_legendre
from .._typing import Floats
from .._utils.validation import validate_increasing
from .protocol import Binning


@dataclass(frozen=True, eq=False)
class AngularQuadrature:
    """Block c of the data vector is ``weights[c] @ xi(s, mu)``; `description` is for messages."""

    mu: Floats
    weights: Floats
    description: str


def build_angular_quadrature(
    multipoles: Sequence[int] | None,
    wedges: Sequence[float] | None,
    refine_line_of_sight: bool = False,
) -> AngularQuadrature:
    """Return the rule for `multipoles`, or for the wedges with edges `wedges` in mu.

    The default is multipoles 0 and 2. `refine_line_of_sight` concentrates the nodes near mu = 1,
    for a xi that peaks sharply there.
    """
    if wedges is not None:
        edges = validate_increasing(wedges, "wedges")
        if multipoles is not None or edges[-1] > 1:
            raise ValueError(
                f"wedges={wedges!r} must be edges in mu from 0 to 1, and excludes multipoles=."
            )
        t, weights = (
            _build_line_of_sight_rule() if refine_line_of_sight else compute_gauss_legendre(8)
        )
        mu = (edges[:-1, None] + np.outer(np.diff(edges), t)).ravel()
        wedge_weights = np.kron(np.eye(len(edges) - 1), weights).astype(np.float64)
        return AngularQuadrature(mu, wedge_weights, f"wedges {edges.tolist()}")
    ells = np.array([0, 2] if multipoles is None else multipoles)
    if ells.ndim != 1 or not ells.size or not np.isin(ells, [0, 2, 4]).all():
        raise ValueError(f"multipoles must be taken from (0, 2, 4), not {multipoles!r}.")
    # xi is even in mu, so the positive nodes of a rule on [-1, 1] suffice.
    t, weights = compute_gauss_legendre(16)
    mu, weights = (
        _build_line_of_sight_rule() if refine_line_of_sight else (2 * t[8:] - 1, 2 * weights[8:])
    )
    projections = (2 * ells[:, None] + 1) * eval_legendre(ells[:, None], mu) * weights
    return AngularQuadrature(mu, projections, f"multipoles {ells.tolist()}")


def match_multipoles(
    bins: Binning, multipoles: Sequence[int] | None, wedges: Sequence[float] | None = None
) -> Sequence[int] | None:
    """Return the multipoles to predict: those of the data's labels, if any, else `multipoles`.

    Raise ValueError if the labels contradict the model's `multipoles` or `wedges`.
    """
    labelled = bins.multipoles
    if labelled is None:
        return multipoles
    expected = set(labelled) if multipoles is None else multipoles
    if wedges is not None or sorted(labelled) != sorted(expected):
        description = "wedges" if wedges is not None else f"multipoles {sorted(expected)}"
        raise ValueError(
            f"the data's blocks are labelled as multipoles {list(labelled)}, but the model is for "
            f"{description}. Select the blocks with columns=, or change the model."
        )
    return labelled


def _build_line_of_sight_rule() -> tuple[Floats, Floats]:
    """Return nodes and weights on [0, 1] of a Gauss-Legendre rule in sqrt(1 - mu)."""
    u, weights = compute_gauss_legendre(24)
    return 1 - u**2, 2 * u * weights
