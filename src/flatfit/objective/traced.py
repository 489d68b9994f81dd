"""Objectives that JAX differentiates: a user's function, or a program that the stages do not reach."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from flatfit.objective.base import Array, Derivatives, Objective
from flatfit.objective.batched import in_padded_batches
from flatfit.objective.staged import StagedObjective
from flatfit.objective.translated import translated
from flatppl import program as P
from flatppl.executors.jax_executor import JaxProgram
from flatppl.executors.numpy_executor import Backend
from flatppl.measures.base import Term
from flatppl.program import Node

#: Each batch size costs a compilation, so points go one by one until there have been this many.
_POINTS_BEFORE_BATCHING = 4000
_LANES = 64
#: How many columns of the Hessian are computed at once, which bounds the memory.
_COLUMNS_AT_ONCE = 32


def _second_order(slopes: Callable[..., Any]) -> Callable[..., Any]:
    def derivatives(x: Any, *data: Any) -> tuple[Any, Any, Any]:
        (value, gradient), along = jax.linearize(lambda x: slopes(x, *data), x)
        columns = jax.lax.map(
            lambda direction: along(direction)[1], jnp.eye(x.size), batch_size=min(x.size, _COLUMNS_AT_ONCE)
        )
        return value, gradient, -(columns + columns.T) / 2

    return derivatives


def _of_program(function: Callable[..., list[Any]]) -> Callable[..., Any]:
    return jax.jit(_second_order(jax.value_and_grad(lambda *args: function(*args)[0])))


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
    """A function of a point and of constants, compiled for one point and, once there have been many, for a batch."""

    def __init__(self, function: Callable[..., Sequence[Any]], may_batch: bool) -> None:
        self._single = jax.jit(function)
        self._batch = jax.jit(lambda x, constants: jax.vmap(function, (0, None))(x, constants))
        self._points, self._may_batch = 0, may_batch

    def __call__(self, x: Array, constants: Any) -> list[Array]:
        self._points += len(x)
        with jax.enable_x64(True):
            if self._may_batch and len(x) > _LANES // 4 and self._points > _POINTS_BEFORE_BATCHING:
                return in_padded_batches(lambda points: self._batch(points, constants), _LANES, [x])
            return one_by_one(lambda point: self._single(point, constants), [x])


def _embedded(jaxpr: Any) -> Iterator[bytes]:
    """The numbers inside a traced function, which its text does not show in full."""
    for equation in jaxpr.eqns:
        yield from (np.asarray(x.val).tobytes() for x in equation.invars if isinstance(x, core.Literal))
        for inner in jax.tree.leaves(list(equation.params.values())):
            yield from (np.asarray(constant).tobytes() for constant in getattr(inner, "consts", ()))
            yield from _embedded(inner) if hasattr(inner, "eqns") else ()
    yield from (np.asarray(x.val).tobytes() for x in jaxpr.outvars if isinstance(x, core.Literal))


@dataclass(frozen=True)
class _Trace:
    """The operations of a function, apart from the arrays that it closes over."""

    text: str
    numbers: tuple[bytes, ...]
    jaxpr: Any = field(compare=False)

    @classmethod
    def of(cls, closed: Any) -> _Trace:
        return cls(str(closed.jaxpr), tuple(_embedded(closed.jaxpr)), closed.jaxpr)

    @property
    def elements(self) -> int:
        return sum(getattr(x.aval, "size", 1) for equation in self.jaxpr.eqns for x in equation.outvars) // 3


@lru_cache(maxsize=16)
def _compiled(trace: _Trace, size: int) -> tuple[_Compiled, _Compiled]:
    """A function is traced anew for each fit, since its data may have changed, but compiled only once."""

    def slopes(x: Any, constants: Any) -> tuple[Any, Any]:
        value, gradient = core.jaxpr_as_fun(core.ClosedJaxpr(trace.jaxpr, constants))(x)
        return value, gradient

    values = _Compiled(lambda x, constants: slopes(x, constants)[:1], trace.elements < 2**17)
    return values, _Compiled(_second_order(slopes), trace.elements * size < 2**17)


class FunctionObjective(Objective):
    """A JAX function from a vector to a log density."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        self.function, self.size = function, size
        with jax.enable_x64(True):
            closed = jax.make_jaxpr(jax.value_and_grad(function))(np.zeros(size))
            self._constants = jax.device_put(list(closed.consts))
        trace = _Trace.of(closed)
        self.work = 1e5 + 4.0 * size * trace.elements
        self._values, self._derivatives = _compiled(trace, size)

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self._values(x, self._constants)[0] if len(x) else np.empty(0)

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        return Derivatives(*self._derivatives(x, self._constants))

    def in_basis(self, origin: Array, basis: Array) -> Objective:
        return FunctionObjective(lambda u: self.function(origin + basis @ u), basis.shape[1])


@dataclass(frozen=True)
class _Call:
    """A function together with its data."""

    trace: _Trace
    checksums: tuple[bytes, ...]
    closed: Any = field(compare=False)


@lru_cache(maxsize=2)
def _staged(call: _Call, size: int, backend: Backend) -> StagedObjective | None:
    theta = P.variable("theta", (size,))
    try:
        objective = StagedObjective(theta, [Term(translated(call.closed, theta))], backend=backend)
    except P.NotStaged:
        return None
    return None if objective.programs.derivatives.left_to_jax else objective


def objective_of(function: Callable[[Any], Any], closed: Any, size: int, backend: Backend) -> Objective:
    """`closed` is the trace of `function`. It gets the stages if they reach, unless `backend` asks for JAX."""
    staged = None
    if backend != "jax" and not any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in closed.consts):
        checksums = tuple(hashlib.sha256(np.ascontiguousarray(x).data).digest() for x in closed.consts)
        staged = _staged(_Call(_Trace.of(closed), checksums, closed), size, backend)
    return staged or FunctionObjective(function, size)
