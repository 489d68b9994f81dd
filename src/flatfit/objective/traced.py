"""Objectives that JAX differentiates: a user's function, or a program that the stages do not reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flatfit.objective.base import Array, Derivatives, Objective
from flatfit.objective.batched import in_padded_batches
from flatppl.executors.jax_executor import JaxProgram
from flatppl.program import Node

#: Each batch size costs a compilation, so points go one by one until there have been this many.
_POINTS_BEFORE_BATCHING = 4000
_LANES = 64
#: How many columns of the Hessian are computed at once, which bounds the memory.
_COLUMNS_AT_ONCE = 32


def _second_order(function: Callable[..., Any]) -> Callable[..., Any]:
    def derivatives(x: Any, *data: Any) -> tuple[Any, Any, Any]:
        (value, gradient), along = jax.linearize(lambda x: jax.value_and_grad(function)(x, *data), x)
        columns = jax.lax.map(
            lambda direction: along(direction)[1], jnp.eye(x.size), batch_size=min(x.size, _COLUMNS_AT_ONCE)
        )
        return value, gradient, -(columns + columns.T) / 2

    return derivatives


def _of_program(function: Callable[..., list[Any]]) -> Callable[..., Any]:
    return jax.jit(_second_order(lambda *args: function(*args)[0]))


class ProgramDerivatives:
    """Value, gradient and curvature of `total` by the first of `inputs`, for each lane."""

    def __init__(self, inputs: Sequence[Node], total: Node) -> None:
        self._program = JaxProgram(inputs, [total], "float64", _of_program)

    def __call__(self, *arrays: Array) -> list[Array]:
        with jax.enable_x64(True):
            return one_by_one(self._program, arrays)


def one_by_one(function: Callable[..., Sequence[Any]], arrays: Sequence[Array]) -> list[Array]:
    results = [function(*point) for point in zip(*arrays, strict=True)]
    return [np.array([np.asarray(item) for item in column]) for column in zip(*results, strict=True)]


class _Compiled:
    def __init__(self, function: Callable[..., Sequence[Any]], may_batch: bool) -> None:
        self._single, self._batch = jax.jit(function), jax.jit(jax.vmap(function))
        self._points, self._may_batch = 0, may_batch

    def __call__(self, x: Array) -> list[Array]:
        self._points += len(x)
        with jax.enable_x64(True):
            if self._may_batch and len(x) > _LANES // 4 and self._points > _POINTS_BEFORE_BATCHING:
                return in_padded_batches(self._batch, _LANES, [x])
            return one_by_one(self._single, [x])


class FunctionObjective(Objective):
    """A JAX function from a vector to a log density."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        self.function, self.size = function, size
        with jax.enable_x64(True):
            equations = jax.make_jaxpr(function)(np.zeros(size)).eqns
        elements = sum(getattr(result.aval, "size", 1) for equation in equations for result in equation.outvars)
        self.work = 1e5 + 4.0 * size * elements
        self._values = _Compiled(lambda x: [function(x)], elements < 2**17)
        self._derivatives = _Compiled(_second_order(function), elements * size < 2**17)

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self._values(x)[0] if len(x) else np.empty(0)

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        return Derivatives(*self._derivatives(x))

    def in_basis(self, origin: Array, basis: Array) -> Objective:
        return FunctionObjective(lambda u: self.function(origin + basis @ u), basis.shape[1])
