"""The module `ext-linear-algebra` against SciPy and the identities that define it."""

import jax
import numpy as np
import pytest
from scipy import linalg
from standard_modules import Lowered, literal, value

import flatppl

MODULE = "ext-linear-algebra"
RNG = np.random.default_rng(3)
REAL, B = RNG.normal(size=(3, 3)), RNG.normal(size=(3, 2))
COMPLEX = REAL + 1j * RNG.normal(size=(3, 3))


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-11, atol=1e-12)


def call(template, *arrays):
    return value(MODULE, template.format(*map(literal, arrays)))


@pytest.mark.parametrize("a", [REAL, COMPLEX])
def test_factors_multiply_back(a):
    lu, svd, eigen = call("m.lu({})", a), call("m.svd({})", a[:2]), call("m.eigen({})", a)
    close(lu["P"] @ a, np.tril(lu["L"]) @ np.triu(lu["U"]))
    close(svd["U"] * svd["S"] @ svd["V"].conj().T, a[:2])
    close(svd["S"], linalg.svdvals(a[:2]))
    close(a @ eigen["vectors"], eigen["vectors"] * eigen["values"])
    assert np.linalg.matrix_rank(eigen["vectors"]) == 3
    hermitian = a + a.conj().T
    eigh = call("m.eigh({})", hermitian)
    close(eigh["vectors"] * eigh["values"] @ eigh["vectors"].conj().T, hermitian)
    close(eigh["vectors"][np.abs(eigh["vectors"]).argmax(0), range(3)], np.abs(eigh["vectors"]).max(0))


@pytest.mark.parametrize("a", [REAL, COMPLEX])
def test_results_equal_those_of_scipy(a):
    positive, deficient = a @ a.conj().T, a[:, :2] @ B.T
    junk = np.triu(np.full((3, 3), 9.0), 1)
    for template, arrays, wanted in [
        ("m.eigvalsh({})", [positive], linalg.eigvalsh(positive)),
        ("[m.eigmin({0}), m.eigmax({0})]", [positive], linalg.eigvalsh(positive)[::2]),
        ("m.matexp({})", [a], linalg.expm(a)),
        ("m.kron({}, {})", [a[:2], B], np.kron(a[:2], B)),
        ("m.solve_triangular({}, {})", [a, B], linalg.solve_triangular(a, B, lower=True)),
        ("m.solve_triangular({}, {}, false, true)", [a, B[:, 0]], linalg.solve_triangular(a, B[:, 0], unit_diagonal=1)),
        ("m.lu_solve(m.lu({}), {})", [a, B], linalg.solve(a, B)),
        ("m.cholesky_solve({}, {})", [np.linalg.cholesky(positive) + junk, B], linalg.solve(positive, B)),
        ("m.pinv({})", [deficient], linalg.pinv(deficient)),
        ("m.pinv({}, 0.7)", [a], linalg.pinv(a, rtol=0.7)),
        ("m.lstsq({}, {})", [a[:, :2], B], linalg.lstsq(a[:, :2], B)[0]),
        ("[m.rank({0}), m.rank(A={0}, atol=100)]", [deficient], [2, 0]),
        ("m.cond({})", [a], np.linalg.cond(a)),
    ]:
        close(call(template, *arrays), wanted)


def test_edges():
    assert value(MODULE, "m.cond(zeros([2, 2]))") == np.inf
    close(value(MODULE, "m.lstsq(zeros([2, 3]), [1, 2])"), np.zeros(3))
    close(value(MODULE, "m.solve_triangular(rowstack([[2, inf - inf], [1, 4]]), [2, 5])"), [1, 1])
    assert np.isnan(value(MODULE, "m.solve_triangular(rowstack([[d, 0], [1, 4]]), [2, 5])", d=0.0)).all()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("m.eigmax(rowstack([[0, 1], [-1, 0]]))", "eigenvalues are real"),
        ("m.eigh(rowstack([[0, 1], [2, 0]]))", "symmetric"),
        ("m.solve_triangular(rowstack([[0, 0], [1, 1]]), [1, 1])", "not singular"),
        ("m.solve_triangular(eye(2), [1, 1, 1])", "2 rows"),
        ("m.cholesky_solve(-1 * eye(2), [1, 1])", "positive diagonal"),
        ("m.pinv(eye(2), -0.5)", "at least 0"),
    ],
)
def test_bad_arguments_are_named(expression, message):
    with pytest.raises(flatppl.CompilationError, match=message):
        value(MODULE, expression)


A = f"({literal(REAL)} + t[1] * {literal(B @ B.T)} + t[2] * {literal(REAL.T)})"
SYMMETRIC = f"({A} + transpose({A}))"
STEP = 1e-5
POINTS = np.array([0.1, 0.2]) + STEP * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])


def assert_differences(derivative, values):
    np.testing.assert_allclose(derivative[0], (values[1:3] - values[3:]) / (2 * STEP), rtol=1e-6)


@pytest.mark.parametrize(
    "expression",
    [
        f"sum(m.lu({A}).U) + sum(m.lu_solve(m.lu({A}), [1, 2, 3])) + m.cond({A}) + m.rank({A})",
        f"sum(m.svd({A}).V) + sum(m.eigh({SYMMETRIC}).vectors) + sum(m.eigvalsh({SYMMETRIC}) .^ 2)",
        f"sum(m.matexp(3 * ({A} - transpose({A}))))",
        f"sum(m.pinv({A}, 0.7)) + sum(m.lstsq((1 + t[1]) * eye(2), [1, t[2]]))",
    ],
)
def test_jax_agrees_with_numpy_and_its_differences(expression):
    function = Lowered(MODULE, expression, 2)
    (values,), (own, gradients) = (
        function.numpy(POINTS),
        function.jax(POINTS, lambda f: jax.value_and_grad(lambda t: f(t)[0])),
    )
    close(own, values)
    assert_differences(gradients, values)


def test_eigenvectors_of_a_general_matrix_have_two_derivatives():
    function = Lowered(MODULE, f"sum(abs2.(m.eigen({A}).vectors) .^ 2) + m.eigmax({SYMMETRIC})", 2)
    (values,), (own, gradients, hessians) = function.numpy(POINTS), function.jax_jets(POINTS)
    close(own, values)
    assert_differences(gradients, values)
    assert_differences(hessians, gradients)
