"""Products that keep factors of different shapes apart.

The chain rule multiplies rows by scalars again and again. Kept apart, the scalars meet only each
other, and are applied once, after the rows have been summed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce

from flatppl.program import elementwise as ew
from flatppl.program.linear import broadcast_axes, total
from flatppl.program.node import Kind, Node, Operand, Shape, constant
from flatppl.program.shaping import broadcast, cast, common_shape, reshape, unbroadcast

_ONE = constant(1.0)


class Factors:
    """A product with at most one factor of each shape. With none it is 1."""

    __slots__ = ("by_shape",)

    def __init__(self, factors: Iterable[Node] = ()) -> None:
        self.by_shape: dict[Shape, Node] = {}
        for factor in factors:
            before = self.by_shape.get(factor.shape)
            merged = factor if before is None else unbroadcast(before * factor)
            if merged is _ONE:
                self.by_shape.pop(factor.shape, None)
            else:
                self.by_shape[factor.shape] = merged

    @classmethod
    def of(cls, operand: Operand) -> Factors:
        """Takes off the factors and divisors that are smaller than the rest."""
        node, small = unbroadcast(cast(operand, Kind.REAL)), []
        while node.shape:
            if node.op is ew.neg:
                small.append(constant(-1.0))
                node = node.args[0]
            elif node.op in (ew.mul, ew.div) and node.args[1].shape != node.shape:
                small.append(node.args[1] if node.op is ew.mul else 1 / node.args[1])
                node = node.args[0]
            elif node.op is ew.mul and node.args[0].shape != node.shape:
                small.append(node.args[0])
                node = node.args[1]
            else:
                break
        return cls([*small, node])

    def __mul__(self, other: Factors) -> Factors:
        if not other.by_shape or not self.by_shape:
            return self if self.by_shape else other
        return Factors([*self.by_shape.values(), *other.by_shape.values()])

    def __add__(self, other: Factors) -> Factors:
        common = [factor for shape, factor in self.by_shape.items() if other.by_shape.get(shape) is factor]
        rests = (Factors(f for f in side.by_shape.values() if f not in common).node for side in (self, other))
        return Factors([*common, unbroadcast(ew.add(*rests))])

    @property
    def node(self) -> Node:
        if len(self.by_shape) < 2:
            return next(iter(self.by_shape.values()), _ONE)
        return reduce(ew.mul, sorted(self.by_shape.values(), key=lambda factor: factor.size))

    def only_where(self, condition: Node | None) -> Factors:
        return self if condition is None else Factors([unbroadcast(ew.where(condition, self.node, 0.0))])

    def split(self, keep: Callable[[Node], bool]) -> tuple[Factors, Factors]:
        """The factors that pass a test, and the others."""
        passed = [factor for factor in self.by_shape.values() if keep(factor)]
        return Factors(passed), Factors(factor for factor in self.by_shape.values() if factor not in passed)

    def summed(self, shape: Shape, to: Shape) -> Factors:
        """Taken as an array of `shape`, the sum that undoes a broadcast from `to`."""
        if shape == to:
            return self
        axes = broadcast_axes(shape, to)
        outside, inside = self.split(lambda factor: set(axes) <= set(broadcast_axes(shape, factor.shape)))
        node = inside.node
        spanned = common_shape(node.shape, tuple(length if axis in axes else 1 for axis, length in enumerate(shape)))
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(spanned))
        factors = [*outside.by_shape.values(), reshape(total(broadcast(node, spanned), axes), kept)]
        return Factors(_with_rank(unbroadcast(factor), len(to)) for factor in factors)


def _with_rank(x: Node, rank: int) -> Node:
    """`x` without the leading axes of length 1 that exceed `rank`."""
    return reshape(x, () if math.prod(x.shape) == 1 else x.shape[max(0, x.ndim - rank) :])
