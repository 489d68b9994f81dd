"""Draws from a scalar measure that has only a density, by inverting its integral on a fine grid."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from flatppl import program as P
from flatppl.measures.quantiles import stretched
from flatppl.measures.variates import position_in
from flatppl.program import Node

_CELLS = 4096
_REFINEMENTS = 3
_GAUSS_POINTS = 0.5 + np.array([-0.5, 0.5]) / math.sqrt(3)


def _first_edges(low: Node, high: Node) -> Node:
    """Even steps over the bulk, and steps in proportion towards an end, where the density may be singular."""
    even = np.linspace(0, 1, _CELLS + 1)
    bulk = P.where(
        P.isinf(low) | P.isinf(high), stretched(P.constant(40 * even - 20), low, high)[0], low + (high - low) * even
    )
    return P.sort(P.concatenate([bulk, stretched(P.constant(np.linspace(-80, 80, 1024)), low, high)[0]]))


def _masses(log_density: Callable[[Node], Node], edges: Node) -> Node:
    """Of each cell, up to a common factor."""
    starts, x = P.section(edges, 0, edges.size - 1), P.variable("a point of the grid")
    widths = P.section(edges, 1, edges.size) - starts
    points = P.flatten(P.expand(starts) + P.expand(widths) * _GAUSS_POINTS)
    logs = P.reshape(P.vectorize([log_density(x)], {x: points}, points.size)[0], (starts.size, 2))
    logs = P.where(P.expand(widths > 0) & ~P.isinf(logs), logs + P.expand(P.log(widths)), -math.inf)
    return P.total(P.exp(logs - P.frozen(P.largest(logs))), 1)


def _inverse(edges: Node, masses: Node, u: Node) -> Node:
    sums = P.cumsum(masses)
    sums = sums / P.take(sums, sums.size - 1)
    cell = position_in(sums, u)
    slopes = (P.section(edges, 1, edges.size) - P.section(edges, 0, masses.size)) / masses * P.total(masses)
    return P.take(edges, cell + 1) - (P.take(sums, cell) - u) * P.take(slopes, cell)


def grid_quantile(log_density: Callable[[Node], Node], low: Node, high: Node, u: Node) -> Node:
    """The point with the fraction `u` of the mass below it. The density need not be normalised.

    Cells are split where the mass is. A spike that the first 5,000 cells do not see at all is missed.
    """
    edges, level = _first_edges(low, high), P.variable("a level")
    levels = P.constant((np.arange(_CELLS) + 0.5) / _CELLS)
    for _ in range(_REFINEMENTS):
        masses = _masses(log_density, edges)
        # A narrow peak may reach into the next cell without meeting its two points.
        padded = P.concatenate([np.zeros(1), masses, np.zeros(1)])
        spread = masses + P.section(padded, 0, masses.size) + P.section(padded, 2, padded.size)
        added = P.vectorize([_inverse(edges, spread, level)], {level: levels}, _CELLS)[0]
        edges = P.sort(P.concatenate([edges, P.frozen(added)]))
    return P.minimum(P.maximum(_inverse(edges, _masses(log_density, edges), u), low), high)
