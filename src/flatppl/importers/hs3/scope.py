"""The names of an HS3 file: its parameters, observables and functions, each bound when it is first used."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flatppl.importers.documents import Json
from flatppl.importers.hs3.expressions import NAME, translate
from flatppl.importers.writer import Writer, listed, literal

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_VARIATE_FIELDS = ("x", "m", "mass")
_DEEPEST = 60
_MOST_BINS = 10**7
UNBOUNDED = (-math.inf, math.inf)


class Formula(NamedTuple):
    """An expression that can be an operand as it is, and the observables that it depends on."""

    text: str
    observables: frozenset[str] = frozenset()


@dataclass
class Variable:
    """What the file says of a name that is no function."""

    value: float | None = None
    is_constant: bool | None = None
    range: tuple[float, float] = UNBOUNDED


def _mentions(value: Any, skipped: Iterable[str] = ()) -> Iterator[str]:
    """The strings of an object that may name a variable or a function."""
    pending = [{key: field for key, field in value.items() if key not in ("name", *skipped)}]
    for item in pending:
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            pending += [element for element in item if not isinstance(element, float | int)]
        elif isinstance(item, dict):
            pending += [field for key, field in item.items() if key not in ("type", "expression", "axes")]
            yield from re.findall(rf"\b{NAME}\b(?!\s*\()", str(item.get("expression", "")), re.ASCII)


def _axis_names(item: Json) -> list[str]:
    holder = item["data"] if "data" in item else item
    return [axis["name"].text for axis in holder.get("axes", [])]


def number_in(field: Json) -> float | None:
    """The number in a field that may also hold a name."""
    if not isinstance(field.value, str):
        return field.number
    return float(field.value) if _NUMBER.fullmatch(field.value) else None


def range_of(axis: Json) -> tuple[float, float]:
    if "edges" in axis:
        return tuple(edges_of(axis)[[0, -1]].tolist())
    low, high = axis.get("min", -math.inf).bound, axis.get("max", math.inf).bound
    if low > high:
        raise axis.error("`min` is above `max`")
    # ROOT writes infinity as 1e30.
    return -math.inf if low <= -1e30 else low, math.inf if high >= 1e30 else high


def edges_of(axis: Json) -> np.ndarray:
    if "edges" in axis:
        edges = axis["edges"].numbers()
    else:
        axis["nbins"].require(0 < axis["nbins"].of(int) <= _MOST_BINS, f"from 1 to {_MOST_BINS:,} bins")
        edges = np.linspace(axis["min"].number, axis["max"].number, axis["nbins"].value + 1)
    if edges.size < 2 or not (np.diff(edges) > 0).all():
        raise axis.error("the edges of the bins must rise")
    return edges


def entries_of(point: Json) -> dict[str, Json]:
    return point.first_of("parameters", "entries").by_name()


class Scope:
    def __init__(self, root: Json) -> None:
        self.writer = Writer("an HS3 file")
        self.distributions, self.functions, self.data, self.likelihoods, self.domains, self.points = (
            root.get(key, []).by_name()
            for key in ("distributions", "functions", "data", "likelihoods", "domains", "parameter_points")
        )
        for name in self.functions.keys() & self.distributions.keys():
            raise self.functions[name].error(f"the name `{name}` is already used by {self.distributions[name].path}")
        self.variables: dict[str, Variable] = {}
        self._read_variables()
        #: The names that something depends on, as opposed to those that are only variates.
        self.arguments = {name for f in self.functions.values() for name in _mentions(f.value)}
        self.arguments.update(n for d in self.distributions.values() for n in _mentions(d.value, _VARIATE_FIELDS))
        variates = {name for d in self.distributions.values() for name in _mentions(d.value)}
        names = {*self.arguments, *variates, *self.variables, *self.distributions, *self.functions}
        self.observables = self._observables()
        self._bindings = self.writer.claim_all(sorted(name for name in names if not _NUMBER.fullmatch(name)))
        #: The bindings of the parameters that have been declared.
        self.parameters: dict[str, str] = {}
        self._formulas: dict[str, Formula] = {}
        self._open: list[str] = []

    def _read_variables(self) -> None:
        axes = [axis for data in self.data.values() for axis in data.get("axes", [])]
        point = self.points.get("default_values") or next(iter(self.points.values()), None)
        for name, entry in (entries_of(point) if point else {}).items():
            self.variables[name] = Variable(entry["value"].number, is_constant(entry), range_of(entry))
        for axis in axes:
            self.variable(axis["name"].text).range = range_of(axis)
        default = self.domains.get("default_domain")
        seen: dict[str, Json] = {}
        for domain in [default] if default else self.domains.values():
            for name, axis in domain.get("axes", []).by_name().items():
                first = seen.setdefault(name, axis)
                if range_of(first) != range_of(axis):
                    raise axis.error(f"`{name}` has another range at {first.path}, and there is no `default_domain`")
                self.variable(name).range = range_of(axis)

    def _observables(self) -> set[str]:
        """The axes of data, and the variates that are not some other distribution's parameters."""
        holders = [*self.data.values(), *self.distributions.values(), *self.functions.values()]
        names = {name for holder in holders for name in _axis_names(holder)}
        variates: set[str] = set()
        # With data at hand, a name that is no axis and that a formula reads is a parameter.
        parameters = set(self.arguments) if self.data and names else set()
        for distribution in self.distributions.values():
            fields = {key: distribution.value[key] for key in _VARIATE_FIELDS if key in distribution}
            variates.update(_mentions(fields))
            if "expression" not in distribution:
                parameters.update(_mentions(distribution.value, _VARIATE_FIELDS))
        variates = {name for name in variates - parameters - self.functions.keys() if not _NUMBER.fullmatch(name)}
        return names | variates or {"x"} - parameters - self.functions.keys()

    def variable(self, name: str) -> Variable:
        return self.variables.setdefault(name, Variable())

    def reach(self, name: str) -> set[str]:
        """All the names that a distribution depends on, its variates included."""
        found, pending = {name}, [name]
        for user in pending:
            if definition := self.distributions.get(user) or self.functions.get(user):
                new = {*_mentions(definition.value), *_axis_names(definition)} - found
                found |= new
                pending += new
        return found

    def binding(self, name: str) -> str:
        if name not in self._bindings:
            self._bindings[name] = self.writer.claim(name)
        return self._bindings[name]

    @contextmanager
    def opened(self, name: str, user: Json) -> Iterator[None]:
        """Within it the function or distribution `name` is being written."""
        if name in self._open:
            raise user.error(f"`{name}` depends on itself: {' -> '.join([*self._open, name])}")
        if len(self._open) >= _DEEPEST:
            raise user.error(f"functions and distributions are nested more than {_DEEPEST} deep")
        self._open.append(name)
        yield
        self._open.pop()

    def value(self, field: Json, values: str = "reals") -> Formula:
        """A number, or the name of a variable or a function. The first use of a parameter gives it the set `values`."""
        number = number_in(field)
        if number is None:
            return self.named(field.text, field, values)
        return Formula(f"({number!r})" if number < 0 else repr(number))

    def constant(self, field: Json) -> float | None:
        """The value of a number or of a variable that is marked constant."""
        if (number := number_in(field)) is not None:
            return number
        variable = self.variables.get(field.text, Variable())
        return variable.value if variable.is_constant else None

    def named(self, name: str, user: Json, values: str = "reals") -> Formula:
        if name in self.distributions:
            raise user.error(f"`{name}` is a distribution; using one as a function is not supported")
        if name not in self._formulas:
            w = self.writer
            if name in self.functions:
                with self.opened(name, user):
                    self._formulas[name] = self._function(name, self.functions[name])
            elif name in self.observables:  # private, as it only stands for the argument of functions
                argument = w.bind(f"_{self.binding(name)}", w.call("elementof", "reals"))
                self._formulas[name] = Formula(argument, frozenset([name]))
            else:
                self.parameters[name] = w.define(self.binding(name), w.call("elementof", values))
                self._formulas[name] = Formula(self.parameters[name])
        return self._formulas[name]

    def combined(self, text: str, parts: Iterable[Formula]) -> Formula:
        return Formula(text, frozenset().union(*(part.observables for part in parts)))

    def vector(self, field: Json) -> Formula:
        parts = [self.value(item) for item in field.items()]
        return self.combined(f"[{listed([part.text for part in parts])}]", parts)

    def expression(self, field: Json) -> Formula:
        parts: list[Formula] = []

        def variable(name: str) -> str:
            if not (name in self.variables or name in self.functions or name in self.observables):
                raise field.error(f"`{name}` is no function, and no parameter point or domain lists it")
            parts.append(self.named(name, field))
            return parts[-1].text

        return self.combined(f"({translate(field, self.writer, variable)})", parts)

    def function_of(self, formula: Formula, user: Json, over: Iterable[str] | None = None) -> str:
        """A function of the formula's observables, or of those `over`."""
        names = sorted(formula.observables) if over is None else over
        inputs = [f"{self.binding(name)} = {self.named(name, user).text}" for name in names]
        return self.writer.call("functionof", formula.text, *inputs)

    def histogram(self, data: Json, per_width: bool) -> Formula:
        w, axis = self.writer, data["axes"].items(1)[0]
        edges, x = edges_of(axis), self.value(axis["name"])
        heights = data["contents"].numbers(edges.size - 1) / (np.diff(edges) if per_width else 1)
        return Formula(w.call("stepwise", literal(edges), literal(heights), x.text), x.observables)

    def _function(self, name: str, function: Json) -> Formula:
        match function["type"].text:
            case "sum" | "product" as kind:
                parts = [self.value(item) for item in function["summands" if kind == "sum" else "factors"].items()]
                formula = self.combined((" + " if kind == "sum" else " * ").join(part.text for part in parts), parts)
            case "polynomial":
                parts = [self.vector(function["coefficients"]), self.value(function["x"])]
                formula = self.combined(self.writer.call("polynomial", *(part.text for part in parts)), parts)
            case "generic_function":
                formula = self.expression(function["expression"])
                formula = formula._replace(text=formula.text[1:-1])
            case "histogram":
                formula = self.histogram(function["data"], per_width=False)
            case kind:
                raise function["type"].error(f"the function type `{kind}` is not supported")
        if not formula.observables:
            return Formula(self.writer.define(self.binding(name), formula.text))
        formula = formula._replace(text=self.writer.bind(f"_{self.binding(name)}", formula.text))
        self.writer.define(self.binding(name), self.function_of(formula, function))
        return formula

    def interval(self, low: float, high: float) -> str:
        return self.writer.call("interval", repr(low), repr(high))


def is_constant(entry: Json) -> bool:
    return entry.get("const", False).value in (True, "true")
