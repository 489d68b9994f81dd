"""Sums over the values of a finite latent."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from flatppl import program as P
from flatppl.measures.base import Latent, Term, settled
from flatppl.measures.dependence import Cellwise, NoRule, cells_read
from flatppl.program import Kind, Node
from flatppl.values.sets import Box

_MOST_STATES = 4096
#: Past this many elements in one array, a sum over several latents at once is refused.
_LARGEST_TABLE = 2**27
#: Stands for minus infinity in a transfer matrix, where that would spoil the derivatives of the other entries.
_IMPOSSIBLE = -1e20


def atoms_of(latent: Latent) -> np.ndarray | None:
    """The values that an element can take, if they are few."""
    if not isinstance(latent.support, Box) or latent.variable.kind >= Kind.REAL:
        return None
    first, last = latent.support.widened().whole_ends()
    low, high = P.value_range(first)[0], P.value_range(last)[1]
    return np.arange(low, max(low, high) + 1).astype(latent.variable.kind.dtype) if high - low < _MOST_STATES else None


def _tabulated(log_density: Node, z: Node, states: Node) -> Node:
    count = states.shape[0]
    if count * max((node.size for node in P.dependents([log_density], [z])), default=0) > _LARGEST_TABLE:
        raise NoRule
    return P.vectorize([log_density], {z: states}, count)[0]


def _log_sum(log_density: Node, z: Node, states: Node) -> Node:
    return P.logsumexp(_tabulated(log_density, z, states), 0)


def _along_chain(z: Node, atoms: np.ndarray, summands: Sequence[Node]) -> Node:
    """For a vector of which terms couple only neighbours: a product of transfer matrices, taken by halving."""
    if z.ndim != 1 or z.size * atoms.size**3 > _LARGEST_TABLE:
        raise NoRule
    steps, count = np.arange(z.size), atoms.size
    odd = steps % 2 == 1
    pairs = list(
        zip(*(cells_read(summands, z, np.where(odd == side, steps, -1)) for side in (False, True)), strict=True)
    )
    if any(((abs(a - b) > 1) & (a >= 0) & (b >= 0)).any() for a, b in pairs):
        raise NoRule
    each = settled(Cellwise(z, summands, [np.maximum(*pair) for pair in pairs]).totals())
    # One value in all even places and one in all odd ones gives every step that pair of values at once.
    states = np.where(odd, atoms[None, :, None], atoms[:, None, None]).reshape(count**2, z.size)
    table = P.move_axis(P.reshape(_tabulated(each, z, P.constant(states)), (count, count, z.size)), 2, 0)
    table = P.where(P.equal(table, -P.INF), _IMPOSSIBLE, table)
    table = P.where(odd[:, None, None], table, P.transpose(table))
    while (length := table.shape[0]) > 1:
        earlier, later = (P.take(table, np.arange(start, length - 1 + start, 2)) for start in (0, 1))
        products = P.logsumexp(P.expand(earlier) + P.expand(later, 1), 2)
        table = P.concatenate([products, P.section(table, length - length % 2, length)])
    total = P.logsumexp(P.take(P.take(table, 0), 0))
    return P.where(total < _IMPOSSIBLE / 2, -P.INF, total)


def enumerated(latent: Latent, terms: Sequence[Term]) -> Node:
    """Cell by cell where no term couples the cells; along a chain; else over all states, if they are few."""
    z, atoms = latent.variable, atoms_of(latent)
    if atoms is None:
        raise NoRule
    with suppress(NoRule):
        each = settled(Cellwise(z, [term.log_density for term in terms]).totals())
        return _log_sum(each, z, P.broadcast(P.align(P.constant(atoms), z.ndim), (atoms.size, *z.shape)))
    with suppress(NoRule):
        return _along_chain(z, atoms, [term.log_density for term in terms])
    if z.size * np.log(atoms.size) > np.log(_MOST_STATES) + 1e-9:
        raise NoRule
    states = np.array(list(itertools.product(atoms, repeat=z.size))).reshape(-1, *z.shape)
    return _log_sum(settled([P.total(term.log_density) for term in terms]), z, P.constant(states))
