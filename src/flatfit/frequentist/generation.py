"""Toy data. Toy k depends only on the seed and on k."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from flatfit.frequentist.experiment import SHORT_SET, DataSets, Experiment, processes_in
from flatfit.objective.base import Array
from flatfit.problems import InputError, whole_number
from flatppl import program as P
from flatppl.api.sampling import Sampler
from flatppl.executors.numpy_executor import core_count, in_parallel
from flatppl.measures.sampling import TOYS, sample
from flatppl.program import Kind
from flatppl.program.random import Key
from flatppl.values.data import Tuple, nodes_of

MOST_TOYS = 2**31
_TRIAL_COUNTS, _NUMBERS_PER_THREAD = 256, 2**18
#: Past this, a toy has too many events to be held in memory.
_MOST_EVENTS = 2**26


class Generator:
    """Draws all observations at the coordinates `x`. Each `stream` of a seed is independent of the others."""

    def __init__(self, experiment: Experiment, x: Array, seed: int, stream: str = "toys") -> None:
        self.experiment, self.x = experiment, x
        self._number = P.variable("the number of a toy", (), Kind.INT)
        self._key = Key.from_seed(whole_number(seed, "seed", 0, 2**64 - 1)).branch(stream).at(self._number)
        self._draws: dict[int, tuple[Tuple, Sampler]] = {}
        like = self._draw(1)[0]
        counts = [nodes_of(process["count"])[0] for process in processes_in(like)]
        self._count_places = [nodes_of(like).index(count) for count in counts]
        #: The length that events are padded to. The few toys with more get twice as much.
        self.capacity = 1
        if counts:
            mean = max(float(trial.mean()) for trial in self._sampler(counts)(0, _TRIAL_COUNTS))
            if not 0 <= mean <= _MOST_EVENTS:
                raise InputError(f"the expected number of events must be from 0 to {_MOST_EVENTS:,} to draw toys")
            wanted = mean + 3 * math.sqrt(mean) + 4
            unit = 2 ** max(4, int(math.log2(wanted)) - 5)  # so that nearby truths and other seeds share programs
            self.capacity = unit * math.ceil(wanted / unit)
            if mean < 40:  # only a short set may be empty
                self.capacity = min(self.capacity, SHORT_SET)

    def _sampler(self, nodes: list[P.Node]) -> Sampler:
        density = self.experiment.density
        nodes = P.substitute(nodes, {density.coordinates.theta: P.constant(self.x.copy())})
        density.target.require_closed(nodes, [self._number])
        return Sampler(nodes, self._number)

    def _draw(self, capacity: int) -> tuple[Tuple, Sampler]:
        if capacity not in self._draws:
            rules, laws = replace(TOYS, capacity=capacity), self.experiment.laws
            like = self.experiment.density.target.lowered(
                lambda: Tuple(tuple(sample(law, self._key.branch(at), rules) for at, law in enumerate(laws)))
            )
            self._draws[capacity] = like, self._sampler(nodes_of(like))
        return self._draws[capacity]

    @property
    def size(self) -> int:
        """How many numbers one toy has."""
        return sum(node.size for node in nodes_of(self._draw(self.capacity)[0]))

    def __call__(self, start: int, stop: int) -> list[DataSets]:
        """The toys numbered from `start` up to `stop`. Their `rows` count from `start`."""
        like, sampler = self._draw(self.capacity)
        rows = np.arange(stop - start)
        threads = max(1, min(core_count(), rows.size, rows.size * self.size // _NUMBERS_PER_THREAD))
        edges = np.linspace(start, stop, threads + 1).astype(int).tolist()
        parts = in_parallel(lambda at: sampler(edges[at], edges[at + 1]), threads)
        arrays = [np.concatenate(column) for column in zip(*parts, strict=True)]
        counts = np.max([0 * rows, *(arrays[at] for at in self._count_places)], axis=0)
        if (fits := counts <= self.capacity).all():
            return [DataSets(like, arrays, rows)]
        groups = [DataSets(like, [array[fits] for array in arrays], rows[fits])] if fits.any() else []
        for row in rows[~fits]:
            like, sampler = self._draw(self.capacity * 2 ** math.ceil(math.log2(counts[row] / self.capacity)))
            groups.append(DataSets(like, sampler(start + row, start + row + 1), rows[row : row + 1]))
        return groups


def block_size(parameters: int, numbers: int) -> int:
    """How many data sets of so many `numbers` to fit at once: a power of two that bounds the memory."""
    each = 16 * parameters**2 + 3 * numbers
    return 2 ** min(max(int(math.log2(2**23 / each)), 0), 11)


def blocks(first: int, count: int, size: int) -> list[tuple[int, int]]:
    """Ranges of toy numbers that end at multiples of `size`, so that they do not depend on how a run is split."""
    stop = first + count
    return [(max(first, at), min(stop, at + size)) for at in range(first - first % size, stop, size)]
