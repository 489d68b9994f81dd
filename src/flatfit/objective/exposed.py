"""Coordinates in which chosen elements of a constrained parameter can be fixed, bounded or profiled."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from flatfit.objective.base import Array
from flatfit.problems import InputError
from flatppl import program as P
from flatppl.charts import Chart
from flatppl.program import Node
from flatppl.target import Block
from flatppl.values.sets import Box, Constrained


class ExposedChart(Chart):
    """The independent elements themselves. The set's inequalities are no longer a box, so they become walls."""

    def __init__(self, block: Block, wanted: Array) -> None:
        values, places = block.values, np.arange(math.prod(block.values.shape)).reshape(block.values.shape)
        self.values, self.constraint = values, values.constraint if isinstance(values, Constrained) else None
        ends: tuple[object, ...] = ()
        independent = np.ones(values.shape, bool)
        if isinstance(values, Box):
            ends = values.widened().low.value, values.widened().high.value, values.open_low
            ends = tuple(np.broadcast_to(end, values.shape).ravel() for end in ends)
        elif self.constraint in ("stdsimplex", "zerosum"):
            last_unwanted = (places * ~np.isin(places, wanted) - np.isin(places, wanted)).max(axis=-1, keepdims=True)
            independent = places != np.where(last_unwanted < 0, places[..., -1:], last_unwanted)
            ends = (0, 1) if self.constraint == "stdsimplex" else ()
        elif self.constraint in ("corrcholesky", "correlation", "posdef"):
            independent = independent & np.tri(values.shape[-1], k=0 if self.constraint == "posdef" else -1, dtype=bool)
            ends = () if self.constraint == "posdef" else (-1, 1, True, True)
        elif self.constraint is None:
            raise InputError(f"single elements of `{block.name}` cannot be held, since it joins sets of several kinds")
        self.independent, self.kept = independent, places[independent]
        super().__init__(self.kept.shape, *ends)

    def own_coordinates(self, size: int) -> Array:
        own = np.full(size, -1)
        own[self.kept] = np.arange(self.kept.size)
        if self.constraint in ("correlation", "posdef"):
            own = np.maximum(own, own.reshape(self.values.shape).swapaxes(-1, -2).ravel())
        return own

    def to_model(self, t: Node) -> Node:
        shape = self.values.shape
        x = P.reshape(P.scatter_add(t, self.kept, math.prod(shape)), shape)
        if self.constraint in ("stdsimplex", "zerosum"):
            return P.where(self.independent, x, float(self.constraint == "stdsimplex") - P.expand(P.total(x, -1)))
        if self.constraint == "corrcholesky":
            return P.where(np.eye(shape[-1], dtype=bool), P.sqrt(1 - P.expand(P.total(P.square(x), -1))), x)
        if self.constraint in ("correlation", "posdef"):
            return P.where(self.independent, x, P.transpose(x)) + np.eye(shape[-1]) * (self.constraint == "correlation")
        return x

    def from_model(self, x: Node) -> Node:
        return P.take(P.flatten(x), self.kept)


def exposing(block: Block, wanted: Array) -> Block:
    """The block with a chart in which the `wanted` flat elements are coordinates, as far as the set allows."""
    return replace(block, chart=ExposedChart(block, wanted))
