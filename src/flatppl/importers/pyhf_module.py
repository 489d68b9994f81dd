"""`from_pyhf`: a pyhf workspace as a FlatPPL module."""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from flatppl.api.context import Context
from flatppl.api.module import Module
from flatppl.errors import CompilationError, quoted
from flatppl.importers import documents
from flatppl.importers.documents import Json, JsonSource
from flatppl.importers.histfactory import Constraints, Model
from flatppl.importers.json_patch import patched
from flatppl.importers.workspace import (
    PER_BIN,
    Measurement,
    Parameter,
    SampleCache,
    Workspace,
    measurements_of,
    read_measurement,
    read_observations,
    read_workspace,
)
from flatppl.importers.writer import Writer, listed, literal
from flatppl.target import flat_labels


def from_pyhf(
    source: JsonSource,
    *,
    context: Context | None = None,
    name: str | None = None,
    measurement: str | None = None,
    observations: str = "bound",
    auxiliary: str = "bound",
    patch: JsonSource | None = None,
) -> Module:
    """The module of a pyhf workspace or model, given as JSON text, a path or an open stream.

    Its binding `likelihood` is pyhf's `logpdf` under `measurement`, by default the first. With "external", the
    `observations` or the `auxiliary` data are left for `Module.set`. `patch` is a JSON Patch to apply first.
    """
    for argument, mode in (("observations", observations), ("auxiliary", auxiliary)):
        if mode not in ("bound", "external"):
            raise ValueError(f'{argument} must be "bound" or "external", not {mode!r}')
    root = documents.read(source, "pyhf", name)
    if patch is not None:
        root = Json(patched(root.value, documents.read(patch, "pyhf")), root.document)
    return convert(root, context, measurement, observations == "external", auxiliary == "external")


def _read(root: Json, measurement: str | None, cache: SampleCache | None) -> tuple[Workspace, Measurement]:
    workspace, configs = read_workspace(root, cache), measurements_of(root)
    if measurement is not None and measurement not in configs:
        known = "the document is only a model" if None in configs else f"there are {quoted(map(str, configs))}"
        raise root.error(f"no measurement is named `{measurement}`; {known}")
    chosen = next(iter(configs)) if measurement is None else measurement
    return workspace, read_measurement(chosen, configs[chosen], workspace.parameters)


class Packed(NamedTuple):
    """A workspace whose parameters are one vector. With hundreds of them, that is much quicker to build."""

    module: Module
    #: From each flat label of `module` to that of the ordinary import.
    labels: dict[str, str]
    poi: str | None


def packed(root: Json, measurement: str | None, cache: SampleCache | None) -> Packed:
    workspace, selected = _read(root, measurement, cache)
    text, parameters = _Text(workspace, selected.parameters), selected.parameters
    writer, vector = text.writer, text.model.parameters
    columns = {key: [x for p in parameters.values() for x in getattr(p, key)] for key in ("init", "lo", "hi", "fixed")}
    is_positive = [p.kind == "lumi" or p.kind in PER_BIN for p in parameters.values() for _ in p.init]
    columns["lo"] = np.where(is_positive, np.maximum(columns["lo"], 0.0), columns["lo"]).tolist()
    writer.define(vector, writer.call("elementof", writer.call("cartpow", "reals", str(len(is_positive)))))
    text.write_model(read_observations(root, workspace), False)
    writer.settings(selected.name, {"selected": True, "likelihood": text.likelihood, "parameters": {vector: columns}})
    names = [x for name, p in parameters.items() for x in flat_labels(name, (len(p.init),) * (p.kind in PER_BIN))]
    labels = dict(zip(flat_labels(vector, (len(names),)), names, strict=True))
    return Packed(writer.module(root.document.name, None), labels, selected.poi)


def convert(
    root: Json,
    context: Context | None = None,
    measurement: str | None = None,
    external_counts: bool = False,
    external_auxdata: bool = False,
    cache: SampleCache | None = None,
) -> Module:
    workspace, selected = _read(root, measurement, cache)
    text, chosen = _Text(workspace, selected.parameters), selected.name
    text.write_parameters()
    text.write_model(None if external_counts else read_observations(root, workspace), external_auxdata)
    text.write_channels()
    text.writer.section("Fit settings. No density reads them.")
    order = [channel["name"] for channel in root.value["channels"]]
    for name, config in measurements_of(root).items():
        with suppress(CompilationError):  # as in pyhf, only the chosen measurement has to fit the model
            other = selected if name == chosen else read_measurement(name, config, workspace.parameters)
            text.write_settings(other, name == chosen, order)
    return text.writer.module(root.document.name, context)


class _Text:
    def __init__(self, workspace: Workspace, parameters: dict[str, Parameter]) -> None:
        self.writer = w = Writer("a pyhf workspace")
        self.samples, self.parameters = workspace.channels, parameters
        self.bindings = w.claim_all(parameters)
        self.likelihood = w.claim("likelihood")
        self.auxdata = w.claim("pyhf_auxdata")
        stems = Writer("").claim_all(self.samples)
        #: For each channel, its field in the settings record.
        self.channels: dict[str, tuple[str, dict[str, Any]]] = {}
        for name, stem in stems.items():
            bindings = {role: w.claim(f"{stem}_{role}") for role in ("observed", "expected")}
            self.channels[name] = stem, {"name": name, "bins": self.samples[name][0].nominal.size, **bindings}
        starts = itertools.accumulate((len(parameter.init) for parameter in parameters.values()), initial=1)
        self.model = Model(w, w.claim("parameters"), dict(zip(parameters, starts, strict=False)))
        self.expected = ""

    def _vectors(self, elements: str, size: int) -> str:
        return self.writer.call("cartpow", elements, str(size))

    def _joined(self, names: list[str], owner: str = "") -> str:
        """One vector of values that are named after parameters. In pyhf's order all scalars come first."""
        scalars, vectors = (
            [owner + self.bindings[name] for name in names if (self.parameters[name].kind in PER_BIN) == per_bin]
            for per_bin in (False, True)
        )
        return self.writer.joined(scalars, vectors)

    def write_parameters(self) -> None:
        w = self.writer
        if self.parameters:
            w.section("The parameters, in pyhf's order.")
            for name, parameter in self.parameters.items():
                values = "posreals" if parameter.kind == "lumi" else "reals"
                values = self._vectors("posreals", len(parameter.init)) if parameter.kind in PER_BIN else values
                w.define(self.bindings[name], w.call("elementof", values))
            w.define(self.model.parameters, self._joined(list(self.parameters)))

    def write_model(self, counts: dict[str, np.ndarray] | None, external_auxdata: bool) -> None:
        w = self.writer
        self.expected = self.model.expected(list(self.samples.values()))
        w.section("The observed counts.")
        for name, (_, channel) in self.channels.items():
            unbound = w.call("external", self._vectors("nonnegreals", channel["bins"]))
            w.define(channel["observed"], unbound if counts is None else literal(counts[name]))
        observed = w.bind("observed", w.joined([], [channel["observed"] for _, channel in self.channels.values()]))
        terms = [w.bind("counts", self.model.counts(self.expected, observed))]
        terms += self._write_constraints(external_auxdata)
        w.section("pyhf's logpdf, with all its constants.")
        w.define(self.likelihood, w.joint(terms))

    def _write_constraints(self, external: bool) -> list[str]:
        w, terms = self.writer, []
        constrained = {name: parameter for name, parameter in self.parameters.items() if parameter.constraint}
        if external and constrained:
            fields = []
            for name, parameter in constrained.items():
                values = "reals" if parameter.constraint == "normal" else "nonnegreals"
                values = self._vectors(values, len(parameter.init)) if parameter.kind in PER_BIN else values
                fields.append(f"{self.bindings[name]} = {values}")
            w.define(self.auxdata, w.call("external", w.call("cartprod", listed(fields))))
        for family in ("normal", "poisson"):
            if members := {name: p for name, p in constrained.items() if p.constraint == family}:
                places = [self.model.positions[name] + at for name, p in members.items() for at in range(len(p.init))]
                scales = [scale for p in members.values() for scale in p.scales]
                bound = f"[{listed([repr(value) for p in members.values() for value in p.auxdata])}]"
                observed = self._joined(list(members), f"{self.auxdata}.") if external else bound
                terms.append(self.model.constraints(family, Constraints(places, scales, observed)))
        return terms

    def write_channels(self) -> None:
        w, start = self.writer, 1
        w.section("Each channel alone.")
        for stem, channel in self.channels.values():
            w.define(channel["expected"], f"{self.expected}[{list(range(start, start + channel['bins']))}]")
            w.aside(f"{stem}_likelihood", self.model.counts(channel["expected"], channel["observed"]))
            start += channel["bins"]

    def write_settings(self, measurement: Measurement, selected: bool, channel_order: list[str]) -> None:
        record = {
            "selected": selected,
            "poi": measurement.poi and self.bindings[measurement.poi],
            "likelihood": self.likelihood,
            "parameters": {self.bindings[name]: _settings(name, p) for name, p in measurement.parameters.items()},
            "channels": dict(self.channels[name] for name in channel_order),
        }
        self.writer.settings(measurement.name, record)


def _settings(name: str, parameter: Parameter) -> dict[str, Any]:
    def shaped(values: list[Any]) -> Any:
        return values if parameter.kind in PER_BIN else values[0]

    fields = {key: shaped(getattr(parameter, key)) for key in ("init", "lo", "hi", "fixed")}
    if parameter.constraint:
        widths = parameter.scales if parameter.constraint == "normal" else [tau**-0.5 for tau in parameter.scales]
        fields |= {"constraint": parameter.constraint, "width": shaped(widths), "auxdata": shaped(parameter.auxdata)}
    return {"pyhf": name, "type": parameter.kind, **fields}
