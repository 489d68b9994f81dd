"""What the data say about where each parameter might lie, read off the form of the density.

From a parameter we follow its uses, keeping track of the constants that it is multiplied by, until it
is compared with data or enters a function. Its unit is the one that makes those of like size.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flatfit.objective.base import Array, Hint
from flatppl import program as P
from flatppl.measures.base import Term
from flatppl.measures.continuous import Normal
from flatppl.measures.discrete import Poisson
from flatppl.program import Kind, Node

_MOST_STEPS, _MOST_VALUES = 60, 4096
_QUANTILES = np.linspace(0, 1, 17)
_WITH_MEAN = (Normal, Poisson)


def _sample(node: Node) -> Array:
    values = P.unbroadcast(node).value
    values = np.asarray(values.flat[:: max(1, values.size // _MOST_VALUES)], float)
    return values[np.isfinite(values)]


def _size(node: Node) -> float:
    """A typical size of a constant, or of the data in a residual; else 1."""
    if node.op in (P.sub, P.add) and (data := [arg for arg in node.args if arg.value is not None]):
        return float(_sample(data[0]).std()) if _sample(data[0]).size > 1 and _sample(data[0]).std() else 1.0
    if node.value is None or node.kind == Kind.COMPLEX or not _sample(node).any():
        return 1.0
    return float(np.sqrt(np.mean(np.square(_sample(node)))))


def _is_linear(start: Node, users: dict[Node, list[Node]], means: set[Node]) -> bool:
    pending, seen = [start], {start}
    while pending and len(seen) < _MOST_STEPS:
        node = pending.pop()
        for user in () if node in means else users.get(node, []):
            is_factor = user.op is P.mul or isinstance(user.op, P.Matmul) or (user.op is P.div and user.args[0] is node)
            if not (is_factor or user.op.linear or user.op in (P.add, P.sub, P.neg, P.where)):
                return False
            pending += [] if user in seen else [user]
            seen.add(user)
    return not pending and not seen.isdisjoint(means)


def _between(data: Array) -> Array:
    values = np.unique(data)
    return (values[1:] + values[:-1]) / 2


def _column(node: Node) -> Array | None:
    """The column of data that a factor is, up to a shift."""
    known = [arg for arg in node.args if arg.value is not None]
    if node.op is P.mul and len(known) == 1 and (scale := np.unique(_sample(known[0]))).size == 1:
        inner = _column(node.args[node.args[0] is known[0]])
        return None if inner is None else inner * scale
    data = known[0] if node.op in (P.add, P.sub) and known else node
    return column if data.value is not None and np.unique(column := _sample(data)).size > 1 else None


def _swings(times: Array) -> Array:
    """Angular frequencies in steps that resolve each peak, up to about the limit that the sampling sets."""
    return np.asarray(np.arange(1, min(4 * np.unique(times).size, _MOST_VALUES) + 1) * 0.25 / times.std())


def _follow(start: Node, users: dict[Node, list[Node]], means: set[Node]) -> Hint:
    places: list[float] = []
    sizes: list[float] = []
    grid: list[float] = []
    turn, is_linear = 0.0, _is_linear(start, users, means)
    # Each is about factor * parameter ** exponent. The last is the column of data in that factor, over its size.
    pending: list[tuple[Node, float, float, Array | None]] = [(start, 1.0, 1.0, None)]
    seen, past_mean = {start}, {start} & means

    def solved(value: Array, factor: float, exponent: float) -> list[float]:
        return list(np.sign(value / factor) * np.abs(value / factor) ** (1 / exponent))

    while pending and len(seen) < _MOST_STEPS:
        node, factor, exponent, column = pending.pop(0)
        for user in users.get(node, []):
            op, other = user.op, user.args[-1] if user.args[0] is node else user.args[0]
            onward: tuple[float, float] | None = (factor, exponent)
            if op in (P.add, P.sub, P.deviance, P.less, P.less_equal):
                if other.value is not None and (data := _sample(other)).any():
                    places += solved(np.quantile(data, _QUANTILES) * (-1 if op is P.add else 1), factor, exponent)
                    sizes += solved(np.array([data.std() or abs(data[0])]), abs(factor), exponent)
                    if not (grid or is_linear or node in past_mean or column is not None):
                        grid = solved(_between(data) * (-1 if op is P.add else 1), factor, exponent)
            elif op is P.mul or isinstance(op, P.Matmul):
                onward = factor * _size(other), exponent
            elif op is P.div:
                onward = (
                    (factor / _size(other), exponent) if user.args[0] is node else (_size(other) / factor, -exponent)
                )
            elif op is P.neg:
                onward = -factor, exponent
            elif op in (P.square, P.sqrt):
                sizes += solved(np.ones(1), abs(factor), exponent)
                power = 2.0 if op is P.square else 0.5
                onward = abs(factor) ** power, exponent * power
            elif not op.linear:
                sizes += solved(np.ones(1), abs(factor), exponent)
                onward = None
                if op in (P.sin, P.cos) and column is not None:
                    grid = solved(_swings(column), abs(factor), exponent)
                elif op in (P.sin, P.cos) and exponent == 1:
                    turn = 2 * np.pi / abs(factor)
            if onward and user not in seen and user.kind == Kind.REAL and 1e-100 < abs(onward[0]) < 1e100:
                seen.add(user)
                past_mean |= {user} if node in past_mean or user in means else set()
                times = _column(other) if op is P.mul or (op is P.div and user.args[1] is node) else None
                pending.append((user, *onward, column if times is None else times / _size(other)))
    kept = [tuple(dict.fromkeys(float(x) for x in found if 0 < abs(x) < np.inf)) for found in (places, sizes, grid)]
    return Hint(kept[0], kept[1], kept[2], turn, is_linear)


def _joined(a: Hint, b: Hint) -> Hint:
    return Hint(a.places + b.places, a.sizes + b.sizes, a.grid or b.grid, a.turn or b.turn, a.is_linear and b.is_linear)


def hints_of(terms: Sequence[Term], theta: Node) -> list[Hint]:
    users: dict[Node, list[Node]] = {}
    for node in P.dependents([term.log_density for term in terms], [theta]):
        for arg in node.args:
            users.setdefault(arg, []).append(node)
    means = {P.unbroadcast(term.parameters[0]) for term in terms if term.family in _WITH_MEAN}
    hints: dict[int, Hint] = {}
    with np.errstate(all="ignore"):
        for start in users.get(theta, []):
            source = P.gathered(start)
            hint = _follow(start if source else theta, users, means)
            for index in np.unique(source[1].value) if source else range(theta.size):
                hints[index] = _joined(hints[index], hint) if index in hints else hint
    return [hints.get(index, Hint((), ())) for index in range(theta.size)]
