"""A measure seen as a sequence of draws, and rewrites of that sequence."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError, Unknown
from flatppl.measures.base import Draw, Measure, OnDraw, has_atoms_among_reals, origin_of
from flatppl.measures.products import Product
from flatppl.measures.solving import array_sets, as_drawn
from flatppl.program import Node
from flatppl.values.data import Fields, Record, Value, expect, is_data, nodes_of, same_fields, with_nodes
from flatppl.values.sets import ArraySet, Events, RecordSet, Set

#: How far an expression is nothing but draws in records. None stands for anything computed.
Pattern = Draw | Mapping[str, "Pattern"] | None
_MOST_CELLS_SPLIT = 1000


class Randomness(Protocol):
    """An expression with the draws among its ancestors."""

    @property
    def pattern(self) -> Pattern: ...

    def run(self, on_draw: OnDraw) -> Value:
        """Its value. `on_draw` gives each draw its value, once, parents first."""
        ...


def match(pattern: Pattern, x: Value, given: dict[Draw, Value]) -> bool:
    """Gives the draws in `pattern` their parts of `x`, and tells whether that accounts for all of `x`."""
    if isinstance(pattern, Draw):
        repeated = pattern in given
        given.setdefault(pattern, x)
        return not repeated
    if pattern is None:
        return False
    record = expect(x, Fields, "the point", "a record")
    same_fields(record.fields, pattern, "the point")
    return all([match(part, record[name], given) for name, part in pattern.items()])  # noqa: C419 (no short cut)


@dataclass
class Drawn:
    """The randomness of any function that makes draws."""

    run: Callable[[OnDraw], Value]
    pattern: Pattern = None


def factors_of(measure: Measure) -> Drawn:
    return Drawn(lambda on_draw: measure.unfold(Draw((), origin_of(measure)._replace(name="variate")), on_draw))


def _picked(node: Node) -> Node:
    if node.op != P.Take(0) or node.args[0].op != P.Concatenate(0) or (index := node.args[1].value) is None:
        return node
    parts = node.args[0].args
    part_of = np.repeat(np.arange(len(parts)), [part.shape[0] for part in parts])
    used = np.unique(part_of[index])
    return P.take(P.concatenate([parts[at] for at in used]), (np.cumsum(np.isin(part_of, used)) - 1)[index])


def pruned(value: Value) -> Value:
    """`value`, in which a selection from a concatenation no longer reads the parts that it leaves out."""
    nodes = P.rewrite(nodes_of(value), _picked)
    return value if nodes == nodes_of(value) else with_nodes(value, nodes)


def mapped(expression: Randomness, function: Callable[[Value], Value]) -> Drawn:
    return Drawn(lambda on_draw: pruned(function(expression.run(on_draw))))


def rewritten(expression: Randomness, rule: Callable[[Draw, Measure, OnDraw], Value]) -> Drawn:
    """`expression`, in which `rule` makes other draws, or none, in the place of each."""
    return Drawn(lambda on_draw: expression.run(lambda draw, measure: rule(draw, measure, on_draw)), expression.pattern)


def unfolded(expression: Randomness, stays: Callable[[Draw, Measure], bool]) -> Drawn:
    def rule(draw: Draw, measure: Measure, on_draw: OnDraw) -> Value:
        return on_draw(draw, measure) if stays(draw, measure) else measure.unfold(draw, on_draw)

    return rewritten(expression, rule)


class Factor(NamedTuple):
    measure: Measure
    support: Set
    value: Value


@dataclass
class Trace:
    """One run in which every draw without a value has variables for one."""

    result: Value = field(default_factory=lambda: Record({}))
    factors: dict[Draw, Factor] = field(default_factory=dict)
    unknowns: dict[Node, ArraySet] = field(default_factory=dict)

    def atomic(self) -> set[Node]:
        """The real unknowns that have no Lebesgue density."""
        drawn = [factor for factor in self.factors.values() if self.unknowns.keys() & nodes_of(factor.value)]
        return {node for factor in drawn if has_atoms_among_reals(factor.measure) for node in nodes_of(factor.value)}


class _Points(Fields):
    """Stands for a variate of a point process, from which nothing can be computed in advance."""

    def describe(self) -> str:
        raise Unknown("the number of events of a point process is random, so nothing can be computed from them here")


def placeholder(support: Set, name: str) -> Value:
    """A member made of variables."""
    if isinstance(support, RecordSet):
        prefix = f"{name}." if name else ""
        return support.container({key: placeholder(part, prefix + key) for key, part in support.fields.items()})
    return _Points({}) if isinstance(support, Events) else support.template(name)


def trace_of(expression: Randomness, given: Mapping[Draw, Value] | None = None) -> Trace:
    trace, known = Trace(), given or {}

    def on_draw(draw: Draw, measure: Measure) -> Value:
        value = known.get(draw)
        support = measure.support(value)
        if value is None:
            value = placeholder(support, draw.origin.name)
            trace.unknowns.update(zip(nodes_of(value), array_sets(support), strict=True))
        trace.factors[draw] = Factor(measure, support, value)
        return as_drawn(value, support) if draw in known else value

    trace.result = expression.run(on_draw)
    if not is_data(trace.result):
        raise CompilationError(f"`lawof` and `kernelof` take a value, not {trace.result.describe()}")
    return trace


def with_cells_apart(expression: Randomness, read: Callable[[Value], Value] = lambda result: result) -> Randomness:
    """`expression`, in which the cells of a product that `read` of its result picks out are draws of their own."""
    trace = trace_of(expression)
    owners = {
        node: draw
        for draw, (measure, _, value) in trace.factors.items()
        if isinstance(measure, Product) and len(measure.cells.shape) == 1
        for node in nodes_of(value)
    }
    picked: dict[Draw, set[int]] = {}
    for node in P.dependents(nodes_of(read(trace.result)), owners):
        if node.op == P.Take(0) and node.args[0] in owners and node.args[1].value is not None:
            picked.setdefault(owners[node.args[0]], set()).update(np.ravel(node.args[1].value).tolist())

    def rule(draw: Draw, measure: Measure, on_draw: OnDraw) -> Value:
        if isinstance(measure, Product) and 0 < len(picked.get(draw, ())) <= _MOST_CELLS_SPLIT:
            return measure.unfold_cells(sorted(picked[draw]), draw, on_draw)
        return on_draw(draw, measure)

    return Drawn(mapped(rewritten(expression, rule), lambda result: result).run, expression.pattern)
