"""Run-time faults of a compiled function: which requirement failed, and what that does to its results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from flatppl import program as P
from flatppl.program import Kind, Node
from flatppl.values.requirements import INVALID_PARAMETER, Requirement

_FALSE = P.constant(False)


def _any(conditions: Sequence[Node]) -> Node:
    return reduce(P.logical_or, map(P.any_of, conditions), _FALSE)


def _any_nan(nodes: Sequence[Node]) -> Node:
    return _any([P.isnan(node) for node in nodes if node.kind >= Kind.REAL])


def _lacks_value(node: Node) -> Node:
    return P.equal(node, P.valid_if(False, P.constant(0))) if node.kind == Kind.INT else _any_nan([node])


def _compared(condition: Node) -> list[Node]:
    """The numbers that a condition compares."""
    tests = (P.isnan, P.isfinite)
    cone = P.ancestors([condition], lambda node: node.kind != Kind.BOOL or node.op in tests)
    return [node for node in cone if node.kind != Kind.BOOL]


def _faults_in(node: Node) -> Iterator[str]:
    if isinstance(node.op, Requirement):
        yield node.op.name
    elif isinstance(node.op, P.Nested):
        for inner in P.ancestors(node.op.body.outputs):
            yield from _faults_in(inner)


def always_used(outputs: Sequence[Node]) -> set[Node]:
    """The nodes that count whichever branch each `where` takes."""
    used, pending = set(outputs), list(outputs)
    while pending:
        node = pending.pop()
        # Densities test their terms for equality with minus infinity, which settles the sum whatever the rest is.
        for arg in node.args[:1] if node.op is P.where else () if node.op is P.equal else node.args:
            if arg not in used:
                used.add(arg)
                pending.append(arg)
    return used


def with_faults(outputs: Sequence[Node], inputs: Sequence[Node]) -> tuple[list[Node], dict[str, Node]]:
    """`outputs`, whose reals are all NaN after a fault, and for each fault whether to report it.

    A failed requirement in a branch that was not taken is no fault. One that failed on a NaN is not reported.
    """
    sites = [(node, fault) for node in P.dependents(outputs, inputs) for fault in dict.fromkeys(_faults_in(node))]
    if not sites:
        return list(outputs), {}
    shows, always = _any([_lacks_value(node) for node in outputs]), always_used(outputs)
    reports: dict[str, Node] = {}
    spoiled = []
    for node, fault in sites:
        is_loop = isinstance(node.op, P.Nested)
        failed = P.any_of(_lacks_value(node) if is_loop else ~node)
        # A comparison swallows a NaN, so a requirement that is always used counts even if the results look fine.
        is_certain = not is_loop and node in always and fault != INVALID_PARAMETER
        failed = failed if is_certain else failed & shows
        reports[fault] = reports.get(fault, _FALSE) | (failed & ~_any_nan(node.args if is_loop else _compared(node)))
        if is_certain or sum(output.size for output in outputs) > 1:
            spoiled.append(failed)
    poison = P.where(_any(spoiled), math.nan, 0.0)
    return [node + poison if node.kind >= Kind.REAL else node for node in outputs], reports
