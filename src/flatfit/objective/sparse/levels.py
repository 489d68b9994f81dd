"""Eliminates rows of a sparse symmetric matrix that do not touch one another, all in one vectorised step.

Repeated, this takes apart independent blocks, nested factors and one side of crossed ones. On a chain
it is cyclic reduction. Arrays have any leading axes, and the entries of a matrix along the last.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flatfit.objective.base import Array

#: A level must take this share of the rows, and this many, or dense blocks do better.
_LEAST_SHARE, _FEWEST_ROWS = 0.05, 4
_ROUNDS = 4
_MOST_LANES_KEPT, _LONGEST_KEPT = 32, 2**15


class Sums:
    """Adds up values by their position in `index`, along the last axis."""

    def __init__(self, index: Array, size: int) -> None:
        self.index, self.size, self._for_lanes = index, size, {1: index}

    def __call__(self, values: Array) -> Array:
        count = math.prod(values.shape[:-1])
        if not self.index.size:
            return np.zeros((*values.shape[:-1], self.size))
        if (index := self._for_lanes.get(count)) is None:
            index = (self.index + np.arange(0, count * self.size, self.size)[:, None]).ravel()
            if count <= _MOST_LANES_KEPT and index.size <= _LONGEST_KEPT:
                self._for_lanes[count] = index
        return np.bincount(index, values.ravel(), count * self.size).reshape(*values.shape[:-1], self.size)


def picked(values: Array, index: Array) -> Array:
    return values.take(index, -1, mode="clip")  # "clip" skips a slow range check


class Pattern(NamedTuple):
    """A matrix is stored as its diagonal, and then its entries at (`rows`, `columns`), with `rows > columns`."""

    size: int
    rows: Array
    columns: Array

    @property
    def slots(self) -> int:
        return self.size + self.rows.size

    @property
    def degrees(self) -> Array:
        return np.bincount(self.rows, minlength=self.size) + np.bincount(self.columns, minlength=self.size)

    @classmethod
    def of(cls, size: int, rows: Array, columns: Array) -> tuple[Pattern, Array]:
        """The pattern that holds these positions, and the slot of each."""
        is_off = rows != columns
        keys = (np.maximum(rows, columns) * size + np.minimum(rows, columns))[is_off]
        if size**2 <= 8 * keys.size:  # a table is much faster than a sort
            present = np.zeros(size**2, bool)
            present[keys] = True
            distinct, places = np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
        else:
            distinct, places = np.unique(keys, return_inverse=True)
        slots = np.array(rows, int)
        slots[is_off] = size + places
        return cls(size, *np.divmod(distinct, max(size, 1))), slots


def _independent(pattern: Pattern, rank: Array, allowed: Array) -> Array:
    """A large set of rows of which no two touch. A row of lower `rank` goes first (Luby, 1986)."""
    chosen, allowed = np.zeros(pattern.size, bool), allowed.copy()
    rows, columns = pattern.rows, pattern.columns
    for _ in range(_ROUNDS):
        live = allowed[rows] & allowed[columns]
        rows, columns = rows[live], columns[live]
        wins = allowed.copy()
        wins[np.where(rank[rows] > rank[columns], rows, columns)] = False
        chosen |= wins
        allowed &= ~wins
        allowed[rows[wins[columns]]] = allowed[columns[wins[rows]]] = False
    return chosen


def pivots_of(pattern: Pattern, draws: Array, most_pairs: float) -> Array | None:
    """A mask of the rows to eliminate next, if that is worth it. `draws` says which draw each row is part of."""
    degrees, places = pattern.degrees, np.arange(pattern.size)
    # Alternate rows go first, which halves a chain. Further ties are broken by an evenly scattered number.
    ties = (places % 2 + places * 0.6180339887498949 % 1) / 2
    options = [_independent(pattern, degrees + ties, degrees <= 4 * np.median(degrees) + 4)]
    if not (in_largest := draws == np.bincount(draws).argmax()).all():  # one side of crossed factors
        options.append(_independent(pattern, degrees + ties, in_largest))
    for chosen in sorted(options, key=np.count_nonzero, reverse=True):
        is_enough = chosen.all() or chosen.sum() >= max(_FEWEST_ROWS, _LEAST_SHARE * pattern.size)
        if is_enough and np.square(degrees[chosen]).sum() / 2 <= most_pairs:
            return chosen
    return None


class Level:
    """The symbolic part of one elimination. An arm is an entry that joins a pivot to a row that stays."""

    def __init__(self, pattern: Pattern, chosen: Array) -> None:
        size, rows, columns = pattern
        self.pattern, self.pivots, self.rest = pattern, np.flatnonzero(chosen), np.flatnonzero(~chosen)
        place = np.where(chosen, np.cumsum(chosen), np.cumsum(~chosen)) - 1
        is_arm = chosen[rows] | chosen[columns]
        arms, kept = np.flatnonzero(is_arm), np.flatnonzero(~is_arm)
        owners = np.where(chosen[rows[arms]], rows[arms], columns[arms])
        order = np.argsort(owners, kind="stable")
        arms, owners = arms[order], owners[order]
        self.arms, self.owners, self.ends = size + arms, place[owners], place[rows[arms] + columns[arms] - owners]
        # Each pair of arms of one pivot changes one entry of what is left.
        later = np.cumsum(np.bincount(self.owners))[self.owners] - np.arange(arms.size) - 1
        self.first = np.repeat(np.arange(arms.size), later)
        self.second = np.arange(self.first.size) + np.repeat(np.arange(arms.size) + 1 - np.cumsum(later) + later, later)
        self.after, slots = Pattern.of(
            self.rest.size,
            np.concatenate([place[rows[kept]], self.ends[self.first]]),
            np.concatenate([place[columns[kept]], self.ends[self.second]]),
        )
        self.kept = np.concatenate([self.rest, size + kept])
        self.kept_at, self.pairs_at = (
            np.concatenate([np.arange(self.rest.size), slots[: kept.size]]),
            slots[kept.size :],
        )
        self.into_left = Sums(np.concatenate([self.kept_at, self.ends]), self.after.slots)
        self.pairs_into_left = Sums(self.pairs_at, self.after.slots)
        self.by_end, self.by_owner = Sums(self.ends, self.rest.size), Sums(self.owners, self.pivots.size)
        self.by_first, self.by_second = Sums(self.first, arms.size), Sums(self.second, arms.size)
        self.row_order = np.argsort(np.concatenate([self.pivots, self.rest]))
        self.slot_order = np.argsort(np.concatenate([self.pivots, self.arms, self.kept]))

    def eliminate(self, matrices: Array) -> tuple[Eliminated, Array]:
        """This part of the factorisation, and the matrices that are left."""
        pivots, arms = picked(matrices, self.pivots), picked(matrices, self.arms)
        ratios = arms / picked(pivots, self.owners)
        direct = np.concatenate([picked(matrices, self.kept), -ratios * arms], -1)
        left = self.into_left(direct)
        if self.first.size:
            products = picked(ratios, self.first)
            products *= picked(arms, self.second)
            left -= self.pairs_into_left(products)
        return Eliminated(self, pivots, ratios), left


class Eliminated(NamedTuple):
    """The numbers of a level, for each lane."""

    level: Level
    pivots: Array
    ratios: Array

    def forward(self, b: Array) -> tuple[Array, Array]:
        """The pivots' part of a solution if the rest were zero, and the right side for the rest."""
        level = self.level
        own = picked(b, level.pivots)
        passed = level.by_end(self.ratios * picked(own, level.owners))
        return own / self.pivots, picked(b, level.rest) - passed

    def backward(self, own: Array, rest: Array) -> Array:
        level = self.level
        own = own - level.by_owner(self.ratios * picked(rest, level.ends))
        return picked(np.concatenate([own, rest], -1), level.row_order)

    def inverse(self, left: Array) -> Array:
        """The inverse on this level's pattern, from that on the next (Takahashi, Fagan and Chen, 1973)."""
        level, ratios = self.level, self.ratios
        arms = ratios * picked(left, level.ends)
        if level.first.size:
            between = picked(left, level.pairs_at)
            for by_one, other in ((level.by_first, level.second), (level.by_second, level.first)):
                products = picked(ratios, other)
                products *= between
                arms += by_one(products)
        diagonal = 1 / self.pivots + level.by_owner(ratios * arms)
        return picked(np.concatenate([diagonal, -arms, picked(left, level.kept_at)], -1), level.slot_order)
