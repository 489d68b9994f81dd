"""Draws from a module's bindings as NumPy arrays. JAX is not needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from flatppl import limits
from flatppl import program as P
from flatppl.api.faults import always_used
from flatppl.api.module import Module, evaluator_of, graph_of
from flatppl.errors import Unknown, quoted, suggestion
from flatppl.graph import nodes as graph
from flatppl.graph.evaluate import Evaluator
from flatppl.graph.reify import law_of, with_boundaries
from flatppl.measures.base import Integration, Lowering, Measure, require_probability
from flatppl.measures.fundamental import Dirac
from flatppl.measures.sampling import PaddedEvents, Sampling, as_returned, sample
from flatppl.program import Kind, Node
from flatppl.program.interpreter import Interpreter
from flatppl.program.random import Key
from flatppl.target import require_closed
from flatppl.values.data import Fields, Tuple, Value, element, expect, is_data, nodes_of
from flatppl.values.functions import Function
from flatppl.values.membership import from_python, require_member
from flatppl.values.requirements import Requirement
from flatppl.values.sets import ANYTHING, Anything, Set

#: The arrays of one block of draws stay about this small, so that they stay in the cache.
_ELEMENTS_PER_BLOCK = 2**15
_MOST_DRAWS = 2**31
#: A first run with room for one event finds how much room is needed.
_RULES = Sampling(densities=True, padded=True, capacity=1)
_LOWERING = Lowering(Integration(rtol=1e-9))


class Sampler:
    """Runs `nodes`, which are one draw, for many draws. Each of `rows` is a variable with a value for each draw.

    With `index = P.variable("draw", (), Kind.INT)`, the nodes come from `sample(measure, key.at(index))`.
    """

    def __init__(self, nodes: Sequence[Node], index: Node, rows: Mapping[Node, Any] | None = None) -> None:
        self._nodes, self._index, self._rows = nodes, index, dict(rows or {})
        widest = max((node.size for node in P.dependents(nodes, [index, *self._rows])), default=1)
        has_scan = any(isinstance(node.op, P.Scan) for node in P.ancestors(nodes))  # it works on one step at a time
        self._block = max(1, _ELEMENTS_PER_BLOCK * (64 if has_scan else 1) // max(1, widest))
        self._programs: dict[int, Interpreter] = {}

    def _program(self, size: int) -> Interpreter:
        if size not in self._programs:
            lanes = {x: P.variable("draws", (size, *x.shape), x.kind) for x in (self._index, *self._rows)}
            self._programs[size] = Interpreter(list(lanes.values()), P.vectorize(self._nodes, lanes, size))
        return self._programs[size]

    def __call__(self, start: int, stop: int) -> list[Any]:
        """The draws numbered from `start` up to `stop`, along a first axis."""
        results: list[Any] = [np.empty((stop - start, *node.shape), node.kind.dtype) for node in self._nodes]
        for first in range(start, stop, self._block):
            last = min(stop, first + self._block)
            with np.errstate(all="ignore"):
                rows = (values[first:last] for values in self._rows.values())
                arrays = self._program(last - first).run(np.arange(first, last), *rows)
            for result, array in zip(results, arrays, strict=True):
                result[first - start : last - start] = array
        return results


def structured(value: Value, arrays: Iterator[Any]) -> Any:
    if isinstance(value, PaddedEvents):
        counts, events = (structured(part, arrays) for part in value.fields.values())
        return [_rows_of(events, (index, slice(count))) for index, count in enumerate(counts)]
    if isinstance(value, Fields):
        return {name: structured(field, arrays) for name, field in value.fields.items()}
    return tuple(structured(item, arrays) for item in value.items) if isinstance(value, Tuple) else next(arrays)


def _rows_of(arrays: Any, key: Any) -> Any:
    return {name: _rows_of(item, key) for name, item in arrays.items()} if isinstance(arrays, dict) else arrays[key]


def _collected(draws: list[Any]) -> Any:
    """Draws that were made one at a time, in the form of those made together."""
    if isinstance(draws[0], dict):
        return {name: _collected([one[name] for one in draws]) for name in draws[0]}
    if isinstance(draws[0], list) or len({one.shape for one in draws}) > 1:
        return [one[0] for one in draws]
    return np.concatenate(draws)


class _Request:
    """One binding, with values for what it reads. A value with a first axis of `n` more has a row for each draw."""

    def __init__(self, module: Module, name: str, n: int, parameters: Mapping[str, Any]) -> None:
        self.module, self.name, self.n = module, name, n
        self.bindings = graph_of(module).bindings
        if name not in self.bindings or name.startswith("_"):
            raise ValueError(f"no public binding named `{name}`{suggestion(name, self.bindings)}")
        self.given = {key: from_python(value, f"`{key}`") for key, value in parameters.items()}

    def _fitted(self, key: str, declared: Set, rows: dict[Node, Any], row: int | None) -> Value:
        value, what = self.given[key], f"`{key}`"
        if isinstance(declared, Anything):
            return value
        one = declared.template(key)
        if [x.shape for x in nodes_of(value)][:1] != [(self.n, *x.shape) for x in nodes_of(one)][:1]:
            return require_member(value, declared, what, whole_reals=True)
        value = require_member(value, declared.power((self.n,)), what, whole_reals=True)
        if row is not None:
            return element(value, row)
        rows.update(zip(nodes_of(one), (node.value for node in nodes_of(value)), strict=True))
        return one

    def measure(self, rows: dict[Node, Any], row: int | None = None) -> tuple[Measure, Evaluator]:
        """Its law. The variables that stand for values with a row for each draw are added to `rows`."""
        root, evaluator, cut, used = self.bindings[self.name], evaluator_of(self.module), {}, set()
        for node, key in sorted(
            ((self.bindings[key], key) for key in self.given if key in self.bindings), key=lambda pair: pair[0].serial
        ):
            if isinstance(node, graph.Parameter | graph.External | graph.Draw):
                with node.span:
                    value = evaluator.values[node] = self._fitted(key, evaluator.value_set(node), rows, row)
                cut[node] = graph.Builtin(node.span, (), key, value, name=key)
                used.add(key)
        root, evaluator = with_boundaries(root, cut), evaluator_of(self.module, {n: b.value for n, b in cut.items()})  # type: ignore[arg-type]
        subject = evaluator(law_of(root.span, root, self.name) if root.phase == graph.Phase.STOCHASTIC else root)
        inputs = subject.inputs if isinstance(subject, Function) else ()
        if unused := [key for key in self.given if key not in used and key not in inputs]:
            hint = suggestion(unused[0], [*inputs, *self.bindings])
            raise ValueError(f"`{unused[0]}` is no parameter, external or draw of this module{hint}")
        if isinstance(subject, Function):
            if missing := [key for key in inputs if key not in self.given]:
                raise ValueError(f"to draw from `{self.name}`, give a value for {quoted(missing)}")
            subject = subject.run({k: self._fitted(k, subject.domain(k) or ANYTHING, rows, row) for k in inputs})
        measure = (
            Dirac(subject)
            if is_data(subject)
            else expect(subject, Measure, f"`{self.name}`", "a measure, a kernel or a value")
        )
        require_probability(measure, "`sample`")
        return measure, evaluator

    def run(self, key: Key, rules: Sampling, row: int | None = None) -> Any:
        """All draws, or only draw number `row`."""
        rows: dict[Node, Any] = {}
        measure, evaluator = self.measure(rows, row)
        index = P.variable("the number of a draw", (), Kind.INT)
        value = sample(measure, key.at(index if row is None else row), rules)
        nodes, count = as_returned(value), self.n if row is None else 1
        require_closed(evaluator, nodes, [index, *rows], f"`{self.name}`")
        if count * sum(node.size for node in nodes) > limits.ARRAY_ELEMENTS:
            raise ValueError(
                f"{count:,} draws of `{self.name}` are past the limit of {limits.ARRAY_ELEMENTS:,} numbers"
            )
        # A comparison hides a missing value, so the requirements themselves are run as well.
        used = always_used(nodes)
        holds = reduce(
            P.logical_and,
            [P.all_of(x) for x in P.ancestors(nodes) if isinstance(x.op, Requirement) and x in used],
            P.constant(True),
        )
        *arrays, held = Sampler([*nodes, holds], index, rows)(0, count)
        if not held.all() or any(_has_no_value(array) for array in arrays):
            raise ValueError(
                f"some draws of `{self.name}` have no value: a parameter is outside its set, or a mass is 0"
            )
        by_node = dict(zip(nodes, arrays, strict=True))
        most = max((int(by_node[nodes_of(process)[0]].max()) for process in _processes(value)), default=0)
        if most > (rules.capacity or 0):
            return self.run(key, replace(rules, capacity=most))
        return structured(value, iter(arrays))


def _has_no_value(array: Any) -> bool:
    return bool(np.isnan(array).any() if array.dtype.kind in "fc" else (array == -(2**30)).any())


def _processes(value: Value) -> Iterator[Value]:
    if isinstance(value, PaddedEvents):
        yield value
    elif isinstance(value, Fields):
        for field in value.fields.values():
            yield from _processes(field)


def draw(module: Module, name: str, n: int, seed: int, parameters: Mapping[str, Any]) -> Any:
    """`n` draws of a binding, along a first axis. Draw `k` depends only on the seed and on `k`."""
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or not 0 < n <= _MOST_DRAWS:
        raise ValueError(f"the number of draws must be an integer from 1 to {_MOST_DRAWS:,}, not {n!r}")
    request, key = _Request(module, name, int(n), parameters), Key.from_seed(seed)
    with request.bindings[name].span, _LOWERING.applied():
        try:
            return request.run(key, _RULES)
        except Unknown:  # a length is random, so each draw has a program of its own
            return _collected([request.run(key, replace(_RULES, padded=False), row) for row in range(n)])
