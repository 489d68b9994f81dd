"""`posterior`: its routes, its diagnostics against ArviZ, and what follows from the draws."""

import itertools
import math
import runpy
from pathlib import Path

import arviz
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import integrate, special, stats

import flatfit
import flatppl
from flatfit.arguments import prepare
from flatfit.bayesian import chains
from flatfit.bayesian.differences import by_differences
from flatfit.bayesian.weights import Weights

X = np.linspace(-1, 1, 12)
Y = (0.5 + 2 * X + np.random.default_rng(0).normal(0, 0.4, 12)).round(2)
LINE = flatppl.flatppl(f"""
x = {X.tolist()}
intercept ~ Normal(0.0, 3.0)
b ~ Normal(0.0, 3.0)
mean = intercept .+ b .* x
root = -intercept / b
many = b .* ones(1500)
y ~ Normal.(mean, 0.4)
L = likelihoodof(kernelof(record(y = y), a = intercept, b = b), record(y = {Y.tolist()}))
posterior = bayesupdate(L, lawof(record(a = intercept, b = b)))
""")
DESIGN = np.column_stack([np.ones(12), X])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.16 + np.eye(2) / 9)
MEAN = COVARIANCE @ DESIGN.T @ Y / 0.16
LOG_EVIDENCE = stats.multivariate_normal(cov=9 * DESIGN @ DESIGN.T + 0.16 * np.eye(12)).logpdf(Y)


@pytest.mark.parametrize("method", ["grid", "importance", "nuts"])
def test_each_method_meets_the_exact_posterior_and_repeats(method):
    result = flatfit.posterior(LINE, method=method)
    summary = result.summary()
    assert result.method == method and summary.names == ("a", "b") and result.ess >= 2000
    assert (np.abs(summary.mean - MEAN) < 4 * summary.mc_error).all()
    np.testing.assert_allclose(summary.sd, np.sqrt(COVARIANCE.diagonal()), rtol=0.06)
    evidence = result.evidence()
    assert abs(evidence.log_evidence - LOG_EVIDENCE) < evidence.error < 0.05
    same, other = (flatfit.posterior(LINE, method=method, seed=seed).draws["a"] for seed in (0, 1))
    assert np.array_equal(same, result.draws["a"]) and not np.array_equal(other[:9], same[:9])
    data = result.to_arviz(predictive=True)
    assert data.posterior["mean"].shape == data.posterior_predictive["y"].shape == (4, len(same) // 4, 12)
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    assert float(arviz.rhat(data)["b"]) < 1.01
    assert float(arviz.ess(data, method="mean")["b"]) == pytest.approx(summary.ess[1], rel=0.3)


def test_monte_carlo_errors_match_the_scatter_between_seeds():
    summaries = [flatfit.posterior(LINE, method="importance", ess=200, seed=seed).summary() for seed in range(40)]
    pulls = np.array([(summary.mean - MEAN) / summary.mc_error for summary in summaries])
    assert 0.7 < np.sqrt(np.mean(pulls**2)) < 1.25


def test_computed_bindings_and_predictions_follow_each_draw():
    result = flatfit.posterior(LINE)
    a, b = result.draws["a"], result.draws["b"]
    assert list(result.draws) == ["a", "b", "intercept", "mean", "root"]
    np.testing.assert_allclose(result.draws["root"], -a / b)
    np.testing.assert_allclose(result.derived("many")[:, -1], b)
    assert result.summary(["root", "mean[2]"]).names == ("root", "mean[2]")
    noise = result.predictive()["y"] - result.draws["mean"]
    assert stats.kstest(noise.ravel(), stats.norm(0, 0.4).cdf).pvalue > 1e-3
    for name in ("mean[13]", "y"):
        with pytest.raises(flatfit.InputError, match=name[:1]):
            result.summary(name)


def test_a_point_process_is_predicted_with_its_own_lengths():
    model = flatppl.flatppl("""
rate ~ Gamma(shape = 2.0, rate = 1.0)
events ~ PoissonProcess(weighted(rate, Normal(0.0, 1.0)))
L = likelihoodof(kernelof(record(events = events), rate = rate), record(events = [0.1, -1.0, 0.4, 2.0]))
posterior = bayesupdate(L, lawof(record(rate = rate)))
""")
    lengths = [len(events) for events in flatfit.posterior(model).predictive()["events"]]
    assert (np.mean(lengths), np.var(lengths)) == pytest.approx((3, 4.5), rel=0.1)


def test_every_relabelling_of_a_mixture_is_covered():
    y = np.concatenate([np.random.default_rng(2).normal(at, 1, n) for at, n in ((-8, 20), (0, 30), (9, 40))])
    model = flatppl.flatppl(f"""
mu ~ iid(Normal(0.0, 10.0), 3)
w ~ Dirichlet([2.0, 2.0, 2.0])
y ~ iid(normalize(ksuperpose(m -> Normal(m, 1.0), w, mu)), 90)
L = likelihoodof(kernelof(record(y = y), mu = mu, w = w), record(y = {y.tolist()}))
posterior = bayesupdate(L, lawof(record(mu = mu, w = w)))
""")
    orders = flatfit.posterior(model).draws["mu"].argsort(axis=1)
    found = [(orders == order).all(axis=1).mean() for order in itertools.permutations(range(3))]
    assert found == pytest.approx([1 / 6] * 6, abs=0.035)
    # The components do not overlap, so each labelling is three conjugate problems.
    groups = [stats.multivariate_normal(cov=100 + np.eye(g.size)).logpdf(g) for g in np.split(y, [20, 50])]
    weights = special.gammaln([22, 32, 42]).sum() - special.gammaln(96) + special.gammaln(6)
    evidence = flatfit.evidence(model)
    assert abs(evidence.log_evidence - (sum(groups) + weights + math.log(6))) < evidence.error


def test_hidden_draws_are_sampled_too_and_the_evidence_is_exact():
    counts = np.array([0, 3, 5, 1, 9, 14])
    model = flatppl.flatppl(f"""
tau ~ Exponential(1.0)
u ~ iid(Normal(0.0, tau), 6)
k ~ Binomial.(20, invlogit.(u))
L = likelihoodof(kernelof(record(k = k), tau = tau), record(k = {counts.tolist()}))
posterior = bayesupdate(L, lawof(record(tau = tau)))
""")
    z = np.linspace(-8, 8, 1601)

    def density(tau):
        each = stats.binom.pmf(counts[:, None], 20, special.expit(tau * z)) @ stats.norm.pdf(z) * 0.01
        return math.exp(-tau) * each.prod() * 1e9

    total, first = (integrate.quad(lambda t, n=n: t**n * density(t), 0, 25)[0] for n in (0, 1))
    result = flatfit.posterior(model)
    assert result.method == "nested" and result.draws["u"].shape == (4000, 6)
    assert abs(result.draws["tau"].mean() - first / total) < 4 * result.summary("tau").mc_error[0]
    for evidence in (result.evidence(), flatfit.evidence(model, integrate="laplace")):
        assert abs(evidence.log_evidence - math.log(total / 1e9)) < evidence.error < 0.3


def test_nuts_gives_separate_modes_their_masses():
    def two_peaks(values):
        x = values["x"]
        return jnp.logaddexp(math.log(3) - jnp.sum((x - 6) ** 2) / 2, -jnp.sum((x + 6) ** 2) / 2) - values["s"]

    options = {"start": {"x": np.ones(2), "s": 1.0}, "bounds": {"s": (0, None)}}
    result = flatfit.posterior(two_peaks, method="nuts", ess=1000, **options)
    assert (result.draws["x"][:, 0] > 0).mean() == pytest.approx(0.75, abs=0.02)
    assert result.draws["s"].mean() == pytest.approx(1, abs=0.15)


def test_a_funnel_that_nuts_cannot_enter_is_reported():
    def funnel(values):
        v, x = values["v"], values["x"]
        return -(v**2) / 50 - jnp.sum(x**2) * jnp.exp(-2 * v) / 2 - x.size * v

    with pytest.warns(flatfit.FitWarning):
        result = flatfit.posterior(funnel, start={"v": 0.0, "x": np.ones(4)}, method="nuts", ess=100, search=False)
    assert {problem.kind for problem in result.problems} == {"not_converged"}


def test_differences_agree_with_exact_derivatives():
    setup = prepare(
        flatppl.flatppl("""
a ~ Beta(2.0, 2.0)
m ~ Normal(0.0, 1.0)
y ~ Normal.(scan((s, x, p) -> p.a * s + p.m * x, 0.0, [1.0, 0.5, -1.0, 2.0], record(a = a, m = m)), 0.3)
L = likelihoodof(kernelof(record(y = y), a = a, m = m), record(y = [0.9, 1.0, -0.4, 1.7]))
posterior = bayesupdate(L, lawof(record(a = a, m = m)))
""")
    )
    x = np.array([[0.5, 1.0], [0.3, 0.7]])
    rough = by_differences(setup.objective, setup.box)
    rough.derivatives(x)  # the first call finds the steps
    for found, exact in zip(rough.derivatives(x), setup.objective.derivatives(x), strict=True):
        np.testing.assert_allclose(found, exact, rtol=1e-2, atol=1e-3)


def test_diagnostics_agree_with_arviz():
    rng = np.random.default_rng(0)
    walk = np.zeros((4, 1000))
    for step in range(1, 1000):
        walk[:, step] = 0.8 * walk[:, step - 1] + rng.normal(size=4)
    assert chains.chain_size(walk[..., None])[0] == pytest.approx(arviz.ess(walk, method="mean"), rel=0.05)
    walk[0] = 2 * walk[0] + 0.5
    assert chains.r_hat(walk[..., None])[0] == pytest.approx(arviz.rhat(walk), rel=1e-3)
    for shape in (0.2, 0.9):
        logs = shape * rng.exponential(size=70**2)  # ArviZ rounds the tail of 3 sqrt(n) down, and we round up
        smoothed, k = array_stats.psislw(-logs)  # it takes log likelihoods, whose reciprocals are the weights
        assert Weights(logs).pareto_k == pytest.approx(float(k), abs=1e-6)
        np.testing.assert_allclose(Weights(logs).smoothed, np.exp(smoothed), rtol=1e-5)


@pytest.mark.parametrize("name", ["regression", "hierarchy", "mixture"])
def test_simulation_based_calibration(name):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/calibration.py"))
    study = benchmark["calibrate"](name, replications=16, ess=200)
    assert study.passes and study.failures == 0
