"""A likelihood as an experiment that can be repeated: its density for any data, its mean data, and its toys."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flatfit.objective.base import Array, Objective
from flatfit.objective.batched import Batched
from flatfit.objective.density import Density, ModelDensity
from flatfit.problems import InputError
from flatppl import program as P
from flatppl.errors import Deferred
from flatppl.measures.base import Measure, Term, map_terms
from flatppl.measures.expectations import expected_value
from flatppl.measures.likelihood import Likelihood, Observation, Posterior
from flatppl.measures.sampling import PaddedEvents
from flatppl.program import Kind, Node
from flatppl.values.data import Fields, Record, Tuple, Value, nodes_of, select_rows, stand_in, with_nodes

#: The families whose log density is linear in the data, up to a constant, while only these parameters vary.
#: For them, the log density of the mean data is the mean log density.
_LINEAR_IN_DATA = {
    **dict.fromkeys(("Poisson", "ContinuedPoisson", "Bernoulli", "Geometric", "Exponential"), (0,)),
    **dict.fromkeys(("Normal", "MvNormal", "NegativeBinomial2"), (0,)),
    **dict.fromkeys(("Binomial", "Multinomial", "NegativeBinomial", "Gamma"), (1,)),
}
#: Padding is a copy of the first event. A set as short as this may have none, so its padding is masked instead.
SHORT_SET = 64


@dataclass
class DataSets:
    """Data sets of one shape. `like` is one of them, an item for each observation; `arrays` has a lane for each."""

    like: Tuple
    arrays: list[Array]
    #: The place of each lane among the data sets that were asked for.
    rows: Array


def layout(value: Value) -> Hashable:
    """Equal for values that one program can read."""
    if isinstance(value, Fields):
        return type(value), *((name, layout(item)) for name, item in value.fields.items())
    if isinstance(value, Tuple):
        return tuple(map(layout, value.items))
    return tuple((node.shape, node.kind) for node in nodes_of(value))


def processes_in(value: Value) -> Iterator[PaddedEvents]:
    if isinstance(value, PaddedEvents):
        yield value
    elif isinstance(value, Fields | Tuple):
        for item in value.items if isinstance(value, Tuple) else value.fields.values():
            yield from processes_in(item)


def _map_processes(function: Callable[[PaddedEvents], Value], value: Value) -> Value:
    if isinstance(value, PaddedEvents):
        return function(value)
    if isinstance(value, Fields):
        return type(value)({name: _map_processes(function, item) for name, item in value.fields.items()})
    return value


def without_padding(sets: DataSets, lane: int) -> Tuple:
    """The data set of one lane."""

    def events(process: PaddedEvents) -> Value:
        return select_rows(process["events"], np.arange(nodes_of(process["count"])[0].value))

    known: Any = with_nodes(sets.like, [P.constant(array[lane]) for array in sets.arrays])
    return Tuple(tuple(_map_processes(events, item) for item in known.items))


def _one_longer(events: Value) -> Value:
    return with_nodes(events, [P.variable("events", (x.shape[0] + 1, *x.shape[1:]), x.kind) for x in nodes_of(events)])


def _weighted(terms: list[Term], longer: list[Term], process: PaddedEvents) -> list[Term]:
    """`terms` in which the events past the count have no weight.

    `longer` are the same terms for one event more. They show which have a row for each, as the logarithm of a yield
    does without reading any.
    """
    (count,), columns = nodes_of(process["count"]), nodes_of(process["events"])
    capacity = columns[0].shape[0]

    def is_live(rows: Node) -> Node:
        return P.reshape(P.constant(np.arange(capacity)) < count, (capacity, *[1] * (rows.ndim - 1)))

    def weighted(term: Term, other: Term) -> Term:
        rows, shape = term.log_density, other.log_density.shape
        if rows.shape == shape and not P.depends(rows, columns):
            return term
        if (*rows.shape[:1], *shape[:1]) != (capacity, capacity + 1) or term.latents:
            raise InputError("the density reads the events of a process together, so their number cannot vary")
        live = is_live(rows)
        kept = P.where(live, rows, 0.0) if capacity <= SHORT_SET else rows * P.cast(live, Kind.REAL)
        return Term(kept, origin=term.origin)

    filled = {column: P.where(is_live(column), column, P.take(column, 0)) for column in columns}
    return map_terms(
        lambda nodes: P.substitute(nodes, filled), [weighted(*pair) for pair in zip(terms, longer, strict=True)]
    )


@dataclass
class MeanData:
    """One objective that scores both the observed data and the mean data at any point, up to a constant."""

    objective: Objective
    means: Batched

    def at(self, x: Array) -> Objective:
        return self.objective.with_data(self.means(x[None]))


class Experiment:
    def __init__(self, density: ModelDensity) -> None:
        subject = density.target.subject
        likelihood = subject.likelihood if isinstance(subject, Posterior) else subject
        if not isinstance(likelihood, Likelihood):
            raise InputError(f"`{density.name}` has no observations; name a likelihood as the target")
        self.density, self.likelihood = density, likelihood
        self._objectives: dict[Hashable, Objective] = {}

    @classmethod
    def of(cls, density: Density) -> Experiment:
        """It lives as long as the density, so that its programs serve every later call."""
        if not isinstance(density, ModelDensity):
            raise InputError("a function cannot say what data it expects; this needs a FlatPPL model")
        if "experiment" not in vars(density):
            vars(density)["experiment"] = cls(density)
        experiment: Experiment = vars(density)["experiment"]
        return experiment

    @property
    def observations(self) -> Sequence[Observation]:
        return self.likelihood.observations

    @cached_property
    def laws(self) -> list[Measure]:
        """The law of each observation, in terms of the coordinates."""

        def build() -> list[Measure]:
            point = self.likelihood.point(self.density.coordinates.position)
            return [observation.measure(point) for observation in self.observations]

        laws: list[Measure] = self.density.target.lowered(build)
        return laws

    def terms(self, data: Tuple) -> list[Term]:
        """The log density of `data`, whose numbers are variables, in place of what was observed."""
        target, position = self.density.target, self.density.coordinates.position

        def scored(lengthened: PaddedEvents | None) -> list[Term]:
            def events(process: PaddedEvents) -> Value:
                return _one_longer(process["events"]) if process is lengthened else process["events"]

            replaced = [
                Observation(law, _map_processes(events, item), observation.origin)
                for law, item, observation in zip(self.laws, data.items, self.observations, strict=True)
            ]
            found: list[Term] = target.lowered(lambda: [term for item in replaced for term in item.terms(Record({}))])
            return found

        terms = scored(None)
        for process in processes_in(data):
            terms = _weighted(terms, scored(process), process)
        if isinstance(prior := target.subject, Posterior):
            terms = [*target.lowered(lambda: prior.base.terms(position)), *terms]
        hidden = [latent.variable for term in terms for latent in term.latents]
        inputs = [self.density.coordinates.theta, *nodes_of(data), *hidden]
        target.require_closed([term.log_density for term in terms], inputs)
        return [*terms, *self.density.walls]

    def objective(self, sets: DataSets) -> Objective:
        key = layout(sets.like)
        if key not in self._objectives:
            data: Any = stand_in(sets.like, "data")
            self._objectives[key] = self.density.objective_for(self.terms(data), nodes_of(data))
        return self._objectives[key].with_data(sets.arrays)

    @cached_property
    def mean_data(self) -> MeanData | None:
        """None unless scoring the mean data is the same as averaging the score over all data."""
        target, theta = self.density.target, self.density.coordinates.theta
        try:
            means, like = target.lowered(self._means)
        except Deferred:
            return None
        data: Any = stand_in(like, "data")
        terms, variables = self.terms(data), nodes_of(data)
        nodes = [node for term in terms for node in term.nodes]
        varying, random = set(P.dependents(nodes, [theta])), set(P.dependents(nodes, variables))

        def is_linear(term: Term) -> bool:
            free = _LINEAR_IN_DATA.get(term.family.__name__) if term.family else None
            if free is None or term.point is None or not random.isdisjoint(term.parameters):
                return False
            steps = P.dependents([term.point], variables)
            is_plain = all(step.op.moves or not step.args or step.op is P.ELEMENTWISE["to_real"] for step in steps)
            return is_plain and all(at in free or node not in varying for at, node in enumerate(term.parameters))

        if any(term.latents or (term.log_density in random and not is_linear(term)) for term in terms):
            return None
        # A mean count need not be whole.
        reals = {node: P.variable("data", node.shape) for node in variables if node.kind != Kind.REAL}
        # Factorials cancel in every ratio, and would take the import of SciPy.
        factorials = {node: P.broadcast(0.0, node.shape) for node in random - varying if node.op is P.lgamma}
        terms = map_terms(lambda nodes: P.substitute(nodes, reals | factorials), terms)
        objective = self.density.objective_for(terms, [reals.get(node, node) for node in variables])
        return MeanData(objective, Batched([theta], [P.cast(node, Kind.REAL) for node in nodes_of(means)], "numpy"))

    def _means(self) -> tuple[Tuple, Tuple]:
        """The mean data, and data of the types that the laws declare."""
        supports = [law.support() for law in self.laws]
        means = [s.conform(expected_value(law), "the mean") for s, law in zip(supports, self.laws, strict=True)]
        return Tuple(tuple(means)), Tuple(tuple(support.template("data") for support in supports))

    @cached_property
    def observed(self) -> Objective | None:
        """The observed data under the programs of `mean_data`, if there are those and the data are possible."""
        if self.mean_data is None:
            return None
        arrays = []
        for law, observation in zip(self.laws, self.observations, strict=True):
            support = self.density.target.lowered(law.support)
            seen = support.conform(observation.observed, "the observation")
            if not support.contains(seen).value:
                return None
            arrays += [np.asarray(node.value, float)[None] for node in nodes_of(seen)]
        return self.mean_data.objective.with_data(arrays)
