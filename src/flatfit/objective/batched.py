"""Runs a program of one point for any number of points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatfit.objective.base import Array
from flatppl import program as P
from flatppl.executors.numpy_executor import Backend, HostProgram, work_of
from flatppl.program import Node

#: Batches are padded to one of these sizes, so that few programs are built.
_SIZES = (1, 8, 32, 256, 2048)
_MOST_ELEMENTS = 2**19
#: Building the batched program costs about as much as this many runs' calls.
_RUNS_PER_BUILD = 40


def in_padded_batches(run: Callable[..., Sequence[Any]], size: int, arrays: Sequence[Array]) -> list[Array]:
    """`run`, which takes exactly `size` lanes, over all lanes of `arrays`."""
    count, parts = len(arrays[0]), []
    for start in range(0, count, size):
        lanes = (
            slice(start, start + size)
            if start + size <= count
            else np.minimum(np.arange(start, start + size), count - 1)
        )
        parts.append(run(*(array[lanes] for array in arrays)))
    return [
        (np.concatenate(column) if len(parts) > 1 else np.asarray(column[0]))[:count]
        for column in zip(*parts, strict=True)
    ]


class Batched:
    """All `inputs` and `outputs` gain a leading axis of lanes."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], backend: Backend = None) -> None:
        self.inputs, self.outputs, self.backend = list(inputs), list(outputs), backend
        self.work, self.arithmetic = work_of(outputs), work_of(outputs, 0)
        varying = P.dependents(outputs, inputs)
        self._most_lanes = _MOST_ELEMENTS // max([1, *(P.unbroadcast(node).size for node in varying)])
        self._programs: dict[int, Callable[..., list[Any]]] = {}
        self._lanes_seen = 0
        #: How many points the caller knows to be ahead, which counts towards compiling.
        self.expected_lanes = 0

    def _size_for(self, count: int) -> int:
        calls = self.work - self.arithmetic

        def cost(size: int) -> float:
            one = self.work if size == 1 else 3 * calls + size * self.arithmetic
            # A build is spread over the calls to come, which are likely as many as those before.
            build = 0 if size in self._programs else _RUNS_PER_BUILD * calls * count / (self._lanes_seen + 4 * count)
            return -(-count // size) * one + build

        return min((size for size in _SIZES if size == 1 or size <= self._most_lanes), key=cost)

    def _program(self, size: int) -> Callable[..., list[Any]]:
        if size not in self._programs:
            inputs, outputs = self.inputs, self.outputs
            if size > 1:
                lanes = {node: P.variable("lanes", (size, *node.shape), node.kind) for node in inputs}
                inputs, outputs = list(lanes.values()), P.vectorize(outputs, lanes, size)
            self._programs[size] = HostProgram(inputs, outputs, self.backend)
        program = self._programs[size]
        program.expected_runs = self.expected_lanes // size  # type: ignore[attr-defined]
        return program

    def __call__(self, *arrays: Array) -> list[Array]:
        count = len(arrays[0])
        if not count:
            return [np.empty((0, *node.shape), node.kind.dtype) for node in self.outputs]
        size = 1 if count == 1 else self._size_for(count)
        self._lanes_seen += count
        program = self._program(size)
        if size > 1:
            return in_padded_batches(program, size, arrays)
        results = [program(*point) for point in zip(*arrays, strict=True)]
        return [np.array(column) for column in zip(*results, strict=True)]
