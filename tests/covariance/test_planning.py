import pytest
from hypothesis import given
from hypothesis import strategies as st

import lsscov


@given(
    st.integers(1, 12), st.integers(0, 400), st.floats(0.1, 80), st.sampled_from([None, 0, 0.49])
)
def test_planned_counts_are_tight(n_params, extra_bins, percent, overlap):
    def is_sufficient(n_mocks, n_bins):
        if n_mocks <= n_bins + 2:
            return False
        V = lsscov.corrections(n_mocks, n_bins, n_params, overlap=overlap).V
        return 1 + percent / 100 + 1e-12 >= V**0.5

    n_bins = n_params + extra_bins
    n_mocks = lsscov.mocks_needed(n_bins, n_params, percent, overlap=overlap)
    assert is_sufficient(n_mocks, n_bins)
    assert not is_sufficient(n_mocks - 1, n_bins)
    max_bins = lsscov.bins_allowed(n_mocks, n_params, percent, overlap=overlap)
    assert is_sufficient(n_mocks, max_bins)
    assert not is_sufficient(n_mocks, max_bins + 1)


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="percent"):
        lsscov.mocks_needed(50, 3, 0)
    with pytest.raises(ValueError, match="too few"):
        lsscov.bins_allowed(5, 3, 10)
