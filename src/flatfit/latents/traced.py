"""What JAX differentiates of a joint density, where the stages do not reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.sparse import coo_array, eye_array

from flatfit.latents.joint import Joint
from flatfit.latents.programs import Programs, Run
from flatfit.objective.base import Array, Box
from flatfit.objective.sparse.factorisation import Factorisation, Sparse
from flatfit.objective.sparse.levels import Pattern
from flatfit.objective.traced import one_by_one
from flatfit.solver.starts import centre
from flatppl.executors.jax_executor import JaxProgram, tracer
from flatppl.executors.numpy_executor import Backend, work_of
from flatppl.program import Node

#: How many products with the Hessian are taken at once, which bounds the memory.
_AT_ONCE = 32
_PROBES = 3


def _for_lanes(function: Callable[..., Any]) -> Run:
    def run(*arrays: Array) -> list[Array]:
        with jax.enable_x64(True):
            return one_by_one(function, arrays)

    return run


@cache
def _gradient_by(places: tuple[int, ...]) -> Callable[..., Any]:
    return lambda function: jax.jit(jax.grad(lambda *args: function(*args)[0], places))


def traced_gradients(inputs: Sequence[Node], scalar: Node, by: Sequence[Node]) -> Run:
    places = tuple(list(inputs).index(node) for node in by)
    return _for_lanes(JaxProgram(inputs, [scalar], "float64", _gradient_by(places)))


def _colours(pattern: Pattern) -> Array:
    """A colour for each column, such that no row has two of one colour (Curtis, Powell and Reid, 1974)."""
    half = coo_array((np.ones(pattern.rows.size), (pattern.rows, pattern.columns)), (pattern.size, pattern.size))
    whole = (half + half.T + eye_array(pattern.size)).tocsr()
    if pattern.degrees.max() > pattern.size // 2:
        return np.arange(pattern.size)
    clashes, colours = (whole @ whole).tocsr(), np.full(pattern.size, -1)
    for column in range(pattern.size):
        taken = colours[clashes.indices[clashes.indptr[column] : clashes.indptr[column + 1]]]
        colours[column] = np.setdiff1d(np.arange(taken.size + 1), taken)[0]
    return colours


class TracedPrograms(Programs):
    """The pattern is that of the Hessian at a few random points. The entries take one product for each colour."""

    def __init__(self, joint: Joint, backend: Backend, box: Box) -> None:
        """`box` is the set of the parameters."""
        super().__init__(joint, backend)
        function = tracer(self.inputs(), [self.total], "float64")
        self._density = lambda *args: function(*args)[0]
        pattern = self._pattern(box)
        self.structure, colours = Sparse(pattern, joint.draws), _colours(pattern)
        rows, columns = (np.concatenate([np.arange(pattern.size), side]) for side in (pattern.rows, pattern.columns))
        counts = np.where(rows == columns, 0.5, 1.0)
        self.work = 1e6 + 4 * (colours.max() + 1) * work_of([self.total], 0) + 3 * self.structure.work

        def second_order(x: Any, u: Any, *data: Any) -> tuple[Any, Any, Any]:
            (value, slope), along = jax.linearize(lambda u: jax.value_and_grad(self._density, 1)(x, u, *data), u)
            products = jax.lax.map(
                lambda k: along(1.0 * (colours == k))[1], jnp.arange(colours.max() + 1), batch_size=_AT_ONCE
            )
            return value, slope, -products[colours[columns], rows]

        def with_trace(x: Any, u: Any, inverse: Any, *data: Any) -> Any:
            value, _, matrix = second_order(x, u, *data)
            return value - (counts * inverse) @ matrix

        def along(x: Any, u: Any, v: Any, *data: Any) -> Any:
            return jax.jvp(lambda u: self._density(x, u, *data), (u,), (v,))[1]

        self.second_order = _for_lanes(jax.jit(second_order))
        self.with_trace = _for_lanes(jax.jit(jax.grad(with_trace, (0, 1))))
        self.mixed = _for_lanes(jax.jit(jax.grad(along, (0,))))

    def _pattern(self, box: Box) -> Pattern:
        size, rng = self.u.size, np.random.default_rng(0)

        @jax.jit
        def rows_at(chosen: Any, x: Any, u: Any, *data: Any) -> Any:
            along = jax.linearize(lambda u: jax.grad(self._density, 1)(x, u, *data), u)[1]
            return jax.vmap(along)(jax.nn.one_hot(chosen, size, dtype=float))

        found = []
        for _ in range(_PROBES):
            x = centre(box) + rng.uniform(0.1, 0.4, box.low.size) * np.minimum(1, box.high - box.low)
            u = 0.3 * rng.standard_normal(size)
            data: list[Array] = [rng.uniform(1, 2, node.shape).astype(node.kind.dtype) for node in self.inputs()[2:]]
            for start in range(0, size, _AT_ONCE):
                with jax.enable_x64(True):
                    rows, columns = np.nonzero(
                        np.asarray(rows_at(start + np.arange(_AT_ONCE), x, u, *data))[: size - start]
                    )
                found.append((rows + start, columns))
        return Pattern.of(size, *map(np.concatenate, zip(*found, strict=True)))[0]

    def variances(self, x: Array, u: Array, factors: Factorisation, data: Sequence[Array]) -> list[Array]:
        function, result = tracer(self.inputs(), self.members, "float64"), []
        with jax.enable_x64(True):
            own = [array[0] for array in data]
            members, pull = jax.vjp(lambda u: jnp.concatenate([m.ravel() for m in function(x[0], u, *own)]), u[0])
            rows_at = jax.jit(jax.vmap(lambda k: pull(jax.nn.one_hot(k, members.size, dtype=float))[0]))
            for start in range(0, members.size, _AT_ONCE):
                rows = np.asarray(rows_at(start + np.arange(_AT_ONCE)))[:, None]
                result.append(np.vecdot(rows, factors.solve(rows))[:, 0])
        parts = np.split(np.concatenate(result), np.cumsum([member.size for member in self.members]))
        return [part.reshape(1, *member.shape) for part, member in zip(parts, self.members, strict=False)]
