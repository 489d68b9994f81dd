"""Sums over the values of a finite latent."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from flatppl import program as P
from flatppl.measures.base import Latent, Term, settled
from flatppl.measures.dependence import Cellwise, NoRule
from flatppl.program import Kind, Node
from flatppl.values.sets import Box

_MOST_STATES = 4096
#: Past this many elements in one array, a sum over several latents at once is refused.
_LARGEST_TABLE = 2**27


def atoms_of(latent: Latent) -> np.ndarray | None:
    """The values that an element can take, if they are few."""
    if not isinstance(latent.support, Box) or latent.variable.kind >= Kind.REAL:
        return None
    first, last = latent.support.widened().whole_ends()
    low, high = P.value_range(first)[0], P.value_range(last)[1]
    return np.arange(low, max(low, high) + 1).astype(latent.variable.kind.dtype) if high - low < _MOST_STATES else None


def _log_sum(log_density: Node, z: Node, states: Node) -> Node:
    count = states.shape[0]
    if count * max((node.size for node in P.dependents([log_density], [z])), default=0) > _LARGEST_TABLE:
        raise NoRule
    return P.logsumexp(P.vectorize([log_density], {z: states}, count)[0], 0)


def enumerated(latent: Latent, terms: Sequence[Term]) -> Node:
    """Cell by cell where no term couples the cells; else over all states of the array, if they are few."""
    z, atoms = latent.variable, atoms_of(latent)
    if atoms is None:
        raise NoRule
    with suppress(NoRule):
        each = settled(Cellwise(z, [term.log_density for term in terms]).totals())
        return _log_sum(each, z, P.broadcast(P.align(P.constant(atoms), z.ndim), (atoms.size, *z.shape)))
    if z.size * np.log(atoms.size) > np.log(_MOST_STATES) + 1e-9:
        raise NoRule
    states = np.array(list(itertools.product(atoms, repeat=z.size))).reshape(-1, *z.shape)
    return _log_sum(settled([P.total(term.log_density) for term in terms]), z, P.constant(states))
