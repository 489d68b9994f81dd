"""`fit_many`: one model fitted to many data sets, in as few programs as their shapes allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from flatfit.arguments import Model, Setup, Values, choices_of
from flatfit.data.binding import Binder
from flatfit.frequentist import jobs
from flatfit.frequentist.batch import Estimates, Lanes, fitted_alone
from flatfit.frequentist.experiment import SHORT_SET, DataSets, Experiment, layout, processes_in
from flatfit.frequentist.fits import Fits, assembled, outcome_of
from flatfit.frequentist.generation import block_size, blocks
from flatfit.frequentist.recipe import (
    Recipe,
    density_given,
    missing_observations,
    module_of,
    with_integration,
    with_objective,
)
from flatfit.frequentist.store import digest
from flatfit.objective.base import Array
from flatfit.objective.density import default_target, density_of
from flatfit.problems import InputError, warn_of
from flatfit.provenance import note_checksum, note_model, recorded
from flatppl import CompilationError, Module
from flatppl import program as P
from flatppl.api.module import evaluator_of, externals_of, graph_of, rebound
from flatppl.executors.numpy_executor import Backend
from flatppl.graph import nodes as graph
from flatppl.measures.likelihood import Likelihood
from flatppl.measures.sampling import TOYS, PaddedEvents, sample
from flatppl.program.random import Key
from flatppl.values.data import Record, Tuple, Value, length_of, nodes_of, select_rows, stand_in, tensor, with_nodes

#: The values of the externals of one data set.
DataSet = dict[str, Value]
#: Fewer data sets of one shape are fitted one by one, with their data as constants.
_FEWEST_BATCHED = 3


def _stacked(values: list[Value]) -> list[Array]:
    return [np.array([node.value for node in column]) for column in zip(*map(nodes_of, values), strict=True)]


def _padded(like: Value, value: Value, longest: int) -> Value:
    """`value` with events padded where `like` has them so: to `longest`, or to a half or a quarter... of that."""
    if isinstance(like, PaddedEvents):
        count = length_of(value)
        capacity = longest // 2 ** ((longest // max(count, 1)).bit_length() - 1)
        capacity = SHORT_SET if count <= SHORT_SET else capacity
        if count:
            events = select_rows(value, np.arange(capacity) % count)
        else:
            events = with_nodes(
                value, [P.constant(np.zeros((capacity, *x.shape[1:]), x.kind.dtype)) for x in nodes_of(value)]
            )
        return PaddedEvents({"count": tensor(count), "events": events})
    if isinstance(like, Record) and isinstance(value, Record):
        return Record({name: _padded(like[name], item, longest) for name, item in value.fields.items()})
    return value


@dataclass
class _ManyJob(jobs.Job):
    """A piece is the number of its first data set, and the data sets."""

    recipe: Recipe
    search: bool | None
    labels: tuple[str, ...]
    #: The most rows that any array of any data set has.
    longest: int
    label = "fits"

    def _given(self, dataset: DataSet) -> dict[graph.Node, Value]:
        bindings = graph_of(self.recipe.module).bindings
        return {bindings[name]: value for name, value in dataset.items()}

    def _setup(self, given: Mapping[graph.Node, Value]) -> Setup:
        recipe = self.recipe
        density = density_given(recipe.module, recipe.target, recipe.backend, given)
        if density.coordinates.labels != self.labels:
            raise InputError("the data sets give the parameters different shapes, so their fits cannot be stacked")
        return recipe.setup(density)

    @cached_property
    def _processes(self) -> tuple[Setup, Tuple] | None:
        """If the data sets are only observations, some of a random length: the setup, and a template of them."""
        recipe = self.recipe
        if not missing_observations(recipe.module, recipe.target):
            return None
        try:
            setup = recipe.setup()
            laws, rules = Experiment.of(setup.density).laws, replace(TOYS, capacity=1)
            like = Tuple(tuple(sample(law, Key.from_seed(0), rules) for law in laws))
            theta = Experiment.of(setup.density).density.coordinates.theta
            is_closed = set(P.variables(nodes_of(like))) <= {theta}
        except CompilationError:
            return None
        return (setup, like) if is_closed and any(processes_in(like)) else None

    def _padded_groups(self, datasets: list[DataSet], setup: Setup, like: Tuple) -> Iterator[tuple[Lanes, Array]]:
        groups, root = defaultdict(list), graph_of(self.recipe.module).bindings[self.recipe.target]
        for row, dataset in enumerate(datasets):
            subject: Any = evaluator_of(self.recipe.module, self._given(dataset))(root)
            likelihood: Likelihood = getattr(subject, "likelihood", subject)
            pairs = zip(like.items, likelihood.observations, strict=True)
            observed = Tuple(tuple(_padded(own, item.observed, self.longest) for own, item in pairs))
            groups[layout(observed)].append((row, observed))
        for group in groups.values():
            rows, values = zip(*group, strict=True)
            sets = DataSets(values[0], _stacked(list(values)), np.array(rows))
            yield Lanes(replace(setup, objective=Experiment.of(setup.density).objective(sets)), sets.arrays), sets.rows

    @cached_property
    def _sizes(self) -> set[str]:
        """The externals that the sets of other externals are made from."""
        model = graph_of(self.recipe.module)
        externals = {name: model.bindings[name] for name in model.externals}
        read = set(graph.ancestors(arg for node in externals.values() for arg in node.args))
        return {name for name, node in externals.items() if node in read}

    @cached_property
    def _shared(self) -> dict[Hashable, Setup | None]:
        return {}

    def _with_variables(self, dataset: DataSet) -> Setup | None:
        """A setup for all data sets of this one's shapes, unless the model needs their values to be built."""
        given = {name: value if name in self._sizes else stand_in(value, name) for name, value in dataset.items()}
        data = nodes_of(self._varying(given))
        try:
            setup = self._setup(self._given(given))
            density: Any = setup.density
            terms = [*density.target.terms(density.coordinates.position), *density.walls]
            hidden = [latent.variable for term in terms for latent in term.latents]
            theta = density.coordinates.theta
            density.target.require_closed([density.coordinates.flat], [theta])
            density.target.require_closed([term.log_density for term in terms], [theta, *data, *hidden])
            return replace(setup, objective=density.objective_for(terms, data)) if data else None
        except CompilationError, InputError:
            return None

    def _varying(self, dataset: DataSet) -> Tuple:
        return Tuple(tuple(value for name, value in dataset.items() if name not in self._sizes))

    def _equal_groups(self, datasets: list[DataSet]) -> Iterator[tuple[Lanes, Array]]:
        groups = defaultdict(list)
        for row, dataset in enumerate(datasets):
            sizes = [
                node.value.tobytes() for name in sorted(self._sizes & set(dataset)) for node in nodes_of(dataset[name])
            ]
            groups[tuple(dataset), layout(self._varying(dataset)), *sizes].append(row)
        for key, rows in groups.items():
            if len(rows) < _FEWEST_BATCHED:
                continue
            if key not in self._shared:
                self._shared[key] = self._with_variables(datasets[rows[0]])
            if (setup := self._shared[key]) is not None:
                arrays = _stacked([self._varying(datasets[row]) for row in rows])
                yield Lanes(replace(setup, objective=setup.objective.with_data(arrays)), arrays), np.array(rows)

    def __call__(self, piece: tuple[int, list[DataSet]]) -> jobs.Outcome:
        first, datasets = piece
        estimates, left = Estimates.empty(len(datasets), len(self.labels)), set(range(len(datasets)))
        # Data that replace the module's own may be more than observations.
        unbound = externals_of(self.recipe.module).keys()
        padded = self._processes if all(dataset.keys() <= unbound for dataset in datasets) else None
        for lanes, rows in self._equal_groups(datasets) if padded is None else self._padded_groups(datasets, *padded):
            lanes.estimate(estimates, rows, self.search)
            left -= set(rows)
        for row in sorted(left):
            setup = self._setup(self._given(datasets[row]))
            setup = with_objective(setup, setup.density.objective)
            estimates.enter(row, setup, fitted_alone(setup, self.search))
        return outcome_of(estimates, first, self.labels)


def _bound(module: Module, target: str, datasets: Iterable[Any]) -> tuple[Module, list[DataSet]]:
    """The module with the first data set, and the externals' values in each. Text labels keep the first one's codes."""
    if isinstance(datasets, Mapping | str) or not isinstance(datasets, Iterable):
        raise InputError("`datasets` must be a list, each item of which is what `data` takes")
    binder, node = Binder(module), graph_of(module).bindings.get(target)
    required, found, codings = binder.externals_behind([node] if node else []), [], None
    for number, dataset in enumerate(datasets):
        try:
            values, coded = binder.check(dataset, required, codings)
        except (InputError, CompilationError) as error:
            raise InputError(f"data set {number}: {error}") from None
        found.append(values)
        codings = codings or coded
    if not found:
        raise InputError("`datasets` is empty")
    note_model(module, codings or {})
    return rebound(module, found[0]), found


@recorded
def fit_many(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    datasets: Iterable[Any],
    search: bool | None = None,
    integrate: str = "auto",
    executor: Any = None,
    resume: jobs.Resume = None,
    backend: Backend = None,
) -> Fits:
    """Fits each of `datasets`, whose lengths may differ. `data` holds what they share.

    As in `fit`, each data set gets a search for other maxima unless every parameter has a start or the form of the
    density rules them out. Without a search the fits run together, which is far faster.
    """
    module = module_of(model, target, data, "fit_many")
    name = target or default_target(module)
    example, found = _bound(module, name, datasets)
    density = density_of(example, name, backend)
    choices = with_integration(choices_of(density, example, start, fixed, bounds), integrate)
    recipe = Recipe(module, density.name, choices, backend)
    nodes = [[node for value in dataset.values() for node in nodes_of(value)] for dataset in found]
    longest = max((node.shape[0] for own in nodes for node in own if node.shape), default=1)
    job = _ManyJob(recipe, search, density.coordinates.labels, longest)
    size = block_size(len(density.coordinates.labels), max(sum(node.size for node in own) for own in nodes))
    pieces = [
        jobs.Piece(f"{low}:{high}", lambda low=low, high=high: (low, found[low:high]), high - low)  # type: ignore[misc]
        for low, high in blocks(0, len(found), size)
    ]
    arrays = [[node.value for node in own] for own in nodes]
    note_checksum("Data sets", partial(digest, arrays))
    outcomes = jobs.run(job, pieces, executor, resume, arrays)
    result = assembled(outcomes, 0, len(found), density.coordinates, target=density.name)
    warn_of(result.problems)
    return result
