"""Posteriors whose evidence and moments are known, under every method."""

import math
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from scipy import integrate, special, stats

import flatfit
import flatppl


class Case(NamedTuple):
    source: str
    log_evidence: float
    #: Whether the Gaussian in free coordinates is poor.
    is_poor: bool
    #: A label, and the exact law of that number.
    marginal: tuple[str, object] | None = None


def law(**draws):
    """A normalised density, whose evidence is 1."""
    lines = [f"{name} ~ {measure}" for name, measure in draws.items()]
    return "\n".join([*lines, f"target = lawof(record({', '.join(f'{name} = {name}' for name in draws)}))"])


def updated(observed, model, **priors):
    names = ", ".join(f"{name} = {name}" for name in priors)
    lines = [f"{name} ~ {measure}" for name, measure in priors.items()]
    likelihood = f"likelihoodof(kernelof(record(y = y), {names}), record(y = {np.asarray(observed).tolist()}))"
    return "\n".join([*lines, f"y ~ {model}", f"target = bayesupdate({likelihood}, lawof(record({names})))"])


def normal_gamma(n):
    y = np.random.default_rng(n).normal(1.0, 0.8, n)
    k, a = 2 + n, 3 + n / 2
    b = 2 + (np.square(y - y.mean()).sum() + 2 * n / k * y.mean() ** 2) / 2
    exact = math.lgamma(a) - math.lgamma(3) + 3 * math.log(2) - a * math.log(b) + math.log(2 / k) / 2
    priors = {"tau": "Gamma(shape = 3.0, rate = 2.0)", "mu": "Normal(0.0, 1.0 / sqrt(2.0 * tau))"}
    source = updated(y, f"iid(Normal(mu, 1.0 / sqrt(tau)), {n})", **priors)
    return Case(source, exact - n / 2 * math.log(2 * math.pi), False, ("tau", stats.gamma(a, scale=1 / b)))


def regression(size):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(60, size)).round(3) + 1, rng.normal(size=60).round(3)
    covariance = np.linalg.inv(x.T @ x + np.eye(size))
    source = f"X = rowstack({x.tolist()})\n" + updated(y, "Normal.(X * b, 1.0)", b=f"iid(Normal(0.0, 1.0), {size})")
    first = stats.norm((covariance @ x.T @ y)[0], math.sqrt(covariance[0, 0]))
    return Case(source, stats.multivariate_normal(cov=x @ x.T + np.eye(60)).logpdf(y), False, ("b[1]", first))


def hierarchy(is_centred):
    y, errors = np.array([2.1, -0.7, 1.4, 3.0, 0.2, 5.0]), np.array([2.0, 1.5, 2.5, 3.0, 1.8, 2.0])

    def marginal(tau):
        return stats.multivariate_normal(cov=25 + np.diag(tau**2 + errors**2)).pdf(y) * stats.expon(scale=2).pdf(tau)

    effects, means = ("iid(Normal(mu, tau), 6)", "z") if is_centred else ("iid(Normal(0.0, 1.0), 6)", "mu .+ tau .* z")
    source = updated(
        y, f"Normal.({means}, {errors.tolist()})", mu="Normal(0.0, 5.0)", tau="Exponential(0.5)", z=effects
    )
    return Case(source, math.log(integrate.quad(marginal, 0, 80, epsabs=0)[0]), True)


def flat_topped():
    def density(x):
        return stats.norm.pdf(x, 0, 20) * stats.norm.pdf(0, (x - 2) ** 3, 0.1)

    exact = math.log(integrate.quad(density, -1, 5, epsabs=0, epsrel=1e-13)[0])
    return Case(updated(0.0, "Normal((x - 2.0)^3, 0.1)", x="Normal(0.0, 20.0)"), exact, True)


def two_peaks(first, second):
    return f"normalize(superpose(weighted(0.7, {first}), weighted(0.3, {second})))"


COUNTS = np.array([30, 45, 60, 25, 40])
CASES = {
    "mild_skew": Case(law(x="Gamma(shape = 80.0, rate = 1e6)"), 0, False, ("x", stats.gamma(80, scale=1e-6))),
    "strong_skew": Case(law(x="Gamma(shape = 0.2, rate = 1.0)"), 0, True, ("x", stats.gamma(0.2))),
    "cauchy": Case(law(x="Cauchy(1e4, 0.01)"), 0, True, ("x", stats.cauchy(1e4, 0.01))),
    "kink": Case(law(x="Laplace(1.0, 2.0)", z="Normal(x, 1.0)"), 0, True, ("x", stats.laplace(1, 2))),
    "coin": Case(
        updated(120, "Binomial(300, p)", p="Beta(1.0, 1.0)"), -math.log(301), False, ("p", stats.beta(121, 181))
    ),
    "two_poles": Case(law(p="Beta(0.3, 0.45)"), 0, True, ("p", stats.beta(0.3, 0.45))),
    "flat_topped": flat_topped(),
    "two_modes": Case(law(x=two_peaks("Normal(-3.0, 1.0)", "Normal(6.0, 0.05)"), z="Normal(x, 0.5)"), 0, True),
    "banana": Case(law(x="Normal(0.0, 1.0)", z="Normal(2.0 * x^2, 0.5)"), 0, True, ("x", stats.norm())),
    "slight_banana": Case(law(x="Normal(0.0, 1.0)", z="Normal(0.02 * x^2, 1.0)"), 0, False, ("x", stats.norm())),
    "banana_4": Case(
        law(x="Normal(0.0, 1.0)", z="Normal(x^2, 0.7)", a="Normal(z, 1.0)", b="Exponential(1.0)"),
        0,
        True,
        ("x", stats.norm()),
    ),
    "normal_gamma": normal_gamma(200),
    "triangle": Case(
        law(a="Beta(40.0, 60.0)", b="Uniform(interval(0.0, 1.0 - a))", c="StudentT(2.5)"),
        0,
        True,
        ("a", stats.beta(40, 60)),
    ),
    "simplex": Case(
        updated(COUNTS, "Multinomial(200, p)", p="Dirichlet([1.0, 1.0, 1.0, 1.0, 1.0])"),
        -math.log(special.comb(204, 4)),
        False,
        ("p[5]", stats.beta(41, 164)),
    ),
    "heavy_tails_6": Case(law(x="iid(StudentT(3.0), 6)"), 0, True, ("x[2]", stats.t(3))),
    "centred_funnel": hierarchy(True),
    "non_centred_funnel": hierarchy(False),
    "skew_20": Case(law(x="iid(Gamma(shape = 400.0, rate = 2.0), 20)"), 0, False, ("x[7]", stats.gamma(400, 0, 0.5))),
    "gaussian_50": regression(50),
}
every_case = pytest.mark.parametrize("name", CASES)


@cache
def model(name):
    return flatppl.flatppl(CASES[name].source)


@every_case
def test_the_stated_error_of_the_evidence_covers_the_truth(name):
    result = flatfit.evidence(model(name), "target")
    assert abs(result.log_evidence - CASES[name].log_evidence) <= result.error
    assert result.error < (1e-4 if result.method == "quadrature" else 0.05)


@every_case
def test_only_a_poor_gaussian_is_reported(name):
    with warnings.catch_warnings(action="ignore", category=flatfit.FitWarning):
        result = flatfit.laplace(model(name), "target")
    kinds = {problem.kind for problem in result.problems}
    assert ("poor_approximation" in kinds) if CASES[name].is_poor else not kinds
    if not CASES[name].is_poor:
        assert result.log_evidence + result.correction == pytest.approx(CASES[name].log_evidence, abs=0.03)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.marginal])
def test_draws_follow_the_exact_marginal(name):
    result, (label, exact) = flatfit.posterior(model(name), "target"), CASES[name].marginal
    assert result.ess >= 2000 and result.method != "nuts"
    # Of 2,000 independent draws, one sample in a thousand is further off.
    assert stats.kstest(result.columns(label)[label], exact.cdf).statistic < 1.95 / math.sqrt(2000)


@pytest.mark.parametrize(
    "name", ["mild_skew", "strong_skew", "cauchy", "coin", "flat_topped", "two_modes", "banana", "normal_gamma"]
)
def test_the_default_grid_is_good_to_a_millionth(name):
    result = flatfit.grid(model(name), "target")
    assert abs(result.log_evidence - CASES[name].log_evidence) <= min(result.error + 1e-12, 1e-6)
    if CASES[name].marginal:
        label, exact = CASES[name].marginal
        marginal, levels = result.marginal(label), np.array([0.05, 0.5, 0.95])
        np.testing.assert_allclose(
            marginal.density, exact.pdf(marginal.points), rtol=1e-4, atol=1e-6 * exact.pdf(exact.median())
        )
        np.testing.assert_allclose(exact.cdf(marginal.quantile(levels)), levels, atol=2e-3)


@pytest.mark.parametrize("name", ["kink", "triangle", "simplex", "two_poles"])
def test_a_grid_on_a_rough_or_large_problem_knows_its_error(name):
    result = flatfit.grid(model(name), "target")
    assert abs(result.log_evidence - CASES[name].log_evidence) <= result.error < 0.05


@pytest.mark.parametrize(
    ("name", "method"),
    [("two_modes", "importance"), ("two_modes", "bridge"), ("centred_funnel", "bridge"), ("simplex", "bridge")],
)
def test_other_methods_cover_the_evidence_too(name, method):
    result = flatfit.evidence(model(name), "target", method=method)
    assert result.method == method
    assert abs(result.log_evidence - CASES[name].log_evidence) <= result.error < 0.1


def test_each_mode_has_its_mass():
    result = flatfit.posterior(model("two_modes"), "target")
    assert (result.draws["x"] > 4).mean() == pytest.approx(0.3, abs=0.03)
    assert sorted(result.mode_masses) == pytest.approx([0.3, 0.7], abs=0.03)


def test_both_forms_of_a_hierarchy_have_the_same_posterior():
    centred, scaled = (flatfit.posterior(model(name), "target") for name in ("centred_funnel", "non_centred_funnel"))
    assert centred.method == scaled.method == "nested"
    effect = scaled.draws["mu"] + scaled.draws["tau"] * scaled.draws["z"][:, 5]
    for one, other in ((centred.draws["z"][:, 5], effect), (centred.draws["tau"], scaled.draws["tau"])):
        assert stats.ks_2samp(one, other).statistic < 1.95 / math.sqrt(1000)


def test_nuts_enters_a_centred_funnel_by_decentring_it():
    result = flatfit.posterior(model("centred_funnel"), "target", method="nuts", ess=1000)
    evidence, nested = result.evidence(), flatfit.posterior(model("centred_funnel"), "target")
    assert abs(evidence.log_evidence - CASES["centred_funnel"].log_evidence) <= evidence.error
    assert stats.ks_2samp(result.draws["tau"], nested.draws["tau"]).statistic < 1.95 * math.sqrt(1 / 1000 + 1 / 2000)
