"""The distributions over vectors and matrices."""

import itertools
import math

import jax
import numpy as np
import pytest
from helpers import evaluate
from scipy import special, stats

import flatppl

S = np.array([[2, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 0.7]])
X = np.array([[1.5, -0.2, 0.1], [-0.2, 0.8, 0.3], [0.1, 0.3, 2.0]])
C = np.array([[1, 0.3, -0.2], [0.3, 1, 0.5], [-0.2, 0.5, 1]])
MU, ALPHA, SHARES = [0.4, -1.0, 2.0], [2.5, 1.7, 0.8], [0.2, 0.5, 0.3]
DATA = "\n".join(f"{name} = rowstack({m.tolist()})" for name, m in {"S": S, "X": X, "C": C}.items())
DATA += "\nindefinite = rowstack([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]])\n"


def lkj(c, eta):
    n = len(c)
    log_c = sum(
        (n - k) * ((2 * eta - 2 + n - k) * math.log(2) + special.betaln(*[eta + (n - k - 1) / 2] * 2))
        for k in range(1, n)
    )
    return (eta - 1) * np.linalg.slogdet(c)[1] - log_c


def lkj_cholesky(factor, eta):
    return lkj(factor @ factor.T, eta) + np.arange(len(factor))[::-1] @ np.log(np.diag(factor))


@pytest.mark.parametrize(
    ("measure", "x", "expected"),
    [
        (f"MvNormal({MU}, S)", [1.3, 0.2, -0.5], stats.multivariate_normal(MU, S).logpdf([1.3, 0.2, -0.5])),
        (f"MvNormal({MU}, S)", [1e6, 0.2, -0.5], stats.multivariate_normal(MU, S).logpdf([1e6, 0.2, -0.5])),
        (f"MvNormal({MU}, S)", "[inf, inf, 0]", -math.inf),
        ("Wishart(4.5, S)", "X", stats.wishart(4.5, S).logpdf(X)),
        ("Wishart(300, S)", "1e-9 * X", stats.wishart(300, S).logpdf(1e-9 * X)),
        ("InverseWishart(4.5, S)", "X", stats.invwishart(4.5, S).logpdf(X)),
        ("LKJ(3, 2.5)", "C", lkj(C, 2.5)),
        ("LKJ(3, 1e4)", "C", lkj(C, 1e4)),
        ("LKJ(3, 1)", "C", -math.log(math.pi**2 / 2)),
        ("LKJ(1, 2.5)", "rowstack([[1]])", 0.0),
        ("LKJCholesky(3, 2.5)", "lower_cholesky(C)", lkj_cholesky(np.linalg.cholesky(C), 2.5)),
        ("LKJCholesky(2, 2.5)", "rowstack([[1, 0], [0.6, -0.8]])", -math.inf),
        *((measure, "indefinite", -math.inf) for measure in ("Wishart(4.5, S)", "InverseWishart(4, S)", "LKJ(3, 2)")),
        (f"Dirichlet({ALPHA})", SHARES, stats.dirichlet(ALPHA).logpdf(SHARES)),
        (f"Dirichlet({ALPHA})", [-0.1, 0.6, 0.5], -math.inf),
        (f"Dirichlet({ALPHA})", [0.0, 0.5, 0.5], -math.inf),
        ("Dirichlet([1, 2, 3])", [0.0, 0.5, 0.5], math.log(60 * 0.5**3)),
        (f"Multinomial(7, {SHARES})", [1, 4, 2], stats.multinomial(7, SHARES).logpmf([1, 4, 2])),
        (f"Multinomial(7, {SHARES})", [1, 4, 1], -math.inf),
        (f"Multinomial(7, {SHARES})", [-1, 4, 4], -math.inf),
        ("Multinomial(2, [0.0, 0.5, 0.5])", [0, 1, 1], math.log(0.5)),
    ],
)
def test_density(measure, x, expected):
    assert evaluate(f"{DATA}out = logdensityof({measure}, {x})") == pytest.approx(expected, rel=1e-11, abs=1e-13)


@pytest.mark.parametrize(
    ("measure", "x"),
    [
        (f"MvNormal({MU}, t * S)", MU),
        ("Wishart(4.5, t * S)", "X"),
        ("Wishart(2.9 + t, S)", "X"),
        ("InverseWishart(4.5, t * S)", "X"),
        ("LKJ(3, t)", "C"),
        ("LKJCholesky(3, t)", "lower_cholesky(C)"),
        ("Dirichlet([1, t, 2])", SHARES),
        ("Multinomial(2, [t, 1.5, 0.5])", [0, 1, 1]),
        ("Categorical([t, 1.5, 0.5])", 2),
    ],
)
def test_an_invalid_parameter_gives_nan_or_an_error(measure, x):
    assert np.isnan(evaluate(f"{DATA}t = elementof(reals)\nout = logdensityof({measure}, {x})", t=-1.0))
    with pytest.raises(flatppl.CompilationError, match="must be"):
        flatppl.flatppl(f"{DATA}t = -1\nm = {measure}")


def densities(measure, points, each="p"):
    source = f"ps = elementof(cartpow(cartpow(reals, {points.shape[1]}), {len(points)}))\n"
    return evaluate(f"{DATA}{source}out = broadcast(p -> densityof({measure}, {each}), ps)", ps=points)


def grid(dimensions, points=16):
    """A Gauss rule on the unit cube."""
    x, w = np.polynomial.legendre.leggauss(points)
    return np.array(list(itertools.product((x + 1) / 2, repeat=dimensions))).T, np.prod(
        list(itertools.product(w / 2, repeat=dimensions)), 1
    )


def test_masses_are_one():
    counts = np.array(list(itertools.product(range(8), repeat=3)))
    assert densities(f"Multinomial(7, {SHARES})", counts).sum() == pytest.approx(1, abs=1e-12)
    (u, v), w = grid(2)
    simplex = np.c_[u, (1 - u) * v, (1 - u) * (1 - v)]
    assert densities("Dirichlet([3, 2, 4])", simplex) @ (w * (1 - u)) == pytest.approx(1, abs=1e-12)
    (u, v), w = grid(2, 64)
    normal = "MvNormal([0.4, -1], rowstack([[2, 0.6], [0.6, 1]]))"
    assert densities(normal, 24 * np.c_[u, v] - 12) @ w * 24**2 == pytest.approx(1, abs=1e-9)
    angles, w = grid(3)
    (a, b, c), (p, q, r), w = np.cos(np.pi * angles), np.sin(np.pi * angles), w * np.pi**3
    factor = "rowstack([[1, 0, 0], [p[1], p[2], 0], [p[3], p[4], p[5]]])"
    rows = np.c_[a, p, b, q * c, q * r]
    assert densities("LKJCholesky(3, 1.5)", rows, factor) @ (w * p * q * q * r) == pytest.approx(1, abs=1e-8)
    assert densities("LKJ(3, 1.5)", rows, f"row_gram({factor})") @ (w * p * p * q * q * r) == pytest.approx(1, abs=1e-8)
    (a, b, c), w = grid(3, 32)
    s, t, r = np.exp(4.6 * a - 1.2), np.exp(4.6 * b - 1.2), 2 * c - 1
    entries, w = np.c_[s * s, s * t * r, t * t], w * 4 * (s * t) ** 3 * 2 * 4.6**2
    scale, x = "rowstack([[1, 0.2], [0.2, 0.8]])", "rowstack([[p[1], p[2]], [p[2], p[3]]])"
    assert densities(f"Wishart(9, {scale})", entries, x) @ w == pytest.approx(1, abs=1e-4)
    assert densities(f"InverseWishart(7, 20 * {scale})", entries, x) @ w == pytest.approx(1, abs=1e-4)


def draws(measure):
    return flatppl.flatppl(f"{DATA}m = {measure}").sample("m", 20_000, seed=5)


def assert_follows(x, law):
    assert stats.kstest(x, law.cdf).pvalue > 1e-4


@pytest.mark.parametrize("a", [np.array([1.0, 0, 0]), np.array([0, 0, 1.0]), np.array([0.5, -2.0, 1.0])])
def test_samplers_through_their_projections(a):
    assert_follows(draws(f"MvNormal({MU}, S)") @ a, stats.norm(a @ MU, math.sqrt(a @ S @ a)))
    assert_follows(draws("Wishart(3.5, S)") @ a @ a / (a @ S @ a), stats.chi2(3.5))
    assert_follows((a @ S @ a) / (draws("InverseWishart(4.5, S)") @ a @ a), stats.chi2(2.5))


def test_lkj_samplers():
    factors, matrices = draws("LKJCholesky(4, 0.7)"), draws("LKJ(4, 0.7)")
    np.testing.assert_allclose(factors @ factors.mT, matrices, atol=1e-14)
    assert (np.triu(factors, 1) == 0).all() and (np.diagonal(factors, 0, 1, 2) > 0).all()
    for i, j in itertools.combinations(range(4), 2):
        assert_follows(matrices[:, i, j], stats.beta(1.7, 1.7, -1, 2))


def test_simplex_and_count_samplers():
    x = draws(f"Dirichlet({ALPHA})")
    assert_follows(x[:, 2], stats.beta(0.8, 4.2))
    assert_follows(x[:, 0] / (1 - x[:, 2]), stats.beta(2.5, 1.7))
    np.testing.assert_allclose(draws("Dirichlet([1e-4, 1e-4])").sum(1), 1)
    rows, counts = np.unique(draws(f"Multinomial(4, {SHARES})"), axis=0, return_counts=True)
    assert stats.chisquare(counts, stats.multinomial(4, SHARES).pmf(rows) * counts.sum()).pvalue > 1e-4
    assert (draws("Multinomial(50, [0.5, 0.0, 0.5, 0.0])")[:, 1::2] == 0).all()
    p = np.array([0.1, 0.0, 0.3, 0.15, 0.45, 0.0])
    for name, first in (("Categorical", 1), ("Categorical0", 0)):
        counts = np.bincount(draws(f"{name}({p.tolist()})") - first, minlength=6)
        assert stats.chisquare(counts[p > 0], p[p > 0] * 20_000).pvalue > 1e-4


def test_jax_values_gradients_and_hessians():
    """Along a path through the parameters and the point, against differences of the independent densities."""
    cases = {
        f"MvNormal(t * {MU}, S + t * X), {SHARES}": lambda t: stats.multivariate_normal(
            t * np.array(MU), S + t * X
        ).logpdf(SHARES),
        "Wishart(4 + t, S + t * C), X + t * C": lambda t: stats.wishart(4 + t, S + t * C).logpdf(X + t * C),
        "InverseWishart(4 + t, S + t * C), X + t * C": lambda t: stats.invwishart(4 + t, S + t * C).logpdf(X + t * C),
        "LKJ(3, 1 + t), t * C + (1 - t) * eye(3)": lambda t: lkj(t * C + (1 - t) * np.eye(3), 1 + t),
        "LKJCholesky(3, t), lower_cholesky(C)": lambda t: lkj_cholesky(np.linalg.cholesky(C), t),
        f"Dirichlet([t, 2, 3 * t]), {SHARES}": lambda t: stats.dirichlet([t, 2, 3 * t]).logpdf(SHARES),
        "Multinomial(5, [t, 0, 1 - t]), [2, 0, 3]": lambda t: stats.binom(5, t).logpmf(2),
        "Categorical([t, 0, 1 - t]), 3": lambda t: math.log(1 - t),
    }
    terms = ", ".join(f"logdensityof({case})" for case in cases)
    module = flatppl.flatppl(f"{DATA}t = elementof(reals)\ninputs = t\noutputs = [{terms}]")
    with jax.enable_x64(True):
        f = module.compile(dtype="float64")
        got = jax.jit(lambda t: (f(t), jax.jacrev(f)(t), jax.jacfwd(jax.jacrev(f))(t)))(0.6)
    h = 1e-4
    before, at, after = (np.array([exact(0.6 + step) for exact in cases.values()]) for step in (-h, 0, h))
    np.testing.assert_allclose(got[0], at, 1e-12)
    np.testing.assert_allclose(got[1:], [(after - before) / (2 * h), (after - 2 * at + before) / h**2], 1e-5)
