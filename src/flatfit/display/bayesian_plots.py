"""Plots of posteriors: curves over one another, the corner plot and the predictive check."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from flatfit.display.figures import BLUE, GREEN, GREY, ORANGE, RED, SKY, Destination, drawing, panels_for
from flatfit.problems import InputError

type Array = np.ndarray
_USUAL_CORNER, _MOST_CORNER, _MOST_PANELS = 5, 12, 24
#: A curve with so few points shows them. So many observations are compared as a distribution, not one by one.
_MOST_MARKED, _MOST_COMPARED = 60, 60
_BINS, _LEVELS = 40, (0.95, 0.68)
_SPAN = np.array([0.001, 0.02, 0.98, 0.999])


class Curve(NamedTuple):
    label: str
    x: Array
    y: Array
    is_histogram: bool = False

    def span(self) -> Array:
        """Where nearly all of its area is."""
        areas = np.concatenate([[0], np.cumsum(np.diff(self.x) * (self.y[1:] + self.y[:-1]))])
        return _trimmed(np.interp(_SPAN * areas[-1], areas, self.x))


def _trimmed(quantiles: Array) -> Array:
    """The outer two of the quantiles of `_SPAN`, but not so far out that a heavy tail flattens all else."""
    first, lower, upper, last = quantiles
    reach = (upper - lower) / 2 or last - first
    return np.array([max(first, lower - reach), min(last, upper + reach)])


def _edges(values: Array, bins: int = _BINS) -> Array:
    low, high = _trimmed(np.quantile(values[np.isfinite(values)], _SPAN))
    return np.linspace(low, high, bins + 1) if high > low else np.linspace(low - 0.5, high + 0.5, bins + 1)


def histogram(label: str, values: Array) -> Curve:
    edges = _edges(values)
    heights = np.histogram(values, edges)[0] / len(values) / np.diff(edges)
    return Curve(label, (edges[1:] + edges[:-1]) / 2, heights, is_histogram=True)


def _draw(panel: Any, curve: Curve, **style: Any) -> None:
    marker = "o" if curve.x.size <= _MOST_MARKED and not curve.is_histogram else None
    steps = "steps-mid" if curve.is_histogram else "default"
    panel.plot(curve.x, curve.y, label=curve.label, marker=marker, markersize=3, drawstyle=steps, **style)


def approximations(panels: Mapping[str, Sequence[Curve]], ax: Any, width: float | None, path: Destination) -> Any:
    """A panel for each parameter. Of two curves, the first is the exact one."""
    if not 0 < len(panels) <= _MOST_PANELS:
        raise InputError(f"a plot has from 1 to {_MOST_PANELS} panels, not {len(panels)}")
    shape = panels_for(len(panels)) if ax is None else (1, len(panels))
    with drawing(ax, width=width, path=path, panels=shape, aspect=0.66 if len(panels) == 1 else 0.8) as axes:
        for panel, (name, curves) in zip(axes.flat, panels.items(), strict=False):
            for curve, style in zip(curves, ({"color": BLUE}, {"color": ORANGE, "linestyle": "--"}), strict=False):
                _draw(panel, curve, **style)
            low, high = curves[0].span()
            # The approximation may widen the view, but not until the exact density is a mere spike.
            other = np.clip(curves[-1].span(), low - 2 * (high - low), high + 2 * (high - low))
            low, high = min(low, other[0]), max(high, other[1])
            tops = [c.y[(c.x >= low) & (c.x <= high)].max(initial=0) for c in curves]
            panel.set(xlabel=name, xlim=(low - (high - low) / 30, high + (high - low) / 30))
            panel.set_ylim(0, 1.08 * min(max(tops), 4 * tops[0]))
            panel.xaxis.set_major_locator(MaxNLocator(4))
        for panel in axes.flat[len(panels) :]:
            panel.set_axis_off()
        for panel in axes[:, 0]:
            panel.set_ylabel("density")
        if len(next(iter(panels.values()))) > 1:
            _legend(axes[0, 0], is_above=len(panels) > 1)
    return axes if len(panels) > 1 else axes[0, 0]


def _legend(panel: Any, is_above: bool = False) -> None:
    """Small panels have no room for it inside."""
    if is_above:
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    else:
        panel.legend()


def update(name: str, curves: Sequence[Curve], is_slice: bool, ax: Any, width: float | None, path: Destination) -> Any:
    """The prior, the likelihood and the posterior."""
    prior, likelihood, posterior = curves
    with drawing(ax, width=width, path=path) as ax:
        _draw(ax, prior, color=GREEN, linestyle=":")
        _draw(ax, posterior, color=BLUE, linewidth=2.5)
        _draw(ax, likelihood._replace(label="likelihood (unit area)"), color=ORANGE, linestyle="--")
        ax.set(xlabel=name, ylabel="density, given the others" if is_slice else "density")
        ax.set_ylim(0, 1.08 * min(max(curve.y.max() for curve in curves), 3 * posterior.y.max()))
        _legend(ax)
    return ax


def _regions(panel: Any, x: Array, y: Array, edges: Sequence[Array]) -> None:
    """The smallest regions that hold `_LEVELS` of the draws, from a slightly smoothed histogram."""
    counts = np.histogram2d(x, y, edges)[0]
    blur = np.exp(-np.square(np.subtract.outer(np.arange(_BINS), np.arange(_BINS)) / 1.1) / 2)
    blur /= blur.sum(axis=0)
    counts = blur @ counts @ blur.T
    falling = np.sort(counts, axis=None)[::-1]
    levels = np.interp(np.array(_LEVELS) * len(x), np.cumsum(falling), falling)
    centres = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    if levels[0] < levels[1] < falling[0]:
        panel.contourf(*centres, counts.T, [*levels, falling[0] * 1.01], colors=[SKY, BLUE], alpha=0.75)


def corner(columns: Mapping[str, Array], are_chosen: bool, ax: Any, width: float | None, path: Destination) -> Any:
    """Each parameter's histogram, and each pair's 68% and 95% regions. Unless they `are_chosen`, only the first few."""
    names = list(columns)[: None if are_chosen else _USUAL_CORNER if ax is None else math.isqrt(np.size(ax))]
    if not 0 < (size := len(names)) <= _MOST_CORNER:
        raise InputError(f"a corner plot shows from 1 to {_MOST_CORNER} numbers, not {size}")
    edges = [_edges(columns[name]) for name in names]
    limits = [edge[[0, -1]] + np.array([-1, 1]) * (edge[1] - edge[0]) for edge in edges]
    with drawing(ax, width=width, path=path, panels=(size, size), aspect=1.0 if size > 1 else 0.66) as axes:
        for (row, column), panel in np.ndenumerate(axes):
            x, y = columns[names[column]], columns[names[row]]
            if column > row:
                panel.set_axis_off()
                continue
            if column == row:
                curve = histogram("", x)
                panel.stairs(curve.y, edges[column], color=BLUE, fill=True, alpha=0.75)
                panel.set(yticks=[]) if size > 1 else panel.set(ylabel="density")
            else:
                every = max(1, len(x) // 2000)
                panel.plot(x[::every], y[::every], ".", color=GREY, markersize=1, alpha=0.3, zorder=0, rasterized=True)
                _regions(panel, x, y, (edges[column], edges[row]))
                panel.set(ylim=limits[row], ylabel="" if column else names[row])
                panel.yaxis.set_major_locator(MaxNLocator(3))
            panel.set(xlim=limits[column], xlabel=names[column] if row == size - 1 else "")
            panel.xaxis.set_major_locator(MaxNLocator(3 if size > 1 else 6))
            panel.tick_params(labelbottom=row == size - 1, labelleft=not column)
    return axes if size > 1 else axes[0, 0]


def predictive_check(name: str, seen: Array, drawn: Any, ax: Any, width: float | None, path: Destination) -> Any:
    """Few observations each among their own predictions; many, or events, as a histogram among predicted ones."""
    if np.iscomplexobj(seen):
        raise InputError(f"`{name}` is complex, and has no predictive plot")
    seen, is_one_by_one = np.ravel(seen).astype(float), not isinstance(drawn, list) and np.size(seen) <= _MOST_COMPARED
    sets = [np.ravel(each).astype(float) for each in drawn]
    is_whole = all((each == np.round(each)).all() for each in (seen, *sets[:10]))
    if is_one_by_one and not (is_whole and np.ptp(sets) <= 1):
        x, heights, predicted, labels = np.arange(1.0, seen.size + 1), seen, np.array(sets), ("element", name)
    else:
        edges = _edges(np.concatenate([seen, *sets[:5]]), int(np.clip(math.sqrt(seen.size), 8, _BINS)))
        edges = np.linspace(seen.min(initial=edges[0]), seen.max(initial=edges[-1]), edges.size)
        if is_whole:
            step = math.ceil(edges[1] - edges[0])
            edges = np.arange(math.floor(edges[0]) - 0.5, edges[-1] + step, step)
        heights, predicted = np.histogram(seen, edges)[0], np.array([np.histogram(each, edges)[0] for each in sets])
        x, labels = (edges[1:] + edges[:-1]) / 2, (name, "count")
    with drawing(ax, width=width, path=path) as ax:
        thickness = 0.8 * (x[1] - x[0] if x.size > 1 else 1.0)
        for level, colour in ((0.9, SKY), (0.5, BLUE)):
            low, high = np.quantile(predicted, [0.5 - level / 2, 0.5 + level / 2], axis=0)
            ax.bar(x, high - low, thickness, low, color=colour, alpha=0.6, label=f"{level:.0%}")
        ax.plot(x, heights, "o", color=RED, markersize=3.5, label="observed, among predicted:")
        ax.set(xlabel=labels[0], ylabel=labels[1])
        ax.use_sticky_edges = False
        ax.xaxis.set_major_locator(MaxNLocator(integer=is_whole or labels[0] == "element"))
        ax.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            borderaxespad=0,
            ncols=3,
            columnspacing=0.6,
            handlelength=0.8,
            handletextpad=0.3,
        )
    return ax
