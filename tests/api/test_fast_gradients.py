"""A compiled scalar, with its rewrites and our own gradient, against JAX's derivatives of the program as written."""

import jax
import numpy as np
import pytest

import flatppl
from flatppl import program as P
from flatppl.executors.jax_executor import JaxProgram, tracer
from flatppl.program.optimize import optimize_for_xla
from flatppl.program.pullbacks import gradient_for_xla

RNG = np.random.default_rng(0)
DATA = {
    "y": RNG.normal(size=70),
    "X": RNG.normal(size=(70, 3)),
    "k": RNG.binomial(3, 0.4, 70),
    "level": RNG.integers(0, 3, (10, 9)),
    "hit": RNG.integers(0, 2, (10, 9)),
}
HEAD = """
y = external(cartpow(reals, 70))
X = external(cartpow(reals, [70, 3]))
k = external(cartpow(nonnegintegers, 70))
level = external(cartpow(nonnegintegers, [10, 9]))
hit = external(cartpow(nonnegintegers, [10, 9]))
b = elementof(cartpow(reals, 3))
inputs = b
"""
POINT = np.array([0.3, 0.6, 0.8])


def summed_path(step, first, field="s"):
    return f"path = scan((s, x, b) -> {step}, {first}, y, b)\noutputs = sum((s -> {field}).(path) .* y)"


SUMMARISED = {
    "least squares": "outputs = logdensityof(Normal.(b[1]^2 .+ X * b .- 2 .* y .^ 2 .* b[2], b[3]), y)",
    "a large offset": "outputs = logdensityof(Normal.(1e4 .+ b[1] .+ X * b, 2.0), y .+ 1e4)",
    "repeated counts": "outputs = logdensityof(iid(superpose(weighted(b[1], Binomial(3, b[2])), Dirac(0)), 70), k)",
    "repeated cells": "outputs = logdensityof(Bernoulli.(invlogit.(b[1] .+ b[2] .* level)), hit)",
    "impossible rows": """
counts(n, p) = iid(Binomial(n, p), 70)
outputs = logdensityof(ksuperpose(counts, ones(9), indicesof(zeros(9)), invlogit(b[1])), k)""",
}
SCANS = {
    "linear": summed_path("b[1] * s + sin(b[2] * x)", "b[3]"),
    "nonlinear": summed_path("tanh(b[1] * s + x)", "b[2]"),
    "branching": summed_path("ifelse(s > 0, b[1] * sqrt(s), b[2] * s) + x", "b[3]"),
    "no feedback": summed_path("(u = b[1] * x, v = s.u * b[2])", "(u = b[3], v = 0.0)", "s.v"),
    "some feedback": summed_path(
        "(u = x, v = b[1] * s.v + s.u, w = s.v * b[2])", "(u = b[3], v = b[1], w = 0.0)", "s.w + s.v"
    ),
    "coupled": summed_path("(u = sin(s.v) + b[1] * x, v = b[2] * s.u - 0.1 * s.v)", "(u = b[3], v = 1.0)", "s.u"),
    "a variance": summed_path("sqrt(b[1] + b[2] * x^2 + b[3] * s^2)", "-b[1]"),
    "a shared root": summed_path(
        "(u = sqrt(b[1] + 0.3 * s.u^2 + 0.1 * s.v), v = sqrt(b[1] + 0.3 * s.u^2 + 0.1 * s.v))",
        "(u = b[2], v = b[3])",
        "s.u + 2 * s.v",
    ),
    "odds": summed_path("0.1 + b[1] * invlogit(logit(s) + b[2] * x)", "b[3]"),
}
OTHERS = {
    "powers": "outputs = sum((0.5 + invlogit(b[1])) .^ y)",
    "a factor": "outputs = logdensityof(MvNormal(b, b[1] * eye(3) + self_outer(b)), [0.1, -1.0, 2.0])",
    "short sums": "outputs = sum(exp.(b .* sum(b .^ 2))) + sum(cumsum(b) .^ 3) * sum(sin.(b)) + sum(b[[1, 3]] .^ 2)",
    "no rule of ours": "outputs = det(self_outer(b) + eye(3))",
}
CASES = SUMMARISED | SCANS | OTHERS


def compiled(text):
    return flatppl.flatppl(HEAD + text).set(**DATA).compile(dtype="float64")


@pytest.fixture(autouse=True)
def in_double_precision():
    with jax.enable_x64(True):
        yield


def with_plain(text):
    function = compiled(text)
    run = tracer(function._program._inputs, function._program._outputs, "float64")
    return function, lambda b: run(b)[0]


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    got, want = jax.jit(lambda b: [jax.value_and_grad(f)(b) for f in with_plain(CASES[name])])(POINT)
    assert np.isfinite(want[0]) and np.isfinite(want[1]).all()
    np.testing.assert_allclose(np.hstack(got), np.hstack(want), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", ["least squares", "a variance", "short sums"])
def test_hessians_of_many_points(name):
    functions = with_plain(CASES[name])
    got, want = (jax.jit(jax.vmap(jax.hessian(f)))(np.stack([POINT, POINT / 2])) for f in functions)
    np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_the_fast_path_is_taken(name):
    program = compiled(CASES[name])._program
    (total,) = optimize_for_xla(program._outputs, program._inputs, True)
    nodes = P.ancestors([total])
    if name in SUMMARISED:
        assert max(node.size for node in nodes) < 70
    if name in SCANS:
        looped = {"no feedback": 0, "coupled": 2, "a shared root": 2}.get(name, 1)
        assert sum(node.shape[1] for node in nodes if isinstance(node.op, P.Scan)) == looped
    if name != "no rule of ours":
        assert gradient_for_xla(total, program._inputs)[0].shape == (3,)


@pytest.mark.parametrize(
    ("text", "point", "expected"),
    [
        (SCANS["a variance"], [-5.0, 0.1, 0.1], np.nan),
        (SCANS["odds"], [0.3, 0.6, 1.5], np.nan),
        (summed_path("invlogit(logit(s) + 1e4 * x)", "b[1]"), [1.0, 0.0, 0.0], DATA["y"].sum()),
        ("outputs = sum((y .- X * b) .^ 2)", [np.inf, 0.0, 0.0], np.inf),
    ],
)
def test_edges(text, point, expected):
    np.testing.assert_allclose(compiled(text)(np.array(point)), expected)


def test_scatters_to_other_places_do_not_share_a_compilation():
    x = P.variable("x", (10,))
    for index in (np.arange(10), np.arange(10) * 2 + 1, np.arange(10) + 3, np.arange(10) // 2):
        (got,) = JaxProgram([x], [P.scatter_add(x, index, 21)])(DATA["y"][:10])
        np.testing.assert_allclose(got, np.bincount(index, DATA["y"][:10], 21))


def test_short_sums_and_products_agree_with_numpy():
    x, value = P.variable("x", (2, 3, 3)), DATA["X"][:6].reshape(2, 3, 3)
    got = JaxProgram([x], [P.cumsum(x, 1), P.matmul(x, P.square(x))])(value)
    np.testing.assert_allclose(got, [np.cumsum(value, 1), value @ value**2])
