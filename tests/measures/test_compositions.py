"""Corners where measure operations meet: discrete parts of a point, coupled maps, strings and far tails."""

# ruff: noqa: E501 (one case to a line)

from math import asinh, exp, inf, log, pi, sqrt

import jax
import numpy as np
import pytest
from helpers import evaluate
from scipy import stats

from flatppl import CompilationError, flatppl

normal, poisson = stats.norm.logpdf, stats.poisson.logpmf
SIBLINGS = "z ~ Normal(0, 2); a ~ Normal(z, 1); b ~ Normal(z, 1)"
STEPS = "P = [[0.9, 0.1], [0.2, 0.8]]"
#: `x + x^3` by Cardano's formula. At `x = 1` it is 2, with slope 4.
CUBIC = "root(c) = c - 1 / (3 * c); f = bijection(x -> x + x^3, y -> root((y / 2 + sqrt(y^2 / 4 + 1 / 27))^(1 / 3)), x -> log(1 + 3 * x^2))"
CUBIC_AT_2 = normal(1) - log(4)

DENSITIES = [
    # Several parts that each read the same draws
    (SIBLINGS, "lawof([a + b, a - b])", "[1.0, 0.5]", normal(1, 0, sqrt(18)) + normal(0.5, 0, sqrt(2))),
    (SIBLINGS, "lawof([z + a + b, a - b, exp(z + 3 * a)])", "[1.0, 0.5, 2.0]", stats.multivariate_normal.logpdf([1, 0.5, log(2)], cov=[[38, 0, 51], [0, 2, 3], [51, 3, 73]]) - log(2)),
    # A discrete part of a point, read by later draws
    ("", "jointchain(Categorical([0.5, 0.5]), k -> Normal([3.0, 1.0][k], 1))", "[2, 2.0]", log(0.5) + normal(1)),
    ("", "jointchain(Categorical([0.5, 0.5]), k -> Normal([3.0, 1.0][k], 1))", "[1.5, 2.0]", -inf),
    ("", "jointchain(Poisson(2), k -> Binomial(k, 0.5), v -> Normal(v[1] + v[2], 1))", "[2, 1, 2.0]", poisson(2, 2) + log(0.5) + normal(1)),
    ("", "jointchain(c = Bernoulli(0.3), y = c -> Normal(ifelse(c, 1, 0), 1))", "(c = 1, y = 2.0)", log(0.3) + normal(1)),
    ("c ~ Bernoulli(0.3); y ~ Normal(ifelse(c, 1, 0), 1)", "lawof((c = c, y = y))", "(c = 1, y = 2.0)", log(0.3) + normal(1)),
    ("c ~ Bernoulli(0.3); y ~ Normal(ifelse(c, 1, 0), 1)", "lawof((c = c, y = y))", "(c = 2, y = 2.0)", -inf),
    ("k ~ Categorical([0.5, 0.5]); y ~ Normal([3.0, 1.0][k], 1)", "lawof((k = k, y = y))", "(k = 3, y = 2.0)", -inf),
    (STEPS, "markovchain(s -> Categorical(P[s]), 1, 3)", "[2.0, 2.0, 1.0]", log(0.1 * 0.8 * 0.2)),
    (STEPS, "markovchain(s -> Categorical(P[s]), 1, 3)", "[2, 3, 1]", -inf),
    ("", "markovchain(s -> Bernoulli(ifelse(s, 0.9, 0.2)), false, 3)", "[1, 1, 0]", log(0.2 * 0.9 * 0.1)),
    ("", "markovchain(s -> Bernoulli(0.2 + 0.7 * s), 0, 3)", "[1, 1, 0]", log(0.2 * 0.9 * 0.1)),
    ("", "markovchain(Poisson, 2.5, 2)", "[1, 3]", poisson(1, 2.5) + poisson(3, 1)),
    ("", "markovchain(Exponential, 2.0, 2)", "[-1.0, 1.0]", -inf),
    ("", "pushfwd(x -> x^2, Poisson(2))", "4", poisson(2, 2)),
    ("", "pushfwd(x -> x^2, Poisson(2))", "5", -inf),
    # An annotated map as one step of many
    (f"{CUBIC}; x ~ Normal(0, 1)", "lawof(f(x))", "2.0", CUBIC_AT_2),
    (CUBIC, "pushfwd(x -> 2 * f(x - 1), Normal(1, 1))", "4.0", CUBIC_AT_2 - log(2)),
    (CUBIC, "pushfwd(fchain(f, exp), Normal(0, 1))", exp(2), CUBIC_AT_2 - 2),
    (CUBIC, "pushfwd(fn(f.(_)), iid(Normal(0, 1), 2))", "[2.0, 2.0]", 2 * CUBIC_AT_2),
    (f"{CUBIC}; k ~ Poisson(2)", "lawof(f(k))", "10", poisson(2, 2)),
    ("f = bijection(cumsum, y -> [y[1], y[2] - y[1]], 0); v ~ iid(Normal(0, 1), 2)", "lawof(f(v))", "[1.0, 3.0]", normal(1) + normal(2)),
    ("f = bijection((x, s) -> s * sinh(x), (y, s) -> asinh(y / s), (x, s) -> log(s * cosh(x))); s ~ Exponential(1); x ~ Normal(0, 1)", "lawof((s = s, y = f(x, s)))", "(s = 2.0, y = 2.0)", -2 + normal(asinh(1)) - log(sqrt(8))),
    # Components that have no value off their support, or that drop out
    ("", "superpose(weighted(x -> sqrt(x), Exponential(1)), Normal(0, 1))", "-1.0", normal(1)),
    ("", "superpose(truncate(weighted(x -> x, Lebesgue(reals)), unitinterval), Normal(0, 1))", "-1.0", normal(1)),
    ("", "ksuperpose(a -> weighted(x -> x, Uniform(interval(a, 5))), [1, 1], [0, 1])", "-1.0", -inf),
    ("", "superpose(jointchain(Exponential(1), s -> Normal(0, s)), iid(Normal(0, 1), 2))", "[-1.0, 0.0]", normal(1) + normal(0)),
    ("", "superpose(weighted(0, Gamma(0.5, 1)), Normal(0, 1))", "0.0", normal(0)),
    ("", "ksuperpose(Gamma, [0, 1], [0.5, 1], 2)", "0.0", log(2)),
    # Point masses that follow nothing continuous
    ("x ~ Dirac(1.5); y ~ Normal(x, 1)", "lawof((x = x, y = y))", "(x = 1.5, y = 0.5)", normal(1)),
    ("k ~ Poisson(2); h ~ Dirac(k / 2)", "lawof((k = k, h = h))", "(k = 3, h = 1.5)", poisson(3, 2)),
    ("", "jointchain(Poisson(2), k -> Dirac(k / 2))", "[3, 1.5]", poisson(3, 2)),
    # Point processes among other factors
    ("", 'pushfwd(fn(get(_, ["a"])), joint(a = Normal(0, 1), b = PoissonProcess(Normal(0, 1))))', "(a = 0.5)", normal(0.5)),
    ("", "(n -> PoissonProcess(weighted(n, Normal(0, 1)))).([2, 3])", "[[1.0, 2.0], [0.5]]", normal([1, 2, 0.5]).sum() + log(12) - 5),
    # Strings
    ("", 'Dirac("a")', '"b"', -inf),
    ("", 'Dirac((n = 1, s = ["a", "b"]))', '(s = ["a", "c"], n = 1)', -inf),
    ("", 'normalize(ksuperpose(Dirac, [1, 3], value = ["a", "b"]))', '"b"', log(0.75)),
    # Where a square overflows
    ("", "Cauchy(0, 2)", "-1e200", log(2 / pi) - 400 * log(10)),
    ("", "StudentT(3)", "1e200", log(6 * sqrt(3) / pi) - 800 * log(10)),
    ("", "normalize(truncate(StudentT(3), interval(1e200, inf)))", "1e200", log(3) - 200 * log(10)),
    ("", "pushfwd(sinh, Normal(0, 100))", "1e200", normal(asinh(1e200), 0, 100) - 200 * log(10)),
]  # fmt: skip


@pytest.mark.parametrize(("model", "measure", "point", "expected"), DENSITIES)
def test_density(model, measure, point, expected):
    assert evaluate(f"{model}; out = logdensityof({measure}, {point})") == pytest.approx(expected, rel=1e-12)


VALUES = [
    ("totalmass(joint(weighted(0, Normal(0, 1)), Lebesgue(reals)))", 0),
    ("totalmass(weighted(0, Lebesgue(reals)))", 0),
    ("builtin_logdensityof(Uniform, record(support = interval(0, 4)), 0.5)", -log(4)),
    ("builtin_fromuniform(Uniform, (support = interval(0, 4)), 0.25)", 1),
    ("l2norm([3e200, 4e200])", 5e200),
    ("l2unit([3e-200, 4e-200])", [0.6, 0.8]),
    ("fchain((x, p) -> x + p, (x, p) -> x * p, exp)(1, 2)", exp(6)),
    ('filter(r -> r.s != "b", table(s = ["a", "b", "c"], x = [1, 2, 3])).x', [1, 3]),
    ('(r -> ifelse(r.s == "b", r.x, 0)).(table(s = ["a", "b"], x = [1, 2]))', [0, 2]),
    ('table(s = ["a", "b"], x = [1, 2])[[2, 2]][1].s == "b"', True),
    ('relabel([1, 2, 3], cat(["a"], cat("b", "c"))).c', 3),
    ("cat([[1]], [[2, 3]])[2]", [2, 3]),
]  # fmt: skip


@pytest.mark.parametrize(("expression", "expected"), VALUES)
def test_value(expression, expected):
    np.testing.assert_allclose(evaluate(f"out = {expression}"), expected, rtol=1e-14)


ERRORS = [
    ("out = logdensityof(jointchain(Normal(0, 1), Dirac), [1.0, 1.0])", "singular"),
    ("a ~ Normal(0, 1); b ~ Dirac(a); out = logdensityof(lawof((a = a, b = b)), (a = 1.0, b = 1.0))", "singular"),
    (f"{SIBLINGS}; out = logdensityof(lawof([a + b, 2 * a + 2 * b]), [1.0, 2.0])", "no density"),
    (f"{SIBLINGS}; out = logdensityof(lawof([a + b, a * b]), [1.0, 0.1])", "no density"),
    ("out = builtin_sample(rnginit(1), Normal, (mu = 0, sigma = 1), 0)", "at least 1"),
    ('out = bijection(exp, log, "none")', "logvolume"),
    ("out = (support = reals)", "cannot hold"),
]


@pytest.mark.parametrize(("source", "message"), ERRORS)
def test_error(source, message):
    with pytest.raises(CompilationError, match=message):
        evaluate(source)


def test_a_mixture_has_a_finite_slope_where_a_weight_has_no_value():
    source = """
        a = elementof(reals)
        mixture = superpose(weighted((x, c) -> x^c, Exponential(1), a), Normal(a, 1))
        inputs = a
        outputs = logdensityof(iid(mixture, 2), [-1.0, -2.0])
    """
    assert jax.grad(flatppl(source).compile())(0.5) == pytest.approx(-4)


@pytest.mark.parametrize("x", [0.0, 2.0, -1e25])
def test_cauchy_derivatives_in_single_precision(x):
    density = flatppl("x = elementof(reals); inputs = x; outputs = logdensityof(Cauchy(0, 1), x)").compile()
    jet = jax.jit(lambda x: (*jax.value_and_grad(density)(x), jax.hessian(density)(x)))(x)
    exact = [-log(pi * (1 + x * x)), -2 * x / (1 + x * x), 2 * (x * x - 1) / (1 + x * x) ** 2]
    np.testing.assert_allclose(jet, exact, rtol=1e-6, atol=1e-37)
