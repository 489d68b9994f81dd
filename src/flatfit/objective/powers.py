"""Powers whose base stays at 0 or at infinity in some rows, such as a dose of 0, where the chain rule gives NaN."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flatppl import program as P
from flatppl.measures.base import Term, map_terms
from flatppl.program import Kind, Node


def _pinned(base: Node) -> Node | None:
    """Where the form of `base` keeps it at 0 or at infinity, if it does anywhere."""
    base = P.unbroadcast(base)
    if base.value is not None:
        return None if np.all(base.value) else P.equal(base, 0)
    known = [P.unbroadcast(arg) for arg in base.args if arg.value is not None]
    if base.op is P.maximum and known and not np.any(known[0].value):
        return P.equal(base, 0)
    factors = base.args if base.op in (P.mul, P.div) and known else ()
    return next((rows for rows in map(_pinned, factors) if rows is not None), None)


def _guarded(node: Node) -> Node:
    if node.op not in (P.power, P.sqrt) or node.kind != Kind.REAL or (pinned := _pinned(node.args[0])) is None:
        return node
    base, exponent = node.args if node.op is P.power else (node.args[0], P.constant(0.5))
    if exponent.value is not None and not np.any(exponent.value % 1):
        return node
    return P.where(pinned, P.frozen(node), P.power(P.where(pinned, 1.0, base), exponent))


def with_finite_slopes(terms: Sequence[Term]) -> list[Term]:
    """The same values, with derivatives of 0 in those rows."""
    if all(_guarded(node) is node for node in P.ancestors([term.log_density for term in terms])):
        return list(terms)
    return list(map_terms(lambda nodes: P.rewrite(nodes, _guarded), terms))
