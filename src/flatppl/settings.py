"""Fit settings that a module carries in a literal record: starts, bounds, fixed flags and the parameter of interest.

The importers write that record, and any model may have one. No density reads it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flatppl.errors import CompilationError
from flatppl.graph import nodes as graph

RECORD_NAME = "pyhf_measurement"


@dataclass(frozen=True, eq=False)
class ParameterSettings:
    """What is not given is None. Numbers and flags are arrays, 0-d for a scalar parameter."""

    #: Its name in the imported file, or else the name of its binding.
    name: str
    type: str | None = None
    init: np.ndarray | None = None
    lo: np.ndarray | None = None
    hi: np.ndarray | None = None
    fixed: np.ndarray | None = None
    #: "normal" or "poisson".
    constraint: str | None = None
    #: The standard deviation of the parameter under its constraint alone.
    width: np.ndarray | None = None
    auxdata: np.ndarray | None = None


@dataclass(frozen=True)
class Channel:
    """`observed` and `expected` are the names of bindings."""

    name: str
    bins: int
    observed: str
    expected: str


@dataclass(frozen=True, eq=False)
class Settings:
    #: The name of the measurement.
    name: str | None = None
    #: The binding of the parameter of interest.
    poi: str | None = None
    #: By binding, in the order of the record.
    parameters: Mapping[str, ParameterSettings] = field(default_factory=dict)
    channels: tuple[Channel, ...] = ()
    #: The binding of the likelihood that these settings were written for.
    likelihood: str | None = None


def settings_in(bindings: Mapping[str, graph.Node]) -> Settings | None:
    """Those of the first literal record named `pyhf_measurement` or `pyhf_measurement_*` that has `selected = true`."""
    for name, node in bindings.items():
        if name == RECORD_NAME or name.startswith(f"{RECORD_NAME}_"):
            try:
                record = _literal(node)
            except _Computed:
                continue
            if isinstance(record, dict) and record.get("selected") is True:
                with node.span:
                    return settings_from(record)
    return None


class _Computed(Exception):
    """A value is not written out."""


def _literal(node: graph.Node) -> Any:
    if isinstance(node, graph.Literal):
        return node.value
    if isinstance(node, graph.Builtin) and node.member == "inf":
        return math.inf
    if isinstance(node, graph.Call):
        values = [_literal(arg) for arg in node.args[1:]]
        if node.builtin == "record" and len(values) == len(node.keywords):
            return dict(zip(node.keywords, values, strict=True))
        if node.builtin == "vector":
            return values
        if node.builtin == "neg" and len(values) == 1:
            return -np.asarray(values[0], float)
    raise _Computed


def settings_from(record: Mapping[str, Any]) -> Settings:
    """From the fields of a settings record, as Python values."""
    parameters, channels = (_field(record, key, dict) or {} for key in ("parameters", "channels"))
    return Settings(
        _field(record, "name", str),
        _field(record, "poi", str),
        {name: _parameter(name, _field(parameters, name, dict)) for name in parameters},
        tuple(_channel(name, _field(channels, name, dict)) for name in channels),
        _field(record, "likelihood", str),
    )


def _field(record: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = record.get(key, default)
    if value is not None and not isinstance(value, kind):
        wanted = {str: "a string", dict: "a record", int: "an integer"}[kind]
        raise CompilationError(f"`{key}` in a settings record must be {wanted}")
    return value


def _parameter(binding: str, record: Mapping[str, Any]) -> ParameterSettings:
    def array(key: str, kind: type = float) -> np.ndarray | None:
        if key not in record:
            return None
        values = np.asarray(record[key])
        if values.dtype.kind not in ("b" if kind is bool else "iuf"):
            wanted = "booleans" if kind is bool else "numbers"
            raise CompilationError(f"`{binding}.{key}` in a settings record must hold {wanted}")
        values = values.astype(kind)
        values.flags.writeable = False
        return values

    return ParameterSettings(
        _field(record, "pyhf", str, binding),
        _field(record, "type", str),
        array("init"),
        array("lo"),
        array("hi"),
        array("fixed", bool),
        _field(record, "constraint", str),
        array("width"),
        array("auxdata"),
    )


def _channel(binding: str, record: Mapping[str, Any]) -> Channel:
    if "bins" not in record:
        raise CompilationError(f"the channel `{binding}` in a settings record needs `bins`")
    return Channel(
        _field(record, "name", str, binding),
        _field(record, "bins", int),
        _field(record, "observed", str, f"{binding}_observed"),
        _field(record, "expected", str, f"{binding}_expected"),
    )
