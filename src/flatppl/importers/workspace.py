"""Reads and checks a pyhf workspace, with the conventions of pyhf 0.7."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flatppl.errors import quoted, suggestion
from flatppl.importers.documents import Json, as_array
from flatppl.importers.histfactory import (
    DEFAULT_SCALING,
    DEFAULT_SHIFT,
    Sample,
    Variations,
    relative_error,
    require_usable,
)

#: In the order of pyhf's parameters: the start, the bounds and the family of the constraint.
KINDS = {
    "histosys": (0.0, -5.0, 5.0, "normal"),
    "lumi": (1.0, 0.0, 10.0, "normal"),
    "normfactor": (1.0, 0.0, 10.0, None),
    "normsys": (0.0, -5.0, 5.0, "normal"),
    "shapefactor": (1.0, 0.0, 10.0, None),
    "shapesys": (1.0, 1e-10, 10.0, "poisson"),
    "staterror": (1.0, 1e-10, 10.0, "normal"),
}
PER_BIN = ("shapefactor", "shapesys", "staterror")
_CONSTRAINT_FIELDS = {"lumi": "sigmas", "staterror": "sigmas", "shapesys": "factors"}


@dataclass
class Parameter:
    """Its lists have an entry for each component."""

    kind: str
    init: list[float]
    lo: list[float]
    hi: list[float]
    fixed: list[bool]
    constraint: str | None
    #: Sigma of a normal constraint, tau of a Poisson one.
    scales: list[float]
    auxdata: list[float]

    @classmethod
    def default(cls, kind: str, size: int = 1) -> Parameter:
        init, lo, hi, constraint = KINDS[kind]
        return cls(
            kind, [init] * size, [lo] * size, [hi] * size, [False] * size, constraint, [1.0] * size, [init] * size
        )


@dataclass
class _SampleEntry:
    """What one sample says by itself."""

    #: Without its per-bin factors.
    sample: Sample
    #: For each kind, from a name to its place in the list of modifiers.
    places: dict[str, dict[str, int]]
    uncertainties: dict[str, np.ndarray]
    #: Keeps the JSON object alive, whose identity is the key of this entry.
    origin: Any


#: Samples that have been read, by the identity of their JSON objects. Patches share most of them.
SampleCache = dict[int, _SampleEntry]


def _places(modifiers: Json) -> dict[str, dict[str, int]]:
    places: dict[str, dict[str, int]] = {kind: {} for kind in KINDS}
    for index, modifier in enumerate(modifiers.of(list)):
        try:
            places[modifier["type"]][modifier["name"] + ""] = index  # as in pyhf, the last of equal modifiers counts
        except KeyError, TypeError:
            kind, _ = modifiers[index]["type"], modifiers[index]["name"].text
            raise kind.error(f"unknown modifier type `{kind.text}`; there are {quoted(KINDS)}") from None
    return places


def _variations(modifiers: Json, places: dict[str, int], keys: tuple[str, str], shape: tuple[int, ...]) -> Variations:
    def side(key: str) -> np.ndarray:
        def one_by_one() -> list[Any]:
            found = [modifiers[index]["data"][key] for index in places.values()]
            return [item.numbers(*shape) if shape else item.number for item in found]

        try:
            values = [items[index]["data"][key] for index in places.values()]
        except KeyError, TypeError:
            values = []
        return as_array(values, (len(places), *shape), one_by_one)

    items = modifiers.value
    return Variations(list(places), side(keys[0]), side(keys[1]))


def _read_sample(json: Json) -> _SampleEntry:
    sample, modifiers = Sample(json["data"].numbers()), json["modifiers"]
    places = _places(modifiers)
    if places["histosys"]:
        shifts = _variations(modifiers, places["histosys"], ("lo_data", "hi_data"), sample.nominal.shape)
        sample.shifts[DEFAULT_SHIFT] = shifts
    if places["normsys"]:
        scalings = sample.scalings[DEFAULT_SCALING] = _variations(modifiers, places["normsys"], ("lo", "hi"), ())
        for key, values in (("lo", scalings.low), ("hi", scalings.high)):
            if values.min() <= 0:
                index = places["normsys"][scalings.parameters[int(values.argmin())]]
                raise modifiers[index]["data"][key].expected("a positive factor")
    sample.factors = [*places["lumi"], *places["normfactor"]]
    uncertainties = {
        name: modifiers[index]["data"].numbers(sample.nominal.size)
        for kind in ("shapesys", "staterror")
        for name, index in places[kind].items()
    }
    return _SampleEntry(sample, {kind: names for kind, names in places.items() if names}, uncertainties, json.value)


def _entry(json: Json, cache: SampleCache) -> _SampleEntry:
    entry = cache.get(id(json.value))
    if entry is None or entry.origin is not json.value:  # identities change when a cache is pickled
        entry = cache[id(json.value)] = _read_sample(json)
    return entry


@dataclass
class Workspace:
    """The model of a document, before any measurement applies."""

    #: Sorted by name, as are the samples of each.
    channels: dict[str, list[Sample]] = field(default_factory=dict)
    #: In pyhf's order.
    parameters: dict[str, Parameter] = field(default_factory=dict)


def read_workspace(root: Json, cache: SampleCache | None = None) -> Workspace:
    root["channels"].items()
    workspace = Workspace()
    found: dict[str, dict[str, Parameter]] = {kind: {} for kind in KINDS}
    users: dict[tuple[str, str], Json] = {}
    for name, channel in sorted(root["channels"].by_name().items()):
        channel["samples"].items()
        jsons = [json for _, json in sorted(channel["samples"].by_name().items())]
        entries = [_entry(json, {} if cache is None else cache) for json in jsons]
        size = entries[0].sample.nominal.size
        starts = _add_staterrors(found["staterror"], entries)
        workspace.channels[name] = []
        for json, entry in zip(jsons, entries, strict=True):
            if entry.sample.nominal.size != size:
                raise json["data"].error(f"{jsons[0].path} has {size} bins, but this has {entry.sample.nominal.size}")
            for kind, places in entry.places.items():
                for new in sorted(places if kind in PER_BIN else places.keys() - found[kind].keys()):
                    modifier = users[kind, new] = json["modifiers"][places[new]]
                    if kind != "staterror":
                        _add_parameter(found[kind], modifier, entry)
            bin_factors: Any = [
                [(parameter, at + (starts[parameter] if kind == "staterror" else 0)) for at in range(size)]
                for kind in PER_BIN
                for parameter in entry.places.get(kind, ())
            ]
            workspace.channels[name].append(replace(entry.sample, bin_factors=bin_factors))
    found["staterror"] = dict(sorted(found["staterror"].items()))
    for kind, parameters in found.items():
        for name, parameter in parameters.items():
            first = workspace.parameters.setdefault(name, parameter).kind
            if first != kind and (first, kind) != ("histosys", "normsys"):
                other = users[first, name].path
                raise users[kind, name].error(f"`{name}` is a {kind} here but a {first} at {other}; rename one of them")
    return workspace


def _add_parameter(known: dict[str, Parameter], modifier: Json, entry: _SampleEntry) -> None:
    name, kind, nominal = modifier.value["name"], modifier.value["type"], entry.sample.nominal
    parameter = Parameter.default(kind, nominal.size if kind in PER_BIN else 1)
    if kind == "shapesys":
        if name in known:
            raise modifier.error(f"the shapesys `{name}` is used twice; each needs a name of its own")
        sigma = entry.uncertainties[name]
        valid = (nominal > 0) & (sigma > 0)
        errors = np.divide(sigma, nominal, np.ones(valid.size), where=valid)
        require_usable(errors, modifier)
        parameter.scales = parameter.auxdata = np.square(np.divide(nominal, sigma, errors, where=valid)).tolist()
        parameter.fixed = (~valid).tolist()
    if (bins := len(known.setdefault(name, parameter).init)) != len(parameter.init):
        raise modifier.error(f"the shapefactor `{name}` has {nominal.size} bins here but {bins} elsewhere")


def _add_staterrors(known: dict[str, Parameter], entries: list[_SampleEntry]) -> dict[str, int]:
    """Gives each staterror of a channel new components, and returns where they start."""
    starts = {}
    entries = [entry for entry in entries if entry.sample.nominal.shape == entries[0].sample.nominal.shape]
    for name in {name for entry in entries for name in entry.places.get("staterror", ())}:
        carriers = [entry for entry in entries if name in entry.places.get("staterror", ())]
        errors = relative_error([c.sample.nominal for c in carriers], [c.uncertainties[name] for c in carriers])
        before = known.get(name, Parameter.default("staterror", 0))
        starts[name] = len(before.init)
        known[name] = replace(
            Parameter.default("staterror", starts[name] + errors.size),
            fixed=before.fixed + (errors == 0).tolist(),
            scales=before.scales + np.where(errors == 0, 1.0, errors).tolist(),
        )
    return starts


@dataclass
class Measurement:
    #: None in a document that is only a model.
    name: str | None
    poi: str | None
    parameters: dict[str, Parameter]


def measurements_of(root: Json) -> dict[str | None, Json]:
    """The configuration of each measurement. A document that is only a model is its own, without a name."""
    holder = root if "toplvl" not in root else root["toplvl"]
    if "measurements" not in holder:
        return {None: root}
    holder["measurements"].items()
    return {name: measurement["config"] for name, measurement in holder["measurements"].by_name().items()}


def read_measurement(name: str | None, config: Json, defaults: dict[str, Parameter]) -> Measurement:
    poi = config.get("poi", "")
    if poi.text and poi.text not in defaults:
        raise poi.error(f"no modifier is named `{poi.text}`{suggestion(poi.text, defaults)}")
    settings = config.get("parameters", [])
    given = settings.by_name()
    for key, parameter in defaults.items():
        if parameter.kind == "lumi" and (key not in given or "sigmas" not in given[key]):
            raise given.get(key, settings).error(f"the lumi modifier `{key}` needs a setting with `sigmas`")
    parameters = {key: _configured(p, given[key]) if key in given else p for key, p in defaults.items()}
    return Measurement(name, poi.text or None, parameters)


def _configured(default: Parameter, setting: Json) -> Parameter:
    size, parameter = len(default.init), replace(default)
    for key in ("auxdata", "sigmas", "factors"):
        if key not in setting:
            continue
        if not default.constraint or key not in ("auxdata", _CONSTRAINT_FIELDS.get(default.kind)):
            raise setting[key].error(f"a {default.kind} does not use `{key}`")
        values = setting[key].numbers(size)
        if key == "auxdata":
            setting[key].require((values >= 0) | (default.constraint == "normal"), "a count of at least 0")
            parameter.auxdata = values.tolist()
        else:
            setting[key].require(values > 0, "a positive number")
            parameter.scales = values.tolist()
    if default.kind == "lumi":
        parameter.init, parameter.hi = parameter.auxdata, [default.hi[0] * parameter.auxdata[0]]
    if "inits" in setting:
        parameter.init = setting["inits"].numbers(size).tolist()
    if "bounds" in setting:
        pairs = [[end.bound for end in pair.items(2)] for pair in setting["bounds"].items(size)]
        setting["bounds"].require([lo <= hi for lo, hi in pairs], "a lower bound and then an upper one")
        parameter.lo, parameter.hi = map(list, zip(*pairs, strict=True))
    if "fixed" in setting:
        parameter.fixed = [setting["fixed"].of(bool)] * size
    return parameter


def read_observations(root: Json, workspace: Workspace) -> dict[str, np.ndarray] | None:
    """The counts of each channel, or None for a document that is only a model."""
    if "observations" not in root and "data" not in root and None in measurements_of(root):
        return None
    holder = root.first_of("observations", "data")
    named = holder.by_name() if holder.key == "observations" else None
    counts = {}
    for name, samples in workspace.channels.items():
        if name not in (holder if named is None else named):
            raise holder.error(f"the channel `{name}` has no observation")
        data = holder[name] if named is None else named[name]["data"]
        counts[name] = data.numbers(samples[0].nominal.size)
        data.require(counts[name] >= 0, "a count of at least 0")
    return counts
