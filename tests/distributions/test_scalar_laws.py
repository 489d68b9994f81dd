"""Every scalar distribution against SciPy and mpmath."""

import math
from functools import cache, partial

import jax
import mpmath as mp
import numpy as np
import pytest
from helpers import evaluate
from scipy import integrate, stats

import flatppl
from flatppl import program as P
from flatppl.builtins import whole_base
from flatppl.executors.jax_executor import tracer
from flatppl.measures.family import FAMILIES, Distribution
from flatppl.program.interpreter import Interpreter
from flatppl.values.data import tensor

INF = math.inf
#: Asymmetric parameters, and the same law in SciPy.
CONTINUOUS = {
    "Normal": ((0.4, 1.7), stats.norm),
    "GeneralizedNormal": ((0.4, 1.7, 3.2), lambda m, a, b: stats.gennorm(b, m, a)),
    "Cauchy": ((0.4, 1.7), stats.cauchy),
    "StudentT": ((4.5,), stats.t),
    "Logistic": ((0.4, 1.7), stats.logistic),
    "LogNormal": ((0.4, 0.7), lambda m, s: stats.lognorm(s, scale=math.exp(m))),
    "Exponential": ((1.7,), lambda r: stats.expon(scale=1 / r)),
    "Gamma": ((2.5, 1.7), lambda a, r: stats.gamma(a, scale=1 / r)),
    "Weibull": ((2.5, 1.7), lambda k, s: stats.weibull_min(k, scale=s)),
    "Pareto": ((2.5, 0.7), lambda k, s: stats.pareto(k, scale=s)),
    "InverseGamma": ((3.5, 1.7), lambda a, s: stats.invgamma(a, scale=s)),
    "Beta": ((2.5, 1.7), stats.beta),
    "ChiSquared": ((4.5,), stats.chi2),
    "VonMises": ((0.4, 1.7), lambda m, k: stats.vonmises_line(k, loc=m)),
    "Laplace": ((0.4, 1.7), stats.laplace),
}
DISCRETE = {
    "Bernoulli": ((0.3,), stats.bernoulli),
    "Binomial": ((8, 0.3), stats.binom),
    "Geometric": ((0.3,), lambda p: stats.geom(p, loc=-1)),
    "NegativeBinomial": ((2.5, 1.7), lambda a, b: stats.nbinom(a, b / (1 + b))),
    "NegativeBinomial2": ((2.5, 1.7), lambda mu, psi: stats.nbinom(psi, psi / (psi + mu))),
    "Poisson": ((2.5,), stats.poisson),
}
LAWS = CONTINUOUS | DISCRETE
#: Further parameters, which reach the other branches of samplers and tails.
OTHERS = [
    ("GeneralizedNormal", (0.4, 1.7, 0.6)),
    ("StudentT", (0.7,)),
    ("StudentT", (1e7,)),
    ("Gamma", (0.05, 1.7)),
    ("Gamma", (4e4, 1.7)),
    ("Beta", (0.3, 0.6)),
    ("Beta", (3e3, 20.0)),
    ("VonMises", (0.4, 1e-4)),
    ("VonMises", (0.4, 30.0)),
    ("Binomial", (60, 0.83)),
    ("Binomial", (21, 0.5)),
    ("Binomial", (10**7, 0.3)),
    ("Binomial", (10**9, 4e-9)),
    ("NegativeBinomial2", (300.0, 0.4)),
    ("Poisson", (0.02,)),
    ("Poisson", (9.9,)),
    ("Poisson", (10.0,)),
    ("Poisson", (3e8,)),
]
CASES = [(name, parameters) for name, (parameters, _) in LAWS.items()] + OTHERS


def call(name, parameters):
    return f"{name}({', '.join(map(repr, parameters))})"


@cache
def _program(name):
    x = P.variable("x", (), P.Kind.REAL)
    parameters = [P.variable(key) for key in FAMILIES[name].parameters]
    return [x, *parameters], Distribution(FAMILIES[name], tuple(parameters))


def run(name, build, x, parameters):
    """`build(measure, x)` for each of `x`, with the parameters given at run time."""
    inputs, measure = _program(name)
    x = np.atleast_1d(np.asarray(x, float))
    lanes = P.variable("lanes", x.shape)
    outputs = P.vectorize(build(measure, inputs[0]), {inputs[0]: lanes}, x.size)
    with np.errstate(all="ignore"):
        return Interpreter([lanes, *inputs[1:]], outputs).run(x, *map(np.float64, parameters))


def log_density(name, x, parameters):
    return run(name, lambda measure, point: [measure.log_density(tensor(point))], x, parameters)[0]


def reference(name, x, parameters):
    law = LAWS[name][1](*parameters)
    return law.logpdf(x) if name in CONTINUOUS else law.logpmf(x)


def test_the_tables_hold_every_scalar_family():
    others = {"Categorical", "Categorical0", "MvNormal", "Dirichlet", "Multinomial"}
    whole_base()
    assert set(FAMILIES) == set(LAWS) | others | {"Wishart", "InverseWishart", "LKJ", "LKJCholesky"}


@pytest.mark.parametrize(("name", "parameters"), CASES)
def test_density_and_tails_match_scipy(name, parameters):
    law = LAWS[name][1](*parameters)
    x = law.ppf([1e-4, 0.1, 0.5, 0.77, 0.9999])
    # SciPy subtracts log gammas of the size of the parameters, which leaves it this error.
    rounding = 1e-12 + 1e-14 * max(parameters)
    np.testing.assert_allclose(log_density(name, x, parameters), reference(name, x, parameters), 1e-11, rounding)
    if FAMILIES[name].log_tails is not None:
        below, above = run(name, Distribution.log_tails, x, parameters)
        np.testing.assert_allclose(np.exp([below, above]), [law.cdf(x), law.sf(x)], 1e-7)


@pytest.mark.parametrize("name", LAWS)
def test_outside_the_support(name):
    parameters, law = LAWS[name]
    low, high = (-INF, INF) if name == "VonMises" else law(*parameters).support()
    x = [-INF, INF, low - 1, high + 1] + [0.5] * (name in DISCRETE)
    assert (log_density(name, x, parameters) == -INF).all()


@pytest.mark.parametrize(
    ("measure", "x", "expected"),
    [
        ("Exponential(1.7)", 0.0, math.log(1.7)),
        ("Weibull(0.5, 2)", 0.0, INF),
        ("Weibull(1, 2)", 0.0, -math.log(2)),
        ("Weibull(1.5, 2)", 0.0, -INF),
        ("Gamma(0.5, 3)", 0.0, INF),
        ("Gamma(1, 3)", 0.0, math.log(3)),
        ("Gamma(1.5, 3)", 0.0, -INF),
        ("ChiSquared(1)", 0.0, INF),
        ("ChiSquared(2)", 0.0, math.log(0.5)),
        ("ChiSquared(3)", 0.0, -INF),
        ("Beta(1, 3)", 0.0, math.log(3)),
        ("Beta(3, 1)", 1.0, math.log(3)),
        ("Beta(0.5, 3)", 0.0, INF),
        ("Beta(2, 3)", 1.0, -INF),
        ("LogNormal(0, 1)", 0.0, -INF),
        ("InverseGamma(2, 1)", 0.0, -INF),
        ("Pareto(2.5, 0.7)", 0.7, math.log(2.5 / 0.7)),
        ("Uniform(interval(-1, 2.5))", -1.0, -math.log(3.5)),
        ("Uniform(interval(-1, 2.5))", 2.5, -math.log(3.5)),
        ("Uniform(interval(-1, 2.5))", 2.6, -INF),
        ("Bernoulli(0)", 0, 0.0),
        ("Bernoulli(1)", "false", -INF),
        ("Binomial(4, 1)", 4, 0.0),
        ("Binomial(4, 0)", 0, 0.0),
        ("Binomial(4, 0)", 1, -INF),
        ("Geometric(1)", 0, 0.0),
        ("Geometric(1)", 1, -INF),
        ("Poisson(0)", 0, 0.0),
        ("Poisson(0)", 1, -INF),
        ("Poisson(2)", "true", math.log(2) - 2),
        ("Categorical([0.2, 0.5, 0.3])", 3, math.log(0.3)),
        ("Categorical([0.2, 0.5, 0.3])", 0, -INF),
        ("Categorical([0.2, 0.5, 0.3])", 4, -INF),
        ("Categorical([0.2, 0.5, 0.3])", 1.5, -INF),
        ("Categorical0([0.2, 0.5, 0.3])", 0, math.log(0.2)),
        ("Categorical0([0.2, 0.5, 0.3])", 3, -INF),
        ("Categorical0([0.0, 1.0])", 0, -INF),
        ("StudentT(inf)", 1.3, stats.norm.logpdf(1.3)),
        ("VonMises(0.4, 1.7)", 1.3 + 4 * math.pi, stats.vonmises.logpdf(1.3, 1.7, 0.4)),
    ],
)
def test_on_the_boundary(measure, x, expected):
    assert evaluate(f"out = logdensityof({measure}, {x})") == pytest.approx(expected, abs=1e-13)


def _mp_student(x, nu):
    return mp.loggamma((nu + 1) / 2) - mp.loggamma(nu / 2) - mp.log(nu * mp.pi) / 2 - (nu + 1) / 2 * mp.log1p(x**2 / nu)


def _mp_negative_binomial(k, mu, psi):
    counts = mp.loggamma(k + psi) - mp.loggamma(psi) - mp.loggamma(k + 1)
    return counts + k * mp.log(mu / (mu + psi)) - psi * mp.log1p(mu / psi)


def _mp_gamma(x, a, r):
    return a * mp.log(r) - mp.loggamma(a) + (a - 1) * mp.log(x) - r * x


def _mp_normal(x, m, s):
    return mp.log(mp.npdf(x, m, s))


EXACT = {
    "Normal": _mp_normal,
    "GeneralizedNormal": lambda x, m, a, b: mp.log(b / (2 * a)) - mp.loggamma(1 / b) - (abs(x - m) / a) ** b,
    "Cauchy": lambda x, m, s: -mp.log(mp.pi * s * (1 + ((x - m) / s) ** 2)),
    "StudentT": _mp_student,
    "Logistic": lambda x, m, s: -mp.log(4 * s * mp.cosh((x - m) / s / 2) ** 2),
    "LogNormal": lambda x, m, s: _mp_normal(mp.log(x), m, s) - mp.log(x),
    "Exponential": lambda x, r: _mp_gamma(x, 1, r),
    "Gamma": _mp_gamma,
    "Weibull": lambda x, k, s: mp.log(k / s * (x / s) ** (k - 1)) - (x / s) ** k,
    "Pareto": lambda x, k, s: mp.log(k * s**k / x ** (k + 1)),
    "InverseGamma": lambda x, a, s: _mp_gamma(1 / x, a, s) - 2 * mp.log(x),
    "Beta": lambda x, a, b: mp.log(x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b)),
    "ChiSquared": lambda x, k: _mp_gamma(x, k / 2, mp.mpf(0.5)),
    "VonMises": lambda x, m, k: k * mp.cos(x - m) - mp.log(2 * mp.pi * mp.besseli(0, k)),
    "Laplace": lambda x, m, s: -mp.log(2 * s) - abs(x - m) / s,
    "Bernoulli": lambda k, p: mp.log(p if k else 1 - p),
    "Binomial": lambda k, n, p: mp.log(mp.binomial(n, k) * p**k * (1 - p) ** (n - k)),
    "Geometric": lambda k, p: mp.log(p * (1 - p) ** k),
    "NegativeBinomial": lambda k, a, b: _mp_negative_binomial(k, a / b, a),
    "NegativeBinomial2": _mp_negative_binomial,
    "Poisson": lambda k, r: k * mp.log(r) - r - mp.loggamma(k + 1),
}


@pytest.mark.parametrize(
    ("name", "x", "parameters"),
    [
        *((name, 1e6, LAWS[name][0]) for name in LAWS if name not in ("Beta", "Bernoulli", "Binomial")),
        *((name, 1e-200, LAWS[name][0]) for name in CONTINUOUS if name != "Pareto"),
        ("Normal", 1e-200, (0.0, 1e-200)),
        ("Cauchy", 1e150, (0.0, 1.0)),
        ("StudentT", 1e150, (3.0,)),
        ("StudentT", 1.3, (1e14,)),
        ("StudentT", 1.3, (1e-8,)),
        ("Gamma", 0.3, (1e-12, 1e-12)),
        # These densities stay linear in their sufficient statistics, which costs digits in proportion to the shape.
        ("Gamma", 1.001, (1e5, 1e5)),
        ("InverseGamma", 1.001, (1e5, 1e5)),
        ("ChiSquared", 100_300, (1e5,)),
        ("Beta", 0.251, (1e5, 3e5)),
        ("Binomial", 300_100, (1e6, 0.3)),
        ("NegativeBinomial2", 1e5, (2e5, 3.0)),
        ("Beta", 1e-12, (2.0, 1e12)),
        ("Beta", 0.3, (1e-12, 1e-12)),
        ("VonMises", 1e-6, (0.0, 1e12)),
        ("VonMises", 1.0, (0.0, 1e-12)),
        ("Bernoulli", 1, (1e-300,)),
        ("Binomial", 3, (1e12, 2e-12)),
        ("Geometric", 1e12, (1e-12,)),
        ("NegativeBinomial2", 3, (2.5, 1e15)),
        ("NegativeBinomial2", 3, (2.5, 1e-12)),
        ("Poisson", 1e15, (1e15 + 3e7,)),
        ("Poisson", 2, (1e-300,)),
    ],
)
def test_far_tails_and_extreme_parameters(name, x, parameters):
    with mp.workdps(60):
        expected = float(EXACT[name](mp.mpf(x), *map(mp.mpf, parameters)))
    assert log_density(name, x, parameters)[0] == pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("name", LAWS)
def test_an_invalid_parameter_gives_nan_or_an_error(name):
    parameters = LAWS[name][0]
    for index, domain in enumerate(FAMILIES[name].parameters.values()):
        for bad in [math.nan] + [-1] * (domain.wording != "real") + [0] * (domain.wording == "positive"):
            changed = (*parameters[:index], bad, *parameters[index + 1 :])
            assert np.isnan(log_density(name, 1.0, changed)).all()
            if not math.isnan(bad):
                with pytest.raises(flatppl.CompilationError, match=f"of `{name}` must be"):
                    flatppl.flatppl(f"m = {call(name, changed)}")


def _rule(name):
    """Points and weights that integrate over the support, through SciPy's quantile."""
    parameters, law = LAWS[name][0], LAWS[name][1](*LAWS[name][0])
    if name in DISCRETE:
        x = np.arange(min(law.support()[1], 150) + 1.0)
        return x, np.ones_like(x)
    if name == "VonMises":
        return parameters[0] + np.linspace(-np.pi, np.pi, 64, endpoint=False), np.full(64, np.pi / 32)
    t = np.arange(-3, 3.01, 0.05)  # a double exponential rule on each side of the median, where a kink may be
    p = 0.5 / (1 + np.exp(-np.pi * np.sinh(t)))
    x, weights = np.concatenate([law.ppf(p), law.isf(p)]), np.tile(0.05 * np.pi * np.cosh(t) * p * (1 - 2 * p), 2)
    return x, weights / law.pdf(x)


@pytest.mark.parametrize("name", LAWS)
def test_mass_mean_and_information(name):
    family, parameters = FAMILIES[name], LAWS[name][0]
    x, weights = _rule(name)
    mass = weights * np.exp(log_density(name, x, parameters))
    assert mass.sum() == pytest.approx(1, abs=1e-10)
    nodes = [P.constant(float(parameter)) for parameter in parameters]
    if family.mean is not None:
        assert family.mean(*nodes).value == pytest.approx(LAWS[name][1](*parameters).mean(), abs=1e-12)
    if family.information is not None:
        free = [index for index, value in enumerate(parameters) if isinstance(value, float)]
        steps = 1e-5 * np.eye(len(parameters))
        if name == "Laplace":  # differences across the kink would blur it
            steps *= 1e-3
        scores = {
            i: (log_density(name, x, parameters + steps[i]) - log_density(name, x, parameters - steps[i]))
            / (2 * steps[i, i])
            for i in free
        }
        entries = family.information(*nodes)
        for i, j in ((i, j) for i in free for j in free if i <= j):
            claimed = entries[i, j].value if (i, j) in entries else 0.0
            assert claimed == pytest.approx((mass * scores[i] * scores[j]).sum(), abs=2e-7), (i, j)


@pytest.mark.parametrize(("name", "parameters"), CASES)
def test_the_sampler_matches_the_density(name, parameters):
    law = LAWS[name][1](*parameters)
    draws = flatppl.flatppl(f"m = {call(name, parameters)}").sample("m", 100_000, seed=11)
    assert draws.dtype == (np.float64 if name in CONTINUOUS else np.int64)
    edges = np.unique(law.ppf([0.0005, 0.005, *np.linspace(0.04, 0.96, 13), 0.995, 0.9995]))
    edges = edges[edges < law.support()[1]]
    counts = np.bincount(np.searchsorted(edges, draws), minlength=edges.size + 1)
    assert stats.chisquare(counts, np.diff([0, *law.cdf(edges), 1]) * draws.size).pvalue > 1e-4


@pytest.mark.parametrize(("low", "high"), [(-math.pi, math.pi), (2.0, 5.0), (-9.0, 7.5), (1.0, 2.0)])
def test_von_mises_mass_follows_its_periodic_density(low, high):
    measure = f"truncate(VonMises(0.4, 1.7), interval({low}, {high}))"

    def mass(a, b):
        return integrate.quad(stats.vonmises(1.7, 0.4).pdf, a, b)[0]

    assert evaluate(f"out = totalmass({measure})") == pytest.approx(mass(low, high), rel=1e-10)
    draws = flatppl.flatppl(f"m = normalize({measure})").sample("m", 20_000, seed=2)
    middle = (low + high) / 2
    assert (draws < middle).mean() == pytest.approx(mass(low, middle) / mass(low, high), abs=0.012)


def test_jax_values_gradients_and_hessians():
    """One compilation for all families, at an inner point, at a zero count and off the support."""
    functions, points = {}, {}
    for name, (parameters, _) in LAWS.items():
        inputs, measure = _program(name)
        functions[name] = tracer(inputs, [measure.log_density(tensor(inputs[0]))], "float64")
        xs = (1, 0, -1) if name in DISCRETE else (0.8, 0.9, -1)
        points[name] = np.array([(x, *parameters) for x in xs], float)

    def counts(name):
        return 2 if name == "Binomial" else int(name in DISCRETE)

    def derivatives(name, point):
        def with_value(v):
            value, gradient = jax.value_and_grad(lambda v: functions[name](*point[: counts(name)], *v)[0])(v)
            return gradient, (value, gradient)

        hessian, rest = jax.jacfwd(with_value, has_aux=True)(point[counts(name) :])
        return *rest, hessian

    def everything(points):
        return {name: jax.vmap(partial(derivatives, name))(points[name]) for name in functions}

    with jax.enable_x64(True):
        results = jax.tree.map(np.asarray, jax.jit(everything)(points))
    for name, (values, gradients, hessians) in results.items():
        parameters = LAWS[name][0]
        np.testing.assert_allclose(values, log_density(name, points[name][:, 0], parameters), 1e-12, err_msg=name)
        assert np.isfinite(gradients).all() and np.isfinite(hessians).all(), name
        units = np.eye(1 + len(parameters), dtype=int)[counts(name) :]
        for point, gradient, hessian in zip(points[name][:2], gradients, hessians, strict=False):
            exact = [
                [mp.diff(EXACT[name], tuple(point), (unit + more).tolist()) for more in (0, *units)] for unit in units
            ]
            np.testing.assert_allclose(np.c_[gradient, hessian], np.array(exact, float), 1e-9, 1e-12, err_msg=name)
