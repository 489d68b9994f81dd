"""On random programs the two executors agree, and the staged derivatives equal JAX's."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flatppl import program as P
from flatppl.executors.jax_executor import tracer
from flatppl.executors.numpy_executor import HostProgram
from flatppl.program.hessian import derivatives
from flatppl.program.optimize import optimize

SIZE = 12


def positive(x):
    return P.square(x) + 0.5


UNARY = [
    P.sin, P.tanh, P.atan, P.asinh, P.sigmoid, P.log_sigmoid, P.square, P.neg, P.absolute, P.ndtr, P.log_ndtr,
    lambda x: P.exp(P.cos(x)),
    lambda x: P.log(positive(x)),
    lambda x: P.sqrt(positive(x)),
    lambda x: P.lgamma(positive(x)),
    lambda x: P.where(x > 0.1, P.log(x), P.sqrt(1 - x)),
]  # fmt: skip
BINARY = [
    P.add, P.sub, P.mul, P.mul, P.maximum,
    lambda a, b: a / positive(b),
    lambda a, b: P.power(positive(a), P.sin(b)),
    lambda a, b: P.xlogy(a, positive(b)),
    lambda a, b: P.deviance(positive(a), positive(b)),
    lambda a, b: P.where(a > b + 0.01, P.log(a - b), a * b),
    lambda a, b: P.log_mixture([a, b], [positive(b), P.constant(0.3)]),
]  # fmt: skip


def fitted(rng, x, shape):
    """Something computed from `x` that broadcasts against `shape`."""
    if x.shape in ((), shape):
        return x
    flat, wanted = P.flatten(x), tuple(n if rng.random() < 0.8 else 1 for n in shape)
    return P.take(flat, rng.integers(flat.size, size=wanted))


def linear_stage(rng, x, other):
    flat, axis = P.flatten(x), int(rng.integers(max(1, x.ndim)))
    stages = [
        lambda: P.take(flat, rng.integers(flat.size, size=rng.integers(1, 9, size=rng.integers(3)))),
        lambda: P.total(x, axis) if x.shape else x,
        lambda: P.total(x),
        lambda: P.cumsum(flat),
        lambda: P.matmul(P.constant(rng.normal(size=(5, flat.size))), flat),
        lambda: P.matmul(flat, P.constant(rng.normal(size=(flat.size, 3)))),
        lambda: P.matmul(P.stack([flat, P.sin(flat)]), flat),
        lambda: P.concatenate([flat, np.ones(2), P.flatten(other)]),
        lambda: P.scatter_add(flat, rng.integers(4, size=flat.size), 4),
        lambda: P.transpose(P.expand(flat) * P.section(P.flatten(other), 0, 1 + (other.size > 2))),
        lambda: P.largest(flat),
        lambda: P.product(P.tanh(flat)),
        lambda: P.logsumexp(x, axis) if x.shape else x,
        lambda: sum((rng.normal() * P.sin(P.take(flat, rng.integers(flat.size))) for _ in range(8)), other),
    ]
    return stages[rng.integers(len(stages))]()


def random_program(seed, steps=14):
    rng, theta = np.random.default_rng(seed), P.variable("theta", (SIZE,))
    nodes = [P.take(theta, 0), P.take(theta, 1), P.section(theta, 2, 6), P.reshape(P.section(theta, 6, 12), (2, 3))]
    for _ in range(steps):
        a, b = nodes[-1 - rng.integers(3)], nodes[rng.integers(len(nodes))]
        choice = rng.random()
        if choice < 0.25:
            nodes.append(UNARY[rng.integers(len(UNARY))](a + 0.1 * rng.normal(size=a.shape)))
        elif choice < 0.6:
            nodes.append(BINARY[rng.integers(len(BINARY))](a, 0.9 * fitted(rng, b, a.shape)))
        else:
            nodes.append(linear_stage(rng, a, b))
    return theta, sum(P.total(P.sin(node)) for node in nodes[-4:]), rng.normal(size=SIZE)


def by_jax(theta, output, x):
    with jax.enable_x64(True):
        function = tracer([theta], [output], "float64")

        def gradient(x):
            value, slope = jax.value_and_grad(lambda x: function(x)[0])(x)
            return slope, (value, slope)

        hessian, (value, slope) = jax.jit(jax.jacfwd(gradient, has_aux=True))(x)
        return value, slope, hessian


def staged(theta, output):
    slope, hessian = derivatives(output, theta)
    return [output, slope, hessian.dense()]


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-9 * max(1, np.abs(b).max()))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_staged_derivatives_equal_those_of_jax(seed):
    theta, output, x = random_program(seed)
    assert_close(HostProgram([theta], staged(theta, output))(x), by_jax(theta, output, x))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_optimising_and_batching_change_no_derivative(seed):
    theta, output, x = random_program(seed)
    points, lanes = np.stack([x, -x, x / 2]), P.variable("lanes", (3, SIZE))
    plain = HostProgram([theta], staged(theta, output))
    tuned = P.vectorize(staged(theta, optimize([output], [theta])[0]), {theta: lanes}, 3)
    assert_close(HostProgram([lanes], tuned)(points), map(np.array, zip(*map(plain, points), strict=True)))


def test_a_mixture_has_finite_derivatives_at_a_zero_weight():
    theta, x = P.variable("theta", (2,)), np.array([-1.0, 0.5, 9.0])
    weight, mean = P.take(theta, 0), P.take(theta, 1)
    logs = [P.normal_log_density(x - mean), P.normal_log_density(P.constant(x))]
    _, slope, hessian = HostProgram([theta], staged(theta, P.total(P.log_mixture(logs, [weight, 1 - weight]))))(
        np.array([0.0, 1.0])
    )
    ratio = np.exp(x - 0.5)
    np.testing.assert_allclose([slope[0], hessian[0, 0]], [np.sum(ratio - 1), -np.sum((ratio - 1) ** 2)])


def test_a_factorisation_is_left_to_jax():
    theta = P.variable("theta", (4,))
    with pytest.raises(P.NotStaged):
        derivatives(P.total(P.cholesky(P.reshape(theta, (2, 2)))), theta)
