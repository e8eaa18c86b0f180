"""The interface that a model implements for `fit`, `fit_mocks` and `scan_binning`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.quadrature import compute_gauss_legendre
from .._typing import Floats, Indices


@dataclass(frozen=True)
class Parameter:
    """A non-linear parameter of a model.

    Parameters
    ----------
    name : str
        The key of this parameter in the results.
    low, high : float
        The limits of its flat prior.
    prior : (float, float), optional
        The mean and standard deviation of a Gaussian that multiplies the flat prior.
    nuisance : bool, optional
        A fit sets `no_peak` if chi2 at a limit is within 4 of its minimum; for a nuisance
        parameter, only if the best fit is at `high`. If a nuisance parameter has no `prior`, fits
        report best fits with profile intervals, which do not depend on its flat prior.
    nodes : int, optional
        The initial number of interpolation nodes. More are added until the interpolation error is
        below 0.02 of the data's errors.
    """

    name: str
    low: float
    high: float
    prior: tuple[float, float] | None = None
    nuisance: bool = False
    nodes: int | None = None


@dataclass(frozen=True, eq=False)
class Binning:
    """The bins of a data vector, as passed to `Model.prepare`.

    Parameters
    ----------
    lower, upper : ndarray, shape (n_bins,)
        The limits of each bin, in the unit of the data's x.
    column : ndarray of int, shape (n_bins,)
        The index, from 0, of the block (multipole or wedge) that contains each bin.
    multipoles : tuple of int, optional
        The multipole of each block, if the data's labels state it, as "xi0" and "P2" do.
    """

    lower: Floats
    upper: Floats
    column: Indices
    multipoles: tuple[int, ...] | None = None

    def nodes(self, power: float = 2, order: int = 8) -> tuple[Floats, Floats]:
        """Return a Gauss-Legendre rule for the average over each bin.

        Parameters
        ----------
        power : float, optional
            The average has weight x^power dx.
        order : int, optional
            The number of nodes in a bin, rounded up to a multiple of 8.

        Returns
        -------
        x, weights : ndarray, shape (n_bins, order)
            The nodes, and weights that sum to 1 in each bin.
        """
        t, weights = compute_gauss_legendre(order)
        x = self.lower[:, None] + np.outer(self.upper - self.lower, t)
        weights = weights * x**power
        return x, weights / weights.sum(axis=1, keepdims=True)

    def average(self, function: Callable[[Floats], ArrayLike], power: float = 2) -> Floats:
        """Average a function of x over each bin.

        Parameters
        ----------
        function : callable
            Maps x, shaped (n_bins, 8), to values shaped (..., n_bins, 8).
        power : float, optional
            The average has weight x^power dx.

        Returns
        -------
        ndarray, shape (..., n_bins)
        """
        x, weights = self.nodes(power)
        return np.asarray(np.einsum("...ij,ij->...i", np.asarray(function(x)), weights))

    def require_columns(self, count: int, meaning: str) -> None:
        """Raise ValueError unless the data have `count` blocks.

        Parameters
        ----------
        count : int
            The number of blocks that the model predicts.
        meaning : str
            A description of those blocks, for the error message.
        """
        if self.column.max() + 1 != count:
            raise ValueError(
                f"the data have {self.column.max() + 1} column(s), but the model is for {count}: "
                f"{meaning}. Select them with columns=."
            )

    def require_within(self, low: float, high: float, name: str) -> None:
        """Raise ValueError unless every bin lies between `low` and `high`.

        Parameters
        ----------
        low, high : float
            The range of x in which the model is valid.
        name : str
            What imposes that range, for the error message.
        """
        if self.lower.min() < low or self.upper.max() > high:
            raise ValueError(
                f"the bins extend from {self.lower.min():g} to {self.upper.max():g}, but {name} "
                f"covers only {low:.3g} to {high:.3g}. Cut the data, and check their unit."
            )


@dataclass(frozen=True, eq=False)
class Templates:
    """A model on given bins: ``amplitude * predict(*values) + coefficients @ broadband``.

    Parameters
    ----------
    predict : callable
        Takes one array of shape (m,) for each parameter, and returns shape (m, n_bins).
    broadband : array_like, shape (n_terms, n_bins), optional
        Additive terms with free coefficients.
    scaled : bool, optional
        If true, the amplitude is free and non-negative; otherwise it is 1.
    """

    predict: Callable[..., ArrayLike]
    broadband: ArrayLike | None = None
    scaled: bool = False


class Model(Protocol):
    """The protocol of a model: one to three `parameters`, and `prepare`.

    Optional attributes are `logarithmic`, true if the model predicts and is fitted to the
    logarithm of the data, and `judged_by`, the name of the parameter that `scan_binning` ranks by.
    """

    @property
    def parameters(self) -> Sequence[Parameter]:
        """The non-linear parameters, in the order of the arguments of `Templates.predict`."""

    def prepare(self, bins: Binning, reference: Floats) -> Templates:
        """Return the model on the bins of a data vector.

        Parameters
        ----------
        bins : Binning
            The bins of the data vector.
        reference : ndarray, shape (n_bins,)
            The mean data vector, for a model that is linearised about it.

        Returns
        -------
        Templates
            The prediction, and the linear terms to profile.
        """
