"""A JAX function whose first derivative is a program of ours, with fewer passes than the one JAX would derive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from flatppl import program as P
from flatppl.executors.jax_executor import JaxProgram
from flatppl.program import Kind, Node
from flatppl.program.pullbacks import gradient_for_xla

#: Longer sums are faster apart, since the terms of a joint one are computed without vector instructions.
_LONGEST_JOINED = 128


@dataclass(frozen=True)
class _JointSum(P.Op):
    """The sums of arrays of one shape, in one loop."""

    def jax(self, node: Node) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            zeros = tuple(np.zeros((), arg.dtype) for arg in args)
            return jnp.stack(lax.reduce(args, zeros, partial(jax.tree.map, jnp.add), range(args[0].ndim)))

        return run


def _with_short_sums_joined(outputs: Sequence[Node]) -> list[Node]:
    """Starting a kernel costs more than a short sum. Sums with equally many before them cannot read each other."""
    depth: dict[Node, int] = {}
    groups: dict[tuple[int, P.Shape], list[Node]] = {}
    for node in P.ancestors(outputs):
        depth[node] = max((depth[arg] for arg in node.args), default=0)
        is_total = isinstance(node.op, P.Sum) and node.kind == Kind.REAL and not node.shape
        if is_total and node.args[0].size <= _LONGEST_JOINED:
            depth[node] += 1
            groups.setdefault((depth[node], node.args[0].shape), []).append(node)
    joined = {node: group for group in groups.values() if len(group) > 1 for node in group}
    new: dict[Node, Node] = {}
    for node in sorted(depth, key=depth.__getitem__):
        if group := joined.get(node):
            sums = P.make(_JointSum(), [new[x.args[0]] for x in group], (len(group),), Kind.REAL, fold=False)
            new[node] = P.take(sums, group.index(node))
        else:
            args = tuple(new[arg] for arg in node.args)
            new[node] = node if args == node.args else node.op.rebuild(node, args)
    return [new[node] for node in outputs]


class ScalarProgram:
    """A real scalar, then any booleans. JAX takes the higher derivatives, and the first where we have no rule."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], precision: str) -> None:
        self._inputs, self._outputs, self._precision = inputs, outputs, precision
        self._plain = JaxProgram(inputs, outputs, precision)
        self._gradients: dict[tuple[int, ...], Callable[..., Any] | None] = {}
        self._traced = jax.custom_jvp(lambda *arrays: self._plain(*arrays))
        self._traced.defjvp(self._differentiate, symbolic_zeros=True)

    def __call__(self, *arrays: Any) -> Any:
        return (self._traced if any(isinstance(x, jax.core.Tracer) for x in arrays) else self._plain)(*arrays)

    def _with_gradient(self, moving: tuple[int, ...]) -> Callable[..., Any] | None:
        """The outputs, and after them the derivatives by the inputs at `moving`."""
        try:
            slopes = gradient_for_xla(self._outputs[0], [self._inputs[index] for index in moving])
        except P.NotStaged:
            return None
        outputs = _with_short_sums_joined([*self._outputs, *slopes])
        program = JaxProgram(self._inputs, outputs, self._precision, differentiable=False)

        def plain(*arrays: Any) -> list[Any]:
            gradient, results = jax.grad(lambda *x: ((y := self._plain(*x))[0], y), moving, has_aux=True)(*arrays)
            return [*results, *gradient]

        function = jax.custom_jvp(lambda *arrays: program(*arrays))
        function.defjvp(partial(_derived_by_jax, plain), symbolic_zeros=True)
        return function

    def _differentiate(self, primals: Any, tangents: Any) -> Any:
        moving = _moving(tangents)
        if moving not in self._gradients:
            is_real = all(self._inputs[index].kind == Kind.REAL for index in moving)
            self._gradients[moving] = self._with_gradient(moving) if moving and is_real else None
        if (function := self._gradients[moving]) is None:
            return _derived_by_jax(self._plain, primals, tangents)
        results, count = function(*primals), len(self._outputs)
        change = sum(jnp.sum(slope * tangents[index]) for index, slope in zip(moving, results[count:], strict=True))
        return results[:count], [change, *(np.zeros(x.shape, jax.dtypes.float0) for x in results[1:count])]


def _moving(tangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0)


def _derived_by_jax(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    moving = _moving(tangents)

    def of_moving(*moved: Any) -> Any:
        return function(*(dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))).values())

    return jax.jvp(of_moving, [primals[index] for index in moving], [tangents[index] for index in moving])
