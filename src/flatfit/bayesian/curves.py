"""The densities that the plots show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flatfit.bayesian.computed import likelihood_of
from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.laplace import Gaussian
from flatfit.bayesian.lattice import Axis, Lattice, resolved
from flatfit.bayesian.modes import Landscape
from flatfit.bayesian.posterior import posterior_of
from flatfit.bayesian.weights import generator
from flatfit.display.bayesian_plots import Curve, histogram
from flatfit.objective.density import ModelDensity

_MOST_PANELS, _CURVE_POINTS = 6, 400


def shown(density: FreeDensity, names: Sequence[str] | str | None, ax: Any, usual: Sequence[str] = ()) -> list[str]:
    """The flat labels to give a panel: those of `names`, or as many of the first as there is room for."""
    if names is None:
        return list(usual or density.labels())[: _MOST_PANELS if ax is None else np.size(ax)]
    coordinates, names = density.coordinates, [names] if isinstance(names, str) else names
    return [coordinates.labels[at] for name in names for at in coordinates.elements(name, "`names`").flat]


def lattice_curve(label: str, lattice: Lattice, index: int) -> Curve:
    points, weights = lattice.axes[index]
    return Curve(label, points, lattice.marginal(index) / weights)


def laplace_curves(gaussian: Gaussian, landscape: Landscape, labels: list[str]) -> dict[str, list[Curve]]:
    density, coordinates = gaussian.density, gaussian.density.coordinates
    elements = [coordinates.labels.index(label) for label in labels]
    axes = {at: list(density.varied).index(own) for at in elements if (own := coordinates.own[at]) in density.varied}
    own = coordinates.to_model(gaussian.to_box(gaussian.draws(20_000, generator(0))))
    if landscape.improper is not None:
        exact = [list[Curve]() for _ in labels]
    elif density.size <= 2 and len(axes) == len(elements):
        lattice = resolved(density, landscape.modes)[0]
        exact = [[lattice_curve("exact", lattice, axes[at])] for at in elements]
    else:
        drawn = posterior_of(density, landscape, ess=5000)
        title = "posterior draws" if drawn.ok else "posterior draws (unreliable)"
        exact = [[histogram(title, column)] for column in drawn.columns(labels).values()]
    panels = {}
    for label, at, curves in zip(labels, elements, exact, strict=True):
        if at in axes:
            x = np.quantile(own[:, at], np.linspace(0, 1, _CURVE_POINTS))
            x = np.unique(np.concatenate([x, np.linspace(x[0], x[-1], _CURVE_POINTS), *(c.x for c in curves)]))
            panels[label] = [*curves, Curve("Laplace", x, gaussian.marginal(axes[at], x))]
        else:
            panels[label] = [*curves, histogram("Laplace", own[:, at])]
    return panels


def update_curves(density: FreeDensity, lattice: Lattice, index: int) -> list[Curve]:
    """Along one axis through the highest point: the prior, the likelihood and the posterior.

    A lone parameter's prior is as the model gives it. The other curves have unit area.
    """
    model, likelihood = density.setup.density, likelihood_of(density.setup.density)
    assert isinstance(model, ModelDensity)
    low, high = lattice.axes[index].quantiles(lattice.marginal(index), [1e-3, 1 - 1e-3])
    ends = np.clip([low - (high - low) / 2, high + (high - low) / 2], density.ends.low[index], density.ends.high[index])
    axis = Axis.through(np.linspace(ends[0], ends[1], _CURVE_POINTS + 2)[1:-1])
    top = np.unravel_index(lattice.masses.argmax(), lattice.masses.shape)
    inside = np.tile([each.points[at] for each, at in zip(lattice.axes, top, strict=True)], (_CURVE_POINTS, 1))
    inside[:, index] = axis.points
    terms = model.target.lowered(lambda: likelihood.terms(model.coordinates.position))
    with np.errstate(all="ignore"):
        joint, data = density.box_values(inside), model.objective_for(terms).values(density.filled(inside))
        logs = {"prior": joint - data, "likelihood": data, "posterior": joint}
    curves = []
    for label, values in logs.items():
        values = np.where(np.isfinite(values), values, -np.inf)
        heights = np.exp(values - values.max())
        is_as_given = label == "prior" and density.setup.start.size == 1
        curves.append(Curve(label, axis.points, np.exp(values) if is_as_given else heights / (axis.weights @ heights)))
    return curves
