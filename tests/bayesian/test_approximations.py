"""`laplace`, `grid` and `evidence`: their coordinates, their arguments, and what they refuse."""

import json
import math
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import flatfit
import flatppl

COIN = flatppl.flatppl("""
p ~ Beta(1.0, 1.0)
heads ~ Binomial(40, p)
L = likelihoodof(kernelof(record(heads = heads), p = p), record(heads = 12))
posterior = bayesupdate(L, lawof(record(p = p)))
""")
COIN_POSTERIOR = stats.beta(13, 29)
PAIR = flatppl.flatppl("""
a ~ Normal(1.0, 2.0)
b ~ Normal(a, 0.5)
pair = lawof(record(a = a, b = b))
""")


def coin_function(values):
    return math.log(special.comb(40, 12)) + 12 * jnp.log(values["p"]) + 28 * jnp.log1p(-values["p"])


coins = pytest.mark.parametrize(
    ("model", "options"), [(COIN, {}), (coin_function, {"start": {"p": 0.5}, "bounds": {"p": (0, 1)}})]
)


def kinds(result):
    return {problem.kind for problem in result.problems}


@coins
def test_the_gaussian_has_the_jacobian_only_in_free_coordinates(model, options):
    plain, free = (flatfit.laplace(model, coordinates=which, **options) for which in ("model", "free"))
    assert (plain.mode["p"], plain.errors["p"]) == pytest.approx((0.3, math.sqrt(0.21 / 40)))
    assert (free.mode["p"], free.errors["p"]) == pytest.approx((13 / 42, math.sqrt(42 / 13 / 29)))
    assert plain.log_evidence == pytest.approx(stats.binom.logpmf(12, 40, 0.3) + math.log(2 * math.pi * 0.21 / 40) / 2)
    x, logit = np.linspace(0.1, 0.9, 5), stats.norm(math.log(13 / 29), free.errors["p"])
    np.testing.assert_allclose(plain.logdensity({"p": x}), stats.norm.logpdf(x, 0.3, plain.errors["p"]))
    np.testing.assert_allclose(free.logdensity({"p": x}), logit.logpdf(special.logit(x)) - np.log(x * (1 - x)))
    assert stats.kstest(special.logit(free.sample(4000, seed=1)["p"]), logit.cdf).pvalue > 1e-3


@coins
def test_a_function_and_a_model_have_the_same_integrals(model, options):
    assert flatfit.evidence(model, **options).log_evidence == pytest.approx(-math.log(41), abs=1e-10)
    grid = flatfit.grid(model, **options)
    np.testing.assert_allclose(grid.density, COIN_POSTERIOR.pdf(grid.axes["p"]), atol=1e-8)
    assert np.trapezoid(grid.density, grid.axes["p"]) == pytest.approx(1, abs=1e-4)
    marginal = grid.marginal("p")
    assert (marginal.mean, marginal.sd) == pytest.approx((COIN_POSTERIOR.mean(), COIN_POSTERIOR.std()))
    for draws in (grid.sample(4000), flatfit.posterior(model, **options).draws):
        assert stats.kstest(draws["p"], COIN_POSTERIOR.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "measure",
    [
        "Dirichlet([30.0, 40.0, 50.0])",
        "LKJCholesky(3, 40.0)",
        "normalize(truncate(Normal(-30.0, 1.0), interval(-inf, 2.0)))",
    ],
)
def test_the_free_covariance_is_in_the_coordinates_of_flatppl(measure):
    import jax

    model = flatppl.flatppl(f"x ~ {measure}\ns ~ Gamma(shape = 90.0, rate = 1.0)\nm = lawof(record(x = x, s = s))")
    result = flatfit.laplace(model, "m")
    with jax.enable_x64(True):
        density = model.logdensity("m", dtype="float64")
        at = density.unconstrain(dict(result.mode))["x"]
        hessian = jax.jit(jax.hessian(lambda x: density({"x": x, "s": math.log(90)})))(at)
    expected = np.linalg.inv(-np.reshape(hessian, (at.size, at.size)))
    np.testing.assert_allclose(result.covariance[:-1, :-1], expected, atol=1e-8)
    assert np.shape(result.errors["x"]) == at.shape


def test_fixed_parameters_and_bounds_are_not_normalised_again():
    held = flatfit.evidence(PAIR, "pair", fixed={"b": 2.0})
    assert held.log_evidence == pytest.approx(stats.norm.logpdf(2, 1, math.sqrt(4.25)), abs=1e-9)
    cut = flatfit.evidence(PAIR, "pair", bounds={"a": (None, 0.0)})
    assert cut.log_evidence == pytest.approx(stats.norm.logcdf(-0.5), abs=1e-7)
    draws = flatfit.posterior(PAIR, "pair", fixed={"b": 2.0}, bounds={"a": (None, 2.0)}).draws
    sd, mean = math.sqrt(1 / 4.25), 8.25 / 4.25
    assert (draws["b"] == 2).all()
    assert stats.kstest(draws["a"], stats.truncnorm(-np.inf, (2 - mean) / sd, mean, sd).cdf).pvalue > 1e-3
    assert flatfit.laplace(PAIR, "pair", fixed={"b": 2.0}).errors == pytest.approx({"a": sd, "b": 0})


def test_a_likelihood_has_a_flat_prior():
    assert flatfit.evidence(COIN, "L").log_evidence == pytest.approx(-math.log(41), abs=1e-10)


IMPROPER = {
    "plateau": ("a = elementof(reals)\ny ~ Bernoulli(invlogit(a))", "a = a", "1", "a"),
    "slow_tail": ("s = elementof(posreals)\ny ~ Normal(0.0, s)", "s = s", "1.5", "s"),
    "ridge": ("a = elementof(reals)\nb = elementof(reals)\ny ~ Normal(a + b, 1.0)", "a = a, b = b", "1.5", "b"),
    "bump": ("a = elementof(reals)\ny ~ Normal(exp(-a^2), 0.3)", "a = a", "1.5", "a"),
}


@pytest.mark.parametrize("name", IMPROPER)
def test_an_improper_posterior_is_a_problem_and_no_number(name):
    head, inputs, observed, culprit = IMPROPER[name]
    model = flatppl.flatppl(f"{head}\nL = likelihoodof(kernelof(record(y = y), {inputs}), record(y = {observed}))")
    for call in (flatfit.evidence, flatfit.laplace):
        with pytest.warns(flatfit.FitWarning):
            result = call(model)
        assert math.isnan(result.log_evidence)
        assert any("improper" in problem.message and culprit in problem.parameters for problem in result.problems)
    for call in (flatfit.grid, flatfit.posterior):
        with pytest.raises(flatfit.FitError, match="improper"):
            call(model)


def test_a_funnel_with_an_improper_neck_is_found():
    model = flatppl.flatppl("""
tau ~ Exponential(1.0)
u ~ iid(Normal(0.0, tau), 4)
y ~ Normal.(u, 1.0)
prior = logweighted(p -> -log(p.tau), lawof(record(tau = tau, u = u)))
L = likelihoodof(kernelof(record(y = y), tau = tau, u = u), record(y = [0.5, -2.0, 3.0, 1.0]))
posterior = bayesupdate(L, prior)
""")
    with pytest.raises(flatfit.FitError, match=r"improper.*`tau`"):
        flatfit.posterior(model)


def test_mass_that_floats_cannot_reach_is_reported():
    with pytest.warns(flatfit.FitWarning, match="64-bit"):
        result = flatfit.evidence(flatppl.flatppl("p ~ Beta(2.0, 0.05)\nm = lawof(record(p = p))"), "m")
    assert abs(result.log_evidence) > 0.05 and abs(result.log_evidence) < result.error


def test_a_grid_takes_the_users_points():
    counted = flatfit.grid(COIN, points=20)
    assert np.ptp(np.diff(counted.axes["p"])) < 1e-12 and counted.density.shape == (20,)
    assert np.trapezoid(counted.density, counted.axes["p"]) == pytest.approx(1)
    assert abs(counted.log_evidence + math.log(41)) <= counted.error < 1e-4
    mixed = flatfit.grid(PAIR, "pair", points={"a": np.linspace(-9, 11, 81)})
    assert mixed.marginal("a").density == pytest.approx(stats.norm.pdf(mixed.axes["a"], 1, 2), abs=1e-5)
    for points in ({"p": np.linspace(0.3, 0.9, 50)}, 4):
        with pytest.warns(flatfit.FitWarning, match="too coarse or too narrow"):
            assert kinds(flatfit.grid(COIN, points=points)) == {"poor_approximation"}


def test_a_large_grid_holds_little_more_than_its_result():
    tracemalloc.start()
    grid = flatfit.grid(PAIR, "pair", points=1500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert abs(grid.log_evidence) < 1e-6 and peak < 3 * grid.density.nbytes


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("grid", {"points": 2}, "`points` must be an integer"),
        ("grid", {"points": 10**5}, "past the limit"),
        ("grid", {"points": {"a": [1.0, 0.0]}}, "rising order"),
        ("grid", {"points": {"c": 5}}, "names `c`"),
        ("grid", {"points": {"a": 5}, "fixed": {"a": 0.0}}, "no axis"),
        ("grid", {"points": [0.0, 1.0]}, "several parameters"),
        ("laplace", {"coordinates": "log"}, "`coordinates` must be one of"),
        ("evidence", {"method": "grid"}, "`method` must be one of"),
        ("evidence", {"fixed": {"a": 0.0, "b": 0.0}}, "every parameter is fixed"),
        ("posterior", {"seed": -1}, "`seed`"),
        ("posterior", {"ess": 3}, "`ess`"),
        ("posterior", {"method": "nested"}, "does not apply"),
    ],
)
def test_bad_arguments_are_named(call, options, message):
    with pytest.raises(flatfit.InputError, match=message):
        getattr(flatfit, call)(PAIR, "pair", **options)


def test_too_many_parameters_are_refused():
    model = flatppl.flatppl("x ~ iid(Normal(0.0, 1.0), 5)\nm = lawof(record(x = x))")
    with pytest.raises(flatfit.InputError, match="at most 4 parameters, not 5"):
        flatfit.grid(model, "m")
    with pytest.raises(flatfit.InputError, match="at most 3 parameters"):
        flatfit.evidence(model, "m", method="quadrature")


@pytest.mark.parametrize("call", ["laplace", "grid", "evidence", "posterior"])
def test_results_print_and_save(call):
    result = getattr(flatfit, call)(COIN)
    saved = json.loads(result.to_json())
    assert saved["ok"] and "posterior" in repr(result) and "<table>" in result._repr_html_()
    assert result.to_frame().height == 1
    if call != "posterior":
        assert flatfit.load_result(result.to_json()).log_evidence == result.log_evidence
