"""Tests and limits against closed forms, SciPy and pyhf."""

import json

import numpy as np
import pyhf
import pytest
from physics_models import PEAK, SAMPLE, counting, gaussian, imported, patch_set, workspace
from scipy import integrate, optimize, stats

import flatfit
import flatppl
from flatfit.arguments import prepare
from flatfit.frequentist import asymptotics
from flatfit.frequentist.nearby import Neighbourhood

SIGMA, SHIFTS = 0.5, np.arange(-2, 3)
sf = stats.norm.sf


def gaussian_cls(x, value):
    return sf((value - min(x, value)) / SIGMA) / sf(-min(x, value) / SIGMA)


@pytest.mark.parametrize("statistic", ["qtilde", "q"])
@pytest.mark.parametrize("x", [-1.4, -0.2, 0.3, 1.7])
def test_cls_of_a_gaussian(x, statistic):
    test = flatfit.hypotest(gaussian(x), poi="mu", statistic=statistic)
    assert test.ok and test.statistic == statistic
    assert test.cls == pytest.approx(gaussian_cls(x, 1.0), rel=1e-6)
    np.testing.assert_allclose(test.expected, sf(2 - SHIFTS) / sf(-SHIFTS), rtol=1e-6)


@pytest.mark.parametrize("mu", ["nonnegreals", "posreals"])
def test_q_on_a_bounded_parameter_is_q_tilde(mu):
    test = flatfit.hypotest(gaussian(-0.6, mu), poi="mu", statistic="q")
    assert test.statistic == "qtilde" and test.cls == pytest.approx(gaussian_cls(-0.6, 1.0), rel=1e-6)


@pytest.mark.parametrize("x", [-0.4, 1.3, 20.0])
def test_significance_of_a_gaussian(x):
    found = flatfit.significance(gaussian(x), poi="mu", value=1.5)
    assert (found.observed, found.expected) == pytest.approx((max(x, 0) / SIGMA, 3.0), rel=1e-6)
    assert found.p_value == pytest.approx(sf(max(x, 0) / SIGMA), rel=1e-5)


@pytest.mark.parametrize(("x", "mu"), [(1.8, "reals"), (-0.5, "reals"), (-0.5, "nonnegreals"), (2.4, "nonnegreals")])
def test_two_sided_test(x, mu):
    def t(x):
        return ((x - 1) ** 2 - np.minimum(x, 0) ** 2 * (mu != "reals")) / SIGMA**2

    estimates = 1 + SIGMA * stats.norm.ppf((np.arange(2_000_000) + 0.5) / 2_000_000)
    test = flatfit.hypotest(gaussian(x, mu), poi="mu", statistic="t")
    assert test.p_value == pytest.approx(np.mean(t(estimates) >= t(x)), rel=1e-3)


@pytest.mark.parametrize("z", [-3, 0, 8, 29.9, 30.1, 200])
def test_far_tails(z):
    assert asymptotics.log_tail(z) == pytest.approx(stats.norm.logsf(z), rel=1e-12)


@pytest.mark.parametrize(("x", "level"), [(-2.0, 0.95), (0.2, 0.9), (40.0, 0.99)])
def test_limit_of_a_gaussian(x, level):
    def limit(x):
        return optimize.brentq(lambda value: gaussian_cls(x, value) - (1 - level), 1e-6, 100)

    found = flatfit.upper_limit(gaussian(x), poi="mu", level=level)
    np.testing.assert_allclose([found.observed, *found.expected], [*map(limit, [x, *SHIFTS * SIGMA])], rtol=2e-4)
    values, cls = found.curve(8)
    np.testing.assert_allclose(cls[:, 0], [gaussian_cls(x, value) for value in values], rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("signal", [1e-6, 1e7])
def test_limit_needs_no_bracket(signal):
    data = {"n_seen": 48, "b_seen": 50.0}
    limits = [flatfit.upper_limit(counting(s), poi="mu", data=data) for s in (1.0, signal)]
    np.testing.assert_allclose(limits[1].expected * signal, limits[0].expected, rtol=1e-3)
    assert limits[1].observed * signal == pytest.approx(limits[0].observed, rel=1e-3)


@pytest.mark.parametrize("values", ["nonnegreals", "posreals"])
def test_without_any_background(values):
    def counted(n):
        return flatppl.flatppl(f"mu = elementof({values})\nL = likelihoodof(functionof(Poisson(mu)), {n})")

    assert flatfit.upper_limit(counted(0)).observed == pytest.approx(stats.chi2.ppf(0.95, 1) / 2, rel=1e-4)
    assert flatfit.significance(counted(3)).observed == np.inf
    with pytest.raises(flatfit.FitError, match="finds the data impossible"):
        flatfit.upper_limit(counted(3))


def test_a_value_at_which_the_model_is_invalid():
    module = flatppl.flatppl("mu = elementof(reals)\nL = likelihoodof(functionof(Poisson(5 - mu)), 3)")
    with pytest.warns(flatfit.FitWarning, match="no finite density at `mu` = 6"):
        assert np.isnan(flatfit.hypotest(module, value=6.0).cls)


def test_limit_past_the_range():
    found = flatfit.upper_limit(gaussian(0.8, "interval(0, 1.2)"), poi="mu")
    assert found.observed == found.expected[4] == np.inf and found.expected[2] == pytest.approx(0.98, abs=1e-3)
    assert [problem.kind for problem in found.problems] == ["at_bound"]


def test_limit_passes_the_bound_of_a_file():
    weak, usual = (flatfit.upper_limit(imported(scale)) for scale in (0.01, 1.0))
    assert weak.observed == pytest.approx(100 * usual.observed, rel=1e-3)


@pytest.fixture(scope="module")
def in_pyhf():
    pyhf.set_backend("numpy", pyhf.optimize.scipy_optimizer(tolerance=1e-12))

    def test(value, statistic="qtilde", scale=1.0):
        space = pyhf.Workspace(workspace(scale))
        model = space.model()
        return pyhf.infer.hypotest(value, space.data(model), model, test_stat=statistic, return_expected_set=True)

    yield test
    pyhf.set_backend("numpy", "scipy")


def test_against_pyhf(in_pyhf):
    test, (cls, expected) = flatfit.hypotest(imported(), value=2.0), in_pyhf(2.0)
    np.testing.assert_allclose([test.cls, *test.expected], [cls, *expected], rtol=2e-3)
    found, (p, expected) = flatfit.significance(imported()), in_pyhf(0.0, "q0")
    np.testing.assert_allclose([found.p_value, found.test.expected[2]], [p, expected[2]], rtol=2e-3)
    assert in_pyhf(flatfit.upper_limit(imported()).observed)[0] == pytest.approx(0.05, rel=3e-3)


def test_scan_against_pyhf(in_pyhf):
    scales = {(1, 1): 0.5, (2, 1): 3.0}
    found = flatfit.scan(*patch_set(scales))
    assert list(found) == ["m_1_1", "m_2_1"] and found.points["m_2_1"] == (2, 1)
    for test, scale in zip(found.values(), scales.values(), strict=True):
        cls, expected = in_pyhf(1.0, scale=scale)
        np.testing.assert_allclose([test.cls, *test.expected], [cls, *expected], rtol=5e-3)
    assert json.loads(found.to_json())["tests"]["m_1_1"]["cls"] == found["m_1_1"].cls


def test_scan_with_packed_and_with_named_parameters():
    patches = patch_set({(1, 1): 0.5, (2, 1): 3.0})
    packed, named = flatfit.scan(*patches), flatfit.scan(*patches, poi="mu", start={"norm": 1.1})
    for name, test in packed.items():
        assert test.poi == named[name].poi == "mu"
        np.testing.assert_allclose([test.cls, *test.expected], [named[name].cls, *named[name].expected], rtol=1e-3)


def test_a_patch_with_a_problem_does_not_end_the_scan():
    with pytest.warns(flatfit.FitWarning, match="patch m_2_1: the data do not determine `mu`"):
        found = flatfit.scan(*patch_set({(1, 1): 1.0, (2, 1): 0.0}))
    assert found["m_1_1"].ok and not found.ok and found["m_2_1"].problems[0].parameters == ("mu",)


def test_asimov_data_keep_a_fitted_spread():
    """The mean data would have no spread. The mean log density gives n log(1 + (value / rms)^2)."""
    seen = np.random.default_rng(0).normal(0.1, 2.0, 50)
    test = flatfit.hypotest(flatppl.flatppl(SAMPLE.format(n=50)), data={"seen": seen}, poi="mu")
    assert test.ok and "simulated" in test.method
    assert test.separation**2 == pytest.approx(50 * np.log1p(1 / np.mean(seen**2)), rel=0.01)


def test_unbinned_asimov_data():
    events = np.random.default_rng(1).uniform(0, 10, 300)
    test = flatfit.hypotest(flatppl.flatppl(PEAK), data={"events": events}, poi="s", value=25.0)

    def drop(b):
        def integrand(x):
            rate = 25 * stats.norm.pdf(x, 5, 0.7) + b / 10
            return rate - 30 - 30 * np.log(rate / 30)

        return 2 * integrate.quad(integrand, 0, 10)[0]

    assert test.ok and test.separation**2 == pytest.approx(optimize.minimize_scalar(drop, (280, 300)).fun, rel=0.01)


def test_a_place_that_only_the_signal_has_is_reported():
    source = PEAK.replace("5.0, 0.7", "m, 0.7").replace("s = s,", "s = s, m = m,")
    module = flatppl.flatppl("m = elementof(interval(2.0, 8.0))" + source)
    events = np.concatenate([np.linspace(0, 10, 40), np.linspace(4, 5, 15)])
    with pytest.warns(flatfit.FitWarning, match="asymptotic formulas do not hold"):
        found = flatfit.significance(module, data={"events": events}, poi="s", value=10.0)
    assert not found.ok and found.problems[0].parameters == ("m",)
    options = {"data": {"events": events[:43]}, "poi": "s", "value": 10.0, "toys": 12}
    anywhere, here = flatfit.significance(module, **options), flatfit.significance(module, fixed={"m": 4.0}, **options)
    assert anywhere.ok and np.mean(anywhere.test.background_toys) > np.mean(here.test.background_toys)


def test_a_higher_conditional_fit_replaces_the_free_one():
    module = flatppl.flatppl("""
mu = elementof(reals)
L = likelihoodof(functionof(superpose(weighted(0.9, Normal(mu, 0.3)), weighted(0.1, Normal(mu - 3, 0.3)))), 1.0)
""")
    test = flatfit.hypotest(module, start={"mu": 4.0}, value=1.2, statistic="t")
    assert test.best == pytest.approx(1.0, abs=1e-4) and test.observed == pytest.approx((0.2 / 0.3) ** 2, rel=1e-4)


@pytest.mark.parametrize(
    ("pull", "bend", "skew", "seen"), [(4, 0.16, 0.05, 0.01), (4, 0.14, 0.1, 0.0), (2, 0.5, 0.1, 0.0)]
)
def test_a_conditional_fit_leaves_a_saddle_or_a_lower_maximum(pull, bend, skew, seen):
    module = flatppl.flatppl(f"""
mu = elementof(reals)
a = elementof(reals)
shift = ({bend} - {skew} * a) * a^2 / (1 + 0.1 * a^4)
L = likelihoodof(functionof(Normal.([{pull} * mu - shift, a], 1.0)), [0.0, {seen}])
""")
    a = np.linspace(-3, 3, 60_001)
    least = np.min((pull - (bend - skew * a) * a**2 / (1 + 0.1 * a**4)) ** 2 + (a - seen) ** 2)
    test = flatfit.hypotest(module, poi="mu", start={"mu": 0.0, "a": 0.0}, statistic="t")
    assert test.observed == pytest.approx(least, abs=1e-3)


def test_toys_agree_with_the_formulas_at_high_counts():
    options = {"data": {"n_seen": 2030, "b_seen": 2000.0}, "poi": "mu"}
    module, count = counting(100.0, 30.0), 4000
    exact, toys = flatfit.hypotest(module, **options), flatfit.hypotest(module, **options, toys=count)
    for name in ("clsb", "clb"):
        p = getattr(exact, name)
        assert getattr(toys, name) == pytest.approx(p, abs=3.5 * np.sqrt(p * (1 - p) / count))
    assert toys.ok and toys.cls == pytest.approx(exact.cls, rel=0.15)
    # At +2 sigma the estimate passes the tested value. The statistic is then 0, and the formula only a convention.
    np.testing.assert_allclose(toys.expected[2:4], exact.expected[2:4], rtol=0.15)
    found = [flatfit.significance(module, **options, toys=toys) for toys in (None, count)]
    assert (found[1].observed, found[1].expected) == pytest.approx((found[0].observed, found[0].expected), abs=0.12)


def test_toys_give_the_poisson_tail_at_low_counts():
    options = {"data": {"n_seen": 1, "b_seen": 2.0}, "fixed": {"b": 2.0}, "poi": "mu", "toys": 4000}
    test = flatfit.hypotest(counting(1.0), value=2.0, **options)
    assert (test.clsb, test.clb) == pytest.approx(tuple(stats.poisson.cdf(1, [4, 2])), abs=0.02)


def test_limit_by_toys():
    found = flatfit.upper_limit(gaussian(0.3), poi="mu", toys=2000)
    exact = flatfit.upper_limit(gaussian(0.3), poi="mu")
    assert found.observed == pytest.approx(exact.observed, rel=0.06)
    np.testing.assert_allclose(found.expected[1:], exact.expected[1:], rtol=0.1)


def test_too_few_toys_are_reported():
    with pytest.warns(flatfit.FitWarning, match="none of 50 toys"):
        assert not flatfit.hypotest(gaussian(-1.0), poi="mu", value=2.0, toys=50).ok


def test_gradient_steps_agree_with_newton():
    setup = prepare(imported())
    top = setup.maximize().end
    held = np.tile(np.arange(top.x.size), 2)
    values = top.x[0, held] * np.repeat([1.3, 0.6], top.x.size)
    fast, plain = (Neighbourhood(setup.objective, setup.box, top) for _ in range(2))
    vars(plain)["covariance"] = None
    fast, plain = fast.at(held, values), plain.at(held, values)
    np.testing.assert_allclose(fast.value, plain.value, atol=1e-5)
    np.testing.assert_allclose(fast.x, plain.x, atol=2e-3)


def test_a_function_has_a_significance_but_no_asimov_data():
    options = {"start": {"mu": 0.0}}
    found = flatfit.significance(lambda p: -2 * (p["mu"] - 1.5) ** 2, **options)
    assert found.observed == pytest.approx(3.0) and np.isnan(found.expected)
    with pytest.raises(flatfit.InputError, match="needs a FlatPPL model"):
        flatfit.hypotest(lambda p: -2 * (p["mu"] - 1.5) ** 2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"poi": None}, "name the parameter of interest"),
        ({"poi": "nu"}, "`poi` names `nu`"),
        ({"fixed": {"mu": 1.0}}, "is fixed"),
        ({"value": 0.0}, "must be above"),
        ({"value": float("nan")}, "cannot be nan"),
        ({"value": 3.0, "bounds": {"mu": (0, 2)}}, "cannot be 3"),
        ({"bounds": {"mu": (0.5, 2)}}, "another `null`"),
        ({"statistic": "qmu"}, "must be one of"),
        ({"toys": 0}, "`toys` must be an integer"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(flatfit.InputError, match=message):
        flatfit.hypotest(gaussian(0.3), **{"poi": "mu", **options})
