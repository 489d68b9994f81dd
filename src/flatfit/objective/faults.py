"""Traces a log density that is not finite to the binding, the source line and the data row at fault."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flatfit.objective.base import Array
from flatfit.objective.batched import Batched
from flatppl import program as P
from flatppl.executors.numpy_executor import HostProgram
from flatppl.measures.base import Term
from flatppl.program import Node
from flatppl.values.membership import position


def _cause(term: Term, cell: tuple[int, ...], theta: Node, x: Array) -> str:
    value, *rest = (np.asarray(array)[cell] for array in HostProgram([theta], term.nodes, "numpy")(x))
    seen = "" if term.point is None else f"the value {np.array2string(np.asarray(rest[-1]), threshold=8)} "
    if term.family is None:
        return f"{seen}has density {'0' if value == -np.inf else 'infinity' if value == np.inf else 'NaN'}"
    law = f"`{term.family.__name__}`"
    for (name, domain), given in zip(term.family.parameters.items(), rest, strict=False):
        if np.isnan(given).any():
            return (
                f"`{name}` of {law} is NaN: look for the logarithm or root of a negative number, "
                "or an index out of range"
            )
        if not np.all(domain.test(P.constant(given)).value):
            return (
                f"`{name}` of {law} is {np.array2string(np.asarray(given), threshold=8)}, but must be {domain.wording}"
            )
    at = ", ".join(
        f"{name} = {float(given):g}"
        for name, given in zip(term.family.parameters, rest, strict=False)
        if not np.ndim(given)
    )
    return f"{seen}{'is impossible' if value == -np.inf else 'has no finite density'} under {law} ({at})"


def _wrong_data(term: Term) -> str | None:
    """An infinite or NaN number in a column that the term's law is computed from."""
    for node in P.ancestors(term.parameters):
        if node.value is not None and node.shape and (column := P.unbroadcast(node).value).size > 1:
            wrong = ~np.isfinite(column)
            if wrong.any() and not wrong.all():
                return f"{_place(term, wrong)}: its law is computed from data that hold {column[wrong][0]} there"
    return None


def _place(term: Term, wrong: Array) -> str:
    rows = position(wrong) + (f" (and {wrong.sum() - 1} more)" if wrong.sum() > 1 else "")
    if term.origin is None or term.origin.span is None:
        return f"a term{rows}"
    source, line, _ = term.origin.span.location
    return f"`{term.origin.name}` ({source}, line {line}){rows}"


def explain(terms: Sequence[Term], theta: Node, points: Array) -> str | None:
    """The first fault at the point that has the fewest."""
    counts = [P.total(~P.isfinite(term.log_density)) for term in terms]
    faults = np.array(Batched([theta], counts, "numpy")(points))
    best = int(faults.sum(axis=0).argmin())
    at_fault = [terms[index] for index in np.flatnonzero(faults[:, best])]
    # With an infinite predictor the density can be finite at some points, but its slope never is.
    data = next(filter(None, map(_wrong_data, at_fault[:1] or terms)), None)
    if not at_fault:
        return data
    term = at_fault[0]
    wrong = ~np.isfinite(HostProgram([theta], [term.log_density], "numpy")(points[best])[0])
    if data is not None and data.startswith(f"{_place(term, wrong)}:"):
        return data
    return f"{_place(term, wrong)}: {_cause(term, tuple(np.argwhere(wrong)[0]), theta, points[best])}"
