"""Models on which fitting tools go wrong. Each must give the right answer or the right diagnosis, unaided."""

import itertools
import warnings

import mpmath
import numpy as np
import pytest
from scipy import optimize, stats

import flatfit
import flatppl


def model(parameters, law, observed, **data):
    """A likelihood of `y ~ law`. `parameters` gives the set of each, and `data` are further vectors."""
    lines = [f"{name} = elementof({values})" for name, values in parameters.items()]
    lines += [f"{name} = {np.asarray(values).tolist()}" for name, values in {**data, "seen": observed}.items()]
    lines += [f"n = {len(observed)}", f"y ~ {law}", "L = likelihoodof(kernelof(y), seen)"]
    return flatppl.flatppl("\n".join(lines))


def fitted(*args, start=None, **data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", flatfit.FitWarning)
        return flatfit.fit(model(*args, **data), start=start)


def verdict(fit):
    return {problem.kind: set(problem.parameters) for problem in fit.problems}


def best(loss, start):
    """A derivative-free oracle."""
    for _ in range(3):
        start = optimize.minimize(loss, start, method="Nelder-Mead", options={"xatol": 1e-11, "fatol": 1e-13}).x
    return start


def values(fit):
    return np.hstack(list(fit.values.values()))


# Regular maxima that are hard to reach

WEIBULL = {"shape": "posreals", "scale": "posreals", "shift": "reals"}


def test_three_parameter_weibull_with_a_regular_maximum():
    y = 250 + 40 * np.random.default_rng(1).weibull(3.0, 200)
    fit = fitted(WEIBULL, "iid(locscale(Weibull(shape, scale), shift, 1.0), n)", y)
    want = best(lambda p: -stats.weibull_min.logpdf(y, p[0], p[2], p[1]).sum(), [3, 40, 249])
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), want, rtol=1e-5)


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_polynomial_in_calendar_years_is_ill_conditioned_but_identified(degree):
    x = np.arange(1980.0, 2026.0, 1.5)
    y = 50 + 0.02 * (x - 1990) ** 2 + np.random.default_rng(2).normal(size=x.size)
    names = [f"c{k}" for k in range(degree + 1)]
    curve = " .+ ".join(f"{name} .* x .^ {k}" for k, name in enumerate(names))
    fit = fitted(dict.fromkeys(names, "reals"), f"Normal.({curve}, 1.0)", y, x=x)
    with mpmath.workdps(80):
        design = mpmath.matrix([[mpmath.mpf(t) ** k for k in range(degree + 1)] for t in x])
        covariance = (design.T * design) ** -1
        want = np.array((covariance * design.T * mpmath.matrix(y)).T.tolist()[0], float)
        errors = np.array([mpmath.sqrt(covariance[k, k]) for k in range(degree + 1)], float)
    assert verdict(fit) == {}
    np.testing.assert_allclose(list(fit.errors.values()), errors, rtol=1e-4)
    assert (abs(values(fit) - want) < 1e-3 * errors).all()


@pytest.mark.parametrize("unit", [1e-15, 1e-6, 1e12])
def test_gamma_in_any_unit(unit):
    y = unit * np.random.default_rng(3).gamma(40.0, 1.0, 50)
    fit = fitted({"shape": "posreals", "rate": "posreals"}, "iid(Gamma(shape, rate), n)", y)
    shape = stats.gamma.fit(y / unit, floc=0)[0]
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), [shape, shape / y.mean()], rtol=1e-6)


def test_a_narrow_peak_far_from_the_origin():
    x = 5.0e4 + np.arange(60.0)
    y = 3 + 30 * np.exp(-0.5 * ((x - 50041.3) / 1.7) ** 2) + np.random.default_rng(4).normal(size=60)
    parameters = {"floor_": "reals", "height": "reals", "centre": "reals", "width": "posreals"}
    fit = fitted(parameters, "Normal.(floor_ .+ height .* exp.(-0.5 .* ((x .- centre) ./ width) .^ 2), 1.0)", y, x=x)
    want = best(lambda p: np.sum((y - p[0] - p[1] * np.exp(-0.5 * ((x - p[2]) / p[3]) ** 2)) ** 2), [3, 30, 50041, 2])
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), want, rtol=1e-6)


def test_the_highest_of_several_maxima_of_a_cauchy_location():
    y = np.array([-40.0, -0.3, 0.4, 21.0, 55.1, 55.3, 54.8])
    fit = fitted({"mu": "reals"}, "iid(Cauchy(mu, 0.5), n)", y)
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), best(lambda p: -stats.cauchy.logpdf(y, p, 0.5).sum(), [55.0]))


def test_a_frequency_among_many_local_maxima():
    x = np.sort(np.random.default_rng(5).uniform(0, 20, 40))
    y = 2 * np.sin(3.7 * x) + 0.3 * np.random.default_rng(6).normal(size=40)
    fit = fitted({"a": "posreals", "w": "interval(0.1, 6.0)"}, "Normal.(a .* sin.(w .* x), 0.3)", y, x=x)
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), best(lambda p: np.sum((y - p[0] * np.sin(p[1] * x)) ** 2), [2, 3.7]))


def test_growth_that_overflows_at_the_default_start():
    x = np.arange(0.0, 3000.0, 200.0)
    y = np.random.default_rng(7).poisson(4 * np.exp(x / 700))
    fit = fitted({"a": "posreals", "k": "posreals"}, "Poisson.(a .* exp.(k .* x))", y, x=x)
    want = best(lambda p: -stats.poisson.logpmf(y, p[0] * np.exp(p[1] * x / 700)).sum(), [4, 1]) * [1, 1 / 700]
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), want, rtol=1e-6)


def test_a_start_on_a_saddle():
    x, y = [1.0, 2.0, 3.0], [2.1, 3.9, 6.2]
    fit = fitted({"a": "reals"}, "Normal.(a^2 .* x, 0.5)", y, x=x, start={"a": 0.0})
    assert abs(fit.values["a"]) == pytest.approx(np.sqrt(np.dot(x, y) / np.dot(x, x)))


def test_a_start_on_a_plateau():
    x = np.arange(1.0, 9.0)
    y = 10 * np.exp(-x / 3) + 0.05 * np.random.default_rng(8).normal(size=8)
    fit = fitted({"a": "reals", "k": "reals"}, "Normal.(a .* exp.(-k .* x), 0.05)", y, x=x, start={"a": 1, "k": 900})
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), best(lambda p: np.sum((y - p[0] * np.exp(-p[1] * x)) ** 2), [10, 0.3]))


def test_counts_of_a_billion():
    y = np.random.default_rng(9).poisson(3e9 * np.array([1.0, 2.0, 3.0]))
    fit = fitted({"r": "posreals"}, "Poisson.(r .* x)", y, x=[1.0, 2.0, 3.0])
    assert verdict(fit) == {}
    np.testing.assert_allclose([fit.values["r"], fit.errors["r"]], [y.sum() / 6, np.sqrt(y.sum()) / 6], rtol=1e-9)


# Maxima on an edge


def test_no_successes():
    fit = fitted({"p": "unitinterval"}, "iid(Binomial(20, p), n)", [0, 0, 0])
    assert fit.ok and verdict(fit) == {"at_bound": {"p"}} and fit.values["p"] == 0
    assert fit.interval("p").high == pytest.approx(1 - np.exp(-stats.chi2.ppf(0.95, 1) / 120), rel=1e-6)


def test_a_variance_at_the_open_end_of_its_set():
    fit = fitted({"mu": "reals", "v": "posreals"}, "iid(Normal(mu, sqrt(1 + v)), n)", [0.3, -0.2, 0.4, 0.1])
    assert verdict(fit) == {"at_bound": {"v"}} and fit.values["v"] == 0
    assert fit.values["mu"] == pytest.approx(0.15)


def test_an_empty_category():
    fit = fitted({"p": "stdsimplex(4)"}, "Multinomial(20, p)", [7, 0, 9, 4])
    assert fit.ok and "p[2]" in verdict(fit)["at_bound"]
    np.testing.assert_allclose(fit.values["p"], [0.35, 0, 0.45, 0.2], atol=1e-9)
    assert fit.errors["p"][0] == pytest.approx(np.sqrt(0.35 * 0.65 / 20))


def test_a_signal_that_is_absent_leaves_its_position_undetermined():
    x = np.arange(10.0)
    parameters = {"height": "nonnegreals", "centre": "interval(2.0, 7.0)"}
    fit = fitted(parameters, "Normal.(height .* exp.(-(x .- centre) .^ 2), 1.0)", -1 - 0.1 * x, x=x)
    assert verdict(fit) == {"at_bound": {"height"}, "not_identified": {"centre"}}
    assert np.isnan(fit.values["centre"])


# No maximum


def test_three_parameter_weibull_with_a_pole():
    y = 10 + np.random.default_rng(1).weibull(0.6, 40)
    fit = fitted(WEIBULL, "iid(locscale(Weibull(shape, scale), shift, 1.0), n)", y)
    assert "shift" in verdict(fit)["unbounded"]


def test_negative_binomial_at_its_poisson_limit():
    y = [4, 5, 3, 4, 6, 5, 4, 5, 4, 3]
    fit = fitted({"mu": "posreals", "psi": "posreals"}, "iid(NegativeBinomial2(mu, psi), n)", y)
    assert verdict(fit) == {"unbounded": {"psi"}} and fit.values["psi"] == np.inf
    np.testing.assert_allclose([fit.values["mu"], fit.errors["mu"]], [4.3, np.sqrt(0.43)], rtol=1e-5)
    assert fit.logdensity == pytest.approx(stats.poisson.logpmf(y, 4.3).sum(), abs=1e-6)


def test_student_t_at_its_normal_limit():
    parameters = {"nu": "posreals", "m": "reals", "s": "posreals"}
    fit = fitted(parameters, "iid(locscale(StudentT(nu), m, s), n)", np.linspace(-1, 2, 15))
    assert verdict(fit) == {"unbounded": {"nu"}} and fit.values["m"] == pytest.approx(0.5)


MIXTURE = {"w": "unitinterval", "m1": "reals", "s1": "posreals", "m2": "reals", "s2": "posreals"}
MIXED = "iid(superpose(weighted(w, Normal(m1, s1)), weighted(1 - w, Normal(m2, s2))), n)"


@pytest.mark.parametrize("start", [None, {"w": 0.9, "m1": 0, "s1": 1, "m2": 9.1, "s2": 1}])
def test_a_mixture_whose_component_collapses(start):
    fit = fitted(MIXTURE, MIXED, [*np.random.default_rng(10).normal(size=25), 9.0], start=start)
    assert verdict(fit)["unbounded"] & {"s1", "s2"} and fit.logdensity == np.inf


def test_identical_observations():
    fit = fitted({"mu": "reals", "sigma": "posreals"}, "iid(Normal(mu, sigma), n)", [2.5, 2.5, 2.5])
    assert verdict(fit) == {"unbounded": {"sigma"}}


def test_a_line_through_two_points():
    parameters = {"a": "reals", "b": "reals", "sigma": "posreals"}
    assert "sigma" in verdict(fitted(parameters, "Normal.(a .+ b .* x, sigma)", [0.7, 2.3], x=[0.1, 1.3]))["unbounded"]


def test_complete_separation():
    x = [-2.0, -1.0, 0.5, 1.0, 3.0, 4.0]
    fit = fitted({"a": "reals", "b": "reals"}, "Bernoulli.(invlogit.(a .+ b .* x))", [0, 0, 0, 1, 1, 1], x=x)
    assert "b" in verdict(fit)["unbounded"] and fit.values["b"] == np.inf


def test_a_group_without_counts_under_a_log_link():
    fit = fitted({"a": "reals", "b": "reals"}, "Poisson.(exp.(a .+ b .* x))", [3, 5, 0, 0], x=[0.0, 0.0, 1.0, 1.0])
    assert verdict(fit) == {"unbounded": {"b"}} and fit.values["b"] == -np.inf
    np.testing.assert_allclose([fit.values["a"], fit.errors["a"]], [np.log(4), 8**-0.5], rtol=1e-6)


def test_a_saturation_curve_through_data_that_do_not_saturate():
    x = np.arange(1.0, 7.0)
    parameters = {"top": "posreals", "half": "posreals"}
    fit = fitted(parameters, "Normal.(top .* x ./ (half .+ x), 0.3)", x + 0.03 * x**2, x=x)
    assert verdict(fit) == {"unbounded": {"top", "half"}}


# Ridges and twins


def test_only_a_sum_is_determined():
    x, y = np.arange(6.0), np.array([1.1, 2.9, 5.2, 7.1, 8.8, 11.2])
    fit = fitted(dict.fromkeys("abc", "reals"), "Normal.(a .+ b .+ c .* x, 0.2)", y, x=x)
    (slope, _), covariance = np.polyfit(x, y, 1, w=np.full(6, 5.0), cov="unscaled")
    assert verdict(fit) == {"not_identified": {"a", "b"}} and np.isnan([fit.values["a"], fit.errors["b"]]).all()
    np.testing.assert_allclose([fit.values["c"], fit.errors["c"]], [slope, np.sqrt(covariance[0, 0])])


def test_an_intercept_with_an_effect_for_every_group():
    group = np.repeat(np.arange(1, 21), 3)
    parameters = {"a": "reals", "effect": "cartpow(reals, 20)", "b": "reals"}
    y, x = np.random.default_rng(11).poisson(6, 60), np.tile([0.0, 1.0, 2.0], 20)
    fit = fitted(parameters, "Poisson.(exp.(a .+ effect[group] .+ b .* x))", y, group=group, x=x)
    assert verdict(fit) == {"not_identified": {"a", *(f"effect[{k}]" for k in range(1, 21))}}
    assert np.isfinite(fit.errors["b"])


def test_a_predictor_given_twice_in_other_units():
    x = np.random.default_rng(12).normal(size=30)
    fit = fitted(dict.fromkeys("ab", "reals"), "Normal.(a .* x .+ b .* inches, 1.0)", 2 * x + 0.1, x=x, inches=x / 2.54)
    assert verdict(fit) == {"not_identified": {"a", "b"}}


def test_two_variances_that_only_add():
    parameters = {"mu": "reals", "s": "posreals", "t": "posreals"}
    fit = fitted(parameters, "iid(Normal(mu, sqrt(s^2 + t^2)), n)", [1.0, 4.0, 2.5, 7.0])
    assert verdict(fit) == {"not_identified": {"s", "t"}} and fit.values["mu"] == pytest.approx(3.625)


def test_a_parameter_without_effect():
    fit = fitted(dict.fromkeys("ab", "reals"), "Normal.(a .+ b .* x, 1.0)", [1.0, 2.0], x=[0.0, 0.0])
    assert verdict(fit) == {"not_identified": {"b"}} and fit.values["a"] == pytest.approx(1.5)


def test_swapped_labels_of_a_mixture():
    y = np.r_[np.random.default_rng(13).normal(-2, 1, 70), np.random.default_rng(14).normal(4, 0.7, 40)]
    fit = fitted(MIXTURE, MIXED, y)

    def loss(p):
        return -np.log(p[0] * stats.norm.pdf(y, *p[1:3]) + (1 - p[0]) * stats.norm.pdf(y, *p[3:])).sum()

    assert verdict(fit).keys() == {"multimodal"} and {"m1", "m2"} <= verdict(fit)["multimodal"]
    assert fit.logdensity == pytest.approx(-loss(best(loss, [0.6, -2, 1, 4, 0.7])), abs=1e-7)


def test_two_decays_that_can_trade_places():
    x = np.linspace(0, 5, 30)
    y = np.exp(-0.4 * x) + np.exp(-3 * x) + 0.01 * np.random.default_rng(15).normal(size=30)
    fit = fitted({"k": "posreals", "r": "posreals"}, "Normal.(exp.(-k .* x) .+ exp.(-r .* x), 0.01)", y, x=x)
    assert verdict(fit) == {"multimodal": {"k", "r"}}


@pytest.mark.parametrize("top", [0, 2])
def test_a_maximum_without_curvature(top):
    fit = fitted({"a": "reals"}, f"iid(Normal((a - {top})^2, 1.0), n)", [0.0])
    assert verdict(fit) == {"poor_approximation": {"a"}} and np.isnan(fit.errors["a"])
    assert fit.values["a"] == pytest.approx(top, abs=1e-2)


# Kinks, jumps and walls


@pytest.mark.parametrize("y", [[0.3, 9.1, 2.2, 5.0, 4.1], [0.3, 9.1, 2.2, 5.0, 4.1, 3.0]])
def test_a_median_is_at_a_kink(y):
    fit = fitted({"m": "reals", "s": "posreals"}, "iid(Laplace(m, s), n)", y)
    scale = np.mean(abs(y - np.median(y)))
    assert verdict(fit) == {"not_smooth": {"m"}} and np.isnan(fit.errors["m"])
    assert np.sum(abs(y - fit.values["m"])) == pytest.approx(len(y) * scale, rel=1e-8)
    np.testing.assert_allclose([fit.values["s"], fit.errors["s"]], [scale, scale / np.sqrt(len(y))], rtol=1e-3)


def test_least_absolute_deviations():
    x = np.linspace(0, 10, 25)
    y = 1 + 2 * x + np.random.default_rng(16).laplace(size=25)
    fit = fitted({"a": "reals", "b": "reals", "s": "posreals"}, "Laplace.(a .+ b .* x, s)", y, x=x)
    lines = [np.polyfit(x[list(pair)], y[list(pair)], 1) for pair in itertools.combinations(range(25), 2)]
    want = min(lines, key=lambda line: np.sum(abs(y - np.polyval(line, x))))
    assert verdict(fit) == {"not_smooth": {"a", "b"}}
    np.testing.assert_allclose([fit.values["b"], fit.values["a"]], want, rtol=1e-7)


def test_the_end_of_a_uniform_is_at_a_jump():
    fit = fitted({"top": "posreals"}, "iid(Uniform(interval(0.0, top)), n)", [310.0, 1234.5, 77.0, 901.0])
    assert verdict(fit) == {"not_smooth": {"top"}} and np.isnan(fit.errors["top"])
    interval = fit.interval("top")
    want = [1234.5, 1234.5, 1234.5 * np.exp(stats.chi2.ppf(0.95, 1) / 8)]
    np.testing.assert_allclose([fit.values["top"], interval.low, interval.high], want, rtol=1e-6)


def test_the_threshold_of_a_pareto():
    y = 3 * (1 + np.random.default_rng(17).pareto(2.0, 30))
    fit = fitted({"shape": "posreals", "least": "posreals"}, "iid(Pareto(shape, least), n)", y)
    shape = 30 / np.log(y / y.min()).sum()
    assert verdict(fit) == {"not_smooth": {"least"}}
    np.testing.assert_allclose(values(fit), [shape, y.min()], rtol=1e-7)
    assert fit.errors["shape"] == pytest.approx(shape / np.sqrt(30), rel=1e-3)


def test_a_rate_that_is_pressed_against_zero():
    x, y = np.arange(6.0), np.array([12, 9, 4, 1, 0, 0])
    fit = fitted(dict.fromkeys("ab", "reals"), "Poisson.(a .+ b .* x)", y, x=x)
    assert verdict(fit) == {"not_smooth": {"a", "b"}}
    np.testing.assert_allclose(values(fit), np.array([5, -1]) * 26 / 15, rtol=1e-7)


def test_a_broken_stick_whose_maximum_is_smooth():
    x = np.arange(20.0)
    y = 1 + 0.8 * np.maximum(x - 11.5, 0) + 0.1 * np.random.default_rng(18).normal(size=20)
    fit = fitted(dict.fromkeys("abk", "reals"), "Normal.(a .+ b .* max.(x .- k, 0.0), 0.1)", y, x=x)
    assert verdict(fit) == {}
    want = best(lambda p: np.sum((y - p[0] - p[1] * np.maximum(x - p[2], 0)) ** 2), [1, 0.8, 11.5])
    np.testing.assert_allclose(values(fit), want, rtol=1e-6)


def test_a_step_whose_place_has_no_slope():
    x = np.arange(20.0)
    y = 3.0 * (x > 12.4) + 0.2 * np.random.default_rng(19).normal(size=20)
    fit = fitted(dict.fromkeys("hk", "reals"), "Normal.(ifelse.(x .> k, h, 0.0), 0.2)", y, x=x)
    assert verdict(fit) == {"not_smooth": {"k"}} and 12 <= fit.values["k"] < 13
    assert fit.values["h"] == pytest.approx(y[13:].mean())


# No finite density


@pytest.mark.parametrize(
    ("law", "observed", "cause"),
    [
        ("iid(Binomial(10, p), n)", [3, 4, 12, 5], r"`y` \(<flatppl>, line 4\) in row 3: the value 12\. is impossible"),
        ("iid(Normal(log(p - 2), 1.0), n)", [0.1], r"`mu` of `Normal` is NaN"),
        ("iid(Normal(0.0, p - 2), n)", [0.1], r"`sigma` of `Normal` is -1\.\d*, but must be positive"),
    ],
)
def test_no_finite_density_names_the_cause(law, observed, cause):
    with pytest.raises(flatfit.FitError, match=cause) as caught:
        fitted({"p": "unitinterval"}, law, observed)
    assert [problem.kind for problem in caught.value.problems] == ["no_finite_start"]


def test_an_empty_bin_whose_mean_is_driven_to_zero():
    x, y = np.arange(4.0), [9, 5, 2, 0]
    fit = fitted({"a": "reals", "b": "reals"}, "Poisson.(a .+ b .* x)", y, x=x, start={"a": 5.0, "b": 0.0})
    assert verdict(fit) == {"not_smooth": {"a", "b"}}
    np.testing.assert_allclose([fit.values["a"], fit.values["b"]], [8, -8 / 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("law", "observed"),
    [("Normal.(a .+ b .* x, 1.0)", [1.0, 2.0, 3.0, 4.0]), ("Bernoulli.(invlogit.(a .+ b .* x))", [1, 0, 1, 0])],
)
def test_an_infinite_predictor_names_its_row(law, observed):
    with pytest.raises(flatfit.FitError, match=r"`y` \(<flatppl>, line 6\) in row 3: .* data that hold inf"):
        fitted(dict.fromkeys("ab", "reals"), law, observed, x=[1.0, 2.0, np.inf, 4.0])


# Powers of zero


@pytest.mark.parametrize(
    ("text", "curve"),
    [
        ("a .* x .^ b", lambda x, a, b: a * x**b),
        ("5 ./ (1 .+ (x ./ a) .^ b)", lambda x, a, b: 5 / (1 + (x / a) ** b)),
        ("5 ./ (1 .+ (a ./ x) .^ b)", lambda x, a, b: 5 * x**b / (a**b + x**b)),
        ("a .+ sqrt.(b .* x)", lambda x, a, b: a + np.sqrt(b * x)),
        ("b .* max.(x .- a, 0.0) .^ 1.5", lambda x, a, b: b * np.maximum(x - a, 0) ** 1.5),
    ],
)
def test_a_power_whose_base_is_zero_in_some_rows(text, curve):
    x = np.arange(12.0)
    y = curve(x, 2.5, 0.8) + 0.05 * np.random.default_rng(20).normal(size=12)
    fit = fitted(dict.fromkeys("ab", "posreals"), f"Normal.({text}, 0.05)", y, x=x)
    want, covariance = optimize.curve_fit(curve, x, y, [2.5, 0.8], sigma=np.full(12, 0.05), absolute_sigma=True)
    assert verdict(fit) == {}
    np.testing.assert_allclose(values(fit), want, rtol=1e-5)
    np.testing.assert_allclose(list(fit.errors.values()), np.sqrt(covariance.diagonal()), rtol=0.05)


# Many maxima along one coordinate


def test_a_period_without_bounds_from_julian_dates():
    x = 2459000 + np.sort(np.random.default_rng(21).uniform(0, 60, 70))
    y = 50 * np.sin(2 * np.pi * (x - 2459001) / 4.23) + 8 * np.random.default_rng(22).normal(size=70)
    parameters = {"a": "posreals", "period": "posreals", "t": "reals"}
    fit = fitted(parameters, "Normal.(a .* sin.(2 * pi .* (x .- t) ./ period), 8.0)", y, x=x)
    want = best(lambda p: np.sum((y - p[0] * np.sin(2 * np.pi * (x - 2459000 - p[2]) / p[1])) ** 2), [50, 4.23, 1])
    np.testing.assert_allclose(values(fit)[:2], want[:2], rtol=1e-6)


def test_a_phase_has_twins():
    x = np.sort(np.random.default_rng(23).uniform(0, 100, 80))
    y = 2 * np.sin(1.37 * x + 0.5) + 0.5 * np.random.default_rng(24).normal(size=80)
    fit = fitted({"a": "posreals", "w": "posreals", "ph": "reals"}, "Normal.(a .* sin.(w .* x .+ ph), 0.5)", y, x=x)
    want = best(lambda p: np.sum((y - p[0] * np.sin(p[1] * x + p[2])) ** 2), [2, 1.37, 0.5])
    assert verdict(fit) == {"multimodal": {"ph"}}
    np.testing.assert_allclose(values(fit)[:2], want[:2], rtol=1e-6)


def test_a_weak_change_point_among_a_thousand():
    x = np.arange(1000.0)
    y = 0.6 * (x > 713) + np.random.default_rng(25).normal(size=1000)
    fit = fitted(dict.fromkeys("abk", "reals"), "Normal.(ifelse.(x .< k, a, b), 1.0)", y, x=x)
    split = min(range(1, 1000), key=lambda k: k * y[:k].var() + (1000 - k) * y[k:].var())
    assert verdict(fit) == {"not_smooth": {"k"}} and split - 1 < fit.values["k"] <= split


def test_a_narrow_dip_in_a_wide_band():
    u = np.linspace(0, 100, 300)
    y = 20 - 4 / (1 + ((u - 26) / 0.8) ** 2) + 0.3 * np.random.default_rng(26).normal(size=300)
    parameters = {"c": "reals", "a": "reals", "m": "reals", "g": "posreals"}
    fit = fitted(parameters, "Normal.(c .+ a ./ (1 .+ ((x .- m) ./ g) .^ 2), 0.3)", y, x=9.19e9 + 1e5 * u)
    want = best(lambda p: np.sum((y - p[0] - p[1] / (1 + ((u - p[2]) / p[3]) ** 2)) ** 2), [20, -4, 26, 0.8])
    assert verdict(fit) == {}
    np.testing.assert_allclose((values(fit) - [0, 0, 9.19e9, 0]) / [1, 1, 1e5, 1e5], want, rtol=1e-5)


# Limits at infinity that rounding hides


@pytest.mark.parametrize("law", ["Gamma", "Beta"])
def test_identical_observations_under_a_shape(law):
    fit = fitted(dict.fromkeys("ab", "posreals"), f"iid({law}(a, b), n)", [0.3] * 5)
    assert verdict(fit) == {"unbounded": {"a", "b"}} and fit.logdensity == np.inf


def test_a_lomax_at_its_exponential_limit():
    y = np.random.default_rng(27).gamma(1.6, 1, 60)
    fit = fitted(dict.fromkeys("as", "posreals"), "iid(locscale(Pareto(a, s), -s, 1.0), n)", y)
    assert verdict(fit) == {"unbounded": {"a", "s"}}
    assert fit.logdensity == pytest.approx(stats.expon.logpdf(y, 0, y.mean()).sum(), abs=1e-2)


# Intervals


def test_an_interval_stays_open_where_the_density_overflows():
    law = "Bernoulli.(1 .- exp.(-exp.(a .+ b .* x)))"
    fit = fitted(dict.fromkeys("ab", "reals"), law, [0, 1, 0, 1, 1], x=[0.0, 0.0, 0.0, 1.0, 1.0])
    assert verdict(fit) == {"unbounded": {"b"}} and fit.interval("b").high == np.inf


def test_the_interval_of_an_empty_category_when_the_last_is_empty_too():
    fit = fitted({"p": "stdsimplex(6)"}, "iid(Categorical(p), n)", [2, 2, 5, 2, 5, 3])
    assert fit.interval("p[1]").high == pytest.approx(1 - np.exp(-stats.chi2.ppf(0.95, 1) / 12), rel=1e-5)


def test_a_cusp_ends_the_climb_early():
    y = stats.gennorm.rvs(0.7, 5, 2, 30, random_state=28)
    fit = fitted({"m": "reals", "s": "posreals"}, "iid(GeneralizedNormal(m, s, 0.7), n)", y)
    assert fit.values["m"] == pytest.approx(min(y, key=lambda m: np.sum(abs(y - m) ** 0.7)), rel=1e-6)
    assert verdict(fit) == {"not_smooth": {"m"}} and len(fit._maximum.path) < 100


def test_the_others_give_way_to_a_profile_along_a_wall():
    x, y = np.arange(6.0), np.array([12, 9, 4, 1, 0, 0])
    fit = fitted(dict.fromkeys("ab", "reals"), "Poisson.(a .+ b .* x)", y, x=x)
    b = fit.interval("b").low
    assert fit.logdensity - stats.poisson.logpmf(y, b * (x - 5)).sum() == pytest.approx(1.920729, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_threshold_far_from_the_origin(seed):
    y = 1e4 + np.random.default_rng(seed).exponential(3, 30)
    fit = fitted({"rate": "posreals", "least": "reals"}, "iid(locscale(Exponential(rate), least, 1.0), n)", y)
    np.testing.assert_allclose(values(fit), [1 / (y.mean() - y.min()), y.min()], rtol=1e-5)


def test_three_parameter_weibull_at_its_gumbel_limit():
    y = 50 - np.random.default_rng(29).gamma(1.5, 1, 60)
    fit = fitted(WEIBULL, "iid(locscale(Weibull(shape, scale), shift, 1.0), n)", y)
    assert verdict(fit) == {"unbounded": set(WEIBULL)}
    assert fit.logdensity == pytest.approx(stats.gumbel_l.logpdf(y, *stats.gumbel_l.fit(y)).sum(), abs=1e-2)


@pytest.mark.parametrize("seed", range(3))
def test_an_end_is_not_taken_from_a_fit_that_lost_its_way(seed):
    y = np.random.default_rng(seed).beta(0.5, 0.8, 60)
    fit = fitted({"m": "reals", "s": "posreals"}, "iid(normalize(truncate(Normal(m, s), unitinterval)), n)", y)
    at_minus_ten = max(stats.truncnorm.logpdf(y, 10 / s, 11 / s, -10, s).sum() for s in np.linspace(1, 6, 30))
    assert verdict(fit) == {"unbounded": {"m", "s"}} and fit.logdensity - at_minus_ten < 1
    with warnings.catch_warnings(action="ignore"):
        assert not fit.interval("m").high < -10


def test_the_median_of_many_rows():
    y = np.random.default_rng(0).laplace(1.0, 2.0, 100_001)
    fit = fitted({"m": "reals", "s": "posreals"}, "iid(Laplace(m, s), n)", y, start={"m": 0.0, "s": 1.0})
    assert verdict(fit) == {"not_smooth": {"m"}}
    np.testing.assert_allclose([fit.values["m"], fit.values["s"]], [np.median(y), np.abs(y - np.median(y)).mean()])
