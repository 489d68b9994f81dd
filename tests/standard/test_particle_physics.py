"""The module `particle-physics` against mpmath, SciPy and pyhf."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pyhf
import pytest
from helpers import evaluate
from scipy import integrate, linalg, special, stats
from standard_modules import Lowered, assert_jets, exact_jets, value

import flatppl
from flatppl import program as P
from flatppl.builtins.standard import landau, line_shapes, peak_shapes

MODULE = "particle-physics"


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("logdensityof(m.CrystalBall(1, 0.5, 1.5, 3), -1)", -3.84440462176315),
        ("logdensityof(m.CrystalBall(1, 0.5, 1.5, 3), 1.25)", -0.411613973114167),
        ("logdensityof(m.DoubleSidedCrystalBall(1, 0.5, 0.8, 1.5, 1, 3, 4), 3)", -2.4851548307872),
        ("logdensityof(m.Argus(5, -3, 0.5), 4)", -0.843214539727035),
        ("logdensityof(m.Argus(5, 0, 0.5), 4)", -1.24479479884619),
        ("logdensityof(m.Argus(5, 2, 0.5), 4)", -1.85145901424589),
        ("logdensityof(m.Argus(5, 2, 0.5), 5)", -np.inf),
        ("logdensityof(m.RelativisticBreitWigner(3, 0.5), 2.5)", -1.22089950595611),
        ("logdensityof(m.RelativisticBreitWigner(3, 0.5), -1)", -np.inf),
        ("logdensityof(m.Voigtian(0, 0.6, 0.5), 1)", -1.76933639678073),
        ("logdensityof(m.Landau(1, 2), -3)", -3.8170429169306),
        ("logdensityof(m.Landau(1, 2), 3)", -2.62274464816574),
        ("logdensityof(m.Landau(1, 2), 21)", -5.11795711612623),
        ("logdensityof(m.Landau(0, 1), -1000)", -np.inf),
        ("logdensityof(m.BifurcatedNormal(0, 0.5, 2), 1)", -1.26708208451888),
        ("logdensityof(m.ContinuedPoisson(4), 2.5)", -1.73523769954735),
        ("logdensityof(m.ContinuedPoisson(0), 0.0)", 0),
        ("m.kallen(2, 3, 7)", 4 + 9 + 49 - 2 * (6 + 21 + 14)),
        ("m.breakup_momentum(0.775, 0.14, 0.14)", 0.361325684113377),
        ("m.breakup_momentum(0.2, 0.14, 0.14)", 0),
        ("m.blatt_weisskopf(1, 0.4, 1.5)", 0.514495755427527),
        ("m.blatt_weisskopf(0, 0, 1.5)", 1),
        ("m.resonance_breitwigner(0.5, 0.775, 0.15, 0.14, 0.14, 1, 1.5)", 5.16909815205073 + 4.96491125982642j),
        ("m.resonance_breitwigner(2, 3, 0.5, 0, 0, 0, 1)", 1 / (7 - 1.5j)),
        ("m.wignerd(1, 1, 0, 0.3)", -0.674536878161602),
        ("m.wignerd(2, 1, 0, 0.3)", -0.350499643366438),
        ("m.wignerd_doublearg(3, 1, -1, 0.3)", -0.562027579394464),
        ("m.wignerD(1, 1, 0, 0.2, 0.3, 0.7)", -0.674536878161602 * np.exp(-0.2j)),
        ("m.wignerD_doublearg(3, 1, -1, 0.2, 0.3, 0.7)", -0.562027579394464 * np.exp(0.25j)),
    ],
)
def test_check_values(expression, wanted):
    np.testing.assert_allclose(value(MODULE, expression), wanted, rtol=1e-12)


def side(t, a, n):
    return mp.exp(-t * t / 2) if t <= a else mp.exp(-a * a / 2) * (1 + a * (t - a) / n) ** -n


def side_area(a, n):
    return mp.sqrt(mp.pi / 2) * mp.erf(a / mp.sqrt(2)) + n * mp.exp(-a * a / 2) / (a * (n - 1))


def double_ball(x, m0, sl, sr, al, ar, nl, nr):
    height = side((m0 - x) / sl, al, nl) if x <= m0 else side((x - m0) / sr, ar, nr)
    return height / (sl * side_area(al, nl) + sr * side_area(ar, nr))


def argus(x, m, c, p):
    w = 1 - (x / m) ** 2
    return x * w**p * mp.exp(c * w) * 2 * (p + 1) / (m * m * mp.hyp1f1(p + 1, p + 2, c))


def breit_wigner(x, m, width):
    gamma = m * mp.sqrt(m * m + width * width)
    return mp.sqrt(8) * m * width * gamma / (mp.pi * mp.sqrt(m * m + gamma) * ((x * x - m * m) ** 2 + (m * width) ** 2))


def voigt(x, mean, width, sigma):
    z = (x - mean + 0.5j * width) / (sigma * mp.sqrt(2))
    return (mp.exp(-z * z) * mp.erfc(-1j * z)).real / (sigma * mp.sqrt(2 * mp.pi))


FAR = mp.mpf(100)
DENSITIES = {
    "CrystalBall": (
        lambda x, m0, sigma, a, n: double_ball(x, m0, sigma, sigma, a, FAR, n, FAR),
        [(-1, 1, 0.5, 1.5, 3), (1.25, 1, 0.5, 1.5, 3), (-1e6, 0, 1, 0.2, 200), (0.5, 0, 1, 40, 1.01)],
    ),
    "DoubleSidedCrystalBall": (double_ball, [(x, 1, 0.5, 0.8, 1.5, 1, 3, 4) for x in (-3, 0.8, 1.3, 3)]),
    "BifurcatedNormal": (lambda *x: double_ball(*x, FAR, FAR, FAR, FAR), [(1, 0, 0.5, 2), (-3, 0, 0.5, 2)]),
    "Argus": (argus, [(4, 5, c, p) for c, p in [(-50, 0.5), (-0.6, 2), (-0.4, 2), (0, 0.5), (20, 0.1), (400, 3)]]),
    "RelativisticBreitWigner": (breit_wigner, [(2.5, 3, 0.5), (91.2, 91.19, 1e-3), (1e4, 1, 5)]),
    "Voigtian": (
        voigt,
        [(1, 0, 0.6, 0.5), (0, 0, 1e-8, 1), (6, 0, 1e-8, 1), (40, 0, 1e-3, 1), (1, 0, 2, 1e-2), (3, 0, 17.7, 1)],
    ),
}


@functools.cache
def log_density(name, size):
    return Lowered(MODULE, f"logdensityof(m.{name}({', '.join(f't[{i}]' for i in range(2, size + 1))}), t[1])", size)


@pytest.mark.parametrize("name", DENSITIES)
def test_log_densities_and_two_derivatives(name):
    density, points = DENSITIES[name]
    wanted, function = exact_jets(lambda *x: mp.log(density(*x)), points), log_density(name, len(points[0]))
    assert_jets(function.numpy_jets(points), wanted)
    if name in ("CrystalBall", "Voigtian"):  # The others hold no primitive that is not differentiated elsewhere.
        assert_jets(function.jax_jets(points), wanted)
    else:
        assert_jets(function.jax(points), wanted[:1])


def landau_jets(z):
    """By the inverse Laplace transform of `s^s`, along two rays from the saddle."""
    with mp.workdps(20):
        saddle, turn = mp.exp(-1 - mp.mpf(z)), mp.expjpi(0.6 if z < 0 else 0.9)
        peak, reach = -saddle, mp.sqrt(saddle) if z < 0 else 1 / mp.mpf(z + 1)

        def moment(k):
            def integrand(r):
                s = saddle + reach * r * turn
                return (s**k * mp.exp(s * mp.log(s) + z * s - peak) * turn).imag

            return mp.quad(integrand, [0, 2, 10, 80]) * reach / mp.pi

        zeroth, first, second = map(moment, range(3))
        return [float(x) for x in (peak + mp.log(zeroth), first / zeroth, second / zeroth - (first / zeroth) ** 2)]


def test_landau_and_two_derivatives():
    points, function = (
        [[-12.5], [-11.5], [-2], [0.99], [1.01], [12], [1e3]],
        Lowered(MODULE, "logdensityof(m.Landau(0, 1), t[1])", 1),
    )
    wanted = np.array([landau_jets(z) for (z,) in points]).T
    for jets in (function.numpy_jets(points), function.jax_jets(points)):
        np.testing.assert_allclose([x.ravel() for x in jets], wanted, rtol=1e-10)


def test_the_landau_table_equals_its_integral():
    z = np.concatenate([np.linspace(-14, 10, 300), np.geomspace(10, 1e16, 200)])
    tabulated = at(landau.Landau.log_density, (0, 1))(z)
    np.testing.assert_allclose(tabulated.value, landau._log_landau(P.constant(z), 1).value, rtol=1e-12)


TAILS = [
    (peak_shapes.CrystalBall, (1, 0.5, 1.5, 3), [-np.inf, -50, 0.25, 0.5, 1, 2, 6, np.inf]),
    (peak_shapes.DoubleSidedCrystalBall, (1, 0.5, 0.8, 1.5, 1, 3, 4), [-np.inf, -2, 0.25, 1, 1.5, 1.8, 40, np.inf]),
    (peak_shapes.BifurcatedNormal, (0, 0.5, 2), [-np.inf, -4, -0.3, 0, 1, 12, np.inf]),
    (line_shapes.Argus, (5, -3, 0.5), [0, 1e-5, 0.5, 0.6, 2, 4, 4.99, 5]),
    (line_shapes.Argus, (5, -60, 1.5), [0, 1e-3, 0.5, 2, 4, 4.99, 5]),
    (line_shapes.Argus, (5, 40, 2), [0, 1e-3, 0.5, 2, 4, 5]),
    (line_shapes.RelativisticBreitWigner, (3, 0.5), [0, 1e-6, 2, 3, 4, 90, 100, 1e3, np.inf]),
    (landau.Landau, (1, 2), [-30, -8, -2, 2.9, 3.1, 50, 1e3, np.inf]),
]


def at(formula, parameters):
    return lambda x: formula(P.constant(np.asarray(x, float)), *(P.constant(float(p)) for p in parameters))


@pytest.mark.parametrize(("family", "parameters", "edges"), TAILS)
def test_tails_are_integrals_of_the_density(family, parameters, edges):
    density = at(family.log_density, parameters)
    parts = integrate.tanhsinh(lambda x: np.exp(density(x).value), edges[:-1], edges[1:], rtol=1e-13, minlevel=4)
    below, above = at(family.log_tails, parameters)(edges[1:-1])
    np.testing.assert_allclose(np.exp(below.value), np.cumsum(parts.integral)[:-1], rtol=1e-10)
    np.testing.assert_allclose(np.exp(above.value), np.cumsum(parts.integral[::-1])[-2::-1], rtol=1e-10)


@pytest.mark.parametrize(("family", "parameters"), [case[:2] for case in TAILS[:3]])
def test_quantiles_invert_the_tails(family, parameters):
    u = np.array([1e-12, 1e-3, 0.2, 0.5, 0.8, 0.999])
    below, _ = at(family.log_tails, parameters)(at(family.quantile, parameters)(u).value)
    np.testing.assert_allclose(np.exp(below.value), u, rtol=1e-11)


def test_a_window_of_a_crystal_ball_has_exact_derivatives():
    def wanted(m0, sigma, a, n):
        def beyond(t):
            if t > a:
                return n / (a * (n - 1)) * mp.exp(-a * a / 2) * (1 + a * (t - a) / n) ** (1 - n)
            return side_area(a, n) - mp.sqrt(mp.pi / 2) * mp.erf(t / mp.sqrt(2))

        return mp.log(side((m0 - 1) / sigma, a, n) / (sigma * (beyond((m0 - 3) / sigma) - beyond(m0 / sigma))))

    window = "normalize(truncate(m.CrystalBall(t[1], t[2], t[3], t[4]), interval(0, 3)))"
    points = [(1.4, 0.5, 1.5, 3), (1.2, 1, 2, 5), (9, 1, 1, 2)]
    assert_jets(Lowered(MODULE, f"logdensityof({window}, 1)", 4).numpy_jets(points), exact_jets(wanted, points))


@pytest.mark.parametrize("width", [1e-14, 1e-6, 0.02, 1, 300])
@pytest.mark.parametrize("x", [0, 0.3, 4, 8, 12, 1e3, 1e12])
def test_voigt_tails(x, width):
    def cauchy_tail(z):
        return mp.npdf(z) * mp.atan2(width / 2, x - z) / mp.pi

    near = [x + side * width * 10.0**k for side in (-1, 1) for k in range(0, 15, 2)]
    with mp.workdps(20):
        tail = (
            float(
                mp.quad(
                    lambda z: cauchy_tail(z) * 1e25,
                    sorted({-14, -5, 0, 5, 14, *(z for z in [x, *near] if abs(z) < 14)}),
                )
            )
            / 1e25
        )
    law = f"m.Voigtian(0, {width}, 1)"
    masses = f"[totalmass(truncate({law}, interval({x}, inf))), builtin_touniform({law}, {-x})]"
    np.testing.assert_allclose(evaluate(f'm = standard_module("{MODULE}", "0.1"); out = {masses}'), tail, rtol=1e-10)


def test_a_truncated_voigtian_has_exact_derivatives():
    z, weights = (list(map(mp.mpf, part)) for part in special.roots_hermitenorm(120))

    def wanted(mean, width, sigma):
        ends = [[mp.atan((end - mean - sigma * t) / (width / 2)) for t in z] for end in (1, 3)]
        return mp.log((mp.fdot(ends[1], weights) - mp.fdot(ends[0], weights)) / mp.pi / mp.fsum(weights))

    mass, points = "log(totalmass(truncate(m.Voigtian(t[1], t[2], t[3]), interval(1, 3))))", [(1, 2, 0.5), (4, 3, 0.7)]
    assert_jets(Lowered(MODULE, mass, 3).numpy_jets(points), exact_jets(wanted, points))


def voigt_cdf(x):
    z, weights = special.roots_hermitenorm(200)
    return stats.cauchy.cdf(x[:, None] - 0.5 * z, 1, 0.3) @ weights / weights.sum()


@pytest.mark.parametrize(
    ("law", "cdf"),
    [
        ("CrystalBall(1, 0.5, 1.5, 3)", stats.crystalball(1.5, 3, 1, 0.5).cdf),
        ("Argus(5, -2, 0.5)", stats.argus(2, scale=5).cdf),
        ("RelativisticBreitWigner(3, 0.5)", stats.rel_breitwigner(6, scale=0.5).cdf),
        ("Voigtian(1, 0.6, 0.5)", voigt_cdf),
        ("Landau(1, 2)", stats.landau(1 + 2 * np.log(np.pi / 2), np.pi).cdf),
    ],
)
def test_draws_follow_the_density(law, cdf):
    model = flatppl.flatppl(f'm = standard_module("{MODULE}", "0.1")\nx ~ m.{law}')
    assert stats.kstest(model.sample("x", 1000, seed=1), cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "code"),
    [("pwlin", 0), ("pwexp", 1), ("poly2_lin", 2), ("poly6_lin", "4p"), ("poly6_exp", 4)],
)
def test_interpolations_equal_those_of_pyhf(name, code):
    alphas = [-0.4, 0.0, 0.7] if code == 2 else [-1.5, -1.0, -0.4, 0.0, 0.7, 1.0, 2.0]
    change = pyhf.interpolators.get(code)([[[[8.0], [10.0], [13.0]]]])(np.array([alphas])).ravel()
    wanted = 10 * change if name.endswith("exp") else 10 + change
    np.testing.assert_allclose(value(MODULE, f"m.interp_{name}.(8, 10, 13, {alphas})"), wanted, rtol=1e-13)


def test_barrier_factors_are_those_of_the_spherical_hankel_functions():
    ell = np.arange(8)
    wanted = 1 / (1.8 * np.hypot(special.spherical_jn(ell, 1.8), special.spherical_yn(ell, 1.8)))
    np.testing.assert_allclose(value(MODULE, f"m.blatt_weisskopf.({ell.tolist()}, 1.2, 1.5)"), wanted, rtol=1e-13)


@pytest.mark.parametrize("two_j", [0, 1, 4, 7, 80])
@pytest.mark.parametrize("cosine", [-1.0, 0.3, 1.0])
def test_wigner_matrices_are_rotations_about_y(two_j, cosine):
    two_m = np.arange(-two_j, two_j + 1, 2)
    raising = np.diag(np.sqrt(two_j * (two_j + 2) - two_m[:-1] * (two_m[:-1] + 2)) / 2, -1)
    rows, columns = zip(*itertools.product(two_m.tolist(), repeat=2), strict=True)
    got = value(MODULE, f"m.wignerd_doublearg.({two_j}, {list(rows)}, {list(columns)}, c)", c=cosine)
    np.testing.assert_allclose(got, linalg.expm(np.arccos(cosine) / 2 * (raising.T - raising)).ravel(), atol=1e-12)


def test_amplitudes_have_derivatives_in_jax():
    def wanted(s, mass, width, c):
        p, p0 = (mp.sqrt(x / 4 - mp.mpf(0.14) ** 2) for x in (s, mass * mass))
        running = width * mass / mp.sqrt(s) * (p / p0) ** 3 * (1 + (1.5 * p0) ** 2) / (1 + (1.5 * p) ** 2)
        return abs(1 / (mass * mass - s - 1j * mass * running)) ** 2 * 1.5 * c * c * (1 - c * c)

    amplitude = "m.resonance_breitwigner(t[1], t[2], t[3], 0.14, 0.14, 1, 1.5) * m.wignerD(2, 1, 0, 0.2, t[4], 0.1)"
    points = [(0.5, 0.775, 0.15, 0.3)]
    assert_jets(Lowered(MODULE, f"abs2({amplitude})", 4).jax_jets(points), exact_jets(wanted, points))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("m.blatt_weisskopf(8, 1, 1)", "from 0 to 7"),
        ("m.wignerd(1, 2, 0, 0.3)", "one of -j"),
        ("m.wignerd_doublearg(3, 2, 1, 0.3)", "one of -j"),
    ],
)
def test_bad_arguments_are_named(expression, message):
    with pytest.raises(flatppl.CompilationError, match=message):
        value(MODULE, expression)


def test_an_invalid_exponent_gives_nan():
    assert np.isnan(value(MODULE, "logdensityof(m.CrystalBall(0, 1, 1, n), 0.5)", n=0.9))
