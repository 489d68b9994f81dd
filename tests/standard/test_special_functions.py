"""The module `special-functions` against mpmath."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
from standard_modules import Lowered, assert_jets, exact_jets, value

from flatppl import program as P
from flatppl.program.quadrature import slope

MODULE = "special-functions"
INF, NAN = np.inf, np.nan


def log_tail(own, other):
    return mp.log(own) if own < 0.5 else mp.log1p(-other)


def lower_gamma(a, x):
    return x**a * mp.exp(-x) / mp.gamma(a + 1) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def upper_gamma(a, x):
    return mp.gammainc(a, x, regularized=True) if x > a + 40 * (1 + a**0.5) else 1 - lower_gamma(a, x)


def lower_beta(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return 1 - lower_beta(b, a, 1 - x)
    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)


def upper_beta(a, b, x):
    return lower_beta(b, a, 1 - x)


GAMMA = [(1e-3, 1e-12), (1e-3, 0.2), (0.5, 0.4), (2.5, 2.5), (3, 1e-30), (31, 40), (4.5, 600), (1e4, 9950)]
BETA = [(0.5, 0.5, 0.3), (1e-2, 3, 0.2), (2, 1e-2, 0.9), (3, 4, 1e-20), (40, 60, 0.4), (5, 800, 0.5), (2e3, 0.5, 0.999)]
ORDINARY = [(0.3, 1e-6), (1.2, 0.7), (2.5, 3), (7.3, 7.3), (40.5, 5), (0.25, 60), (-3.3, 2.5)]
REFERENCES = {
    "erf": (mp.erf, [[-3], [1e-8], [0.5]]),
    "erfc": (mp.erfc, [[-3], [0.5], [25]]),
    "erfcx": (lambda x: mp.exp(x * x) * mp.erfc(x), [[-20], [0.1], [5.6], [5.7], [26.6]]),
    "log_ndtr": (lambda x: log_tail(mp.ncdf(x), mp.ncdf(-x)), [[-1e4], [-20.1], [-8.1], [-7.9], [0.3], [7], [30]]),
    "digamma": (mp.digamma, [[-20.4], [-0.5], [1e-6], [3], [1e6]]),
    "airy": (mp.airyai, [[-100], [-2], [0.01], [1], [50]]),
    "gammainc": (lower_gamma, GAMMA[:6]),
    "gammaincc": (upper_gamma, GAMMA[:4] + GAMMA[5:]),
    "log_gammainc": (lambda *x: log_tail(lower_gamma(*x), upper_gamma(*x)), [*GAMMA, (900, 2)]),
    "log_gammaincc": (lambda *x: log_tail(upper_gamma(*x), lower_gamma(*x)), [*GAMMA, (2.5, 1e5)]),
    "beta": (mp.beta, [(8.5, 9), (0.01, 300)]),
    "logbeta": (lambda a, b: mp.log(mp.beta(a, b)), [(8.5, 9), (3, 3), (1e-6, 2), (0.5, 1e12), (1e6, 2e6)]),
    "betainc": (lower_beta, BETA[:5]),
    "betaincc": (upper_beta, BETA[:3] + BETA[4:]),
    "log_betainc": (lambda *x: log_tail(lower_beta(*x), upper_beta(*x)), [*BETA, (900, 2, 0.01)]),
    "log_betaincc": (lambda *x: log_tail(upper_beta(*x), lower_beta(*x)), [*BETA[:3], *BETA[4:], (2, 900, 0.99)]),
    "bessel_j": (mp.besselj, ORDINARY),
    "bessel_y": (mp.bessely, ORDINARY),
    "bessel_i": (mp.besseli, ORDINARY),
    "bessel_k": (mp.besselk, ORDINARY),
    "bessel_i_scaled": (lambda v, z: mp.besseli(v, z) * mp.exp(-z), ORDINARY),
    "bessel_k_scaled": (lambda v, z: mp.besselk(v, z) * mp.exp(z), [*ORDINARY[:3], (1.3, 2e3)]),
    "log_bessel_i": (lambda v, z: mp.log(mp.besseli(v, z)), [*ORDINARY[:-1], (500, 0.5), (0, 0.05), (0, 3)]),
    "log_bessel_k": (lambda v, z: mp.log(mp.besselk(v, z)), [*ORDINARY[:3], (500.3, 0.5)]),
}


@functools.cache
def lowered(name):
    size = len(REFERENCES[name][1][0])
    return Lowered(MODULE, f"m.{name}({', '.join(f't[{i + 1}]' for i in range(size))})", size)


@functools.cache
def expected(name):
    return exact_jets(*REFERENCES[name])


@pytest.mark.parametrize("name", REFERENCES)
def test_values_and_two_derivatives_in_numpy(name):
    assert_jets(lowered(name).numpy_jets(REFERENCES[name][1]), expected(name))


# The derivatives are the same expressions in both executors, so these stand for the rest in JAX.
IN_FULL = ["log_ndtr", "digamma", "log_gammaincc", "log_betainc", "log_bessel_k"]


@pytest.mark.parametrize("name", IN_FULL)
def test_values_and_two_derivatives_in_jax(name):
    assert_jets(lowered(name).jax_jets(REFERENCES[name][1]), expected(name))


@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in IN_FULL])
def test_values_in_jax(name):
    assert_jets(lowered(name).jax(REFERENCES[name][1]), expected(name)[:1])


@pytest.mark.parametrize("name", ["bessel_j", "bessel_y", "bessel_i_scaled", "bessel_k_scaled"])
def test_bessel_functions_over_a_wide_grid(name):
    points = list(itertools.product([0, 1, 2.5, -2, -4.5, 40], [1e-5, 0.3, 1.99, 2, 7.4, 39, 41, 300]))
    with mp.workdps(25):
        wanted = [float(REFERENCES[name][0](mp.mpf(v), mp.mpf(z))) for v, z in points]
    np.testing.assert_allclose(lowered(name).numpy(points)[0], wanted, rtol=1e-10)


def test_a_third_derivative_in_the_shape():
    a = P.variable("a")
    third = functools.reduce(slope, [a] * 3, P.log_gammaincc(a, 4.0))
    wanted = mp.diff(lambda a: mp.log(mp.gammainc(a, 4, regularized=True)), 2.5, 3)
    np.testing.assert_allclose(P.substitute([third], {a: P.constant(2.5)})[0].value, float(wanted), rtol=1e-10)


def test_many_rows_equal_single_rows():
    points = np.random.default_rng(0).uniform(0.1, 20, (700, 2))
    (together,) = lowered("log_gammainc").numpy(points)
    apart = np.concatenate([lowered("log_gammainc").numpy(part)[0] for part in np.split(points, 7)])
    np.testing.assert_allclose(together, apart, rtol=1e-14)


@pytest.mark.parametrize("order", [0, 1, 2, 7])
def test_polygamma(order):
    points = [[-40.3], [-2.5], [-1e-3], [0.4], [50]]
    function = Lowered(MODULE, f"m.polygamma({order}, t[1])", 1)
    with mp.workdps(40):
        wanted = [float(mp.psi(order, x)) for (x,) in points]
    np.testing.assert_allclose([function.numpy(points)[0], function.jax(points)[0]], [wanted] * 2, rtol=1e-11)


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        ("log_ndtr(-inf)", -INF),
        ("log_ndtr(inf)", 0),
        ("erfcx(inf)", 0),
        ("gammainc(2, 0)", 0),
        ("gammainc(2, inf)", 1),
        ("log_gammainc(2, 0)", -INF),
        ("log_gammaincc(2, inf)", -INF),
        ("gammainc(-1, 2)", NAN),
        ("gammaincc(1, -2)", NAN),
        ("betainc(2, 3, 0)", 0),
        ("betainc(2, 3, 1)", 1),
        ("log_betaincc(2, 3, 1)", -INF),
        ("betainc(2, 3, 1.5)", NAN),
        ("logbeta(-0.5, 3)", NAN),
        ("bessel_j(0, 0)", 1),
        ("bessel_j(-2, 0)", 0),
        ("bessel_j(3, -2.5)", -float(mp.besselj(3, 2.5))),
        ("bessel_i(2, -2.5)", float(mp.besseli(2, 2.5))),
        ("bessel_i_scaled(0.3, -2.5)", complex(mp.besseli(0.3, -2.5) * mp.exp(-2.5))),
        ("bessel_i_scaled(-0.5, 0)", INF),
        ("bessel_i_scaled(-1, 0)", 0),
        ("bessel_i_scaled(1, 1e9)", float(mp.besseli(1, 1e9) * mp.exp(-1e9))),
        ("bessel_k_scaled(1, 0)", INF),
        ("log_bessel_k(0, 0)", INF),
        ("log_bessel_k(0, 1e-300)", float(mp.log(mp.besselk(0, 1e-300)))),
        ("log_bessel_i(0, 0)", 0),
        ("log_bessel_i(2, 0)", -INF),
        ("airy(0)", float(mp.airyai(0))),
    ],
)
def test_ends(call, wanted):
    np.testing.assert_allclose(value(MODULE, f"m.{call}"), wanted, rtol=1e-11)


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        ("gammainc(1, t[1])", [0, 1, -1]),
        ("gammaincc(2, t[1])", [1, 0, -1]),
        ("betainc(1, 3, t[1])", [0, 3, -6]),
        ("betaincc(3, 2, 1 - t[1])", [0, 0, 12]),
        ("bessel_j(0, t[1])", [1, 0, -0.5]),
        ("bessel_j(1, t[1])", [0, 0.5, 0]),
        ("bessel_i(2, t[1])", [0, 0, 0.25]),
        ("log_bessel_i(0, t[1])", [0, 0, 0.5]),
        ("airy(t[1])", [float(mp.airyai(0, k)) for k in range(3)]),
    ],
)
def test_derivatives_at_zero(call, wanted):
    jets = Lowered(MODULE, f"m.{call}", 1).numpy_jets([[0.0]])
    np.testing.assert_allclose([x.item() for x in jets], wanted, atol=1e-13)
