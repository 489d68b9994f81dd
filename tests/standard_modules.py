"""Runs members of the standard modules in both executors, with derivatives, beside high-precision references."""

import itertools

import jax
import mpmath as mp
import numpy as np
from helpers import evaluate

import flatppl
from flatppl import program as P
from flatppl.api.module import evaluator_of, graph_of
from flatppl.executors.jax_executor import tracer
from flatppl.program.hessian import derivatives
from flatppl.program.interpreter import Interpreter
from flatppl.values.data import nodes_of

QUICK_COMPILATION = {"xla_backend_optimization_level": 0}


def literal(array):
    """FlatPPL text for a number, a vector or a matrix."""
    array = np.asarray(array)
    if array.dtype.kind == "c":
        return f"complex.({literal(array.real)}, {literal(array.imag)})"
    return f"rowstack({array.tolist()})" if array.ndim == 2 else str(array.tolist())


def value(module, expression, **parameters):
    """`expression`, in which `m` is the module and each of `parameters` is known only at run time."""
    sets = {int: "integers", float: "reals"}
    declared = "".join(f"{name} = elementof({sets[type(x)]})\n" for name, x in parameters.items())
    return evaluate(f'm = standard_module("{module}", "0.1")\n{declared}out = {expression}', **parameters)


class Lowered:
    """`expression` as a function of a real vector `t`. Each method takes a stack of such vectors."""

    def __init__(self, module, expression, size):
        text = f'm = standard_module("{module}", "0.1")\nt = elementof(cartpow(reals, {size}))\nout = {expression}'
        model = flatppl.flatppl(text)
        evaluator, bindings = evaluator_of(model), graph_of(model).bindings
        (self.t,), self.outputs = (nodes_of(evaluator(bindings[name])) for name in ("t", "out"))

    def numpy(self, points, outputs=None):
        lanes = P.variable("lanes", np.shape(points))
        program = Interpreter([lanes], P.vectorize(outputs or self.outputs, {self.t: lanes}, len(points)))
        with np.errstate(all="ignore"):
            return program.run(np.array(points, float))

    def jax(self, points, transform=lambda function: function):
        with jax.enable_x64():
            function = jax.vmap(transform(tracer([self.t], self.outputs, "float64")))
            return [np.array(x) for x in jax.jit(function, compiler_options=QUICK_COMPILATION)(np.array(points, float))]

    def numpy_jets(self, points):
        gradient, hessian = derivatives(self.outputs[0], self.t)
        return self.numpy(points, [self.outputs[0], gradient, hessian.dense()])

    def jax_jets(self, points):
        def with_derivatives(function):
            def first(t):
                result, gradient = jax.value_and_grad(lambda t: function(t)[0])(t)
                return gradient, (result, gradient)

            def jets(t):
                hessian, lower = jax.jacfwd(first, has_aux=True)(t)
                return [*lower, hessian]

            return jets

        return self.jax(points, with_derivatives)


def exact_jets(function, points):
    """Values, gradients and Hessians by central differences at 60 digits."""
    rows = []
    with mp.workdps(60):
        for point in points:
            steps = [mp.mpf(10) ** -15 * (min(abs(x), 1) or 1) for x in point]
            unit, seen = np.eye(len(point), dtype=int), {}

            def at(moves, point=point, steps=steps, seen=seen):
                if (key := tuple(map(int, moves))) not in seen:
                    seen[key] = function(*(x + k * h for x, k, h in zip(point, key, steps, strict=True)))
                return seen[key]

            centre, hessian = at(0 * unit[0]), np.zeros(unit.shape)
            gradient = [float((at(e) - at(-e)) / (2 * h)) for e, h in zip(unit, steps, strict=True)]
            for (i, a), (j, b) in itertools.product(enumerate(unit), repeat=2):
                bends = at(a) + at(-a) + at(b) + at(-b) - 2 * centre
                twice = bends - 2 * centre if i == j else at(a + b) + at(-a - b) - bends
                hessian[i, j] = twice / (2 * steps[i] * steps[j])
            rows.append((float(centre), gradient, hessian))
    return [np.array(part) for part in zip(*rows, strict=True)]


def assert_jets(actual, expected, rtol=1e-10):
    """An entry of a derivative that is small beside the others at its point is held to their size."""
    for order, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        for index, (x, y) in enumerate(zip(got, wanted, strict=True)):
            tolerance = rtol * 1e-2 * np.abs(y).max()
            np.testing.assert_allclose(x, y, rtol=rtol, atol=tolerance, err_msg=f"order {order}, point {index}")
