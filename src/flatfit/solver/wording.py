"""Puts the solver's verdict into words: the parameters, the cause and a remedy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flatfit.objective.base import Array
from flatfit.objective.coordinates import Coordinates
from flatfit.problems import Problem, ProblemKind, listed
from flatfit.solver.diagnosis import Cause, Maximum

_WORDING: dict[Cause, tuple[ProblemKind, str]] = {
    "on_end": (
        "at_bound",
        "the maximum lies on the edge of the set of {names} ({limits}). A symmetric error means little there: "
        "use a profile interval, or widen the set if that edge is not meant.",
    ),
    "ridge": (
        "not_identified",
        "the data do not determine {names}: the log density is as high along a whole ridge, of which one point is "
        "{point}. Fix one of them, give it a prior, or fit the combination that matters instead.",
    ),
    "pole": (
        "unbounded",
        "the density grows without limit as {names} approaches {limits}, so there is no maximum. Bound it away from "
        "there, give it a prior that vanishes there, integrate out the draws that it scales, or use `posterior`.",
    ),
    "asymptote": (
        "unbounded",
        "the log density keeps rising as {names} goes to infinity ({limits}), so there is no maximum. The data may be "
        "separated, or a simpler limiting model may fit as well: use that, or add a prior or a bound.",
    ),
    "corner": (
        "not_smooth",
        "the maximum is at a kink or a jump of the density, so no curvature gives an error for {names}, and the "
        "other errors take that as known. Use a profile interval, toys or `posterior`.",
    ),
    "no_curvature": (
        "poor_approximation",
        "the log density has no curvature in {names} at its maximum, so there is no Gaussian error. "
        "Use a profile interval or `posterior`.",
    ),
    "twin": (
        "multimodal",
        "there are separate maxima of equal height, which differ in {names}: this one has {point}, and another "
        "{twin}. Bound or order the parameters to choose one.",
    ),
    "rounding": (
        "not_converged",
        "the model fits the data to their last digits, so rounding hides the shape of the maximum. The values are as "
        "good as 64-bit numbers allow, but have no errors. If the data are exact, fix the noise at a positive value.",
    ),
    "unfinished": (
        "not_converged",
        "the climb ended without reaching a maximum, at {point}; these values are not estimates. Give a better "
        "`start`, or `bounds` that keep the model valid and smooth.",
    ),
}


def _point(coordinates: Coordinates, x: Array, labels: list[str]) -> str:
    values = dict(zip(coordinates.labels, coordinates.reported(x, x), strict=True))
    return ", ".join(f"{label} = {values[label]:.6g}" for label in labels[:6]) + ", ..." * (len(labels) > 6)


def problems_of(maximum: Maximum, coordinates: Coordinates) -> Iterator[Problem]:
    limits = dict(zip(coordinates.labels, coordinates.reported(maximum.x, maximum.limit), strict=True))
    for cause, which in maximum.causes.items():
        kind, text = _WORDING[cause]
        labels = coordinates.labels_of(np.flatnonzero(which))
        twin = (
            _point(coordinates, maximum.others.x[0], labels) if maximum.others is not None and cause == "twin" else ""
        )
        ends = ", ".join(f"{limits[label]:.10g}" for label in labels[:6])
        message = text.format(
            names=listed(labels), limits=ends, point=_point(coordinates, maximum.x, labels), twin=twin
        )
        yield Problem(kind, tuple(labels), message)
    yield from maximum.problems
