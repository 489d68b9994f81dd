"""The data beside what the model expects of them, for plots."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flatfit.arguments import Setup
from flatfit.frequentist.derived import propagated
from flatfit.frequentist.experiment import Experiment
from flatfit.objective.base import Array
from flatfit.objective.batched import Batched
from flatfit.objective.density import settings
from flatfit.problems import InputError
from flatfit.solver.diagnosis import Maximum
from flatppl import program as P
from flatppl.errors import Deferred
from flatppl.measures.base import Measure
from flatppl.measures.expectations import expected_value
from flatppl.measures.factors import match, trace_of
from flatppl.measures.law import Law
from flatppl.measures.products import PoissonProcess, Product
from flatppl.program import Kind, Node
from flatppl.values.data import Fields, Tensor, Value, nodes_of

#: Points of the midpoint rule in each bin of a histogram.
_POINTS_PER_BIN = 16
_FEWEST_FOR_HISTOGRAM = 30


@dataclass(frozen=True)
class Panel:
    name: str
    #: The edges of a histogram's bins; None for observations in their order.
    edges: Array | None
    observed: Array
    is_count: bool
    before: Array
    after: Array
    #: The error of `after`.
    error: Array


#: A name, the edges, the observed values and what is expected of them.
_Part = tuple[str, Array | None, Array, Node]


def _histogram(name: str, each: Measure, seen: Array, weight: float) -> _Part:
    point = each.support().template(name)
    (x,) = nodes_of(point)
    low, high = seen.min(), seen.max()
    if x.kind < Kind.REAL:
        width = max(1, int(np.ceil((high - low + 1) / 60)))
        edges = np.arange(low, high + width + 1, width) - 0.5
        points, step = np.arange(low, edges[-1]).astype(int), 1.0
    else:
        edges = np.linspace(low, high if high > low else low + 1, int(np.clip(1.5 * np.sqrt(seen.size), 8, 60)) + 1)
        step = (edges[1] - edges[0]) / _POINTS_PER_BIN
        points = low + step * (np.arange((edges.size - 1) * _POINTS_PER_BIN) + 0.5)
    (density,) = P.vectorize([P.exp(each.log_density(point))], {x: P.constant(points)}, points.size)
    return (
        name,
        edges,
        np.histogram(seen, edges)[0],
        P.total(P.reshape(density, (edges.size - 1, points.size // (edges.size - 1))), 1) * (step * weight),
    )


def _parts(name: str, law: Measure, observed: Value, theta: Node) -> Iterator[_Part]:
    if isinstance(law, Law):
        yield from _parts_of_law(name, law, observed, theta)
        return
    seen: Any = observed.node.value if isinstance(observed, Tensor) and observed.node.ndim == 1 else None
    if seen is not None and seen.size and isinstance(law, PoissonProcess):
        yield _histogram(f"events of {name}", law.intensity, seen, 1.0)
        return
    if seen is not None and isinstance(law, Product) and seen.size >= _FEWEST_FOR_HISTOGRAM:
        part = _histogram(name, law.each, seen, seen.size)
        if set(P.variables([part[3]])) <= {theta}:  # all cells have one law
            yield part
            return
    mean = law.support().conform(expected_value(law), "the mean")
    yield from _in_order(name, law.support().conform(observed, "the observation"), mean)


def _in_order(name: str, observed: Value, mean: Value) -> Iterator[_Part]:
    if isinstance(observed, Fields) and isinstance(mean, Fields):
        for key, item in observed.fields.items():
            yield from _in_order(key, item, mean[key])
    else:
        yield name, None, np.ravel(nodes_of(observed)[0].value), P.flatten(P.cast(nodes_of(mean)[0], Kind.REAL))


def _parts_of_law(name: str, law: Law, observed: Value, theta: Node) -> Iterator[_Part]:
    """Each observed draw by its own law, given the others."""
    given: dict[Any, Value] = {}
    match(law.expression.pattern, observed, given)
    factors = trace_of(law.expression, given).factors
    if set(factors) != set(given):
        yield from _in_order(name, law.support().conform(observed, "the observation"), expected_value(law))
        return
    for draw, value in given.items():
        yield from _parts(draw.origin.name, factors[draw].measure, value, theta)


def _channels(setup: Setup, parts: list[_Part]) -> list[_Part]:
    """An imported model has one vector of counts, which is cut into its channels; its constraints show as pulls."""
    channels = settings(setup.module).channels if setup.module else ()
    if not channels or sum(channel.bins for channel in channels) != parts[0][2].size or parts[0][1] is not None:
        return parts
    found, start = [], 0
    for channel in sorted(channels, key=lambda channel: channel.name):
        stop = start + channel.bins
        found.append((channel.name, None, parts[0][2][start:stop], P.section(parts[0][3], start, stop)))
        start = stop
    return found if len(found) <= 12 and start > 2 * len(found) else [("all channels", *parts[0][1:])]


def panels(setup: Setup, maximum: Maximum) -> list[Panel]:
    experiment = Experiment.of(setup.density)
    theta, parts = experiment.density.coordinates.theta, []
    for law, observation in zip(experiment.laws, experiment.observations, strict=True):
        name = observation.origin.name if observation.origin else "data"
        try:
            parts += experiment.density.target.lowered(lambda: list(_parts(name, law, observation.observed, theta)))  # noqa: B023
        except Deferred:
            continue
    if not parts:
        raise InputError(
            "these data have no mean and no one-dimensional density to draw; plot `derived` values instead"
        )
    parts, is_imported = _channels(setup, parts), bool(setup.module and settings(setup.module).channels)
    program = Batched([theta], [P.concatenate([part[3] for part in parts])], "numpy")
    after, errors, _ = propagated(lambda x: program(x)[0], setup, replace(maximum, limit=maximum.x))
    before = program(setup.start[None])[0][0] if setup.given[setup.box.free].all() else np.nan * after
    columns = np.split(np.stack([before, after, errors]), np.cumsum([part[2].size for part in parts])[:-1], axis=1)
    return [
        Panel(
            name,
            edges,
            seen,
            is_imported
            or edges is not None
            or bool((seen == np.round(seen)).all() and seen.min() >= 0 and seen.size > 1),
            *own,
        )
        for (name, edges, seen, _), own in zip(parts, columns, strict=True)
    ]
