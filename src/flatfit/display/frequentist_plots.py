"""Plots of fits, profiles, tests, limits and toys. `figure` is what `figures.drawing` takes: `width` and `path`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
lazy from matplotlib.tri import Triangulation
lazy from scipy.special import ndtri

from flatfit.display.figures import BLUE, GREY, ORANGE, RED, SKY, drawing, panels_for, shared_legend
from flatfit.objective.base import Array
from flatfit.problems import InputError, listed

if TYPE_CHECKING:
    from flatfit.frequentist.comparison import Panel
    from flatfit.frequentist.contour import Contour
    from flatfit.frequentist.fits import Fits
    from flatfit.frequentist.goodness import Goodness
    from flatfit.frequentist.hypotest import HypoTest
    from flatfit.frequentist.impacts import Impacts
    from flatfit.frequentist.limits import Limit
    from flatfit.frequentist.profile import Interval, Profile
    from flatfit.frequentist.scan import Scan

#: The customary colours of the one and two sigma bands.
_INNER, _OUTER = "#7BC86C", "#F8E16C"
_MOST_PANELS, _MOST_ROWS = 12, 60
#: The least width, in inches, at which three panels of data fit side by side.
_THREE_COLUMNS = 5.0


def _rows(ax: Any, labels: Sequence[str]) -> Array:
    """One row for each label, the first on top."""
    rows = np.arange(len(labels))
    ax.set_yticks(
        rows, [label if len(label) < 38 else f"{label[:17]}…{label[-19:]}" for label in labels], parse_math=False
    )
    ax.set_ylim(len(labels) - 0.4, -0.6)
    return rows


def _tall(rows: int) -> float:
    """The aspect of a figure with so many labelled rows."""
    return 0.22 + 0.036 * rows


def _data_panel(ax: Any, panel: Panel) -> None:
    edges = np.arange(panel.observed.size + 1) + 0.5 if panel.edges is None else panel.edges
    middles, is_crowded = (edges[1:] + edges[:-1]) / 2, panel.observed.size > 80
    if np.isfinite(panel.before).any():
        ax.stairs(panel.before, edges, baseline=None, color=ORANGE, ls="--", label="before the fit")
    band = panel.after + np.nan_to_num(panel.error), panel.after - np.nan_to_num(panel.error)
    ax.stairs(band[0], edges, baseline=band[1], fill=True, color=SKY, alpha=0.5, lw=0).sticky_edges.y.clear()
    ax.stairs(panel.after, edges, baseline=None, color=BLUE, label="after the fit")
    bars = np.sqrt(panel.observed) if panel.is_count else None
    ax.errorbar(
        middles, panel.observed, bars, fmt="o", ms=1.5 if is_crowded else 3, lw=0.8, color="black", label="data"
    )
    if panel.is_count and panel.after.min() > 0 and panel.after.max() > 50 * np.quantile(panel.after, 0.3):
        ax.set_yscale("log")
    if panel.edges is None:
        ax.locator_params("x", integer=True, min_n_ticks=1)
        ax.set(title=panel.name, xlabel="bin" if panel.is_count else "observation", ylabel="count" * panel.is_count)
    else:
        ax.set(xlabel=panel.name, ylabel="count per bin")


def data(panels: Sequence[Panel], ax: Any, **figure: Any) -> Any:
    panels = panels[:_MOST_PANELS]
    columns = 2 if (figure.get("width") or math.inf) < _THREE_COLUMNS else 3
    with drawing(
        ax, panels=panels_for(len(panels), columns), aspect=0.66 if len(panels) == 1 else 0.85, **figure
    ) as axes:
        for axis, panel in zip(axes.flat, panels, strict=False):
            _data_panel(axis, panel)
        shared_legend(axes.flat[0], is_own_figure=ax is None)
        for axis in axes.flat[len(panels) :]:
            axis.set_visible(False)
    return axes if axes.size > 1 else axes[0, 0]


def pulls(found: Mapping[str, tuple[float, float]], ax: Any, **figure: Any) -> Any:
    if not found:
        raise InputError("no free parameter has a constraint of its own, so there are no pulls")
    labels = sorted(found, key=lambda label: -np.nan_to_num(abs(found[label][0]) + abs(1 - found[label][1])))[
        :_MOST_ROWS
    ]
    with drawing(ax, aspect=_tall(len(labels)), **figure) as ax:
        ax.axvspan(-2, 2, color=_OUTER, lw=0)
        ax.axvspan(-1, 1, color=_INNER, lw=0)
        ax.axvline(0, color=GREY, lw=0.6, ls=":")
        values, errors = np.array([found[label] for label in labels]).T
        ax.errorbar(values, _rows(ax, labels), xerr=errors, fmt="o", ms=3, lw=1, color="black")
        ax.set_xlabel("pull, in pre-fit widths")
        ax.set_title(f"the {len(labels)} most pulled of {len(found)}" * (len(found) > len(labels)))
    return ax


def correlations(names: Sequence[str], matrix: Array, ax: Any, **figure: Any) -> Any:
    strength = np.nan_to_num(np.abs(matrix - np.eye(len(names)))).max(axis=1)
    kept = np.sort(np.argsort(-strength, kind="stable")[:20])
    with drawing(ax, aspect=0.88, **_wide(figure, ax) if kept.size > 8 else figure) as ax:
        shown = matrix[np.ix_(kept, kept)]
        bar = ax.figure.colorbar(ax.imshow(shown, cmap="RdBu_r", vmin=-1, vmax=1), ax=ax, shrink=0.8)
        bar.ax.tick_params(labelsize=8)
        _rows(ax, [names[at] for at in kept])
        labels = [label.get_text() for label in ax.get_yticklabels()]
        ax.set_xticks(range(kept.size), labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        for (row, column), value in np.ndenumerate(shown) if kept.size <= 8 else ():
            ax.text(
                column, row, f"{value:.2f}", ha="center", va="center", color="white" if abs(value) > 0.6 else "black"
            )
        ax.set_title("correlations" + f": the {kept.size} strongest of {len(names)}" * (kept.size < len(names)))
    return ax


def _wide(figure: dict[str, Any], ax: Any) -> dict[str, Any]:
    """Long labels need the width of a page, unless the caller has chosen one."""
    return {**figure, "width": 7.0} if ax is None and figure.get("width") is None else figure


def trace(heights: Array, top: float, ax: Any, **figure: Any) -> Any:
    with drawing(ax, **figure) as ax:
        gaps = (top if math.isfinite(top) else heights.max()) - heights
        ax.plot(np.maximum(gaps, 0), "o-", ms=3, color=BLUE)
        ax.set_yscale("symlog", linthresh=1e-6)
        ax.locator_params("x", integer=True)
        ax.set(xlabel="step", ylabel="log density\nbelow the maximum", ylim=(0, None))
    return ax


def _parabola(ax: Any, result: Profile) -> None:
    order = np.argsort(result.points)
    ax.plot(result.points[order], 2 * (result.maximum - result.logdensity[order]), color=BLUE)
    ax.set(xlabel=result.name, ylabel="twice the drop in log density", ylim=(0, None))


def profile(result: Profile, ax: Any, **figure: Any) -> Any:
    with drawing(ax, **figure) as ax:
        _parabola(ax, result)
        for sigmas in (1, 2, 3):
            if sigmas**2 < ax.get_ylim()[1]:
                ax.axhline(sigmas**2, color=GREY, lw=0.6, ls=":")
                ax.annotate(
                    f"{sigmas} sigma",
                    (0.5, sigmas**2),
                    xycoords=ax.get_yaxis_transform(),
                    ha="center",
                    va="bottom",
                    color=GREY,
                )
    return ax


def interval(result: Interval, curve: Profile, height: float, ax: Any, **figure: Any) -> Any:
    with drawing(ax, **figure) as ax:
        _parabola(ax, curve)
        ends = np.clip([result.low, result.high], curve.points.min(), curve.points.max())
        ax.axvspan(*ends, color=SKY, alpha=0.3, lw=0)
        ax.axhline(height, color=GREY, lw=0.6, ls=":")
        ax.set_title(f"{100 * result.level:.4g}% interval: {result.low:.4g} to {result.high:.4g}")
    return ax


def contour(result: Contour, ax: Any, **figure: Any) -> Any:
    with drawing(ax, aspect=0.8, **figure) as ax:
        points = np.vstack([result.points, result.points[:1]])
        (line,) = ax.plot(*points.T, label=f"{100 * result.level:.4g}%", color=None if ax.lines else BLUE)
        if np.isfinite(points).all():
            ax.fill(*points.T, color=line.get_color(), alpha=0.15, lw=0)
        ax.plot(*result.best, "+", color="black")
        ax.set(xlabel=result.names[0], ylabel=result.names[1])
        ax.legend()
    return ax


def derived(name: str, values: Array, errors: Array, x: Any, ax: Any, **figure: Any) -> Any:
    if x is not None and np.shape(x) != values.shape:
        raise InputError(f"`x` must have one number for each of the {values.size} of `{name}`")
    with drawing(ax, **figure) as ax:
        if x is None:
            ax.errorbar(np.arange(values.size) + 1, values, errors, fmt="o", ms=3, color=BLUE)
            ax.locator_params("x", integer=True, min_n_ticks=1)
        else:
            x, values, errors = np.array([x, values, errors])[:, np.argsort(x)]
            ax.fill_between(x, values - errors, values + errors, color=SKY, alpha=0.5, lw=0)
            ax.plot(x, values, color=BLUE)
        ax.set_ylabel(name)
    return ax


def impacts(result: Impacts, ax: Any, most: int, **figure: Any) -> Any:
    labels = list(result)[:most]
    if not labels:
        raise InputError("there is no other free parameter, so there are no impacts to plot")
    with drawing(ax, panels=(1, 2), aspect=1.45 * _tall(len(labels)), **figure) as axes:
        (left, right), shifts = axes.flat, np.array([result[label] for label in labels])
        rows = _rows(left, labels)
        for column, (label, colour) in enumerate((("up", BLUE), ("down", ORANGE))):
            left.barh(rows, shifts[:, column], fill=False, edgecolor=colour, lw=0.8, label=f"pre-fit {label}")
            left.barh(rows, shifts[:, 2 + column], color=colour, alpha=0.75, label=f"post-fit {label}")
        left.axvline(0, color=GREY, lw=0.6)
        left.set_xlabel(f"shift of {result.poi}")
        left.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=1, handlelength=1)
        values, errors = np.array([result.pulls.get(label, (np.nan, np.nan)) for label in labels]).T
        right.axvspan(-1, 1, color=_INNER, alpha=0.5, lw=0)
        right.axvline(0, color=GREY, lw=0.6, ls=":")
        right.errorbar(values, rows, xerr=errors, fmt="o", ms=3, lw=1, color="black")
        right.set(xlabel="pull, in pre-fit widths", ylim=left.get_ylim(), yticks=[])
    return axes


def _histogram(ax: Any, values: Array, edges: Array, **style: Any) -> None:
    values = values[np.isfinite(values)]
    ax.stairs(np.histogram(values, edges)[0] / np.diff(edges) / max(values.size, 1), edges, **style)


def _asymptotic_statistics(result: HypoTest, mean: float) -> Array:
    """Evenly spread quantiles of the statistic, for an estimate whose mean is so many errors above the background."""
    estimate, a = mean + ndtri((np.arange(200_000) + 0.5) / 200_000), result.separation
    if result.statistic == "q0":
        return np.asarray(np.square(np.maximum(estimate, 0)))
    ratio = np.square(a - estimate) - np.square(np.minimum(estimate, 0)) * result.is_bounded
    return np.asarray(ratio if result.statistic == "t" else ratio * (estimate < a))


def test(result: HypoTest, ax: Any, **figure: Any) -> Any:
    signal, background = result.signal_toys, result.background_toys
    if signal is None or background is None:
        signal, background = (_asymptotic_statistics(result, mean) for mean in (result.separation, 0.0))
    both = np.concatenate([signal, background])
    top = np.quantile(np.append(both[np.isfinite(both)], 1.0), 0.998)
    edges = np.linspace(0, np.fmax(top, 1.1 * result.observed if math.isfinite(result.observed) else top), 51)
    with drawing(ax, **figure) as ax:
        for values, value, colour in ((background, result.null, BLUE), (signal, result.value, RED)):
            _histogram(ax, values, edges, color=colour, label=f"{result.poi} = {value:g}")
        ax.axvline(result.observed, color="black", lw=1, label="observed")
        seen = f"CLs = {result.cls:.3g}" if result.is_for_limits else f"p = {result.p_value:.3g}"
        ax.set(xlabel=result.statistic, ylabel="density", yscale="log", title=f"{seen} ({result.method})")
        ax.legend()
    return ax


def goodness(result: Goodness, ax: Any, **figure: Any) -> Any:
    half = max(result.degrees_of_freedom, 1) / 2
    x = np.linspace(0, max(2 * half + 9 * math.sqrt(half), 1.1 * result.deviance), 201)
    with drawing(ax, **figure) as ax:
        if result.toys is not None:
            _histogram(ax, result.toys, x[::5], color=SKY, fill=True, label="toys")
        density = np.exp((half - 1) * np.log(x[1:] / 2) - x[1:] / 2 - math.lgamma(half)) / 2
        ax.plot(x[1:], density, color=BLUE, label=f"chi-square, {2 * half:g} degrees")
        ax.axvline(result.deviance, color="black", lw=1, label="observed")
        ax.set(xlabel="deviance", ylabel="density", ylim=(0, None), title=f"p = {result.p_value:.3g} ({result.method})")
        ax.legend()
    return ax


def limit(result: Limit, ax: Any, **figure: Any) -> Any:
    values, cls = result.curve()
    with drawing(ax, **figure) as ax:
        ax.fill_between(values, cls[:, 1], cls[:, 5], color=_OUTER, lw=0, label="expected, 2 sigma")
        ax.fill_between(values, cls[:, 2], cls[:, 4], color=_INNER, lw=0, label="expected, 1 sigma")
        ax.plot(values, cls[:, 3], "--", color="black", lw=1, label="expected median")
        ax.plot(values, cls[:, 0], color="black", label="observed")
        ax.axhline(1 - result.level, color=RED, lw=1)
        title = f"{result.poi} < {result.observed:.4g} at {100 * result.level:.4g}% (expected {result.expected[2]:.4g})"
        ax.set(xlabel=result.poi, ylabel="CLs", ylim=(0, 1), xlim=(values[0], values[-1]), title=title)
        ax.legend()
    return ax


def fits(result: Fits, ax: Any, names: Sequence[str] | None, **figure: Any) -> Any:
    values, errors, ok = result.columns(), result.columns("errors"), result.ok
    names = [names] if isinstance(names, str) else names
    names = [name for name in values if (errors[name] != 0).any()][:4] if names is None else list(names)
    if not names or (unknown := [name for name in names if name not in values]):
        raise InputError(
            f"`names` must be among {listed(list(values))}" + (f", not {listed(unknown)}" if names else "")
        )
    truth = result.columns("truth") if result.truth else {}
    with drawing(ax, panels=(len(names), 2 if truth else 1), aspect=0.5, **figure) as axes:
        for name, row in zip(names, axes, strict=True):
            estimates = values[name][ok & np.isfinite(values[name])]
            row[0].hist(estimates, 40, color=SKY)
            row[0].set(xlabel=name, ylabel="fits")
            if truth:
                row[0].axvline(truth[name][0], color="black", lw=1)
                with np.errstate(all="ignore"):
                    pulled = ((values[name] - truth[name]) / errors[name])[ok]
                _histogram(row[1], pulled, np.linspace(-4, 4, 41), color=SKY, fill=True)
                z = np.linspace(-4, 4, 161)
                row[1].plot(z, np.exp(-z * z / 2) / math.sqrt(2 * math.pi), color=BLUE, lw=1)
                row[1].set(xlabel=f"pull of {name}", ylabel="density")
    return axes


def _exclusion(ax: Any, result: Scan, places: Array, cls: Array, level: float) -> None:
    # CLs falls steeply, so it is interpolated as a significance.
    z, goal = -ndtri(np.clip(cls, 1e-12, 1 - 1e-12)), ndtri(level)
    mesh = Triangulation(*places.T)
    low, high = z[:, 2] - goal, z[:, 4] - goal
    if low.max() > 0:
        ax.tricontourf(mesh, low, [0, 1e3], colors=[_OUTER])
        ax.tricontourf(mesh, high, [0, 1e3], colors=["white"])
        ax.fill([], [], color=_OUTER, label="expected, 1 sigma")
    for column, style, label in ((3, "dashed", "expected"), (0, "solid", "observed")):
        if z[:, column].min() < goal < z[:, column].max():
            ax.tricontour(mesh, z[:, column], [goal], colors="black" if column else RED, linestyles=style)
            ax.plot([], [], color="black" if column else RED, ls=style, label=label)
    for chosen, colour, label in ((z[:, 0] > goal, RED, "excluded"), (z[:, 0] <= goal, GREY, "not excluded")):
        ax.plot(*places[chosen].T, ".", ms=3, color=colour, label=label)
    ax.use_sticky_edges = False
    ax.set(xlabel=result.labels[0], ylabel=result.labels[1], title=f"{100 * level:.4g}% CLs exclusion")


def scan(result: Scan, ax: Any, level: float, **figure: Any) -> Any:
    cls = np.array([[test.cls if test.is_for_limits else test.p_value, *test.expected] for test in result.values()])
    points, known = list(result.points.values()), np.isfinite(cls).all(axis=1)
    is_grid = len(result.labels) == 2 and all(len(p) == 2 and not any(isinstance(x, str) for x in p) for p in points)
    places = np.array(points, float)[known] if is_grid else np.zeros((0, 2))
    is_grid = len(places) > 3 and np.linalg.matrix_rank(places - places[0]) == 2
    with drawing(ax, aspect=0.75 if is_grid else _tall(len(result)), **figure) as ax:
        if is_grid:
            _exclusion(ax, result, places, cls[known], level)
        else:
            rows = _rows(ax, list(result))
            for (low, high), colour in (((1, 5), _OUTER), ((2, 4), _INNER)):
                ax.barh(rows, cls[:, high] - cls[:, low], left=cls[:, low], color=colour)
            ax.plot(cls[:, 3], rows, "|", color=GREY, label="expected")
            ax.plot(cls[:, 0], rows, "o", ms=3, color="black", label="observed")
            ax.axvline(1 - level, color=RED, lw=1)
            ax.use_sticky_edges = False
            ax.set(xlabel="CLs", xscale="log")
        ax.legend(**{} if is_grid else {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2})
    return ax
