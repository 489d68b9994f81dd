"""Candidate starts: from the sets, and from what the data and the priors suggest."""

from __future__ import annotations

import numpy as np

from flatfit.objective.base import Array, Box, Hint, Objective

_LADDER = np.array([1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 1e2, 1e3])
_MOST_SWEPT = 24


def centre(box: Box) -> Array:
    """The start when nothing else is known: 0, one unit inside a single end, or midway between two."""
    has_low, has_high = np.isfinite(box.low), np.isfinite(box.high)
    with np.errstate(invalid="ignore"):
        above, below = (
            box.low + np.maximum(1, 1e-6 * np.abs(box.low)),
            box.high - np.maximum(1, 1e-6 * np.abs(box.high)),
        )
        return np.where(has_low, np.where(has_high, box.low / 2 + box.high / 2, above), np.where(has_high, below, 0.0))


def _options(hint: Hint, low: float, high: float) -> Array:
    """Values worth trying for one coordinate, the likeliest several times."""
    sizes = np.array(hint.sizes[:8] or (1.0,))
    steps = np.concatenate([np.outer(sizes, _LADDER[2:-2]).ravel(), sizes, sizes, _LADDER, sizes.max() * _LADDER[-2:]])
    origins = [end for end in (low, high) if np.isfinite(end)]
    origins += [0.0] if low < 0 < high else []
    values = [origin + sign * steps for origin in origins for sign in (1, -1)]
    if places := hint.places[:68]:
        spread = np.ptp(places) or abs(places[0])
        beyond = np.array(
            [min(places) - spread, min(places) - spread / 10, max(places) + spread / 10, max(places) + spread]
        )
        values += [np.resize(places, max(len(places), steps.size)), beyond]
    if np.isfinite(high - low):
        values.append(low + (high - low) * (np.arange(2 * steps.size) + 0.5) / (2 * steps.size))
    found = np.concatenate(values)
    return np.asarray(found[(found > low) & (found < high)])


class Candidates:
    """Seeded, so that a fit repeats."""

    def __init__(self, objective: Objective, box: Box, start: Array) -> None:
        self.objective, self.box, self.start = objective, box, start
        self.rng, self.free = np.random.default_rng(0), np.flatnonzero(box.free)
        hints, known = objective.hints(), {}
        self.options: dict[int, Array] = {}
        for index in self.free.tolist():
            key = (hints[index]._replace(grid=()), box.low[index], box.high[index])
            if key not in known:
                known[key] = _options(*key)
            self.options[index] = known[key] if known[key].size else start[index : index + 1]

    def drawn(self, count: int, keep: Array) -> Array:
        """Random points. Half of them leave the coordinates of `keep` at the start."""
        points = np.tile(self.start, (count, 1))
        for index, options in self.options.items():
            drawn = self.rng.choice(options, count)
            # Like coordinates share their options, and equal values would start on a plane of symmetry.
            points[:, index] = (
                drawn + 0.02 * self.rng.uniform(-1, 1, count) * (self.rng.choice(options, count) - drawn) / 50
            )
        points[::2, keep] = self.start[keep]
        return self.box.towards(self.start, points)

    def uniform(self) -> Array:
        """Points that move all coordinates alike, or one far: with many parameters, random ones are rarely valid."""
        sizes = np.concatenate([10.0 ** np.arange(-12, 13, 2), -(10.0 ** np.arange(-12, 13, 2))])
        origin = np.where(
            np.isfinite(self.box.low), self.box.low, np.where(np.isfinite(self.box.high), self.box.high, 0.0)
        )
        alone = [
            self.start + size * (np.arange(self.start.size) == index)
            for index in self.free[:_MOST_SWEPT]
            for size in sizes
        ]
        points = np.vstack([origin + sizes[:, None], *alone])
        return np.where(self.box.free & self.box.contains(points), points, self.start)

    def values(self, points: Array) -> Array:
        values = self.objective.values(points)
        return np.where(np.isfinite(values), values, -np.inf)

    def swept(self, x: Array) -> Array:
        """`x` with each coordinate in turn set to its best option, twice over."""
        best = self.values(x[None])[0]
        for index in [*self.free, *self.free] if self.free.size <= _MOST_SWEPT else []:
            options = np.unique(self.options[index])
            points = np.tile(x, (min(32, options.size), 1))
            points[:, index] = options[np.linspace(0, options.size - 1, len(points)).round().astype(int)]
            values = self.values(points)
            if values.max() > best:
                x, best = points[values.argmax()], values.max()
        return x


def mirrored(x: Array, box: Box, groups: list[Array], hints: list[Hint]) -> Array:
    """The images of a maximum under the usual symmetries: changes of sign, whole turns, and swaps of labels.

    `groups` are the coordinates of each vector parameter.
    """
    with np.errstate(invalid="ignore"):
        reflected = np.where(np.isfinite(box.high - box.low), box.low + box.high - x, -x)
    flips = np.flatnonzero(box.free & box.contains(reflected) & (reflected != x))[:_MOST_SWEPT]
    masks = [np.isin(np.arange(x.size), chosen) for chosen in (*flips, flips, *groups)]
    masks += [np.isin(np.arange(x.size), (a, b)) for at, a in enumerate(flips[:8]) for b in flips[:at]]
    points = [np.where(mask, reflected, x) for mask in masks]
    points += [
        x + side * hints[at].turn * (np.arange(x.size) == at)
        for at in np.flatnonzero(box.free)[:_MOST_SWEPT]
        if hints[at].turn
        for side in (-1, 1)
    ]
    for size in {group.size for group in groups}:
        swapped = x.copy()
        for group in (group for group in groups if group.size == size):
            swapped[group] = x[group[::-1]]
        alone = ~np.isin(np.arange(x.size), np.concatenate(groups)) & np.isfinite(box.high - box.low)
        points += [swapped, np.where(alone, reflected, swapped)]
    images = np.array(points).reshape(-1, x.size)
    return np.where(box.free & box.contains(images), images, x)
