"""Loops that run until each element is done: rejection samplers and root finders. They carry no derivative."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax

from flatppl.program import elementwise as ew
from flatppl.program.batching import vectorize
from flatppl.program.node import Kind, Node, Operand, ancestors, constant, make, variable
from flatppl.program.random import Hash
from flatppl.program.routines import Body, Nested, close, scan
from flatppl.program.shaping import align, cast, common_shape, take


@dataclass(frozen=True)
class Repeat(Nested):
    """Arguments, which broadcast: where the loop is needed, the first states, then what the body captured.

    The body is elementwise. It maps the step, the states and the rest to whether it is done and the next states.
    """

    body: Body
    states: int
    most: int

    def loop(self, xp: Any, body: Callable[..., Sequence[Any]], *args: Any) -> Any:
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        flat = [arg.reshape(1) if arg.size == 1 else xp.broadcast_to(arg, shape).reshape(-1) for arg in args]
        needed = xp.broadcast_to(flat[0], (math.prod(shape),))
        run = self._on_what_is_left if xp is np else self._on_all
        return run(body, needed, flat[1 : self.states + 1], flat[self.states + 1 :]).reshape(shape)[()]

    def _on_what_is_left(self, body: Callable[..., Any], needed: Any, states: Any, captured: Any) -> Any:
        result, live = np.full(needed.size, np.nan), np.arange(needed.size)
        for step in range(self.most):
            if not needed.all():
                kept = np.flatnonzero(needed)
                live = live[kept]
                states, captured = ([x if x.size == 1 else x[kept] for x in group] for group in (states, captured))
            if not live.size:
                break
            done, *states = body(np.array([step]), *states, *captured)
            result[live] = np.where(done, states[0], np.nan)
            needed = np.broadcast_to(~done, live.shape)
        return result

    def _on_all(self, body: Callable[..., Any], needed: Any, states: Any, captured: Any) -> Any:
        def advance(carry: Any) -> Any:
            step, live, before = carry
            done, *after = body(step, *before, *captured)
            return step + 1, live & ~done, [jnp.where(live, new, old) for new, old in zip(after, before, strict=True)]

        step = np.zeros(1, f"i{states[0].dtype.itemsize}")
        first = step, needed, [jnp.broadcast_to(state, needed.shape) for state in states]
        _, live, last = lax.while_loop(lambda carry: carry[1].any() & (carry[0][0] < self.most), advance, first)
        return jnp.where(needed & ~live, last[0], np.nan)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        aligned = [align(arg, node.ndim) if has else arg for arg, has in zip(args, mapped, strict=True)]
        return make(self, aligned, common_shape(*(arg.shape for arg in aligned)), node.kind)


def repeat(advance: Callable[..., Sequence[Node]], first: Sequence[Operand], most: int, needed: Operand = True) -> Node:
    """The first of some real scalar states, after the step that is done. NaN if none of `most` is, or if not `needed`.

    `advance(step, *states)` gives whether this step is the last, then the states after it.
    """
    step, states = variable("step", (), Kind.INT), [variable("state") for _ in first]
    done, *after = advance(step, *states)
    after = [cast(state, Kind.REAL) for state in after]
    start = [ew.frozen(cast(state, Kind.REAL)) for state in first]
    body, captured = close([step, *states], [done, *after])
    if all(not x.shape and (not x.args or isinstance(x.op, ew.Elementwise | Hash)) for x in ancestors(body.outputs)):
        lanes = {x: variable("lanes", (1,), x.kind) for x in body.inputs}
        op = Repeat(Body(tuple(lanes.values()), tuple(vectorize(body.outputs, lanes, 1))), len(states), most)
        return make(op, [constant(needed), *start, *map(ew.frozen, captured)], (), Kind.REAL)
    # A body with arrays of its own cannot drop finished elements, so it takes every step.
    over = variable("done", (), Kind.BOOL)
    held = [ew.frozen(ew.where(over, old, new)) for old, new in zip(states, after, strict=True)]
    paths = scan([over, *states], [step], [over | done, *held], [constant(False), *start], [constant(np.arange(most))])
    return ew.frozen(ew.where(take(paths[0], most - 1) & needed, take(paths[1], most - 1), math.nan))
