"""Hierarchies with hundreds of latents, and what NUTS needs for them."""

import numpy as np
import pytest
from scipy import special, stats

import flatfit
import flatppl
from flatfit.arguments import prepare
from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.metric import Metric
from flatfit.bayesian.modes import Mode, separate


def moments(logs, *axes):
    weights = special.softmax(logs)
    return [(weights * axis).sum() for axis in np.meshgrid(*axes, indexing="ij")]


def test_varying_intercepts_and_slopes_meet_their_exact_marginal():
    rng, x = np.random.default_rng(0), np.array([-1.0, -1.0, 1.0, 1.0])
    y = rng.normal(0, 0.3, (300, 1)) + rng.normal(0, 0.2, (300, 1)) * x + rng.normal(0, 0.5, (300, 4))
    model = flatppl.flatppl(f"""
g = {np.repeat(np.arange(1, 301), 4).tolist()}
sa ~ Exponential(1.0)
sb ~ Exponential(1.0)
a ~ iid(Normal(0.0, sa), 300)
b ~ iid(Normal(0.0, sb), 300)
y ~ Normal.(a[g] .+ b[g] .* {np.tile(x, 300).tolist()}, 0.5)
L = likelihoodof(kernelof(record(y = y), sa = sa, sb = sb, a = a, b = b), record(y = {y.ravel().tolist()}))
posterior = bayesupdate(L, lawof(record(sa = sa, sb = sb, a = a, b = b)))
""")
    result, scales = flatfit.posterior(model, ess=500), np.linspace(0, 0.6, 601)
    assert result.method == "nested"
    # The design is orthogonal, so each group's own estimates are independent Normals.
    for name, seen in (("sa", y.mean(axis=1)), ("sb", y @ x / 4)):
        logs = stats.norm.logpdf(seen[:, None], 0, np.hypot(scales, 0.25)).sum(axis=0) - scales
        summary = result.summary(name)
        assert abs(summary.mean[0] - moments(logs, scales)[0]) < 4 * summary.mc_error[0]


def hidden_effects(counts, trials):
    return flatppl.flatppl(f"""
tau ~ Exponential(1.0)
u ~ iid(Normal(0.0, tau), {counts.size})
k ~ Binomial.({trials}, invlogit.(u))
L = likelihoodof(kernelof(record(k = k), tau = tau), record(k = {counts.tolist()}))
posterior = bayesupdate(L, lawof(record(tau = tau)))
""")


def test_hundreds_of_hidden_draws_are_sampled_exactly():
    rng = np.random.default_rng(1)
    counts = rng.binomial(12, special.expit(rng.normal(0, 0.6, 300)))
    tau, z = np.linspace(0.2, 1.2, 201), np.linspace(-8, 8, 161)
    each = stats.binom.pmf(np.arange(13)[:, None, None], 12, special.expit(tau[:, None] * z)) @ stats.norm.pdf(z)
    result = flatfit.posterior(hidden_effects(counts, 12), ess=500)
    summary = result.summary("tau")
    assert result.method == "nested" and result.draws["u"].shape == (1000, 300)
    assert abs(summary.mean[0] - moments(np.log(each[counts]).sum(axis=0) - tau, tau)[0]) < 4 * summary.mc_error[0]


def test_an_approximate_marginal_that_moves_the_posterior_is_reported():
    rng = np.random.default_rng(2)
    model = hidden_effects(rng.binomial(2, special.expit(rng.normal(0, 2, 40))), 2)
    with pytest.warns(flatfit.FitWarning, match="integrated out approximately"):
        assert not flatfit.posterior(model, integrate="laplace").ok
    assert flatfit.posterior(model, integrate="quadrature").ok


@pytest.mark.parametrize("size", [20, 220])
def test_the_metric_finds_a_gaussian_from_scales_that_are_far_off(size):
    rng = np.random.default_rng(3)
    direction = np.full(size, size**-0.5)
    root = np.geomspace(1e-3, 1e3, size)[:, None] * (np.eye(size) - 0.98 * np.outer(direction, direction))
    metric = Metric.of(Mode(np.zeros(size), np.eye(size), 0.0))
    assert isinstance(metric.factor, np.ndarray) == (size == 20)
    for _ in range(4):
        z = rng.standard_normal((600, size))
        metric = metric.refitted(z @ root.T, -z @ np.linalg.inv(root))
    assert np.linalg.cond(metric.inverse @ root) < 2
    np.testing.assert_allclose(metric.factor @ z[0], metric.root @ z[0])


@pytest.mark.parametrize(("place", "count"), [(1.5, 1), (6.0, 2)])
def test_modes_share_their_chains_unless_a_deep_valley_parts_them(place, count):
    model = flatppl.flatppl(f"""
m = elementof(reals)
y ~ Normal(abs(m), 1.0)
L = likelihoodof(kernelof(record(y = y), m = m), record(y = {place}))
""")
    modes = [Mode(np.array([side * place]), np.eye(1), 0.0) for side in (-1, 1)]
    assert len(separate(FreeDensity(prepare(model)), modes)) == count
