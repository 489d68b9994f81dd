"""Numerical integrals, and the derivatives of densities that need an integral or a sum."""

# ruff: noqa: E501 (one case to a line)

import math

import jax
import mpmath as mp
import numpy as np
import pytest
from helpers import evaluate
from scipy import integrate, special, stats

import flatppl
from flatppl import CompilationError, Integration
from flatppl import program as P
from flatppl.api.module import evaluator_of, graph_of
from flatppl.measures.base import Lowering
from flatppl.program import adaptive
from flatppl.program.hessian import derivatives
from flatppl.program.interpreter import Interpreter

TIGHT = Integration(rtol=1e-10)


def quad(function, *ends):
    return math.log(integrate.quad(function, *ends, epsabs=0, epsrel=1e-12)[0])


INTEGRALS = [
    ("weighted(x -> x^4, Lebesgue(interval(-1, 2)))", math.log(33 / 5)),
    ("weighted(x -> 1 / (1 + x^2), Lebesgue(reals))", math.log(math.pi)),
    ("weighted(x -> 1 / sqrt(x * (1 - x)), Lebesgue(interval(0, 1)))", math.log(math.pi)),
    ("weighted(x -> x^-0.7 * exp(-x), Lebesgue(posreals))", math.lgamma(0.3)),
    ("weighted(x -> x^-1.5, Lebesgue(interval(4, inf)))", 0.0),
    ("logweighted(x -> x, Lebesgue(interval(-inf, -5000)))", -5000),
    ("logweighted(x -> -abs(x - 1e4) * 1e3, Lebesgue(reals))", math.log(2e-3)),
    ("logweighted(x -> -cosh(300 * (x - 0.5)), Lebesgue(interval(0, 1)))", math.log(2 * special.k0(1) / 300)),
    ("weighted(x -> 1 + 1e4 * exp(-((x - 37) / 1e-3)^2), Lebesgue(interval(0, 100)))", math.log(100 + 10 * math.pi**0.5)),
    ("weighted(x -> ifelse(x^2 < 2, 3, 1), Lebesgue(interval(-5, 5)))", math.log(10 + 4 * 2**0.5)),
    ("weighted(x -> stepwise([0, 0.3, 2], [1, 5], x), Lebesgue(interval(0, 2)))", math.log(8.8)),
    ("weighted(x -> exp(x) / (1 + exp(x))^2, Lebesgue(reals))", 0.0),
    ("weighted(x -> x^2, Normal(1e5, 1e-2))", math.log(1e10 + 1e-4)),
    ("weighted(x -> x^2, superpose(Dirac(3.0), Normal(0, 2)))", math.log(13)),
    ("weighted(x -> max(x, 0), Lebesgue(interval(-2, -1)))", -math.inf),
    ("truncate(weighted(x -> x^2, Exponential(1)), interval(800, inf))", math.log(800**2 + 1602) - 800),
    ("truncate(kchain(Normal(0, 2), z -> Normal(z, 1)), interval(80, inf))", stats.norm.logsf(80, 0, 5**0.5)),
    ("weighted(v -> exp(v[1] * v[2]), Lebesgue(cartpow(unitinterval, 2)))", quad(lambda x: math.expm1(x) / x, 0, 1)),
    ("weighted((x, y) -> ifelse(y < x, x, 0), Lebesgue(cartprod(x = unitinterval, y = interval(0, 2))))", -math.log(3)),
    ("weighted(x -> 1 + cos(x), VonMises(0, 2))", math.log(1 + special.i1(2) / special.i0(2))),
    # Failures
    ("weighted(x -> 1 / x, Lebesgue(interval(0, 1)))", math.nan),
    ("weighted(x -> 1 / x, Lebesgue(interval(1, inf)))", math.nan),
    ("weighted(x -> x, Lebesgue(interval(-1, 2)))", math.nan),
    ("weighted(x -> sqrt(100 - x) / (1 + x^2), Lebesgue(posreals))", math.nan),
    ("weighted(x -> 2 + sin(1e4 * x), Lebesgue(interval(0, 10)))", math.nan),
]  # fmt: skip


@pytest.mark.parametrize(("measure", "expected"), INTEGRALS, ids=[row[0] for row in INTEGRALS])
def test_integral(measure, expected):
    result = evaluate(f"out = log(totalmass({measure}))", integration=TIGHT)
    np.testing.assert_allclose(result, expected, rtol=1e-12, atol=2e-9)


def poisson_lognormal(count):
    return quad(lambda z: stats.norm.pdf(z) * stats.poisson.pmf(count, math.exp(z)), -12, 12)


MARGINALS = [
    ("z ~ Cauchy(0, 2); y ~ Normal(z, 1)", "0.5", math.log(special.voigt_profile(0.5, 1, 2))),
    ("z ~ Normal(0, 1); y ~ Normal(0, exp(z))", "0.5", quad(lambda z: stats.norm.pdf(z) * stats.norm.pdf(0.5, 0, math.exp(z)), -12, 12)),
    ("z ~ iid(Normal(0, 1), 3); y ~ Poisson.(exp.(z))", "[0, 3, 40]", sum(map(poisson_lognormal, [0, 3, 40]))),
    ("t ~ Exponential(1); y ~ Uniform(interval(0, t))", "0.5", math.log(special.exp1(0.5))),
    ("u ~ Uniform(interval(0, 1)); v ~ Uniform(interval(0, 1)); y = u + v", "1.3", math.log(0.7)),
    ("z ~ LogNormal(0, 1); y ~ iid(Poisson(z), 2000)", "fill(0, 2000)", quad(lambda z: stats.norm.pdf(z) * math.exp(-2000 * math.exp(z)), -15, 0)),
]  # fmt: skip


@pytest.mark.parametrize(("model", "point", "expected"), MARGINALS, ids=[row[0] for row in MARGINALS])
def test_numerical_marginal(model, point, expected):
    source = f"{model.replace('; ', chr(10))}\nout = logdensityof(lawof(y), {point})"
    assert evaluate(source, integration=TIGHT) == pytest.approx(expected, abs=1e-9)


def test_two_unbounded_latents_are_refused():
    source = "a ~ Cauchy(0, 1)\nb ~ Cauchy(a, 1)\ny ~ Cauchy(b, 1)\nout = logdensityof(lawof(y), 0.0)"
    with pytest.raises(CompilationError, match="one dimension"):
        evaluate(source, integration=TIGHT)


def compiled(expression, **options):
    source = f"p = elementof(cartpow(reals, 2))\na = p[1]\nb = p[2]\ninputs = p\noutputs = {expression}"
    return flatppl.flatppl(source).compile(**options)


SMOOTH = {
    "bounds and breaks": "log(totalmass(weighted((x, c) -> ifelse(x < c, 3, 1) * exp(-c * x^2), Lebesgue(interval(-b, inf)), a)))",
    "bins": "logdensityof(BinnedPoissonProcess([0, 1, 2], weighted((x, c) -> 1 + c * x^2, Normal(b, 1), a)), [1, 3])",
    "latent": "logdensityof(kchain(Normal(a, b), z -> Normal(0, exp(z))), 0.5)",
    "exact marginals": """(logdensityof(kchain(Gamma(a, b), r -> iid(Poisson(r), 2)), [1, 4])
        + logdensityof(kchain(Beta(a, b), q -> Binomial(5, q)), 2)
        + logdensityof(kchain(Exponential(a), v -> Normal(0, sqrt(v))), b)
        + logdensityof(kchain(Normal(a, b), z -> iid(Normal(z, 1), 2)), [1, 4])
        + logdensityof(kchain(iid(Bernoulli(a), 2), k -> Normal.(k, 1)), [b, 4]))""",
    "masses and maps": """(log(totalmass(truncate(iid(Normal(a, b), 2), cartpow(interval(60, inf), 2))))
        + log(totalmass(truncate(locscale(Logistic(0, 1), a, b), interval(1, inf))))
        + logdensityof(superpose(weighted(a, Gamma(b, 1)), Normal(a, b)), -1.0)
        + logdensityof(tilt(iid(Normal(a, b), 2), Lebesgue(zerosum(2))), [1, -1]))""",
}


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_match_differences(name):
    with jax.enable_x64(True):
        function = compiled(SMOOTH[name], dtype="float64", integration=TIGHT)
        jet = jax.jit(lambda p: (*jax.value_and_grad(function)(p), jax.hessian(function)(p)))
        point, step = np.array([0.4, 1.3]), 1e-5
        _, gradient, hessian = jet(point)
        for axis, shift in enumerate(step * np.eye(2)):
            above, below = jet(point + shift), jet(point - shift)
            np.testing.assert_allclose((above[0] - below[0]) / (2 * step), gradient[axis], rtol=1e-6, atol=1e-7)
            np.testing.assert_allclose((above[1] - below[1]) / (2 * step), hessian[axis], rtol=1e-6, atol=1e-7)
        assert np.isfinite(hessian).all()


def test_an_integral_has_derivatives_without_jax():
    p, x = P.variable("p", (2,)), P.variable("x")
    rate, start = P.take(p, 0), P.take(p, 1)
    value = adaptive.log_integral(-rate * x, x, start, P.constant(math.inf), 1e-10, 0.0, 128)
    gradient, hessian = derivatives(value, p)
    with np.errstate(all="ignore"):
        results = Interpreter([p], [value, gradient, hessian.dense()]).run(np.array([2.0, 3.0]))
    for result, expected in zip(results, (-6 - math.log(2), [-3.5, -2], [[0.25, -1], [-1, 0]]), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-8)


def jet(model, a):
    """The value of `out` and its first two derivatives by `a`."""
    module = flatppl.flatppl(f"p = elementof(cartpow(reals, 1)); a = p[1]; {model}")
    evaluator, bindings = evaluator_of(module), graph_of(module).bindings
    with Lowering(TIGHT).applied():
        p, value = (evaluator(bindings[name]).node for name in ("p", "out"))
    gradient, hessian = derivatives(value, p)
    with np.errstate(all="ignore"):
        return [result.item() for result in Interpreter([p], [value, gradient, hessian.dense()]).run(np.array([a]))]


def below_lambert(a):
    return 3 + 2 * mp.lambertw(a)


def two_cells(a):
    """Each `y` has mean 1 where its `z^3 + z` is below `a` times its factor, and mean 0 above."""
    first, second = (mp.ncdf(mp.findroot(lambda z, k=k: z**3 + z - k * a, 1)) for k in (1, 2))
    low, high = mp.npdf(0), mp.npdf(1)
    return (first * high**2 + (second - first) * high * low + (1 - second) * low**2) * (
        first * low + (1 - first) * high
    )


def mass_of(weight, ends):
    return f"out = totalmass(weighted((x, c) -> {weight}, Lebesgue(interval({ends})), a))"


MOVING_JUMPS = [
    (mass_of("ifelse(x * exp(x) < c, 3, 1)", "0, 3"), below_lambert),
    (mass_of("ifelse(x^2 + x < c, exp(-x), 0)", "-inf, inf"), lambda a: 2 * mp.exp(0.5) * mp.sinh(mp.sqrt(a + 0.25))),
    (mass_of("ifelse(x < c * x^2, exp(-x), 0)", "0, inf"), lambda a: mp.exp(-1 / a)),
    (mass_of("ifelse(x^6 < c, 2, 1)", "-2, 2"), lambda a: 4 + 2 * mp.root(a, 6)),
    (mass_of("floor(c * x)", "0, 3"), lambda a: 9 - 6 / a),
    ("out = totalmass(weighted((v, c) -> ifelse(v[1] * exp(v[1]) < c, 3, 1), Lebesgue(cartprod(interval(0, 3), unitinterval)), a))", below_lambert),
    ("z ~ iid(Normal(0, 1), 2); u = z[[1, 2, 1]]; y ~ Normal.(ifelse.(u .^ 3 + u .< a * [1, 1, 2], 1, 0), 1); out = densityof(lawof(y), [0, 1, 0])", two_cells),
]  # fmt: skip


@pytest.mark.parametrize(("model", "exact"), MOVING_JUMPS)
def test_a_jump_that_moves_has_its_boundary_term(model, exact):
    np.testing.assert_allclose(jet(model, 1.3), [float(x) for x in mp.diffs(exact, 1.3, 2)], rtol=1e-7)


def test_jax_follows_a_moving_jump_in_single_precision():
    function = compiled(
        "totalmass(weighted((x, c) -> ifelse(x * exp(x) < c, 3, 1), Lebesgue(interval(0, b)), a))",
        integration=Integration(),
    )
    np.testing.assert_allclose(jax.jit(jax.grad(function))(np.float32([math.e, 3])), [1 / math.e, 1], rtol=1e-4)


def test_too_many_moving_jumps_leave_the_value_but_no_derivative():
    model = (
        "t ~ Exponential(1); y ~ iid(Uniform(interval(0, a * t)), 40); out = densityof(lawof(y), linspace(0.1, 2, 40))"
    )
    value, slope, _ = jet(model, 1.3)
    assert value == pytest.approx(special.expn(40, 2 / 1.3) / 1.3 / 2**39, rel=1e-7, abs=0)
    assert math.isnan(slope)


def test_many_moving_joins_of_a_smooth_density_keep_their_derivative():
    model = """hep = standard_module("particle-physics", "0.1"); t ~ Normal(0, 1); y ~ iid(hep.CrystalBall(t, a, 1, 3), 40)
        out = logdensityof(lawof(y), linspace(-2, 2, 40))"""
    y, t = np.linspace(-2, 2, 40)[:, None], np.linspace(-3, 4, 5001)
    above, below = (
        special.logsumexp(stats.norm.logpdf(t) + stats.crystalball.logpdf(y, 1, 3, t, a).sum(0))
        for a in (1.3001, 1.2999)
    )
    assert jet(model, 1.3)[1] == pytest.approx((above - below) / 2e-4, rel=1e-6)


def test_an_empty_bin_forbids_counts():
    source = """
        a = elementof(reals)
        counts = BinnedPoissonProcess([0, 1], weighted((x, c) -> c * exp(x), Lebesgue(unitinterval), a))
        out = [logdensityof(counts, [0]), logdensityof(counts, [1])]
    """
    np.testing.assert_array_equal(evaluate(source, integration=TIGHT, a=0.0), [0, -math.inf])


def test_single_precision_under_vmap():
    measure = "weighted((x, c) -> 1 / (1 + (c * x)^2), Lebesgue(interval(b, inf)), a)"
    function = compiled(f"totalmass({measure})", dtype="float32", integration=Integration())
    points = np.array([[1, 0], [30, -2], [0.01, 500], [0, 0]], np.float32)
    a, b = points[:3].T.astype(float)
    np.testing.assert_allclose(jax.vmap(function)(points), [*((np.pi / 2 - np.arctan(a * b)) / a), np.nan], rtol=2e-5)
