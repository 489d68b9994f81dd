"""Pairs the distributions of an HS3 file with its data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flatppl.errors import quoted, suggestion
from flatppl.importers.documents import Json, as_array
from flatppl.importers.histfactory import Constraints, Model
from flatppl.importers.hs3.constraints import ConstraintTerms
from flatppl.importers.hs3.distributions import Density, Distributions
from flatppl.importers.hs3.scope import Scope, edges_of, number_in
from flatppl.importers.hs3.templates import Templates
from flatppl.importers.writer import literal

_MOST_BINNED_EVENTS = 10**7


@dataclass
class Likelihood:
    binding: str
    #: The fields of the settings record that the likelihood gives to parameters, by their names in the file.
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    channels: dict[str, dict[str, Any]] = field(default_factory=dict)


class Likelihoods:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.writer, self.distributions = scope, scope.writer, Distributions(scope)
        self._data: dict[str, str] = {}
        #: The binding of all expected counts, for each list of HistFactory channels.
        self._expected: dict[tuple[str, ...], str] = {}
        self._channels: dict[str, tuple[str, int]] = {}
        #: The distributions that have become a part of a likelihood.
        self.used: set[str] = set()

    def _contents(self, data: Json) -> np.ndarray:
        counts = data["contents"].numbers()
        data["contents"].require(counts >= 0, "a count of at least 0")
        return counts

    def _events(self, data: Json) -> dict[str, np.ndarray]:
        """A column for each axis. As in ROOT, the events of a bin are at its centre."""
        names = list(data["axes"].by_name())
        if data["type"].text == "binned":
            centres = [(edges[1:] + edges[:-1]) / 2 for edges in map(edges_of, data["axes"].items())]
            counts = data["contents"].numbers(int(np.prod([axis.size for axis in centres])))
            usable = (counts % 1 == 0) & (self._contents(data).cumsum() <= _MOST_BINNED_EVENTS) & counts.any()
            data["contents"].require(usable, f"whole counts, from 1 to {_MOST_BINNED_EVENTS:,} in all")
            grids = np.meshgrid(*centres, indexing="ij")
            return {name: np.repeat(grid.ravel(), counts.astype(int)) for name, grid in zip(names, grids, strict=True)}
        entries = data["entries"]
        if not entries.of(list):
            raise entries.error("data without events are not supported")
        if "weights" in data:
            data["weights"].require(data["weights"].numbers() == 1, "1, as weighted events are not supported")
        shape = len(entries.value), len(names)
        events = as_array(entries.value, shape, lambda: [entry.numbers(len(names)) for entry in entries])
        for name, column in zip(names, events.T, strict=True):
            low, high = self.scope.variable(name).range
            entries.require((column >= low) & (column <= high), f"an event with `{name}` from {low} to {high}")
        return dict(zip(names, events.T, strict=True))

    def _table(self, stem: str, data: Json) -> str:
        w = self.writer
        columns = {self.scope.binding(name): values for name, values in self._events(data).items()}
        return w.bind(stem, w.call("table", *(f"{key} = {w.table(f'{stem}_{key}', v)}" for key, v in columns.items())))

    def data(self, name: str) -> str:
        """Binds a number, a table of events or a vector of counts."""
        if name not in self._data:
            data = self.scope.data[name]
            for key in ("uncertainty", "entries_uncertainties"):
                if key in data:
                    raise data[key].error("uncertainties of data are not supported")
            match data["type"].text:
                case "point":
                    self._data[name] = self.writer.bind(name, repr(data["value"].number))
                case "binned":
                    self._data[name] = self.writer.bind(name, literal(self._contents(data)))
                case "unbinned":
                    self._data[name] = self._table(name, data)
                case kind:
                    raise data["type"].error(f"the data type `{kind}` is not supported")
        return self._data[name]

    def _factors(self, name: Json) -> Iterator[Json]:
        distribution = self.distributions.find(name)
        self.used.add(name.text)
        if distribution["type"].text != "product_dist":
            yield name
            return
        with self.scope.opened(name.text, name):
            for factor in distribution["factors"].items():
                yield from self._factors(factor)

    def write(self, name: str, likelihood: Json) -> Likelihood:
        w, constraints = self.writer, ConstraintTerms(self.distributions)
        w.section("A likelihood.")
        result, terms, channels = Likelihood(w.claim(name)), [], []
        distributions = likelihood["distributions"].items()
        for distribution, given in zip(distributions, likelihood["data"].items(len(distributions)), strict=True):
            if (number := number_in(given)) is None and given.text not in self.scope.data:
                raise given.error(f"there is no data set `{given.text}`{suggestion(given.text, self.scope.data)}")
            data = self.scope.data.get(given.value)
            if data is None or data["type"].text == "point":
                value = data["value"].number if data else number
                assert value is not None
                terms.append(constraints.observed_at(distribution, value, truncated=True))
                continue
            axes, factors = data["axes"].by_name().keys(), []
            for factor in self._factors(distribution):
                if self.distributions.find(factor)["type"].text == "histfactory_dist" or axes & self.scope.reach(
                    factor.text
                ):
                    factors.append(factor)
                else:
                    constraints.add(factor)
            if len(factors) == 1 and self.distributions.find(factors[0])["type"].text == "histfactory_dist":
                channels.append((self.distributions.find(factors[0]), data))
            elif factors:
                terms += self._events_terms(factors, data, distribution)
            else:
                raise distribution.error(
                    f"`{distribution.text}` depends on none of the axes {quoted(axes)} of its data"
                )
        for factor in (f for name in likelihood.get("aux_distributions", []) for f in self._factors(name)):
            constraints.add(factor)
        templates = Templates(self.scope, constraints)
        samples = [templates.channel(distribution) for distribution, _ in channels]
        names = list(dict.fromkeys([*templates.kinds, *(entry.parameter for entry in constraints.measured.values())]))
        model = self._model(names, likelihood)
        if channels:
            expected = self._write_expected(model, [distribution for distribution, _ in channels], samples)
            for distribution, data in channels:
                binding, size = self._channels[distribution["name"].text]
                data["contents"].numbers(size)
                entry = {"bins": size, "observed": self.data(data["name"].text), "expected": binding}
                result.channels[self.scope.binding(distribution["name"].text)] = {
                    "name": distribution["name"].text,
                    **entry,
                }
            terms.append(model.counts(expected, w.joined([], [self.data(data["name"].text) for _, data in channels])))
        for family in ("normal", "poisson"):
            if members := [entry for entry in constraints.measured.values() if entry.family == family]:
                parameters, _, scales, observed = zip(*members, strict=True)
                places = [model.positions[parameter] for parameter in parameters]
                terms.append(model.constraints(family, Constraints(places, scales, literal(list(observed)))))
        w.define(result.binding, w.joint([*terms, *constraints.others.values()]))
        self.used.update(constraints.others, (name for kind, name in constraints.measured if kind == "named"))
        result.parameters = {name: {"type": kind} for name, kind in templates.kinds.items()}
        for measured in constraints.measured.values():
            result.parameters.setdefault(measured.parameter, {}).update(measured.settings)
        return result

    def _model(self, names: list[str], user: Json) -> Model:
        values = [self.scope.named(name, user).text for name in names]
        vector = self.writer.bind("parameters", self.writer.joined(values, [])) if names else ""
        return Model(self.writer, vector, {name: at for at, name in enumerate(names, 1)}, clips=True)

    def _write_expected(self, model: Model, distributions: list[Json], samples: list[Any]) -> str:
        w, names = self.writer, tuple(distribution["name"].text for distribution in distributions)
        if names not in self._expected:
            expected, start = self._expected.setdefault(names, model.expected(samples)), 1
            for name, channel in zip(names, samples, strict=True):
                binding, size = self.scope.binding(name), channel[0].nominal.size
                if name not in self._channels:
                    own = w.bind(f"{binding}_expected", f"{expected}[{list(range(start, start + size))}]")
                    w.define(binding, f"{w.member('ContinuedPoisson')}.({own})")
                    self._channels[name] = own, size
                start += size
        return self._expected[names]

    def write_unused(self, distribution: Json) -> None:
        if distribution["type"].text != "histfactory_dist":
            self.distributions.density(distribution["name"])
            return
        templates = Templates(self.scope, ConstraintTerms(self.distributions))
        samples = templates.channel(distribution)
        self._write_expected(self._model(list(templates.kinds), distribution), [distribution], [samples])

    def _events_terms(self, factors: list[Json], data: Json, user: Json) -> list[str]:
        w, name = self.writer, data["name"].text
        parts = [self.distributions.density(factor) for factor in factors]
        if len(parts) == 1 and (distribution := self.distributions.find(factors[0]))["type"].text.startswith(
            "bincounts"
        ):
            edges = edges_of(distribution["axes"][0])
            if data["type"].text != "binned" or not np.array_equal(edges, edges_of(data["axes"].items(1)[0])):
                raise data.error(f"`{factors[0].text}` needs binned data with its own edges")
            data["contents"].numbers(edges.size - 1)
            return [w.likelihood(str(parts[0].whole), self.data(name))]
        variates = [variate for part in parts for variate in part.variates]
        if missing := sorted(set(variates) - data["axes"].by_name().keys()):
            raise user.error(f"the data `{name}` have no axis {quoted(missing)}")
        if len(set(variates)) < len(variates) or sum(bool(part.intensity) for part in parts) > 1:
            parts = [self.distributions.product(factors, user)]
        table = self.data(name)
        if data["type"].text == "binned":
            table = self._table(f"{table}_events", data)
        return [self._events_term(part, table) for part in parts]

    def _events_term(self, density: Density, table: str) -> str:
        w, columns = self.writer, [self.scope.binding(name) for name in density.variates]
        observed = f"{table}.{columns[0]}" if len(columns) == 1 else f"{table}[[{', '.join(map(literal, columns))}]]"
        if density.intensity:
            return w.likelihood(w.call("PoissonProcess", density.intensity), observed)
        return w.likelihood(w.call("iid", density.measure, w.call("lengthof", table)), observed)
