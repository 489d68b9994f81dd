"""From the entries of a Hessian to a pattern, and to the program that fills it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from flatfit.objective.base import Array
from flatfit.objective.sparse.levels import Pattern
from flatppl import program as P
from flatppl.program import Node
from flatppl.program.factors import Factors
from flatppl.program.hessian import Entries
from flatppl.program.jacobian import NOWHERE


def pattern_of(size: int, parts: Sequence[Entries]) -> tuple[Pattern, list[Array]]:
    """The pattern, and the slots of each part's entries. Padding gets the slot after the last."""
    rows, columns = (np.concatenate([np.zeros(0, int), *(part[side] for part in parts)]) for side in (0, 1))
    real = (rows != NOWHERE) & (columns != NOWHERE)
    pattern, slots = Pattern.of(size, rows[real], columns[real])
    places = np.full(rows.size, pattern.slots)
    places[real] = slots
    return pattern, np.split(places, np.cumsum([part.rows.size for part in parts]))[:-1]


def stored(pattern: Pattern, parts: Sequence[Entries], slots: Sequence[Array], sign: float) -> Node:
    """The matrix `sign (T + T')` from the entries of its half `T`."""
    times = sign * np.where(np.arange(pattern.slots) < pattern.size, 2.0, 1.0)

    def assembled(values: Node, places: Array) -> Node:
        return times * P.section(P.scatter_add(values, places, pattern.slots + 1), 0, pattern.slots)

    summands, varying = [P.broadcast(0.0, (pattern.slots,))], []
    for part, places in zip(parts, slots, strict=True):
        values = part.values.args[0] if type(part.values.op) is P.Reshape else part.values
        scalar, rest = Factors.of(values).split(lambda factor: not factor.shape)
        if rest.node.value is None:
            varying.append((part.values, places))
        else:  # a sum over the data alone, which is taken once
            summands.append(scalar.node * assembled(P.flatten(P.broadcast(rest.node, values.shape)), places))
    if varying:
        summands.append(assembled(P.concatenate([x for x, _ in varying]), np.concatenate([at for _, at in varying])))
    return reduce(P.add, summands)
