"""Asimov data by simulation, for a model whose mean data would mislead: unbinned, or with a spread to be fitted.

What Asimov data stand for is the mean of the log density over all data sets. Here that is an average over many toys,
less the slope that chance leaves at the true point, where the exact mean has none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatfit.frequentist.experiment import Experiment
from flatfit.frequentist.generation import Generator
from flatfit.objective.base import Array, Derivatives, Objective
from flatfit.objective.staged import StagedObjective

Evaluate = Callable[[Objective, Array, Array], Sequence[Array]]
_NUMBERS, _FEWEST_TOYS, _MOST_TOYS, _MOST_ONE_BY_ONE = 2**19, 8, 2**15, 64
#: Roughly the operations that one evaluation may take.
_BUDGET = 2e9


class Averaged(Objective):
    def __init__(self, experiment: Experiment, origin: Array) -> None:
        generator = Generator(experiment, origin, 0, "Asimov")
        self.size, self.origin = origin.size, origin
        wanted = min(_NUMBERS / generator.size, _BUDGET / (10 * origin.size**2 + 1e3 * generator.size))
        is_batched = isinstance(experiment.objective(generator(0, 1)[0]), StagedObjective)
        self.count = int(np.clip(wanted, _FEWEST_TOYS, _MOST_TOYS if is_batched else _MOST_ONE_BY_ONE))
        self.parts = [(experiment.objective(sets), sets.rows.size) for sets in generator(0, self.count)]
        first = self.parts[0][0]
        self.has_slopes, self.tolerance, self.work = first.has_slopes, first.tolerance, first.work * self.count
        self._at_origin = self._each(origin, lambda part, x, lanes: part.slopes(x, lanes))
        self.tilt = self._at_origin[1].mean(axis=0)

    def _each(self, x: Array, evaluate: Evaluate) -> list[Array]:
        results = [evaluate(part, np.tile(x, (count, 1)), np.arange(count)) for part, count in self.parts]
        return [np.concatenate(column) for column in zip(*results, strict=True)]

    def _mean(self, x: Array, evaluate: Evaluate) -> list[Any]:
        rows = [[array.mean(axis=0) for array in self._each(point, evaluate)] for point in x]
        value, *rest = map(np.array, zip(*rows, strict=True))
        return [value - (x - self.origin) @ self.tilt, *(array - self.tilt for array in rest[:1]), *rest[1:]]

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return np.asarray(self._mean(x, lambda part, x, lanes: [part.values(x, lanes)])[0]) if len(x) else np.empty(0)

    def slopes(self, x: Array, lanes: Array | None = None) -> tuple[Array, Array]:
        value, gradient = self._mean(x, lambda part, x, lanes: part.slopes(x, lanes))
        return value, gradient

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        return Derivatives(*self._mean(x, lambda part, x, lanes: part.derivatives(x, lanes)))

    def noise(self, x: Array) -> float:
        """The relative Monte Carlo error of the drop from the true point to `x`."""
        value, gradient = self._at_origin
        drops = value + gradient @ (x - self.origin) - self._each(x, lambda part, x, lanes: part.slopes(x, lanes))[0]
        return float(drops.std() / np.sqrt(self.count) / max(abs(drops.mean()), 1e-6))
