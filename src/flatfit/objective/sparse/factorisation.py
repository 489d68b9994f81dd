"""A curvature as a sparse matrix, whose pattern is analysed once."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from flatfit.objective.base import Array
from flatfit.objective.sparse.fronts import FactoredFronts, Fronts
from flatfit.objective.sparse.levels import Eliminated, Level, Pattern, Sums, picked, pivots_of
from flatfit.objective.structure import SMALLEST_PIVOT, Factor, Inverse, Structure

#: A level may update this many entries for each that the matrix has, and no more than the second in all.
_MOST_PAIRS_PER_ENTRY, _MOST_PAIRS = 64, 2e7
_MOST_SHIFTS = 30


class Factorisation:
    """`L D L'` of each lane's matrix. Vectors are (lane, row), or (vector, lane, row)."""

    def __init__(self, structure: Sparse, matrices: Array) -> None:
        self.matrices, self.levels = matrices, list[Eliminated]()
        for level in structure.levels:
            done, matrices = level.eliminate(matrices)
            self.levels.append(done)
        self.fronts = FactoredFronts(structure.fronts, matrices)
        pivots = np.concatenate([*(done.pivots for done in self.levels), self.fronts.pivots], 1)
        self.ok = np.asarray((pivots > SMALLEST_PIVOT * np.abs(picked(self.matrices, structure.order))).all(axis=1))
        self.log_pivots = np.log(pivots)

    def _through(self, b: Array, is_noise: bool) -> Array:
        parts = []
        for done in self.levels:
            if is_noise:
                own, b = picked(b, done.level.pivots) / np.sqrt(done.pivots), picked(b, done.level.rest)
            else:
                own, b = done.forward(b)
            parts.append(own)
        if b.size:
            columns = b.reshape(-1, *b.shape[-2:]).transpose(1, 2, 0)
            b = (self.fronts.draw if is_noise else self.fronts.solve)(columns).transpose(2, 0, 1).reshape(b.shape)
        for done in reversed(self.levels):
            b = done.backward(parts.pop(), b)
        return b

    def solve(self, b: Array) -> Array:
        return self._through(b, False)

    def draw(self, noise: Array) -> Array:
        """Turns standard normal numbers into Gaussian vectors whose precision is the matrix."""
        return self._through(noise, True)

    @cached_property
    def inverse(self) -> Array:
        """The entries of the inverse on the pattern, stored as the matrix is."""
        entries = self.fronts.inverse()
        for done in reversed(self.levels):
            entries = done.inverse(entries)
        return entries


class Sparse(Structure):
    def __init__(self, pattern: Pattern, draws: Array) -> None:
        """`draws` says which draw each row is part of."""
        self.pattern, self.levels = pattern, list[Level]()
        most_pairs = min(_MOST_PAIRS_PER_ENTRY * pattern.slots, _MOST_PAIRS + 4 * pattern.slots)
        left, order = np.arange(pattern.size), []
        while pattern.size and (chosen := pivots_of(pattern, draws[left], most_pairs)) is not None:
            self.levels.append(Level(pattern, chosen))
            order.append(left[chosen])
            pattern, left = self.levels[-1].after, left[~chosen]
        self.fronts = Fronts(pattern)
        #: The row of each pivot.
        self.order = np.concatenate([*order, left])
        touched = sum(level.pattern.slots + level.first.size for level in self.levels)
        #: How many numbers one factorisation handles, and its cost with the inverse, as `Objective.work` counts.
        self.entries, self.work = touched + self.fronts.entries, 50 * touched + self.fronts.work

    def diagonal(self, matrices: Array) -> Array:
        return matrices[:, : self.pattern.size]

    def times(self, matrices: Array, vectors: Array) -> Array:
        size, rows, columns = self.pattern
        product, off = matrices[:, :size] * vectors, matrices[:, size:]
        return (
            product
            + Sums(rows, size)(off * picked(vectors, columns))
            + Sums(columns, size)(off * picked(vectors, rows))
        )

    def _factors(self, matrices: Array, moving: Array, shift: Array | float = 0.0) -> Factorisation:
        size, rows, columns = self.pattern
        diagonal, off = np.where(moving, matrices[:, :size] + shift, 1.0), matrices[:, size:]
        if not moving.all():
            off = off * (picked(moving, rows) & picked(moving, columns))
        return Factorisation(self, np.concatenate([diagonal, off], 1))

    def largest_block(self, size: int) -> int:
        return int(self.fronts.largest)

    def inverse(self, matrix: Array, among: Array, shift: Array | float = 0.0) -> Inverse:
        factors = self._factors(matrix[None], among[None], shift)
        variances = self.diagonal(factors.inverse)[0] * among
        return Inverse(variances, lambda rows: factors.solve((rows * among)[:, None])[:, 0], np.zeros(among.size, bool))

    def factor(self, matrices: Array, moving: Array, shift: Array | float = 0.0) -> Factor:
        factors = self._factors(matrices, moving, shift)
        return Factor(
            factors.ok, factors.log_pivots, lambda b: np.where(factors.ok[:, None], factors.solve(b * moving), 0.0)
        )

    def made_positive(self, matrices: Array, moving: Array) -> Array:
        """The diagonal loses its signs, and then grows until there is a factor."""
        size = self.pattern.size
        sizes, result = np.abs(matrices[:, :size]), np.nan_to_num(matrices)
        sizes = np.maximum(sizes, 1e-8 * sizes.max(axis=1, keepdims=True) + 1e-100)
        result[:, :size], todo = sizes, np.arange(len(matrices))
        for attempt in range(_MOST_SHIFTS):
            if not (todo := todo[~self.factor(result[todo], moving[todo]).ok]).size:
                break
            result[todo, :size] = sizes[todo] * (1 + 4.0 ** (attempt - 2))
        return result

    def dense(self, matrix: Array) -> Array:
        size, rows, columns = self.pattern
        result = np.diag(matrix[:size])
        result[rows, columns] = result[columns, rows] = matrix[size:]
        return result
