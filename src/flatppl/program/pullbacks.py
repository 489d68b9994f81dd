"""Gradients as programs for XLA, which also reach through scans and Cholesky factors. They are exact at every order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax

from flatppl.program import matrices
from flatppl.program.batching import vectorize
from flatppl.program.factors import Factors
from flatppl.program.gradient import Adjoints, gradient
from flatppl.program.linear import matmul, total
from flatppl.program.node import Kind, Node, NotStaged, Op, constant, make, substitute, variable
from flatppl.program.routines import Routine, Scan, unpack
from flatppl.program.scans import before_each
from flatppl.program.shaping import broadcast, concatenate, flatten, stack, take, transpose

_LARGEST_STATE = 4
#: Up to here the calls cost more than the arithmetic, so one inverse beats several solves.
_LARGEST_INVERTED = 16


@dataclass(frozen=True)
class _Backwards(Op):
    """From the last step to the first, `x[t] = b[t] + x[t + 1] A[t + 1]`. Its arguments are `b` and `A`."""

    def jax(self, node: Node) -> Callable[..., Any]:
        return _step_by_step


def _step_by_step(b: Any, a: Any) -> Any:
    def step(later: Any, items: Any) -> tuple[Any, Any]:
        here = items[0] + later
        return (here[:, None] * items[1]).sum(0), here

    return lax.scan(step, jnp.zeros_like(b[0]), (b, a), reverse=True)[1]


def _of_scan(node: Node, adjoint: Node, wanted: Sequence[int]) -> list[Node]:
    """The slopes of all steps are taken at once, so the loop backwards only multiplies and adds."""
    op, (steps, size) = node.op, node.shape
    assert isinstance(op, Scan)
    if size > _LARGEST_STATE or any(x.kind != Kind.REAL for x in node.args[: op.states]):
        raise NotStaged("a scan with a large or a discrete state")
    fed, shapes = op.states + op.sequences, [x.shape for x in node.args[: op.states]]
    args = [variable("argument", x.shape, x.kind) for x in node.args]
    state, path, weights = variable("state", (size,)), variable("path", node.shape), variable("weights", node.shape)
    items = [variable("item", x.shape, x.kind) for x in op.body.inputs[op.states : fed]]
    after = concatenate([flatten(x) for x in op.body(*unpack(state, shapes), *items, *args[fed:])])
    slopes = stack([gradient(take(after, index), [state])[0] for index in range(size)])
    before = before_each(concatenate([flatten(x) for x in args[: op.states]]), path)
    sequences = {state: before, **dict(zip(items, args[op.states : fed], strict=True))}
    every_after, every_slope = vectorize([after, slopes], sequences, steps)
    actual = {path: node, **dict(zip(args, node.args, strict=True))}
    actual[weights] = make(_Backwards(), [adjoint, *substitute([every_slope], actual)], node.shape, Kind.REAL, False)
    return substitute(gradient(total(weights * every_after), [args[index] for index in wanted]), actual)


def _inverse(factor: Node) -> Node:
    if factor.shape[0] > _LARGEST_INVERTED:
        raise NotStaged("a large factor")
    return matrices.solve(factor, constant(np.eye(factor.shape[0])), lower=True)


def _of_factor(node: Node, adjoint: Node, wanted: Sequence[int]) -> list[Node]:
    size, inverse = node.shape[0], _inverse(node)
    inner = (np.tri(size) - np.eye(size) / 2) * matmul(transpose(node), adjoint)
    whole = matmul(transpose(inverse), matmul(inner, inverse))
    return [(whole + transpose(whole)) / 2]


def _of_triangular_solve(node: Node, adjoint: Node, wanted: Sequence[int]) -> list[Node]:
    factor = node.args[0]
    if factor.op != Routine(matrices.factor_with, factor.shape, Kind.REAL, True) or 0 not in wanted:
        raise NotStaged("a solve whose inverse no other derivative needs")
    pulled = matmul(transpose(_inverse(factor)), adjoint)
    return [pulled if index else -np.tri(node.shape[0]) * matmul(pulled, transpose(node)) for index in wanted]


_ROUTINES = {matrices.factor_with: _of_factor, matrices.solve_lower_with: _of_triangular_solve}


class _Further(Adjoints):
    def _hand_on(self, node: Node, adjoint: Factors) -> None:
        op = node.op
        rule = _ROUTINES.get(op.function) if isinstance(op, Routine) and not op.lanes else None
        if (rule := _of_scan if isinstance(op, Scan) else rule) is None:
            return super()._hand_on(node, adjoint)
        wanted = [index for index, arg in enumerate(node.args) if arg in self.active]
        for index, pulled in zip(wanted, rule(node, broadcast(adjoint.node, node.shape), wanted), strict=True):
            self._pending.setdefault(node.args[index], []).append(Factors.of(pulled))


def gradient_for_xla(output: Node, inputs: Sequence[Node]) -> list[Node]:
    """Like `gradient`, but only JAX can run the result."""
    adjoints = _Further(output, inputs)
    return [adjoints.gradient(node) for node in inputs]
