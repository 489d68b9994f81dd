"""`flatfit profile`: the intervals of several parameters as one result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flatfit.display.progress import progress
from flatfit.frequentist.fit import Fit
from flatfit.objective.base import Array
from flatfit.objective.density import settings, shown_names
from flatfit.problems import InputError, listed
from flatfit.results import Result, Table
lazy from flatfit.display.figures import drawing, panels_for

_MOST_PANELS = 12


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Intervals(Result):
    level: float
    names: tuple[str, ...]
    value: Array
    low: Array
    high: Array
    _fit: Fit

    def table(self) -> Table:
        columns: dict[str, Any] = {"parameter": self.names, "value": self.value, "low": self.low, "high": self.high}
        nearer = np.fmin(*(np.where(gap > 0, gap, np.nan) for gap in (self.high - self.value, self.value - self.low)))
        digits = dict.fromkeys(("value", "low", "high"), nearer / 10)
        return Table(f"{100 * self.level:.4g}% profile intervals", columns, digits)

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        """The profiles."""
        names = self.names[:_MOST_PANELS]
        with drawing(ax, panels=panels_for(len(names)), **figure) as axes:
            for name, panel in zip(names, axes.flat, strict=False):
                self._fit.profile(name).plot(panel)
            for panel in axes.flat[len(names) :]:
                panel.set_axis_off()
        return axes


def profiled(fit: Fit, names: Sequence[str], level: float, points: int | None) -> Result:
    module = fit.provenance.module
    if not names and (poi := settings(module).poi):
        names = [shown_names(module).get(poi, poi)]
    free = [label for label, error in zip(fit.names, fit.table().columns["error"], strict=True) if error != 0]
    labels = [label for name in names for label in [x for x in free if x.startswith(f"{name}[")] or [name]] or free
    if points and len(labels) != 1:
        raise InputError(f"--points is for one parameter; name one of {listed(labels)}")
    if points:
        curve = fit.profile(labels[0], points)
        return replace(curve, problems=tuple(dict.fromkeys((*fit.problems, *curve.problems))))
    found = []
    with progress("intervals", len(labels)) as advance:
        for label in labels:
            found.append(fit.interval(label, level))
            advance()
    ends: dict[str, Any] = {key: np.array([getattr(one, key) for one in found]) for key in ("value", "low", "high")}
    problems = dict.fromkeys(problem for result in (fit, *found) for problem in result.problems)
    return Intervals(level=level, names=tuple(labels), **ends, problems=tuple(problems), _fit=fit)
