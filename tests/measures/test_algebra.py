"""Densities and masses of the measure operations, against closed forms and SciPy."""

# ruff: noqa: E501 (one case to a line)

import math
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import evaluate
from scipy import special, stats

from flatppl import CompilationError, Integration, flatppl

N = stats.norm.logpdf
SHARED = "z ~ Normal(0, 2)\na ~ Normal(z, 1)\nb ~ Normal(z, 1)\n"
NAMED_CHAIN = "jointchain(s = Exponential(1), x = s -> Normal(0, s), y = (x, s) -> Normal(x, s))"


def density(measure, point):
    return evaluate(f"{SHARED}out = logdensityof({measure}, {point})")


def log_counts(counts, rates):
    return stats.poisson.logpmf(counts, rates).sum()


DENSITIES = [
    ("truncate(Normal(0, 1), interval(0, inf))", "1.3", N(1.3)),
    ("normalize(truncate(Normal(0, 1), interval(0, inf)))", "1.3", stats.halfnorm.logpdf(1.3)),
    (
        "normalize(truncate(Poisson(2.5), interval(2, 4)))",
        "3",
        stats.poisson.logpmf(3, 2.5) - math.log(stats.poisson.pmf([2, 3, 4], 2.5).sum()),
    ),
    (
        "normalize(superpose(weighted(3, Normal(-1, 1)), Normal(2, 0.5)))",
        "0.5",
        np.logaddexp(math.log(3) + N(0.5, -1), N(0.5, 2, 0.5)) - math.log(4),
    ),
    ("superpose(weighted(0.25, Dirac(0)), weighted(0.75, Poisson(2)))", "0", math.log(0.25 + 0.75 * math.exp(-2))),
    ("ksuperpose(Normal, 2.0, [-1.0, 2.0], sigma = 1.0)", "0.5", math.log(4) + N(1.5)),
    ("normalize(ksuperpose(Dirac, [1, 3], value = [0.5, 2.5]))", "2.5", math.log(0.75)),
    (
        "ksuperpose(MvNormal, [1, 2])(rowstack([[0, 0], [1, 1]]), [rowstack([[1, 0], [0, 1]])])",
        "[0, 0]",
        np.logaddexp(2 * N(0), math.log(2) + 2 * N(1)),
    ),
    ("pushfwd(exp, Poisson(3))", "exp(2)", stats.poisson.logpmf(2, 3)),
    ("pushfwd(exp, Poisson(3))", "7.0", -math.inf),
    ("pushfwd(x -> 2 * x, pushfwd(exp, Poisson(3)))", "2 * exp(2)", stats.poisson.logpmf(2, 3)),
    ("locscale(Dirac(0.5), 1, 4)", "3.0", 0.0),
    ("pushfwd(bijection(x -> 2 * x, y -> y / 2, log(2)), Poisson(3))", "4", stats.poisson.logpmf(2, 3)),
    ("pushfwd(bijection(exp, log, x -> x), Poisson(3))", "exp(5)", stats.poisson.logpmf(5, 3)),
    ("pushfwd(bijection(exp, log, x -> x), Poisson(3))", "7.0", -math.inf),
    ("pushfwd(log10, Exponential(1))", "0.3", -(10**0.3) + 0.3 * math.log(10) + math.log(math.log(10))),
    ("pushfwd(x -> x / 2 + x, Normal(0, 1))", "0.3", N(0.3, 0, 1.5)),
    ("locscale(StudentT(4), 1, 2)", "-0.5", stats.t.logpdf(-0.5, 4, 1, 2)),
    (
        "pushfwd(x -> 3.0 .* x, Dirichlet([2.5, 1.7, 0.8]))",
        "[0.6, 1.5, 0.9]",
        stats.dirichlet.logpdf([0.2, 0.5, 0.3], [2.5, 1.7, 0.8]) - 2 * math.log(3),
    ),
    ("markovchain(s -> Normal(s, 0.5), 1.0, 3)", "[1.2, 0.7, 0.9]", N([0.2, -0.5, 0.2], 0, 0.5).sum()),
    # Chains
    ("jointchain(Normal(0, 1), x -> Normal(x, 2), v -> Normal(v[1] + v[2], 3))", "[1, 2, 4]", N(1) + N(1, 0, 2) + N(1, 0, 3)),
    (NAMED_CHAIN, "(s = 2.0, x = 1.0, y = 0.0)", -2 + 2 * N(1, 0, 2)),
    ("jointchain(joint(m = Normal(0, 1)), r -> joint(x = Normal(r.m, 1)))", "(x = 3.0, m = 1.0)", N(1) + N(2)),
    ("jointchain(m -> Normal(m, 1), x -> Normal(x, 1))(1.0)", "[2, 4]", N(1) + N(2)),
    ("jointchain((m, s) -> Normal(m, s), (x, s) -> Normal(x, s))(1.0, 2.0)", "[2, 4]", N([1, 2], 0, 2).sum()),
    ("kchain(Bernoulli(0.3), k -> Normal(2*k, 1))", "0.5", np.logaddexp(math.log(0.7) + N(0.5), math.log(0.3) + N(1.5))),
    ("kchain(weighted(3, Normal(0, 1)), x -> Normal(x, 1))", "0.5", math.log(3) + N(0.5, 0, 2**0.5)),
    ("kchain(Dirac(2.0), x -> Normal(x, 1))", "0.5", N(1.5)),
    ("kchain(Normal(1, 2), x -> Dirac(x))", "0.5", N(0.5, 1, 2)),
    ("kchain(Normal(0, 1), x -> joint(Dirac(x), Normal(x, 2)))", "[1.0, 2.0]", N(1) + N(1, 0, 2)),
    # Tilts
    ("tilt(iid(Normal(0.4, 1.7), 3), Lebesgue(zerosum(3)))", "[0.5, 0.9, -1.4]", math.log(3) / 2 + 2 * N(0, 0, 1.7) - 3.02 / 2 / 1.7**2),
    ("tilt(iid(Normal(0.4, 1.7), 3), Lebesgue(ordered(3)))", "[-1.0, 0.5, 2.0]", math.log(6) + N([-1, 0.5, 2], 0.4, 1.7).sum()),
    ("tilt(iid(Exponential(1), 2), Lebesgue(ordered(2)))", "[1.0, 2.0]", math.log(2) - 3),
    ("tilt(iid(Normal(0, 1), 2), Lebesgue(ordered(2)))", "[1.0, 0.5]", -math.inf),
    ("tilt(Normal(1, 2), Normal(0, 2))", "0.2", N(0.2, 0.5, 2**0.5)),
    ("tilt(Normal(0, 1), Lebesgue(posreals))", "0.2", stats.halfnorm.logpdf(0.2)),
    ("tilt(Gamma(2, 1), Gamma(3, 2))", "0.7", stats.gamma.logpdf(0.7, 4, scale=1 / 3)),
    ("tilt(Normal(0, 1), Bernoulli(0.5))", "1", -math.log1p(math.exp(0.5))),
    ("tilt(Normal(0, 1), Dirac(2.0))", "2.0", 0.0),
    # Exponential weights
    ("normalize(logweighted(x -> 0.5*x + 3, Normal(1, 2)))", "0.2", N(0.2, 3, 2)),
    ("normalize(weighted(x -> 2 * exp(0.5*x), Gamma(2, 3)))", "0.2", stats.gamma.logpdf(0.2, 2, scale=0.4)),
    ("normalize(logweighted(x -> -x, Exponential(1)))", "0.2", math.log(2) - 0.4),
    ("normalize(logweighted(x -> -x, ChiSquared(3)))", "0.2", stats.gamma.logpdf(0.2, 1.5, scale=1 / 1.5)),
    ("normalize(logweighted(x -> 2*x, Exponential(1)))", "0.2", math.nan),
    ("normalize(logweighted(k -> 0.3*k, Poisson(2)))", "3", stats.poisson.logpmf(3, 2 * math.exp(0.3))),
    ("normalize(logweighted(k -> 0.3*k, Bernoulli(0.5)))", "1", math.log(special.expit(0.3))),
    ("normalize(logweighted(k -> 0.3*k, Binomial(9000, 0.5)))", "5000", stats.binom.logpmf(5000, 9000, special.expit(0.3))),
    ("normalize(weighted(k -> 0.5^k, Geometric(0.2)))", "3", math.log(0.6 * 0.4**3)),
    ("normalize(weighted(k -> 0.5^k, NegativeBinomial(3, 1)))", "2", stats.nbinom.logpmf(2, 3, 0.75)),
    ("normalize(weighted(k -> 0.5^k, NegativeBinomial2(3, 3)))", "2", stats.nbinom.logpmf(2, 3, 0.75)),
    (
        "normalize(logweighted(x -> x[1] - x[2], MvNormal([0, 1], rowstack([[2, 1], [1, 3]]))))",
        "[0.5, 0.2]",
        stats.multivariate_normal.logpdf([0.5, 0.2], [1, -1], [[2, 1], [1, 3]]),
    ),
    ("normalize(weighted(k -> k^2, Counting(interval(1, 3))))", "2", math.log(4 / 14)),
    ("normalize(weighted(x -> x, ksuperpose(Dirac, [1, 3], value = [0.5, 2.5])))", "0.5", math.log(1 / 16)),
    # Projections
    ("pushfwd(fn(get(_, [\"a\"])), joint(a = Normal(0, 1), b = weighted(3, Cauchy(0, 1))))", "(a = 1.0)", N(1) + math.log(3)),
    ("pushfwd(fn(get(_, [3, 1])), Cauchy.([1, 2, 3], 1))", "[0, 0]", stats.cauchy.logpdf([3, 1]).sum()),
    ("pushfwd(fn(get(_, [2])), iid(weighted(2, Cauchy(0, 1)), 100000))", "[1.0]", stats.cauchy.logpdf(1) + 1e5 * math.log(2)),
    ("pushfwd(fn(get(_, [1, 3])), joint(Normal(0, 1), Cauchy(0, 1), Poisson(2)))", "[1, 0]", N(1) - 2),
    (f"pushfwd(fn(get(_, [\"s\", \"x\"])), {NAMED_CHAIN})", "(s = 2.0, x = 1.0)", -2 + N(1, 0, 2)),
    ("pushfwd(fn(_[2]), jointchain(Normal(0, 1), x -> Normal(x, 1)))", "1.0", N(1, 0, 2**0.5)),
    ("pushfwd(fn(get(_, [2, 1])), MvNormal([0, 1], rowstack([[1, 0], [0, 4]])))", "[3, 1]", 2 * N(1) - math.log(2)),
    # Laws and conditioning
    ("lawof(record(a = a, b = b))", "(a = 1.0, b = 2.0)", stats.multivariate_normal.logpdf([1, 2], None, [[5, 4], [4, 5]])),
    ("joint(a = lawof(a), b = lawof(b))", "(a = 1.0, b = 2.0)", N([1, 2], 0, 5**0.5).sum()),
    ("iid(lawof(a), 2)", "[1.0, 2.0]", N([1, 2], 0, 5**0.5).sum()),
    ("lawof([z, exp(a)])", "[1.0, 2.0]", N(1, 0, 2) + N(math.log(2), 1) - math.log(2)),
    ("lawof(exp(a))", "2.0", stats.lognorm.logpdf(2, 5**0.5)),
    ("lawof(exp(a))", "-2.0", -math.inf),
    ("lawof(a - b)", "1.0", N(1, 0, 2**0.5)),
    ("lawof(table(u = [a, b]))", "table(u = [1.0, 2.0])", stats.multivariate_normal.logpdf([1, 2], None, [[5, 4], [4, 5]])),
    ("restrict(lawof(record(z = z, a = a)), (a = 1.0))", "(z = 0.5)", N(0.5, 0, 2) + N(0.5)),
    ("restrict(lawof(record(z = z, a = a)), (z = 0.5))", "(a = 1.0)", N(0.5, 0, 2) + N(0.5)),
    (f"restrict({NAMED_CHAIN}, (s = 2.0))", "(x = 1.0, y = 0.0)", -2 + 2 * N(1, 0, 2)),
    ("restrict(iid(joint(x = Normal(0, 1), k = Poisson(2)), 2), table(k = [0, 0]))", "table(x = [1.0, 2.0])", N(1) + N(2) - 4),
    # Binned counts
    ("BinnedPoissonProcess([0, 1, inf], weighted(5, Normal(0, 1)))", "[2, 1]", log_counts([2, 1], 5 * np.diff(stats.norm.cdf([0, 1, np.inf])))),
    ("BinnedPoissonProcess([0, 1, 3], weighted(5, Poisson(1)))", "[2, 1]", log_counts([2, 1], 5 / math.e * np.array([1, 5 / 3]))),
    ("BinnedPoissonProcess([-1, 0, 1], superpose(Dirac(0.0), Lebesgue(interval(-2, 2))))", "[0, 3]", log_counts([0, 3], [1, 2])),
    ("BinnedPoissonProcess([0, 1, 2], weighted(5, LogNormal(0, 1)))", "[2, 1]", log_counts([2, 1], 5 * np.diff(stats.lognorm.cdf([0, 1, 2], 1)))),
    (
        "BinnedPoissonProcess((y = [0, 1, 3], x = [0, 1]), weighted(4, joint(x = Exponential(1), y = Uniform(interval(0, 4)))))",
        "rowstack([[1], [2]])",
        log_counts([1, 2], -math.expm1(-1) * np.array([1, 2])),
    ),
]  # fmt: skip


@pytest.mark.parametrize(("measure", "point", "expected"), DENSITIES, ids=[row[0] for row in DENSITIES])
def test_density(measure, point, expected):
    np.testing.assert_allclose(density(measure, point), expected, rtol=1e-10, atol=1e-13)


TAIL = stats.norm.logsf
MASSES = [
    ("restrict(lawof(record(z = z, a = a)), (a = 1.0))", N(1, 0, 5**0.5)),
    ("restrict(lawof(record(z = z, a = a)), (z = 1.0))", N(1, 0, 2)),
    ("jointchain(weighted(3, Normal(0, 1)), x -> Cauchy(x, 1))", math.log(3)),
    ("jointchain(Bernoulli(0.5), k -> weighted(1 + k, Cauchy(0, 1)))", math.log(1.5)),
    ("truncate(Normal(0, 1), interval(50, inf))", TAIL(50)),
    ("truncate(iid(Normal(0, 1), 3), cartpow(interval(50, inf), 3))", 3 * TAIL(50)),
    ("truncate(Normal.([0, 1], 1), cartprod(interval(50, inf), interval(-inf, 0)))", TAIL(50) + TAIL(1)),
    ("truncate(joint(Normal(0, 1), Poisson(2)), cartprod(posreals, posintegers))", math.log(-math.expm1(-2) / 2)),
    ("truncate(joint(x = Normal(0, 1), y = Exponential(2)), cartprod(y = interval(400, inf), x = reals))", -800),
    ('truncate(relabel(iid(Normal(0, 1), 2), ["u", "v"]), cartprod(u = posreals, v = interval(3, inf)))', TAIL(0) + TAIL(3)),
    ("truncate(iid(Cauchy(0, 1), 4), ordered(4))", -math.log(24)),
    ("truncate(lawof(z), interval(100, inf))", TAIL(50)),
    ("truncate(lawof(exp(z)), interval(exp(100), inf))", TAIL(50)),
    ("truncate(locscale(Normal(0, 1), 1, -2), interval(-inf, -99))", TAIL(50)),
    ("truncate(pushfwd(x -> 1 / x, Exponential(1)), interval(0, 2))", -0.5),
    ("truncate(locscale(Binomial(3, 0.5), 0, 0.1), interval(0.1, 0.2))", math.log(0.75)),
    ("truncate(locscale(Poisson(2), 1, 2), interval(2, inf))", math.log(-math.expm1(-2))),
    ("truncate(kchain(Bernoulli(0.5), k -> Normal(k, 1)), interval(50, inf))", np.logaddexp(TAIL(50), TAIL(49)) - math.log(2)),
    ("truncate(ksuperpose(Normal, [1, 2], [0, 1], 1), interval(50, inf))", np.logaddexp(TAIL(50), math.log(2) + TAIL(49))),
    ("truncate(truncate(Poisson(2), posintegers), interval(0, 1.5))", math.log(2) - 2),
    ("truncate(Lebesgue(reals), interval(1, 4))", math.log(3)),
    ("Lebesgue(stdsimplex(4))", -math.log(6)),
]  # fmt: skip


@pytest.mark.parametrize(("measure", "expected"), MASSES, ids=[row[0] for row in MASSES])
def test_mass(measure, expected):
    np.testing.assert_allclose(evaluate(f"{SHARED}out = log(totalmass({measure}))"), expected, rtol=1e-10)


SCALAR_LAWS = [
    "normalize(truncate(Gamma(2, 3), interval(0.5, 2)))",
    "normalize(superpose(weighted(3, Normal(-1, 1)), Exponential(2)))",
    "normalize(ksuperpose(Laplace, [1, 2], [0, 3], 0.5))",
    "normalize(weighted(x -> 1 + x^2, Normal(0, 1)))",
    "tilt(Cauchy(1, 2), Exponential(1))",
    "kchain(Exponential(2), v -> Normal(1, sqrt(v)))",
    "kchain(InverseGamma(3, 2), v -> Normal(1, sqrt(v)))",
    "locscale(StudentT(3), 1, -2)",
    "lawof(invlogit(a / 3))",
    *(
        f"pushfwd({name}, Normal(0.2, 0.5))"
        for name in ["exp", "expm1", "invlogit", "invprobit", "atan", "sinh", "asinh", "tanh"]
    ),
    *(f"pushfwd({name}, Beta(2, 3))" for name in ("log", "log1p", "log10", "logit", "probit", "sqrt", "x -> x^-1.5")),
]


@pytest.mark.parametrize("measure", SCALAR_LAWS)
def test_density_integrates_to_one(measure):
    # The factor hides the density from the exact rules.
    source = f"{SHARED}out = totalmass(weighted((x, m) -> 2 * densityof(m, x), Lebesgue(reals), {measure}))"
    assert evaluate(source, integration=Integration(rtol=1e-8)) == pytest.approx(2, rel=1e-7)


SPELLINGS = [
    (
        "(z = 0.3, a = 1.1)",
        "lawof(record(z = z, a = a))",
        "jointchain(z = Normal(0, 2), a = z -> Normal(z, 1))",
        "jointchain(lawof(record(z = z)), r -> joint(a = Normal(r.z, 1)))",
        'relabel(jointchain(Normal(0, 2), fn(Normal(_, 1))), ["z", "a"])',
        'jointchain(disintegrate(["a"], lawof((z = z, a = a)))[2], disintegrate(["a"], lawof((z = z, a = a)))[1])',
        'pushfwd(fn(get(_, ["z", "a"])), lawof((z = z, a = a, b = b)))',
    ),
    ("0.7", "Normal(0, sqrt(5))", "lawof(a)", "kchain(lawof(z), kernelof(a, z))", "pushfwd(r -> r.b, lawof((a = a, b = b)))"),
    (
        "[0.5, 0.9, -1.4]",
        "tilt(iid(Normal(0.4, 1.7), 3), Lebesgue(zerosum(3)))",
        "tilt(s -> iid(Normal(0, s), 3), Lebesgue(zerosum(3)))(1.7)",
        "normalize(logweighted((x, p) -> logdensityof(p, x), Lebesgue(zerosum(3)), iid(Normal(0.4, 1.7), 3)))",
    ),
    (
        "0.7",
        "normalize(truncate(Normal(1, 2), posreals))",
        "normalize(truncate(m -> Normal(m, 2), posreals))(1)",
        "normalize(weighted(3, truncate(locscale(Normal(0, 1), 1, 2), posreals)))",
        "tilt(Normal(1, 2), Lebesgue(posreals))",
    ),
]  # fmt: skip


@pytest.mark.parametrize("row", SPELLINGS, ids=[row[1] for row in SPELLINGS])
def test_spellings_agree(row):
    point, first, *others = row
    np.testing.assert_allclose([density(other, point) for other in others], density(first, point), rtol=1e-12)


DISINTEGRATIONS = [
    ('"a", lawof((z = z, a = a))', "k(z = 1.0), 3.0", N(2), "(z = 1.0)", N(1, 0, 2)),
    ('["u"], lawof((w = exp(z), u = a))', "k(w = 1.0), (u = 3.0)", N(3), "(w = 1.0)", N(0, 0, 2)),
    ("[2], jointchain(Normal(0, 2), x -> Normal(x, 1))", "k([1.0]), [3.0]", N(2), "[1.0]", N(1, 0, 2)),
    ("2, Normal.([0, 1, 2], 1)", "k([0.0, 0.0]), 3.0", N(2), "[0.0, 0.0]", N(0) + N(2)),
    ('"x", joint(x = weighted(3, Normal(0, 1)), y = Lebesgue(reals))', "k(y = 1.0), 2.0", N(2), "(y = 1.0)", math.log(3)),
    (
        '"e", jointchain(n = Exponential(1), e = n -> PoissonProcess(weighted(n, Normal(0, 1))))',
        "k(n = 2.0), [1.0]",
        math.log(2) + N(1) - 2,
        "(n = 2.0)",
        -2,
    ),
]  # fmt: skip


@pytest.mark.parametrize(("arguments", "query", "conditional", "point", "marginal"), DISINTEGRATIONS)
def test_disintegration(arguments, query, conditional, point, marginal):
    source = f"{SHARED}k, m = disintegrate({arguments})\nout = [logdensityof({query}), logdensityof(m, {point})]"
    np.testing.assert_allclose(evaluate(source), [conditional, marginal], rtol=1e-12)


def two(first, second):
    return f"superpose(weighted({first}, Normal(0, 1)), weighted({second}, Cauchy(0, 1)))"


@pytest.mark.parametrize(
    ("mixture", "is_proved"),
    [
        ("ksuperpose(Normal, [0.1, 0.2, 0.7], [0, 1, 2], 1)", True),
        ("ksuperpose(Normal, fill(0.3333333333333333, 3), [0, 1, 2], 1)", False),
        ("ksuperpose(Normal, p, [0, 1], 1)", True),
        ("ksuperpose(Normal, softmax([r, 0]), [0, 1], 1)", True),
        (two("w", "1 - w"), True),
        (two("1 - invlogit(r)", "invlogit(r)"), True),
        (two("r", "1 - r"), False),
        (two("w", "1 - elementof(unitinterval)"), False),
        (two("p[2]", "p[1]"), True),
        (two("p[1]", "p[1]"), False),
    ],
)
def test_only_mixtures_of_mass_one_can_be_drawn_from(mixture, is_proved):
    source = f"w ~ Beta(1, 1)\nr = elementof(reals)\np ~ Dirichlet([1, 1])\nx ~ {mixture}"
    with nullcontext() if is_proved else pytest.raises(CompilationError, match="normalize"):
        flatppl(source)


REFUSALS = [
    ("lawof(record(u = a, v = a))", "(u = 1.0, v = 1.0)", "singular"),
    ("lawof(record(u = a, v = exp(a)))", "(u = 0.0, v = 1.0)", "singular"),
    ("iid(lawof([a, a]), 1)", "[[1.0, 1.0]]", "singular"),
    ("superpose(Normal(0, 1), Dirac(0.0))", "0.0", "reference"),
    ("superpose(Normal(0, 1), pushfwd(exp, Poisson(1)))", "1.0", "reference"),
    ("superpose(Normal(0, 1), lawof(exp(draw(Poisson(1)))))", "1.0", "reference"),
    ("superpose(Dirichlet([1, 1, 1]), iid(Normal(0, 1), 3))", "[0.2, 0.3, 0.5]", "reference"),
    ("pushfwd(sin, Normal(0, 1))", "0.5", "bijection"),
    ("pushfwd(x -> 0 * x, Normal(0, 1))", "0.5", "bijection"),
    ("pushfwd(log, Normal(0, 1))", "0.5", "one-to-one"),
    ("pushfwd(x -> x^2, Normal(0, 1))", "0.5", "one-to-one"),
    ("pushfwd(log, Poisson(1))", "0.0", "infinity"),
    ("pushfwd(x -> exp.(x), Dirichlet([1, 1]))", "[1.5, 1.5]", "common scale"),
    ("pushfwd(fn(get(_, [1, 1])), iid(Normal(0, 1), 3))", "[1.0, 1.0]", "no density"),
    ("pushfwd(fn(get(_, [1])), Dirichlet([1, 1, 1]))", "[0.5]", "bijection"),
    ("kchain(Cauchy(0, 1), x -> Normal(x, 1))", "0.5", "Integration"),
    ("kchain(Poisson(1), x -> Normal(x, 1))", "0.5", "few values"),
    ("normalize(weighted(x -> 1 + x^2, Normal(0, 1)))", "0.5", "Integration"),
    ("tilt(Normal(0, 1), iid(Normal(0, 1), 2))", "0.5", "operand"),
    ("tilt(m -> Normal(m, 1), s -> Normal(0, s))(1)", "0.5", "inputs"),
    ("jointchain(a = Normal(0, 1), b = c -> Normal(c, 1))", "(a = 1.0, b = 1.0)", "`c`"),
    ("jointchain(Normal(0, 1), Normal(0, 1))", "[1.0, 1.0]", "kernel"),
    ('disintegrate("z", lawof((z = z, a = a)))[2]', "(a = 1.0)", "structural"),
    ('disintegrate("b", lawof((a = a, b = b)))[2]', "(a = 1.0)", "structural"),
    ('disintegrate(["a", "b"], lawof((a = a, b = b)))[2]', "(a = 1.0)", "leave some"),
    ("restrict(lawof((z = z, a = a)), (q = 1.0))", "(a = 1.0)", "`q`"),
    ("BinnedPoissonProcess((x = [0, 1]), Normal(0, 1))", "[1]", "edges"),
    ("normalize(truncate(Lebesgue(reals), posreals))", "0.5", "infinite mass"),
    ("lawof(a * draw(Bernoulli(0.5)))", "0.5", "atom"),
    ("m -> Normal(m, 1)", "0.5", "kernel"),
]


@pytest.mark.parametrize(("measure", "point", "cause"), REFUSALS)
def test_refusal(measure, point, cause):
    with pytest.raises(CompilationError) as caught:
        density(measure, point)
    assert cause in caught.value.message
