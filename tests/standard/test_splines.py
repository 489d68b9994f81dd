"""The modules `splines` and `polynomials` against SciPy and mpmath."""

import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, interpolate
from standard_modules import Lowered, assert_jets, exact_jets, literal, value

import flatppl
from flatppl import program as P

KNOTS, VALUES = [0.0, 1.0, 3.0, 4.0, 4.5, 7.0], [1.0, 3.0, 2.0, 2.0, 2.1, -4.0]
POINTS = np.array([-1, 0, 0.5, 1, 2, 3.5, 4.2, 4.5, 6, 7, 9])
INTERPOLANTS = {
    "interp_linear": lambda t, y: interpolate.make_interp_spline(t, y, k=1),
    "interp_cubic": lambda t, y: interpolate.CubicSpline(t, y, bc_type="natural"),
    "interp_pchip": interpolate.PchipInterpolator,
}


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", INTERPOLANTS)
@pytest.mark.parametrize("size", [2, 3, 6])
def test_interpolants_and_their_slopes(name, size):
    knots, values = KNOTS[:size], VALUES[:size]
    spline, inside = INTERPOLANTS[name](knots, values), np.clip(POINTS, 0, knots[-1])
    close(value("splines", f"m.{name}.({literal(POINTS)}, [{knots}], [{values}])"), spline(inside))
    tangents = Lowered("splines", f'm.{name}(t[1], {knots}, {values}, "linear")', 1).numpy_jets(POINTS[:, None])
    close(tangents[0], spline(inside) + (POINTS - inside) * spline(inside, 1))
    close(tangents[1].ravel(), spline(inside, 1))


@pytest.mark.parametrize("name", INTERPOLANTS)
def test_knots_and_values_may_be_parameters(name):
    def wanted(t):
        return INTERPOLANTS[name]([0, t[0], 3, 4], [1, t[1], 4, 4.5])(2)

    function = Lowered("splines", f"m.{name}(2, [0, t[1], 3, 4], [1, t[2], 4, 4.5])", 2)
    point, steps = np.array([1.2, 3.0]), 1e-4 * np.eye(2)
    values, gradients, hessians = function.jax_jets([point, *(point + steps), *(point - steps)])
    close([values[0], function.numpy([point])[0][0]], wanted(point))
    np.testing.assert_allclose(gradients[0], [(wanted(point + h) - wanted(point - h)) / 2e-4 for h in steps], rtol=1e-6)
    np.testing.assert_allclose(hessians[0], (gradients[1:3] - gradients[3:]) / 2e-4, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("knots", "degree"),
    [([0, 0, 0, 1, 3, 3, 3], 2), ([-2, -1, 0, 0.5, 1, 2, 2, 4.2, 5, 6, 8, 9], 3), ([0, 1, 3.5], 0)],
)
def test_bsplines(knots, degree):
    count = len(knots) - degree - 1
    basis, start, end = interpolate.BSpline(knots, np.eye(count), degree, False), knots[degree], knots[count]
    points = np.array([*POINTS, end])
    for order in range(degree + 2):
        got = value("splines", f"m.bspline_derivative.({literal(points)}, [{knots}], {degree}, {order})")
        close(got, np.nan_to_num(basis(points, order)))
    function = Lowered("splines", f"m.bspline_basis(t[1], {knots}, {degree})", 1)
    close(function.jax(points[:, None])[0], np.nan_to_num(basis(points)))
    for a, b in [(-5, 20), (2.5, 0.7), (start, end)]:
        wanted = basis.integrate(*np.clip([a, b], start, end))
        close(value("splines", f"m.bspline_integral({a}, {b}, {knots}, {degree})"), wanted)
    for order in range(min(degree, 2) + 1):
        wanted = integrate.quad_vec(lambda x, r=order: np.outer(basis(x, r), basis(x, r)), start, end, points=knots)[0]
        close(value("splines", f"m.bspline_penalty({knots}, {degree}, {order})"), wanted)


def test_thin_plates():
    close(value("splines", "m.thinplate_basis(1, [0, 3])"), [1 / 12, 8 / 12, 1, 1])
    close(value("splines", "m.thinplate_penalty([0, 3])"), np.pad([[0, 27 / 12], [27 / 12, 0]], (0, 2)))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ('m.interp_linear(5, [0, 1], [1, 2], "error")', "outside the knots"),
        ('m.interp_linear(5, [0, 1], [1, 2], "cubic")', "must be one of"),
        ("m.interp_cubic(5, [0, 1, 1], [1, 2, 3])", "strictly increasing"),
        ("m.interp_pchip(5, [0, 1], [1, 2, 3])", "as many values"),
        ("m.bspline_basis(0, [0, 1, 2], 1)", "need 4 knots"),
        ("m.bspline_basis(0, [0, 0, 0, 1, 1], 1)", "more than 2 times"),
        ("m.bspline_penalty([0, 0, 0, 1, 1, 2, 2, 2], 2)", "no inner knot"),
    ],
)
def test_bad_arguments_are_named(expression, message):
    with pytest.raises(flatppl.CompilationError, match=message):
        value("splines", expression)


def test_the_program_does_not_grow_with_the_points():
    def nodes(count):
        points = literal(np.linspace(0, 7, count))
        function = Lowered("splines", f"m.interp_cubic.({points}, [{KNOTS}], [t])", 6)
        return len(P.ancestors(function.outputs))

    assert nodes(50) == nodes(500)


POLYNOMIALS = {
    "legendre": mp.legendre,
    "hermite": mp.hermite,
    "laguerre": lambda n, x: mp.laguerre(n, 0, x, zeroprec=500),
    "chebyshev": mp.chebyt,
}


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_polynomials_of_known_and_of_varying_degree(name):
    points, degrees = [[-1.5], [0.3], [1.0]], [0, 1, 2, 5, 30]
    wanted = exact_jets(lambda x: sum(POLYNOMIALS[name](n, x) for n in degrees), points)
    known = Lowered("polynomials", " + ".join(f"m.{name}({n}, t[1])" for n in degrees), 1)
    varying = Lowered("polynomials", f"sum(m.{name}.({degrees}, t[1]))", 1)
    for jets in (known.numpy_jets(points), varying.numpy_jets(points), varying.jax_jets(points)):
        assert_jets(jets, wanted)
    for n in degrees:
        close(value("polynomials", f"[m.{name}({n}, x), m.{name}(n, x)]", n=n, x=0.3), float(POLYNOMIALS[name](n, 0.3)))
    assert np.isnan(value("polynomials", f"m.{name}(n, 0.3)", n=-1))
