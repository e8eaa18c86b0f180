import numpy as np
import pytest
from helpers import run_command

import lsscov

cobaya = pytest.importorskip("cobaya")
pytest.importorskip("cobaya.mpi").set_mpi_disabled()  # other tests start their own ranks

CLASS = "lsscov.integrations.cobaya.CobayaLikelihood"
K = np.linspace(0.02, 0.2, 10)
BINS = lsscov.Bins(K, labels=["P0", "P2"])
TEMPLATES = np.array([np.repeat([1, 0.5], 10), 10 * BINS.x])
MODEL = "lambda bins, a, b: a * np.where(bins.labels == 'P0', 1, 0.5) + 10 * b * bins.x"
WIDE = {"prior": {"min": -1e4, "max": 1e4}}
POINTS = np.array([[3.0, 1.0], [3.2, 0.7], [2.0, 2.0]])


@pytest.fixture
def mocks(tmp_path, monkeypatch, rng):
    """40 mocks, with the data and their covariances in the working directory."""
    monkeypatch.chdir(tmp_path)
    mixing = np.eye(20) + rng.uniform(size=(20, 20)) / 9
    data, *values = [3, 1] @ TEMPLATES + rng.normal(size=(41, 20)) @ mixing
    # The data's columns are not in the order of the mocks' blocks.
    np.savetxt("data.txt", np.column_stack([K, data[10:], data[:10]]), header="k P2 P0")
    result = lsscov.MockSet(values, bins=BINS)
    result.estimate().save("sample.npz")
    lsscov.regularize_covariance(result).save("regularized.npz")
    return result


def build_model(params=None, theory=None, others=None, **options):
    block = {"class": CLASS, "data": "data.txt", "covariance": "sample.npz", "model": MODEL}
    likelihoods = {"pk": block | options} | {k: block | v for k, v in (others or {}).items()}
    info = {"likelihood": likelihoods, "params": params or {"a": WIDE, "b": WIDE}}
    return cobaya.get_model(info | ({"theory": theory} if theory else {}))


def evaluate_points(model, points=POINTS):
    return [model.loglikes(point, return_derived=False)[0] for point in points]


def compute_expected(covariance, templates=TEMPLATES, **options):
    return covariance.likelihood(lsscov.read_data("data.txt"), **options)(POINTS @ templates)


def test_chain_read_by_getdist_has_the_analytic_errors(mocks, tmp_path):
    getdist = pytest.importorskip("getdist")
    (tmp_path / "run.yaml").write_text(f"""
likelihood:
  pk:
    class: {CLASS}
    data: data.txt
    covariance: sample.npz
    cut: {{P2: [0, 0.15]}}
    model: "{MODEL}"
params:
  a: {{prior: {{min: -100, max: 100}}, ref: 3, proposal: 0.5}}
  b: {{prior: {{min: -100, max: 100}}, ref: 1, proposal: 0.3}}
sampler:
  mcmc: {{seed: 1, max_samples: 6000, Rminus1_stop: 0, learn_every: 300, measure_speeds: false}}
output: chains/run
""")
    result = run_command("run", "run.yaml", "--no-mpi", cwd=tmp_path, python=("-m", "cobaya"))
    assert result.returncode == 0, result.stdout + result.stderr
    samples = getdist.loadMCSamples("chains/run", no_cache=True, settings={"ignore_rows": 0.1})

    table = np.loadtxt("data.txt")
    data, design = np.append(table[:, 2], table[:7, 1]), TEMPLATES[:, :17]
    precision = np.linalg.inv(np.cov(mocks.values[:, :17].T))
    inverse_fisher = np.linalg.inv(design @ precision @ design.T)
    best = inverse_fisher @ design @ precision @ data
    chi2 = (data - best @ design) @ precision @ (data - best @ design)
    dof = 40 - 17 + 2 - 1  # of the posterior's Student t
    sigma = np.sqrt(inverse_fisher.diagonal() * (39 + chi2) / (dof - 2))
    assert (samples.mean(["a", "b"]) - best) / sigma == pytest.approx([0, 0], abs=0.1)
    # Without the corrections, the errors would be smaller by over 30%.
    assert [samples.std("a"), samples.std("b")] == pytest.approx(sigma, rel=0.05)


def test_covariances_of_every_origin(mocks):
    sample, fiducial = mocks.estimate(), {"a": 3, "b": 1}
    regularized = lsscov.regularize_covariance(mocks)
    swapped = np.roll(np.arange(20), 10)
    np.savetxt("matrix.txt", sample.covariance[np.ix_(swapped, swapped)])
    lsscov.write_covariance("effective.txt", sample, matrix="effective", n_params=5)
    for number, row in enumerate(mocks.values):
        np.savetxt(f"pk_{number}.txt", np.column_stack([K, row[:10], row[10:]]), header="k P0 P2")
    for option, covariance in [
        ("sample.npz", sample),
        ("effective.txt", sample),
        ("regularized.npz", regularized),
        ({"path": "matrix.txt", "n_mocks": 40}, sample),
        ({"path": "matrix.txt", "exact": True}, lsscov.Covariance(sample.covariance, bins=BINS)),
        ({"mocks": "pk_*.txt"}, sample),
        ({"mocks": "pk_*.txt", "estimator": "regularized"}, regularized),
        ({"mocks": "pk_*.txt", "estimator": "jackknife"}, lsscov.estimate_jackknife(mocks)),
    ]:
        actual = evaluate_points(build_model(covariance=option, fiducial=fiducial))
        expected = compute_expected(covariance, derivatives=TEMPLATES)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=str(option))


@pytest.mark.parametrize("cut", [[0.05, None], {"P0": [0.03, 0.2], "P2": [0, 0.1]}])
def test_factors_are_those_after_the_cut(mocks, cut):
    arguments = [cut] if isinstance(cut, dict) else cut
    covariance, data = mocks.estimate().cut(*arguments), lsscov.read_data("data.txt")
    covariance.save("cut.npz")
    design = lsscov.MockSet(TEMPLATES, bins=BINS).cut(*arguments).values
    expected = covariance.likelihood(data.cut(*arguments), 2)(POINTS @ design)
    for path in ("sample.npz", "cut.npz"):
        np.testing.assert_allclose(evaluate_points(build_model(covariance=path, cut=cut)), expected)


def test_joint_data(mocks):
    blocks = {name: {"path": "data.txt", "columns": name} for name in ("P0", "P2")}
    np.save("matrix.npy", mocks.estimate().covariance)
    model = build_model(
        data=blocks,
        covariance={"path": "matrix.npy", "n_mocks": 40},
        model=MODEL.replace("'P0'", "'P0:P0'"),
    )
    expected = compute_expected(mocks.estimate(), n_params=2)
    np.testing.assert_allclose(evaluate_points(model), expected)


def test_only_its_own_sampled_parameters_count(mocks):
    params = {
        "log_a": WIDE | {"drop": True},
        "a": "lambda log_a: np.exp(log_a)",
        "b": 1.0,
        "shared": WIDE,
        "c": WIDE,
        "d": WIDE,
    }
    model = build_model(
        params,
        model="lambda bins, a, b, shared, unused=2: a + b * bins.x + shared * bins.x**unused",
        others={"xi": {"model": "lambda bins, shared, c, d=0: shared + c * bins.x + d / bins.x"}},
    )
    pk, xi = model.likelihood.values()
    assert (pk.sampled_params, xi.sampled_params) == (["log_a", "shared"], ["shared", "c", "d"])
    assert (pk.likelihood.m, xi.likelihood.m) == (40 - 20 + 2 * 1.5 - 1, 40 - 20 + 2 * 2.5 - 1)


def test_a_tight_prior_does_not_count(mocks):
    tight = {"prior": {"dist": "norm", "loc": 1, "scale": 1e-6}}
    model = build_model({"a": WIDE, "b": tight}, fiducial={"a": 3, "b": 1})
    expected = compute_expected(mocks.estimate(), n_params=1)
    np.testing.assert_allclose(evaluate_points(model), expected, rtol=1e-6)


class Amplitude(cobaya.Theory):
    """Only the product of two parameters matters, and a third has no effect."""

    def get_requirements(self):
        return ["growth", "bias", "tau"]

    def calculate(self, state, want_derived=True, **parameters):
        state["amplitude"] = parameters["growth"] * parameters["bias"]

    def get_amplitude(self):
        return self.current_state["amplitude"]


def test_regularized_likelihoods_differentiate_through_a_theory_code(mocks):
    options = {
        "covariance": "regularized.npz",
        "model": lambda bins, b, provider: np.roll([provider.get_amplitude(), b] @ TEMPLATES, 10),
        "requires": {"amplitude": None},
        "fiducial": {"growth": 1.5, "bias": 2, "tau": 0.1, "b": 1},
    }
    params = dict.fromkeys(options["fiducial"], WIDE)
    model = build_model(params, {"amplitude": Amplitude}, {"second": options}, **options)
    covariance = lsscov.load("regularized.npz")
    likelihood = covariance.likelihood(lsscov.read_data("data.txt"), derivatives=TEMPLATES)
    expected = likelihood.discount_parameters(1)(POINTS @ TEMPLATES)
    for (a, b), value in zip(POINTS, expected, strict=True):
        actual = model.loglikes([a / 2, 2, 0.1, b], return_derived=False)
        np.testing.assert_allclose(actual, [value, value], rtol=1e-5)


def test_only_a_model_that_is_not_finite_gives_zero_likelihood(mocks):
    model = build_model(model=lambda bins, a, b: np.full(20, np.nan if a < 0 else 1 / int(b)))
    assert evaluate_points(model, [[-1, 1]]) == [-np.inf]
    with pytest.raises(ZeroDivisionError):
        evaluate_points(model, [[1, 0]])
    with pytest.raises(cobaya.LoggedError, match=r"shape \(10,\), but there are 20 bins"):
        evaluate_points(build_model(model=lambda bins, a, b: a * K))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs the option 'data'"),
        ({"data": {"path": "data.txt", "column": 1}}, "data has the keys"),
        ({"covariance": "matrix.txt"}, "either 'n_mocks' or 'exact: true'"),
        ({"covariance": {"mocks": "x", "estimator": "shrunk"}}, "estimator is 'shrunk'"),
        ({"covariance": "regularized.npz"}, r"needs the option 'fiducial'.*\['a', 'b'\]"),
        ({"covariance": "shifted.npz"}, "matches no bin"),
        ({"covariance": "cut.npz"}, "there are 12 bins in the covariance and 20"),
        ({"fiducial": {"a": 1}}, "each of the sampled parameters"),
        (
            {"fiducial": {"a": 0, "b": 1}, "model": lambda bins, a, b: a * bins.x**b},
            r"with \['b'\]",
        ),
        ({"cut": 0.1}, "cut is 0.1"),
        ({"kind": "t"}, "kind is 't'"),
    ],
)
def test_invalid_options_raise(mocks, options, message):
    np.savetxt("matrix.txt", np.eye(20))
    mocks.estimate().cut(0.09).save("cut.npz")
    lsscov.Covariance(np.eye(20), x=K + 1).save("shifted.npz")
    with pytest.raises(ValueError, match=message):
        build_model(**options)
