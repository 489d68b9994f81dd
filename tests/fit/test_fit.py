"""`fit`, its arguments and its result, against closed forms."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import flatfit
import flatppl
from flatfit.objective import traced

Y = np.array([2.3, 0.7, 1.9, 3.4, 1.1, 2.8])
NORMAL = """
n = external(posintegers)
seen = external(cartpow(reals, n))
mu ~ Normal(0.0, 2.0)
sigma = elementof(posreals)
y ~ iid(Normal(mu, sigma), n)
L = likelihoodof(kernelof(y, mu, sigma), seen)
"""
LINE = """
x = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]
beta = elementof(cartpow(reals, 2))
y ~ Normal.(beta[1] .+ beta[2] .* x, 0.5)
L = likelihoodof(kernelof(y), [2.3, 0.7, 1.9, 3.4, 1.1, 2.8])
"""
COUNTS = np.array([7, 2, 9, 4])
SHARES = "p = elementof(stdsimplex(4)); y ~ Multinomial(22, p); L = likelihoodof(kernelof(y), [7, 2, 9, 4])"
DROP = stats.chi2.ppf(0.95, 1) / 2


@pytest.fixture(scope="module")
def normal():
    return flatppl.flatppl(NORMAL).set(n=Y.size, seen=Y)


@pytest.mark.parametrize("backend", [None, "numpy", "jax"])
def test_estimates_errors_and_height(normal, backend):
    fit = flatfit.fit(normal, backend=backend)
    assert fit.ok and fit.names == ("mu", "sigma") and fit.target == "L"
    np.testing.assert_allclose([fit.values["mu"], fit.values["sigma"]], [Y.mean(), Y.std()], rtol=1e-9)
    np.testing.assert_allclose([fit.errors["mu"], fit.errors["sigma"]], Y.std() / np.sqrt([6, 12]), rtol=1e-6)
    np.testing.assert_allclose(fit.correlation, np.eye(2), atol=1e-6)
    assert fit.logdensity == pytest.approx(stats.norm.logpdf(Y, Y.mean(), Y.std()).sum(), abs=1e-12)


@pytest.mark.parametrize("source", [LINE, SHARES])
def test_a_start_at_the_maximum(source):
    first = flatfit.fit(flatppl.flatppl(source))
    again = flatfit.fit(flatppl.flatppl(source), start=first.values)
    assert again.ok
    np.testing.assert_allclose(again.covariance, first.covariance, rtol=1e-6)


def test_a_posterior_is_the_default_target_and_has_no_jacobian():
    source = """r ~ Gamma(3.0, 2.0); k ~ Poisson(r)
    L = likelihoodof(kernelof(k, r), 4); post = bayesupdate(L, lawof((r = r)))"""
    fit = flatfit.fit(flatppl.flatppl(source))
    assert fit.target == "post" and fit.values["r"] == pytest.approx(6 / 3)


def test_a_fixed_parameter_has_error_zero(normal):
    fit = flatfit.fit(normal, fixed={"mu": 1.0})
    assert (fit.values["mu"], fit.errors["mu"]) == (1.0, 0.0)
    assert fit.values["sigma"] == pytest.approx(np.sqrt(np.mean((Y - 1) ** 2)))
    assert flatfit.fit(normal, fixed={"mu": 1, "sigma": 2}).logdensity == pytest.approx(
        stats.norm.logpdf(Y, 1, 2).sum()
    )


def test_one_element_can_be_fixed_or_bounded():
    model = flatppl.flatppl(LINE)
    assert flatfit.fit(model, fixed={"beta[2]": 0.0}).values["beta"] == pytest.approx([Y.mean(), 0])
    fit = flatfit.fit(model, bounds={"beta[2]": (0.5, None)})
    assert fit.ok and [(p.kind, p.parameters) for p in fit.problems] == [("at_bound", ("beta[2]",))]
    assert fit.values["beta"][1] == 0.5 and fit.values["beta"][0] == pytest.approx(Y.mean() - 1.25)


def test_a_simplex_has_its_covariance_by_the_delta_method():
    fit, p = flatfit.fit(flatppl.flatppl(SHARES)), COUNTS / 22
    np.testing.assert_allclose(fit.values["p"], p)
    np.testing.assert_allclose(fit.covariance, (np.diag(p) - np.outer(p, p)) / 22, rtol=1e-5)


@pytest.mark.parametrize("element", [2, 4])
def test_an_element_of_a_simplex_can_be_fixed_and_profiled(element):
    model, count = flatppl.flatppl(SHARES), COUNTS[element - 1]
    want = np.where(np.arange(1, 5) == element, 0.3, 0.7 * COUNTS / (22 - count))
    np.testing.assert_allclose(flatfit.fit(model, fixed={f"p[{element}]": 0.3}).values["p"], want, rtol=1e-6)
    interval = flatfit.fit(model).interval(f"p[{element}]")
    heights = stats.binom.logpmf(count, 22, [interval.low, interval.high, count / 22])
    np.testing.assert_allclose(heights[2] - heights[:2], DROP, rtol=1e-5)


def test_ordered_values_meet_where_the_data_disagree():
    fit = flatfit.fit(
        flatppl.flatppl("m = elementof(ordered(3)); L = likelihoodof(functionof(Normal.(m, 1.0)), [1.0, 4.0, 3.0])")
    )
    assert fit.ok and fit.problems[0].kind == "at_bound"
    np.testing.assert_allclose(fit.values["m"], [1, 3.5, 3.5], atol=1e-7)


def test_a_support_that_depends_on_another_parameter():
    source = """
    a ~ Beta(1.0, 2.0)
    b ~ Uniform(interval(0.0, 1.0 - a))
    L = likelihoodof(functionof(Normal.([a, b], 0.1), a, b), [0.7, 0.6])
    posterior = bayesupdate(L, lawof((a = a, b = b)))
    """
    fit = flatfit.fit(flatppl.flatppl(source))
    assert fit.ok and fit.values["a"] == pytest.approx(0.55) and fit.values["b"] == pytest.approx(0.45)


def test_a_fit_through_a_scan():
    source = """
    keep = elementof(unitinterval)
    y ~ Normal.(scan((level, x, r) -> r * level + x, 0.0, [4.0, 0.0, 1.0], keep), 0.3)
    L = likelihoodof(kernelof(y), [4.1, 2.2, 1.9])
    """
    want = optimize.minimize_scalar(lambda r: (4 * r - 2.2) ** 2 + (4 * r * r - 0.9) ** 2, (0.4, 0.6), tol=1e-12).x
    assert flatfit.fit(flatppl.flatppl(source)).values["keep"] == pytest.approx(want)


@pytest.mark.parametrize("backend", [None, "jax"])
def test_a_jax_function(backend):
    def logdensity(p):
        return (
            -jnp.sum(((Y - p["line"][0] - p["line"][1] * np.arange(6)) / 0.5) ** 2) / 2 + 3 * jnp.log(p["r"]) - p["r"]
        )

    fit, model = (
        flatfit.fit(logdensity, start={"line": [0, 0], "r": 1}, bounds={"r": (0, None)}, backend=backend),
        flatfit.fit(flatppl.flatppl(LINE)),
    )
    assert fit.names == ("line[1]", "line[2]", "r") and fit.values["r"] == pytest.approx(3)
    np.testing.assert_allclose(fit.covariance[:2, :2], model.covariance)
    assert jnp.zeros(1).dtype == np.float32  # the global setting is as it was


@pytest.mark.parametrize("backend", [None, "jax"])
def test_a_kink_and_a_wall_of_a_jax_function(backend):
    def logdensity(p):
        return -jnp.sum(abs(Y[:5] - p["m"])) + jnp.where(p["top"] >= 3.4, -6 * jnp.log(p["top"]), -jnp.inf)

    with pytest.warns(flatfit.FitWarning, match="not_smooth"):
        fit = flatfit.fit(logdensity, start={"m": 0.0, "top": 9.0}, backend=backend)
    assert fit.problems[0].parameters == ("m", "top")
    np.testing.assert_allclose([fit.values["m"], fit.values["top"]], [1.9, 3.4], rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_function_is_compiled_once_but_sees_its_data_change(wrap):
    def fitted(data, shift):
        logdensity = wrap(lambda p: -jnp.sum((data + shift - p["m"]) ** 2))
        return flatfit.fit(logdensity, start={"m": 0.0}).values["m"]

    for data, shift in [(Y, 0.1), (2 * Y, 0.1), (Y, 0.1 + 1e-9)]:
        assert fitted(data, shift) == pytest.approx(data.mean() + shift, rel=1e-12)
    misses = traced._compiled.cache_info().misses
    fitted(Y, 0.1)
    assert traced._compiled.cache_info().misses == misses


def test_a_function_in_float32_is_refused():
    with pytest.raises(flatfit.InputError, match="float32"):
        flatfit.fit(lambda p: -(p["a"].astype(jnp.float32) ** 2), start={"a": 1.0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": {"sigm": 1}}, "did you mean `sigma`"),
        ({"start": {"sigma": -1}}, "`sigma` is outside its set"),
        ({"fixed": {"mu": [1, 2]}}, "must be a number"),
        ({"fixed": {"mu": "1"}}, "must be a number"),
        ({"start": {"mu": np.nan}}, "is NaN"),
        ({"bounds": {"mu": 3}}, "must be a pair"),
        ({"bounds": {"sigma": (None, -1)}}, "no room for `sigma`"),
        ({"target": "y"}, "not a measure or a likelihood"),
        ({"target": "M"}, "no public binding named `M`"),
        ({"backend": "cuda"}, "`backend` must be"),
    ],
)
def test_bad_arguments_name_the_cause(normal, arguments, message):
    with pytest.raises(flatfit.InputError, match=message):
        flatfit.fit(normal, **arguments)


def test_several_likelihoods_need_a_target():
    with pytest.raises(flatfit.InputError, match="`L` and `M`"):
        flatfit.fit(flatppl.flatppl(LINE + "M = likelihoodof(kernelof(y), x)"))


def test_a_result_cannot_be_changed():
    fit = flatfit.fit(flatppl.flatppl(LINE))
    for change in (lambda: fit.values.clear(), lambda: fit.values["beta"].fill(0), lambda: setattr(fit, "method", "")):
        with pytest.raises((TypeError, ValueError, AttributeError)):
            change()


def test_profile_and_interval(normal):
    fit, points = flatfit.fit(normal), np.array([3.0, 0.5, 2.0, 1.9])
    profile, spread = fit.profile("mu", points=points), np.sqrt(Y.var() + (Y.mean() - points) ** 2)
    np.testing.assert_allclose(profile.values["sigma"], spread, rtol=1e-7)
    np.testing.assert_allclose(profile.logdensity, fit.logdensity - 6 * np.log(spread / Y.std()), rtol=1e-10)
    interval, half = fit.interval("mu"), Y.std() * np.sqrt(np.expm1(DROP / 3))
    np.testing.assert_allclose([interval.low, interval.high], Y.mean() + half * np.array([-1, 1]), rtol=1e-5)
    assert fit.profile("sigma").points.min() > 0


def test_an_interval_can_be_open():
    source = "k = elementof(posreals); y ~ Normal(1 - exp(-k), 0.2); L = likelihoodof(kernelof(y), 0.8)"
    interval = flatfit.fit(flatppl.flatppl(source)).interval("k")
    assert interval.ok and interval.high == np.inf
    assert interval.low == pytest.approx(-np.log(0.2 + 0.2 * stats.norm.ppf(0.975)), rel=1e-5)


def test_an_interval_that_meets_a_higher_maximum_says_so():
    two = flatppl.flatppl("m = elementof(reals); L = likelihoodof(functionof(Cauchy.(m, [1.0, 0.5])), [-2.0, 2.0])")
    local = flatfit.fit(two, start={"m": -2.0})
    assert local.values["m"] < 0
    with pytest.warns(flatfit.FitWarning, match="higher"):
        interval = local.interval("m")
    assert interval.problems[0].kind == "not_converged"
    assert interval.better_fit.values["m"] == pytest.approx(flatfit.fit(two).values["m"])
    ends = stats.cauchy.logpdf([-2, 2], np.array([[interval.low], [interval.high]]), [1, 0.5]).sum(axis=1)
    np.testing.assert_allclose(interval.better_fit.logdensity - ends, DROP, rtol=1e-5)


def test_a_small_fit_imports_neither_jax_nor_scipy():
    code = (
        f"import sys, flatfit, flatppl; print(flatfit.fit(flatppl.flatppl({SHARES!r})).ok, "
        "'jax' in sys.modules, 'scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True False False\n"


@pytest.mark.parametrize("law", ["pushfwd(x -> 2.0 .* x, w)", "iid(pushfwd(x -> x .+ 1.0, w), 2)"])
def test_a_moved_simplex_is_not_fitted_in_the_box_around_it(law):
    with pytest.raises(flatppl.CompilationError, match="has no coordinates"):
        flatfit.fit(flatppl.flatppl(f"w = Dirichlet([2.0, 3.0, 4.0])\nm = {law}"), "m")
