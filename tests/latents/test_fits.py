"""What a fit with hidden draws reports: edges, ridges, REML, the check of Laplace's error, modes and intervals."""

import numpy as np
import pytest
from hidden_draws import flat, groups, is_maximum, model, on_grid, one_way
from scipy import optimize, special, stats

import flatfit
import flatppl
from flatfit.arguments import prepare
from flatfit.latents import accuracy, marginal
from flatfit.latents.collapse import collapsed

SCALES = {"b": "reals", "sd": "posreals"}


def kinds(fit):
    return [(problem.kind, *problem.parameters) for problem in fit.problems]


def mean_squares(y):
    """Within the groups, and between them."""
    return y.var(axis=1, ddof=1).mean(), y.shape[1] * y.mean(axis=1).var(ddof=1)


def one_way_density(y, mu, tau, sigma):
    return stats.multivariate_normal.logpdf(y - mu, cov=tau**2 + sigma**2 * np.eye(y.shape[1])).sum()


@pytest.fixture(params=["small", "large"])
def either_route(request, monkeypatch):
    """Runs a test with the differences in one batch, and again as a large model is fitted."""
    monkeypatch.setattr(marginal, "_COSTLY", 0 if request.param == "large" else np.inf)


@pytest.mark.usefixtures("either_route")
class TestBothRoutes:
    def test_estimates_and_modes(self):
        module, y = one_way()
        fit, (within, between) = flatfit.fit(module), mean_squares(y)
        variance = (between * 11 / 12 - within) / 5
        np.testing.assert_allclose(flat(fit.values), [y.mean(), np.sqrt(variance), np.sqrt(within)], atol=1e-4)
        is_maximum(fit, lambda x: one_way_density(y, *x))

        def modes(x):
            return (y.mean(axis=1) - x[0]) * x[1] ** 2 / (x[1] ** 2 + x[2] ** 2 / 5)

        x = flat(fit.values)
        slopes = optimize.approx_fprime(x, modes)
        spread = 1 / (1 / variance + 5 / within) + np.diag(slopes @ fit.covariance @ slopes.T)
        np.testing.assert_allclose(fit.latents["u"], modes(x), atol=1e-7)
        np.testing.assert_allclose(fit.latent_errors["u"], np.sqrt(spread), rtol=2e-3)

    def test_a_variance_at_zero(self):
        module, y = one_way(seed=3, sd=0.0)
        assert mean_squares(y)[1] < mean_squares(y)[0]
        fit = flatfit.fit(module)
        assert fit.ok
        assert kinds(fit) == [("at_bound", "tau")]
        assert fit.values["tau"] == 0
        assert fit.logdensity == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=1e-6)
        np.testing.assert_allclose([fit.errors["mu"], fit.errors["sigma"]], y.std() / np.sqrt([60, 120]), rtol=2e-3)
        np.testing.assert_allclose(fit.latents["u"], 0, atol=1e-4)
        assert fit.interval("tau").low == 0

    def test_a_chain_that_stands_still(self):
        y = 50 + np.random.default_rng(0).normal(size=100) / 2 + np.resize([1.0, -1.0], 100)
        body = "h ~ markovchain((last, p) -> Normal(last, p.sd), b, 100, record(sd = sd))\ny ~ Normal.(h, sigma)"
        fit = flatfit.fit(model(body, {**SCALES, "sigma": "posreals"}, y))
        assert kinds(fit) == [("at_bound", "sd")]
        assert fit.logdensity == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=1e-5)
        np.testing.assert_allclose([fit.errors["b"], fit.errors["sigma"]], y.std() / np.sqrt([100, 200]), rtol=5e-3)

    def test_reml(self):
        module, y = one_way()
        fit, (within, between) = flatfit.fit(module, reml=True), mean_squares(y)
        x = [y.mean(), np.sqrt((between - within) / 5), np.sqrt(within)]
        np.testing.assert_allclose(flat(fit.values), x, atol=1e-4)
        assert fit.errors["mu"] == pytest.approx(np.sqrt(between / 60), rel=2e-3)
        assert fit.logdensity == pytest.approx(one_way_density(y, *x) + np.log(2 * np.pi * between / 60) / 2, abs=1e-6)
        assert "reml" in fit.method

    def test_profile_interval(self):
        module, y = one_way()
        fit = flatfit.fit(module)
        interval = fit.interval("tau")
        for end in (interval.low, interval.high):
            best = optimize.minimize_scalar(lambda s, t=end: -one_way_density(y, y.mean(), t, s), bounds=(0.2, 3))
            assert fit.logdensity + best.fun == pytest.approx(stats.chi2.ppf(0.95, 1) / 2, abs=2e-3)

    def test_one_row_in_each_group_leaves_a_ridge(self):
        with pytest.warns(flatfit.FitWarning):
            fit = flatfit.fit(one_way(count=40, size=1)[0])
        assert ("not_identified", "tau", "sigma") in kinds(fit)
        assert np.isnan([fit.errors["tau"], fit.errors["sigma"]]).all()

    def test_two_intercepts_leave_a_ridge(self):
        module, _ = counts("a .+ b .+ u[group]", {"a": "reals", **SCALES})
        with pytest.warns(flatfit.FitWarning):
            fit = flatfit.fit(module)
        assert kinds(fit) == [("not_identified", "a", "b")]
        assert fit.errors["sd"] == pytest.approx(flatfit.fit(counts()[0]).errors["sd"], rel=0.01)

    def test_fixed_and_bounded(self):
        module, y = one_way()
        fit = flatfit.fit(module, fixed={"sigma": 1.0}, bounds={"tau": (None, 0.3)})
        assert kinds(fit) == [("at_bound", "tau")]
        assert fit.logdensity == pytest.approx(one_way_density(y, y.mean(), 0.3, 1.0), abs=1e-6)


def counts(predictor="b .+ u[group]", parameters=SCALES):
    rng, group = np.random.default_rng(0), groups(25, 4)
    y = rng.poisson(np.exp(1.5 + 0.6 * rng.normal(size=25)[group - 1]))
    return model(f"u ~ iid(Normal(0.0, sd), 25)\ny ~ Poisson.(exp.({predictor}))", parameters, y, group=group), y


def binary_pairs(extra="", term="", count=400):
    rng, group = np.random.default_rng(1), groups(count, 2)
    y = (rng.random(2 * count) < special.expit(0.5 + 2 * rng.normal(size=count)[group - 1])).astype(int)
    body = f"u ~ iid(Normal(0.0, sd), {count})\n{extra}\ny ~ Binomial.(1, invlogit.(b .+ u[group]{term}))"
    return model(body, SCALES, y, group=group, rater=rng.integers(1, 11, 2 * count)), y, group


def test_the_default_refines_binary_pairs():
    module, y, group = binary_pairs()
    fit, rough = flatfit.fit(module), flatfit.fit(module, integrate="laplace")
    assert (fit.method, rough.method) == ("quadrature", "laplace")
    assert fit.values["sd"] - rough.values["sd"] > fit.errors["sd"]

    def exact(x):
        return on_grid(lambda u: special.log_expit((2 * y - 1) * (x[0] + u)), group, x[1], 201)

    is_maximum(fit, exact)
    high = fit.interval("sd").high
    best = optimize.minimize_scalar(lambda b: -exact([b, high]), bounds=(0, 1))
    assert fit.logdensity + best.fun == pytest.approx(stats.chi2.ppf(0.95, 1) / 2, abs=2e-3)


def test_the_default_says_when_it_cannot_refine():
    module = binary_pairs("v ~ iid(Normal(0.0, 0.1), 10)", " .+ v[rater]")[0]
    with pytest.warns(flatfit.FitWarning, match="Laplace"):
        fit = flatfit.fit(module)
    assert fit.problems[0].kind == "poor_approximation"
    assert "sd" in fit.problems[0].parameters
    assert flatfit.fit(module, integrate="laplace").ok
    with pytest.raises(flatfit.InputError, match="blocks"):
        flatfit.fit(module, integrate="quadrature")


def test_the_next_term_is_most_of_the_error():
    module, y = counts()
    objective, x = prepare(module).objective, np.array([[1.4, 0.7]])
    error = on_grid(lambda u: stats.poisson.logpmf(y, np.exp(1.4 + u)), groups(25, 4), 0.7) - objective.values(x)
    assert accuracy.next_term(objective, x, 4) == pytest.approx(error, rel=0.05)


def test_results_repeat():
    module, _ = counts()
    first = flatfit.fit(module)
    flatfit.fit(module, start={"b": 3.0, "sd": 2.0}).interval("sd")
    np.testing.assert_allclose(flat(flatfit.fit(module).values), flat(first.values), rtol=1e-9)


def test_a_loading_has_two_signs():
    _, y = one_way()
    body = "z ~ iid(Normal(0.0, 1.0), 12)\ny ~ Normal.(mu .+ loading .* z[group], sigma)"
    module = model(body, {"mu": "reals", "loading": "reals", "sigma": "posreals"}, y.ravel(), group=groups(12, 5))
    with pytest.warns(flatfit.FitWarning):
        assert kinds(flatfit.fit(module)) == [("multimodal", "loading")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"integrate": "exactly"}, "`integrate` must be"),
        ({"integrate": "quadrature", "reml": True}, "cannot be used with"),
        ({"reml": True, "fixed": {"b": 1.0}}, "needs fixed effects"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(flatfit.InputError, match=message):
        flatfit.fit(counts()[0], **options)


def test_reml_needs_hidden_draws():
    with pytest.raises(flatfit.InputError, match="hidden draws"):
        flatfit.fit(model("y ~ iid(Normal(b, sd), 3)", SCALES, np.arange(3.0)), reml=True)


def test_an_impossible_row_is_named():
    module = model("u ~ iid(Normal(0.0, sd), 3)\ny ~ Poisson.(exp.(b .+ u))", SCALES, np.array([1, -2, 3]))
    with pytest.raises(flatfit.FitError, match=r"-2.* impossible"):
        flatfit.fit(module)


def test_a_mode_on_a_kink_is_refused():
    body = "u ~ iid(Laplace(0.0, sd), 12)\ny ~ Normal.(b .+ u[group], 2.0)"
    with pytest.raises(flatfit.FitError, match="no smooth single peak"):
        flatfit.fit(model(body, SCALES, one_way()[1].ravel(), group=groups(12, 5)))


def test_chosen_coordinates_are_integrated_out():
    y = one_way()[1]
    body = "tau ~ Exponential(1.0)\nu ~ iid(Normal(mu, tau), 12)\ny ~ Normal.(u[group], 1.0)"
    source = f"mu ~ Normal(0.0, 10.0)\n{body}\n" + (
        "prior = lawof(record(mu = mu, tau = tau, u = u))\n"
        "K = kernelof(record(y = y), mu = mu, tau = tau, u = u)\n"
        f"group = {groups(12, 5).tolist()}\n"
        f"posterior = bayesupdate(likelihoodof(K, record(y = {y.ravel().tolist()})), prior)"
    )
    density = prepare(flatppl.flatppl(source)).density
    coordinates = density.coordinates
    parts = collapsed(coordinates.theta, density.terms, np.arange(2, 14), coordinates.box)
    x = np.array([[3.0, 0.8], [2.5, 1.4]])
    exact = [one_way_density(y, mu, tau, 1.0) + stats.norm.logpdf(mu, 0, 10) - tau for mu, tau in x]
    np.testing.assert_allclose(parts.objective.values(x), exact, rtol=1e-12)
