"""Primitives with a body of their own: library routines and scans. JAX differentiates them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from flatppl.program.batching import vectorize
from flatppl.program.node import Kind, Node, Op, Shape, constant, frontier, make, substitute, variable
from flatppl.program.shaping import batched, flatten, move_axis, reshape, section
from flatppl.program.shaping import cast as cast_to
from flatppl.program.shaping import concatenate as join


@dataclass(frozen=True)
class Routine(Op):
    """`function(xp, *args)`, for what no expression over the other primitives can say."""

    function: Callable[..., Any]
    shape: Shape
    kind: Kind
    #: Whether `function` itself accepts stacks of arguments when `xp` is NumPy.
    stacks: bool = False
    lanes: Shape = ()

    def numpy(self, node: Node) -> Callable[..., Any]:
        def one(*args: Any) -> Any:
            try:
                return self.function(np, *args)
            except np.linalg.LinAlgError, ValueError:  # JAX gives NaN for these
                return np.full(self.shape, np.nan)[()]

        def many(*args: Any) -> Any:
            if self.stacks:
                try:
                    return self.function(np, *args)
                except np.linalg.LinAlgError:
                    pass  # find the lanes at fault one by one
            return np.array([one(*(arg[at] for arg in args)) for at in np.ndindex(self.lanes)]).reshape(node.shape)

        return many if self.lanes else one

    def jax(self, node: Node) -> Callable[..., Any]:
        import jax

        function: Callable[..., Any] = partial(self.function, jax.numpy)
        for _ in self.lanes:
            function = jax.vmap(function)
        return function

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        op = replace(self, lanes=(size, *self.lanes))
        return make(op, batched(args, mapped, size), (size, *node.shape), node.kind)


def routine(
    function: Callable[..., Any], args: Sequence[Node], shape: Shape, kind: Kind = Kind.REAL, stacks: bool = False
) -> Node:
    return make(Routine(function, shape, kind, stacks), args, shape, kind)


@dataclass(frozen=True)
class Body:
    """A closed program: `outputs` depend on no variable but `inputs`."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def __call__(self, *args: Node) -> list[Node]:
        return substitute(self.outputs, dict(zip(self.inputs, args, strict=True)))


def close(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[Body, list[Node]]:
    """A body whose further inputs stand for all else that `outputs` read, and those nodes."""
    captured = frontier(outputs, inputs)
    stand_ins = {node: variable("captured", node.shape, node.kind) for node in captured}
    return Body((*inputs, *stand_ins.values()), tuple(substitute(outputs, stand_ins))), captured


class Nested(Op):
    """A primitive that runs `body`, which the executor compiles for it."""

    body: Body

    def loop(self, xp: Any, body: Callable[..., Sequence[Any]], *args: Any) -> Any:
        raise NotImplementedError

    def numpy(self, node: Node) -> Callable[..., Any]:
        from flatppl.program.interpreter import Interpreter

        return partial(self.loop, np, Interpreter(self.body.inputs, self.body.outputs).run)


@dataclass(frozen=True)
class Scan(Nested):
    """Arguments: the first states, the sequences, then what the body captured.

    The result has one row for each step, which holds all the states after it, flattened and joined.
    """

    body: Body
    states: int
    sequences: int

    def loop(self, xp: Any, body: Callable[..., Sequence[Any]], *args: Any) -> Any:
        state: Sequence[Any] = args[: self.states]
        sequences, captured = args[self.states : self.states + self.sequences], args[self.states + self.sequences :]
        if xp is np:
            history = []
            for items in zip(*sequences, strict=True):
                state = body(*state, *items, *captured)
                history.append(state)
            paths = [np.array(path) for path in zip(*history, strict=True)]
        else:
            from jax import lax

            def step(state: Any, items: Any) -> tuple[Any, Any]:
                after = tuple(body(*state, *items, *captured))
                return after, after

            paths = lax.scan(step, tuple(state), tuple(sequences))[1]
        return xp.concatenate([path.reshape(path.shape[0], -1) for path in paths], 1)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        states, fed = self.states, self.states + self.sequences
        mapped_inside = [index < states or has for index, has in enumerate(mapped)]
        lanes = {
            x: variable("lanes", (size, *x.shape), x.kind)
            for x, has in zip(self.body.inputs, mapped_inside, strict=True)
            if has
        }
        body = Body(tuple(lanes.get(x, x) for x in self.body.inputs), tuple(vectorize(self.body.outputs, lanes, size)))
        first = batched(args[:states], mapped[:states], size)
        sequences = [move_axis(args[i], 0, 1) if mapped[i] else args[i] for i in range(states, fed)]
        paths = _paths(body, first, sequences, args[fed:])
        rows = [
            reshape(move_axis(path, 1, 0), (size, node.shape[0], path.size // size // node.shape[0])) for path in paths
        ]
        return join([cast_to(row, node.kind) for row in rows], 2)


def _paths(body: Body, first: Sequence[Node], sequences: Sequence[Node], captured: Sequence[Node]) -> list[Node]:
    steps, kind = sequences[0].shape[0], max(state.kind for state in first)
    shape = (steps, sum(state.size for state in first))
    rows = make(Scan(body, len(first), len(sequences)), [*first, *sequences, *captured], shape, kind)
    paths, start = [], 0
    for state in first:
        paths.append(cast_to(reshape(section(rows, start, start + state.size, 1), (steps, *state.shape)), state.kind))
        start += state.size
    return paths


def scan(
    states: Sequence[Node],
    items: Sequence[Node],
    after: Sequence[Node],
    first: Sequence[Node],
    sequences: Sequence[Node],
) -> list[Node]:
    """The states after each step. `after` is one step, in terms of the variables `states` and `items`."""
    if not sequences[0].shape[0]:
        return [constant(np.zeros((0, *state.shape), state.kind.dtype)) for state in first]
    body, captured = close([*states, *items], after)
    return _paths(body, first, sequences, captured)


def unpack(packed: Node, shapes: Sequence[Shape]) -> list[Node]:
    """The arrays that a routine with several results flattened and joined."""
    ends, flat = np.cumsum([0, *map(math.prod, shapes)]), flatten(packed)
    return [reshape(section(flat, ends[i], ends[i + 1]), shape) for i, shape in enumerate(shapes)]
