"""Places to climb from, for modes that a search for the highest one has no reason to find."""

from __future__ import annotations

import itertools

import numpy as np

from flatfit.arguments import Setup
from flatfit.bayesian.free import FreeDensity
from flatfit.objective.base import Array

#: A mode that is this much lower, in the logarithm, is left out.
NEGLIGIBLE = 25.0
#: Labels are permuted for up to this many components: 120 modes.
_MOST_LABELS = 5
#: In standard deviations from the mode.
_LINE = np.sinh(np.linspace(-7, 7, 140))
_WORK_OF_LINES, _MOST_BUMPS = 3e8, 16


def bumps(density: FreeDensity, centre: Array, widths: Array) -> list[Array]:
    """The highest peaks on the lines through a mode along each axis, but for that mode, in box coordinates."""
    if density.size * _LINE.size * density.work > _WORK_OF_LINES:
        return []
    hints, lines = density.setup.objective.hints(), []
    for index, at in enumerate(density.varied):
        hinted = density.ends[index].free(np.array(hints[at].places[:32])[:, None])[:, 0]
        places = np.unique(np.concatenate([centre[index] + widths[index] * _LINE, hinted[np.isfinite(hinted)]]))
        lines.append(np.where(np.arange(density.size) == index, places[:, None], centre))
    points = np.vstack(lines)
    values, line = density.values(points), np.repeat(np.arange(density.size), [len(line) for line in lines])
    is_peak = (values[1:-1] > np.maximum(values[:-2], values[2:]) + 1e-3) & (line[:-2] == line[2:])
    peaks = 1 + np.flatnonzero(is_peak & (np.abs(points - centre) > 0.2 * widths).any(axis=1)[1:-1])
    return list(density.to_box(points[peaks[np.argsort(-values[peaks])[:_MOST_BUMPS]]]))


def relabelled(setup: Setup, x: Array, value: float) -> tuple[list[Array], list[str]]:
    """The images of a mode under permutations of a mixture's labels, and the parameters with too many to list."""
    coordinates, images = setup.coordinates, list[Array]()
    flat, too_many = coordinates.to_model(x[None])[0], list[str]()

    def permuted(order: list[int], axes: slice) -> Array:
        values = flat.copy()
        for parameter in coordinates.parameters:
            places = parameter.elements.reshape(parameter.shape)
            for axis in [axis for axis, size in enumerate(parameter.shape) if size == len(order)][axes]:
                places = places.take(order, axis)
            values[parameter.elements] = flat[places.ravel()]
        return np.where(setup.box.free, coordinates.from_model(values), x)

    for size in sorted({size for parameter in coordinates.parameters for size in parameter.shape if size > 2}):
        # A matrix has a row for each component, or is one of transitions between them.
        for axes in (slice(1), slice(None))[: max(len(parameter.shape) for parameter in coordinates.parameters)]:
            tried = np.array([permuted([*range(1, size), 0], axes), permuted([1, 0, *range(2, size)], axes)])
            between = (tried + x) / 2
            heights, valleys = setup.objective.values(np.vstack([tried, between])).reshape(2, 2)
            if not (setup.box.contains(tried).all() and heights.min() > value - NEGLIGIBLE):
                continue
            if size <= _MOST_LABELS:
                images += [permuted(list(order), axes) for order in itertools.permutations(range(size))][1:]
            elif valleys.min() < min(heights.min(), value) - 5:
                too_many += coordinates.labels_of(np.flatnonzero(tried[0] != x))
    return images, too_many
