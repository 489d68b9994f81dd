"""The caterpillar plot: the conditional modes of hidden draws in order, each with its interval."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flatfit.display.figures import BLUE, GREY, SKY, drawing, panels_for
from flatfit.problems import InputError

_MOST_PANELS, _MOST_LABELS, _MOST_BARS, _MOST_COLUMNS = 9, 30, 300, 4
_HALF_WIDTH = 1.96


def _columns(modes: Mapping[str, Any], errors: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """One set of numbers for each panel. A matrix with few columns holds one kind of effect in each."""
    found = []
    for name, mode in modes.items():
        if np.ndim(mode) == 2 and mode.shape[1] <= _MOST_COLUMNS:
            found += [(f"{name}[:, {at + 1}]", mode[:, at], errors[name][:, at]) for at in range(mode.shape[1])]
        else:
            found.append((name, np.ravel(mode), np.ravel(errors[name])))
    return [item for item in found if item[1].size > 1] or found


def caterpillar(modes: Mapping[str, Any], errors: Mapping[str, Any], ax: Any = None, **figure: Any) -> Any:
    if not modes:
        raise InputError("this fit has no hidden draws to plot")
    columns = _columns(modes, errors)[:_MOST_PANELS]
    shape = panels_for(len(columns))
    with drawing(ax, panels=shape, aspect=0.8 if shape[1] == 1 else 0.55 * shape[1], **figure) as axes:
        for panel, (name, mode, error) in zip(axes.flat, columns, strict=False):
            order = np.argsort(mode, kind="stable")
            # Of very many, an even sample of the ranks shows the same shape.
            ranks = np.unique(np.linspace(0, mode.size - 1, min(mode.size, _MOST_BARS)).round().astype(int))
            shown, half, is_few = mode[order[ranks]], _HALF_WIDTH * error[order[ranks]], mode.size <= _MOST_LABELS
            panel.hlines(ranks + 1, shown - half, shown + half, color=SKY, linewidth=1.4 if is_few else 0.6)
            panel.plot(shown, ranks + 1, "o", color=BLUE, markersize=3.5 if is_few else 1.2)
            if (shown - half).min() < 0 < (shown + half).max():
                panel.axvline(0, color=GREY, linewidth=0.6, zorder=0)
            if is_few:
                panel.set_yticks(ranks + 1, [str(at + 1) for at in order])
            panel.set(title=name, xlabel="mode and 95% interval", ylabel="element" if is_few else "rank")
        for panel in axes.flat[len(columns) :]:
            panel.set_visible(False)
    return axes
