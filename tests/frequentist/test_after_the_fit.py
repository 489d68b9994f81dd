"""Impacts, contours, derived values and goodness of fit."""

import numpy as np
import pytest
from physics_models import LINE, SAMPLE, counting, gaussian, imported, line_data
from scipy import optimize, stats

import flatfit
import flatppl


@pytest.fixture(scope="module")
def line():
    data = line_data()
    design = np.stack([np.ones(12), data["x"]], 1)
    covariance = 0.25 * np.linalg.inv(design.T @ design)
    return flatfit.fit(flatppl.flatppl(LINE), data=data), np.linalg.lstsq(design, data["seen"])[0], covariance


def test_impacts_of_a_written_constraint():
    fit = flatfit.fit(gaussian(1.0), fixed={"mu": 0.5})
    assert fit.pulls()["b"] == pytest.approx((0.5 * 0.36 / 0.3, 0.8))
    assert dict(flatfit.fit(gaussian(1.0)).impacts("mu")) == {"b": pytest.approx((-0.3, 0.3, -0.3, 0.3))}


def test_impacts_are_refits():
    module = imported()
    fit = flatfit.fit(module)
    impacts, flat = fit.impacts(), dict(zip(fit.names, np.hstack(list(fit.values.values())), strict=True))
    assert set(impacts) == set(fit.names) - {"mu"} and impacts["norm"][:2] == (0, 0)
    for label, width in (("shape", 1.0), ("few[2]", 0.25), ("stat[3]", 0.1)):
        error = np.sqrt(fit.covariance.diagonal()[fit.names.index(label)])
        refits = [flatfit.fit(module, fixed={label: flat[label] + step}) for step in (width, -width, error, -error)]
        np.testing.assert_allclose(impacts[label], [refit.values["mu"] - flat["mu"] for refit in refits], atol=5e-4)


def test_an_impact_can_lift_the_parameter_off_its_bound():
    impacts = flatfit.fit(gaussian(-0.1, "nonnegreals")).impacts("mu")
    assert impacts["b"][:2] == pytest.approx((0.0, 0.3 - 0.1 + 0.036), abs=1e-4)


def test_contour_of_a_linear_model_is_an_ellipse(line):
    fit, best, covariance = line
    offsets = fit.contour("a", "b", level=0.9).points - best
    np.testing.assert_allclose(
        np.vecdot(offsets @ np.linalg.inv(covariance), offsets), stats.chi2.ppf(0.9, 2), rtol=1e-6
    )


def test_contour_profiles_the_rest_and_stops_at_a_bound():
    module = imported()
    fit = flatfit.fit(module)
    found = fit.contour("mu", "shape", points=12)
    assert [problem.kind for problem in found.problems] == ["at_bound"]
    for mu, shape in found.points:
        drop = 2 * (fit.logdensity - flatfit.fit(module, fixed={"mu": mu, "shape": shape}).logdensity)
        assert drop == pytest.approx(5.9915, abs=2e-3) if mu > 1e-12 else drop < 5.9915


def test_derived_values(line):
    fit, (a, b), covariance = line
    slopes = np.array([-1 / b, a / b**2])
    root = fit.derived("root")
    assert (root.value, root.error) == pytest.approx((-a / b, np.sqrt(slopes @ covariance @ slopes)), rel=1e-6)
    both, turn = fit.derived("both"), np.array([[1, 1], [1, -1]])
    assert both.value == pytest.approx({"sum": a + b, "difference": a - b})
    np.testing.assert_allclose(both.covariance, turn @ covariance @ turn.T, rtol=1e-6)


def test_prediction_for_new_data(line):
    fit, best, covariance = line
    design = np.array([[1, 5.0], [1, 7.0], [1, -2.0]])
    found = fit.derived("mean", data={"x": design[:, 1]})
    np.testing.assert_allclose(found.value, design @ best)
    np.testing.assert_allclose(found.error, np.sqrt(np.vecdot(design @ covariance, design)), rtol=1e-6)


def test_prediction_keeps_the_groups_and_their_labels():
    module = flatppl.flatppl("""
n = external(posintegers)
k = external(posintegers)
group = external(cartpow(posintegers, n))
seen = external(cartpow(reals, n))
level = elementof(cartpow(reals, k))
mean = level[group]
L = likelihoodof(functionof(Normal.(mean, 1.0), height = level), seen)
""")
    fit = flatfit.fit(module, data={"group": ["a", "b", "c", "b"], "seen": [1.0, 2.0, 7.0, 4.0]})
    found = fit.derived("mean", data={"group": ["b", "a"]})
    np.testing.assert_allclose([found.value, found.error], [[3, 1], [0.5**0.5, 1]])


@pytest.mark.parametrize(
    ("name", "message"), [("rot", "no binding named `rot`"), ("L", "only numbers"), ("y", "draw `y`")]
)
def test_what_cannot_be_derived(line, name, message):
    with pytest.raises((flatfit.InputError, flatppl.CompilationError), match=message):
        line[0].derived(name)


def test_goodness_of_a_line_is_its_chi_square(line):
    fit, (a, b), _ = line
    data = line_data()
    chi2 = np.sum(((data["seen"] - a - b * data["x"]) / 0.5) ** 2)
    found = fit.goodness_of_fit()
    assert (found.deviance, found.degrees_of_freedom, found.p_value) == pytest.approx(
        (chi2, 10, stats.chi2.sf(chi2, 10))
    )
    assert stats.kstest(fit.goodness_of_fit(toys=1000).toys, stats.chi2(10).cdf).pvalue > 0.01


def test_goodness_of_counts():
    def deviance(b):
        return 2 * (stats.poisson.logpmf(60, 60) - stats.poisson.logpmf(60, b)) + ((b - 50) / 4) ** 2

    found = flatfit.fit(counting(), data={"n_seen": 60, "b_seen": 50.0}, fixed={"mu": 0.0}).goodness_of_fit()
    assert found.degrees_of_freedom == 1
    assert found.deviance == pytest.approx(optimize.minimize_scalar(deviance, (50, 55)).fun)
    assert flatfit.fit(imported(), fixed={"theory": 0.0}).goodness_of_fit().degrees_of_freedom == 5 - 2


def test_goodness_says_when_it_does_not_apply():
    with pytest.raises(flatfit.InputError, match="spread of `y` is fitted"):
        flatfit.fit(flatppl.flatppl(SAMPLE.format(n=3)), data={"seen": [1.0, 2, 4]}).goodness_of_fit()
    with pytest.warns(flatfit.FitWarning, match="fewer than 3 counts"):
        flatfit.fit(counting(1.0, 0.1), data={"n_seen": 1, "b_seen": 1.2}, fixed={"mu": 0.0}).goodness_of_fit()
