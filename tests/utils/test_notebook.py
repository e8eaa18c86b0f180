from xml.etree import ElementTree

import numpy as np
import pytest

import lsscov
from lsscov.inference import apm

MARKUP = "<script>alert('&')</script>"


def parse_rows(result):
    root = ElementTree.fromstring(result._repr_html_())
    assert root.find("strong").text == type(result).__name__
    assert root.find(".//script") is None
    return [[cell.text for cell in row] for row in root.iter("tr")]


def test_labels_and_names_stay_text(rng):
    bins = lsscov.Bins([1, 2], labels=[MARKUP], unit=MARKUP)
    mocks = lsscov.MockSet(rng.normal(size=(12, 2)), bins=bins, names=[MARKUP] * 12)
    data = lsscov.Measurement(MARKUP, mocks.values[0], None, bins)
    for result in (mocks, data, mocks.estimate(), lsscov.regularize_covariance(mocks)):
        rows = parse_rows(result)
        assert ["unit of x", MARKUP] in rows
        assert rows[-1][:2] == [MARKUP, "2"]


def test_long_tables_show_both_ends():
    rows = parse_rows(lsscov.Covariance(np.diag(np.arange(100.0) ** 2)))
    assert [row[0] for row in rows[-31:]] == [
        *map(str, range(15)),
        "...",
        *map(str, range(85, 100)),
    ]


def test_factors_and_diagnostics(rng):
    assert ["hartlap", "0.8989"] in parse_rows(lsscov.corrections(1000, 100, 10))
    assert ["runs", "50"] in parse_rows(lsscov.monte_carlo(20, 3, runs=50, rng=1))
    errors = lsscov.Covariance(4 * np.eye(1)).calibrate_errors([[1]])
    assert parse_rows(errors)[-1] == ["0", "2", "2", "1"]
    checks = lsscov.check_mocks(lsscov.MockSet(rng.normal(size=(100, 3))))
    assert ["outliers", "none"] in parse_rows(checks)
    assert parse_rows(checks.convergence)[-1] == parse_rows(checks)[-1]


def test_fits(rng):
    k, s = np.geomspace(1e-4, 50, 600), np.arange(32.5, 180, 5)
    power = lsscov.cdm_power(k, 0.2, 0.8) * (1 + 0.1 * np.sin(105 * k) * np.exp(-((6 * k) ** 2)))
    model = lsscov.XiBAO(k, power, sigma_nl=5)
    mocks = lsscov.MockSet(rng.normal(size=(80, len(s))), x=s)
    result = lsscov.fit(model, rng.normal(size=len(s)), mocks.estimate())
    name, value, _ = parse_rows(result)[-1]
    assert (name, float(value)) == ("alpha", pytest.approx(result.value["alpha"], rel=1e-4))
    assert ["n_mocks", "80"] in parse_rows(lsscov.fit_mocks(model, mocks))
    assert parse_rows(lsscov.scan_binning(model, mocks, widths=[5, 10]))[-1][0] == "10"


def test_inversions():
    inversion = apm.invert_reconstructed_w()
    assert float(parse_rows(inversion)[-1][1]) == pytest.approx(inversion.power[-1], rel=1e-4)
    fit = lsscov.fit_cdm(inversion, k_max=0.2)
    assert float(parse_rows(fit)[-1][1]) == pytest.approx(fit.sigma8, rel=1e-4)
    assert ["n_bands", "4"] in parse_rows(lsscov.Turnover(4, *[1.0] * 8))
