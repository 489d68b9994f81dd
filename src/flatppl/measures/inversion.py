"""Solves an expression for a variable, through the maps that the language knows to be bijections."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.dependence import NoRule, at, polynomial
from flatppl.program import INF, Kind, Node


class Bijection(NamedTuple):
    """A scalar map. Both functions take its result `y`, which avoids overflow in a round trip."""

    inverse: Callable[[Node], Node]
    log_slope: Callable[[Node], Node]
    domain: tuple[float, float] = (-INF, INF)
    #: Its ends are left out, unless `closed`.
    image: tuple[float, float] = (-INF, INF)
    closed: bool = False


def _power(k: float) -> Bijection:
    return Bijection(
        lambda y: P.power(y, 1 / k), lambda y: math.log(abs(k)) + P.xlogy(1 - 1 / k, y), (0, INF), (0, INF), k > 0
    )


_SCALAR_MAPS: dict[P.Op, Bijection] = {
    P.neg: Bijection(P.neg, lambda y: P.constant(0.0)),
    P.CASTS[Kind.REAL]: Bijection(lambda y: y, lambda y: P.constant(0.0)),
    P.CASTS[Kind.INT]: Bijection(lambda y: y, lambda y: P.constant(0.0)),
    P.exp: Bijection(P.log, P.log, image=(0, INF)),
    P.log: Bijection(P.exp, P.neg, (0, INF)),
    P.log1p: Bijection(P.expm1, P.neg, (-1, INF)),
    P.expm1: Bijection(P.log1p, P.log1p, image=(-1, INF)),
    P.logit: Bijection(P.sigmoid, lambda y: -P.log_sigmoid(y) - P.log_sigmoid(-y), (0, 1)),
    P.sigmoid: Bijection(P.logit, lambda y: P.log(y) + P.log1p(-y), image=(0, 1)),
    P.log_sigmoid: Bijection(lambda y: y - P.log_one_minus_exp(y), P.log_one_minus_exp, image=(-INF, 0)),
    P.ndtri: Bijection(P.ndtr, lambda y: -P.normal_log_density(y), (0, 1)),
    P.ndtr: Bijection(P.ndtri, lambda y: P.normal_log_density(P.ndtri(y)), image=(0, 1)),
    P.atan: Bijection(P.tan, lambda y: 2 * P.log(P.cos(y)), image=(-math.pi / 2, math.pi / 2)),
    P.sinh: Bijection(P.asinh, lambda y: 0.5 * P.log1p_square(y)),
    P.asinh: Bijection(P.sinh, lambda y: P.log_sigmoid(2 * y) - y + math.log(2)),
    P.tanh: Bijection(P.atanh, lambda y: P.log1p(y) + P.log1p(-y), image=(-1, 1)),
    P.sqrt: _power(0.5),
    P.square: _power(2),
}


@dataclass
class Preimage:
    """The value of a variable, with what the map adds to its log density."""

    value: Node
    #: The log volume of the forward map, to be subtracted: arrays to be summed.
    log_volumes: list[Node]
    #: Conditions that hold, in every element, if the point is in the image.
    conditions: list[Node]
    #: Whether the map only shifts, and scales all elements alike.
    is_similarity: bool = True
    #: What the variable is multiplied by on the way.
    scales: list[Node] = field(default_factory=list)


#: For the result of a `bijection(...)`: its argument, and from a result to the argument and the log volume there.
VOUCHED: WeakKeyDictionary[Node, tuple[Node, Callable[[Node], tuple[Node, Node]]]] = WeakKeyDictionary()


def _require_domain(argument: Node, bijection: Bijection, name: str, has_atoms: bool) -> None:
    low, high = P.value_range(argument, declared=True)
    if low < bijection.domain[0] or high > bijection.domain[1]:
        raise Refusal(
            f"`{name}` is one-to-one only on {list(bijection.domain)}, and its argument may lie outside; "
            "truncate the measure first"
        )
    if has_atoms and not bijection.closed and {low, high} & set(bijection.domain) - {-INF, INF}:
        raise Refusal(f"`{name}` may send an atom to infinity; truncate the measure first")


def _as_power(node: Node, inside: set[Node]) -> tuple[Node, float] | None:
    """The base and exponent of a constant power, in any of the forms that it is simplified to."""
    if (
        node.op in (P.power, P.integer_power)
        and (k := P.uniform_value(node.args[1])) is not None
        and k
        and math.isfinite(k)
    ):
        return node.args[0], k
    if node.op is P.mul and inside.issuperset(node.args) and node.args[1] is P.square(node.args[0]):
        return node.args[0], 3
    return None


def _collected(node: Node, variable: Node) -> Node:
    """An affine expression that names the variable several times, as one that names it once."""
    steps = [inner for inner in P.dependents([node], [variable]) if inner is not variable]
    if not all(isinstance(inner.op, P.Elementwise) and inner.shape == variable.shape for inner in steps):
        raise _not_invertible()
    try:
        parts = polynomial(node, [variable], 1)
    except NoRule:
        raise _not_invertible() from None
    return at(parts[1], variable, 1) * variable + parts.get(0, 0.0)


def invert(expression: Node, variable: Node, y: Node) -> Preimage:
    """The value of `variable` at which `expression` equals `y`. Other variables count as given."""
    inside = set(P.dependents([expression], [variable]))
    result = Preimage(P.cast(y, max(y.kind, min(expression.kind, Kind.REAL))), [], [])
    node = expression
    while node is not variable:
        y, op = result.value, node.op
        if (vouched := VOUCHED.get(node)) and vouched[0] in inside:
            x, volume = vouched[1](y)
            if not P.dependents([x, volume], [variable]):  # as it would through a further argument
                result.conditions.append(~P.isnan(x))
                result.log_volumes.append(volume)
                result.value, node, result.is_similarity = x, vouched[0], False
                continue
        varying = [index for index, arg in enumerate(node.args) if arg in inside]
        power = _as_power(node, inside)
        if power is None and len(varying) > 1:
            node = _collected(node, variable)
            inside.update(P.dependents([node], [variable]))
            continue
        if power is None and (not varying or node.args[varying[0]].size != node.size):
            raise _not_invertible()
        argument = node.args[varying[0]] if power is None else power[0]
        other = node.args[-1 - varying[0]]
        slope = P.constant(0.0)
        if power or op in _SCALAR_MAPS:
            bijection = _power(power[1]) if power else _SCALAR_MAPS[op]
            _require_domain(
                argument, bijection, getattr(op, "name", "") if not power else "pow", variable.kind < Kind.REAL
            )
            low, high = bijection.image
            result.conditions += [(y >= low if bijection.closed else y > low)] if low > -INF else []
            result.conditions += [y < high] if high < INF else []
            x, slope = bijection.inverse(y), bijection.log_slope(y)
        elif op is P.add:
            x = y - other
        elif op is P.sub:
            x = other - y if varying[0] else y + other
        elif op is P.mul:
            x, slope = y / other, P.log(P.absolute(other))
            result.scales.append(other)
        elif op is P.div and varying == [0]:
            x, slope = y * other, -P.log(P.absolute(other))
        elif op is P.div:
            _require_domain(argument, _power(-1), "/", variable.kind < Kind.REAL)
            x, slope = other / y, 2 * P.log(P.absolute(y)) - P.log(P.absolute(other))
            result.conditions.append(x > 0)
        elif isinstance(op, P.Reshape | P.Transpose):
            x = op.pull_back(node, y, 0)
        elif isinstance(op, P.Matmul) and varying == [1] and other.shape == (y.shape[0],) * 2:
            x, slope = P.solve(other, y), P.log_abs_det(other) / other.shape[0]
        else:
            raise _not_invertible()
        if op in (P.mul, P.div) and other.value is not None and not np.all(other.value):
            raise _not_invertible()  # a factor of zero
        if P.uniform_value(slope) != 0:
            result.log_volumes.append(P.broadcast(slope, node.shape))
            result.is_similarity &= op in (P.mul, P.div) and not power and slope.size == 1
        result.value, node = P.reshape(x, argument.shape), argument
    return result


def _not_invertible() -> Refusal:
    return Refusal(
        "this map is not a known bijection, so its law has no density here; "
        "give the inverse with `bijection(f, f_inv, logvolume)`"
    )
