"""The linear recurrence `x[t] = A[t] x[t - 1] + b[t]`, from `x = 0` before the first step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatppl.program.linear import reverse
from flatppl.program.node import Kind, Node, NotStaged, Op, make
from flatppl.program.shaping import align, broadcast, take, transpose


def _is_forgotten(carried: Any, later: Any, x: Any) -> bool:
    """Whether what is still carried over from the past is below the last digit of every later value."""
    return bool(abs(carried).max(initial=0) * abs(x).max() < 1e-18 * abs(later).min(initial=np.inf))


@dataclass(frozen=True)
class Recurrence(Op):
    """Its arguments are `b`, of shape (..., steps, k), and `A`, of shape (..., steps, k, k). It is linear in `b`."""

    linear = True

    def evaluate(self, xp: Any, *args: Any) -> Any:
        """By doubling: after each round, every step has taken in twice as many of those before it."""
        x, a = args
        times = xp.multiply if x.shape[-1] == 1 else xp.matmul
        # `a` carries each value `reach` steps on, and is kept only for the steps that lie so far in.
        x, a, reach = x[..., None].copy(), a[..., 1:, :, :], 1
        while reach < x.shape[-3]:
            carried = times(a, x[..., :-reach, :, :])
            if xp is np:
                x[..., reach:, :, :] += carried
            else:
                x = x.at[..., reach:, :, :].add(carried)
            a, reach = times(a[..., reach:, :, :], a[..., :-reach, :, :]), 2 * reach
            if xp is np and reach >= 64 and _is_forgotten(a, x[..., reach:, :, :], x):
                break
        return x[..., 0]

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        b, a = args
        return recurrence(broadcast(b, (size, *node.shape)), align(a, node.ndim + 1) if mapped[1] else a)

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        if index:
            raise NotStaged("the matrices of a recurrence")
        steps = node.shape[-2]
        backwards = take(transpose(node.args[1]), np.roll(np.arange(steps)[::-1], 1), -3)
        return reverse(recurrence(reverse(adjoint, -2), backwards), -2)


def recurrence(b: Node, a: Node) -> Node:
    return make(Recurrence(), [b, a], b.shape, Kind.REAL)
