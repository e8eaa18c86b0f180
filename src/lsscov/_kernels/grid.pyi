from .._typing import Floats, Indices

def summarise_likelihoods(
    rows: Floats,
    data_norms: Floats,
    offsets: Floats,
    scaled: bool,
    shape: Indices,
    limit_indices: Indices,
    boundary_indices: Indices,
    weights: Floats,
    minima: Floats,
    moments: Floats,
    delta_chi2: float,
    bounds: Floats,
) -> None: ...
