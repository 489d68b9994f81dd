"""pyhf workspaces as modules, and pyhf's view of such a module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.api.module import Module, evaluator_of, externals_of, graph_of, settings_of, target_of
from flatppl.importers.patch_set import PatchSet
from flatppl.importers.pyhf_module import from_pyhf
from flatppl.measures.base import Lowering, summed
from flatppl.settings import Channel, ParameterSettings, Settings
from flatppl.target import require_closed
from flatppl.values.data import Record, Value, nodes_of, tensor, with_nodes
lazy from flatppl.api.compiled import CompiledFunction, Options

__all__ = ["Channel", "ParameterSlice", "PatchSet", "PyhfView", "from_pyhf"]


@dataclass(frozen=True)
class ParameterSlice:
    """`name` is the binding, and `slice` its place in pyhf's vector of parameters."""

    name: str
    slice: slice
    type: str | None


def _slices(sizes: Mapping[str, int]) -> dict[str, slice]:
    ends = np.cumsum(list(sizes.values())).tolist()
    return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


@dataclass(frozen=True, eq=False, init=False, repr=False)
class PyhfView:
    """What `model.config` is in pyhf, with functions of pyhf's flat vector of parameters. Get it as `module.pyhf`."""

    module: Module
    _settings: Settings
    #: For each parameter binding, its value made of variables.
    _templates: dict[str, Value]

    def __init__(self, module: Module) -> None:
        if (settings := settings_of(module)) is None:
            raise AttributeError(f"{module.source_name} has no pyhf settings record")
        evaluator, bindings = evaluator_of(module), graph_of(module).bindings
        if unknown := [name for name in settings.parameters if name not in bindings]:
            raise ValueError(f"the pyhf settings record names `{unknown[0]}`, which is no binding")
        templates = {name: evaluator(bindings[name]) for name in settings.parameters}
        vars(self).update(module=module, _settings=settings, _templates=templates)

    def __repr__(self) -> str:
        return f"<PyhfView of {self.module.source_name}: {len(self.channels)} channels, {self.npars} parameters>"

    def _size(self, binding: str) -> int:
        return nodes_of(self._templates[binding])[0].size

    @property
    def _constrained(self) -> dict[str, ParameterSettings]:
        return {name: entry for name, entry in self._settings.parameters.items() if entry.auxdata is not None}

    def _flat(self, key: str, default: Any, entries: Mapping[str, ParameterSettings] | None = None) -> list[Any]:
        entries = self._settings.parameters if entries is None else entries
        given = {name: getattr(entry, key) for name, entry in entries.items()}
        return [
            element
            for name, value in given.items()
            for element in np.broadcast_to(default if value is None else value.ravel(), self._size(name)).tolist()
        ]

    @property
    def measurement(self) -> str | None:
        return self._settings.name

    @property
    def poi(self) -> str | None:
        entry = self._settings.parameters.get(self._settings.poi or "")
        return entry.name if entry else None

    @property
    def poi_index(self) -> int | None:
        return None if self.poi is None else self.par_map[self.poi].slice.start

    @property
    def npars(self) -> int:
        return sum(map(self._size, self._templates))

    @property
    def par_order(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self._settings.parameters.values())

    @property
    def par_map(self) -> Mapping[str, ParameterSlice]:
        slices, entries = _slices({name: self._size(name) for name in self._templates}), self._settings.parameters
        return MappingProxyType({e.name: ParameterSlice(name, slices[name], e.type) for name, e in entries.items()})

    @property
    def auxdata_order(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self._constrained.values())

    @property
    def auxdata(self) -> np.ndarray:
        return np.array(self._flat("auxdata", None, self._constrained), float)

    @property
    def channels(self) -> tuple[Channel, ...]:
        return tuple(sorted(self._settings.channels, key=lambda channel: channel.name))

    @property
    def channel_slices(self) -> Mapping[str, slice]:
        return MappingProxyType(_slices({channel.name: channel.bins for channel in self.channels}))

    def suggested_init(self) -> list[float]:
        return self._flat("init", 0.0)

    def suggested_bounds(self) -> list[tuple[float, float]]:
        return list(zip(self._flat("lo", -np.inf), self._flat("hi", np.inf), strict=True))

    def suggested_fixed(self) -> list[bool]:
        return self._flat("fixed", False)

    def logpdf(self, dtype: Any = "float32") -> Callable[..., Any]:
        """`f(pars, data=None)`. `data` holds what is external: the counts by channel, then the auxiliary data."""
        pars, values = _vector_of("pars", self._templates)
        externals = externals_of(self.module)
        names = [*(channel.observed for channel in self.channels), "pyhf_auxdata"]
        evaluator = evaluator_of(self.module)
        data, given = _vector_of("data", {name: evaluator(externals[name]) for name in names if name in externals})
        bound = {externals[name]: value for name, value in given.items()}
        target = target_of(self.module, self._settings.likelihood or "likelihood", Lowering(None), bound)
        point = Record({name: values[name] for name in getattr(target.subject, "inputs", values) if name in values})
        total = target.lowered(lambda: summed(target.terms(point)))
        target.require_closed([total], [pars, data])
        compiled = _compiled([pars, data] if given else [pars], total, dtype)

        def logpdf(pars: Any, data: Any = None) -> Any:
            if data is not None and not given:
                raise ValueError("this model has no external data, so `data` cannot be given")
            if data is None and given:
                raise ValueError(f"this model has external data: pass data with {size} values")
            return compiled(pars) if data is None else compiled(pars, data)

        size = data.size
        return logpdf

    def expected_data(self, dtype: Any = "float32", *, include_auxdata: bool = False) -> Callable[[Any], Any]:
        """`f(pars)`: the expected counts by channel, then, if asked for, the expected auxiliary data."""
        pars, values = _vector_of("pars", self._templates)
        bindings = graph_of(self.module).bindings
        evaluator = evaluator_of(self.module, {bindings[name]: value for name, value in values.items()})
        parts = [nodes_of(evaluator(bindings[channel.expected]))[0] for channel in self.channels]
        for name, entry in self._constrained.items() if include_auxdata else ():
            value = nodes_of(values[name])[0]
            parts.append(value / np.square(self._settings_width(name)) if entry.constraint == "poisson" else value)
        result = P.concatenate([P.flatten(part) for part in parts])
        require_closed(evaluator, [result], [pars], "the expected data")
        return _compiled([pars], result, dtype)

    def _settings_width(self, name: str) -> np.ndarray:
        if (width := self._settings.parameters[name].width) is None:
            raise ValueError(f"the pyhf settings record gives `{name}` a Poisson constraint but no width")
        return width


def _vector_of(name: str, templates: Mapping[str, Value]) -> tuple[P.Node, dict[str, Value]]:
    """A vector variable, and values like `templates` that are cut from it."""
    leaves = [leaf for template in templates.values() for leaf in nodes_of(template)]
    vector = P.variable(name, (sum(leaf.size for leaf in leaves),), P.Kind.REAL)
    pieces = iter(P.unpack(vector, [leaf.shape for leaf in leaves]))
    return vector, {key: with_nodes(like, [next(pieces) for _ in nodes_of(like)]) for key, like in templates.items()}


def _compiled(inputs: list[P.Node], output: P.Node, dtype: Any) -> Callable[..., Any]:
    arguments = dict(zip(("pars", "data"), map(tensor, inputs), strict=False))
    return CompiledFunction(arguments, tensor(output), Options.checked(dtype, True, None, None, "nan", True))
