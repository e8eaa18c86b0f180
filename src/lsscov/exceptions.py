"""The exceptions that lsscov raises, besides `ValueError` and `OSError` themselves."""


class AccuracyError(ValueError):
    """An integral cannot be evaluated to the documented accuracy."""


class AlignmentError(ValueError):
    """Two data vectors, or data and a covariance, describe different bins."""


class IndefiniteError(ValueError):
    """A matrix gives some combination of bins a negative variance."""


class MissingExtraError(ValueError, ImportError):
    """An optional library is not installed."""


class OutlierError(ValueError):
    """A mock is an extreme outlier, or a duplicate of another."""


class SingularError(ValueError):
    """A matrix gives some bin, or combination of bins, no variance."""


class TooFewBinsError(ValueError):
    """There are too few bins for the requested fit or rebinning."""


class TooFewMocksError(ValueError):
    """There are too few mocks for the number of bins."""
