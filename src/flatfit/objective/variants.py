"""Programs that stand in for a log density while a maximum is being found."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flatfit.objective.base import Array
from flatppl import program as P
from flatppl.executors.numpy_executor import HostProgram
from flatppl.executors.rows import passes_of
from flatppl.program import Kind, Node
from flatppl.program.gradient import Adjoints, active_nodes

_ROWS_PER_PARAMETER, _FEWEST_ROWS, _LEAST_THINNING = 200, 8000, 8


def thinned(total: Node, theta: Node) -> Node | None:
    """`total` with each long sum over data estimated from a fixed sample of its rows."""
    kept = max(_FEWEST_ROWS, _ROWS_PER_PARAMETER * theta.size)
    estimates: dict[Node, Node] = {}
    for rows in passes_of([total]):
        if rows.length >= _LEAST_THINNING * kept and all(column.value is not None for column, _ in rows.columns):
            # One row from each of equal stretches: right for sorted data, and not fooled by periodic data.
            sample = ((np.arange(kept) + np.random.default_rng(0).random(kept)) * (rows.length / kept)).astype(int)
            columns = [P.take(column, sample, axis) for column, axis in rows.columns]
            sums = rows.body(kept)(*columns, *P.substitute(rows.shared, estimates))
            estimates.update(
                {node: estimate * (rows.length / kept) for node, estimate in zip(rows.sums, sums, strict=True)}
            )
    return P.substitute([total], estimates)[0] if estimates else None


def _clauses(condition: Node, holds: bool = True) -> Iterator[Node]:
    """Expressions that must all be positive, or zero, for a condition to be `holds`."""
    op = condition.op
    if op is P.logical_not:
        yield from _clauses(condition.args[0], not holds)
    elif op is (P.logical_and if holds else P.logical_or):
        for arg in condition.args:
            yield from _clauses(arg, holds)
    elif (
        op.moves
        or (len(condition.args) == 1 and isinstance(op, P.Elementwise) and condition.args[0].kind == Kind.BOOL)
        or (isinstance(op, P.LastAxis) and op.name == "any" and not holds)
    ):
        yield from _clauses(condition.args[0], holds)
    elif op in (P.less, P.less_equal) and condition.args[0].kind == Kind.REAL:
        a, b = condition.args
        yield b - a if holds else a - b


def _walls(nodes: list[Node], varying: set[Node]) -> list[Node]:
    """The distances to where a density becomes zero or invalid."""
    walls = []
    for node in nodes:
        if node.op is P.where and node.args[0] in varying:
            for index, holds in ((2, True), (1, False)):
                if node.args[index].value is not None and not np.isfinite(node.args[index].value).any():
                    walls += [gap for gap in _clauses(node.args[0], holds) if P.depends(gap, varying)]
    return list(dict.fromkeys(walls))


def _as_absolute(node: Node) -> tuple[Node, Node, P.Operand] | None:
    """A node with a kink as `smooth + factor * abs(argument)`: the argument, the smooth part and the factor."""
    if node.op is P.absolute:
        return node.args[0], P.constant(0.0), 1.0
    if node.op in (P.maximum, P.minimum):
        a, b = node.args
        return a - b, (a + b) / 2, 0.5 if node.op is P.maximum else -0.5
    if node.op is P.where and node.args[0].op in (P.less, P.less_equal) and node.args[0].args[0].kind == Kind.REAL:
        # Two branches that meet where the condition changes differ by a multiple of the distance from there.
        gap, (a, b) = node.args[0].args[1] - node.args[0].args[0], node.args[1:]
        return gap, (a + b) / 2, (a - b) / (2 * P.where(P.equal(gap, 0), 1.0, gap))
    return None


def has_kinks(total: Node, theta: Node) -> bool:
    varying = set(P.dependents([total], [theta]))

    def is_join(condition: Node, *branches: Node) -> bool:
        """Of two formulas, or of two factors such as signs. A check of validity has one of each, or NaN."""
        are_factors = all(branch.value is not None and np.isfinite(branch.value).all() for branch in branches)
        return condition in varying and (are_factors or varying.issuperset(branches))

    return any(
        node.op in (P.absolute, P.maximum, P.minimum) or (node.op is P.where and is_join(*node.args))
        for node in varying
    )


def smoothed(total: Node, theta: Node, x: Array, softness: Node, rounds: bool) -> Node | None:
    """`total` with a logarithmic barrier before its walls and, if `rounds`, its kinks rounded. None for neither."""
    nodes = P.dependents([total], [theta])
    varying = set(nodes)
    try:
        active, adjoints = (active_nodes([total], [theta]), Adjoints(total, [theta])) if rounds else ({}, None)
    except P.NotStaged:
        active, adjoints = {}, None
    kinks = {
        node: parts for node in active if node.args and (parts := _as_absolute(node)) and P.depends(parts[0], [theta])
    }
    walls = _walls(nodes, varying)
    if not kinks and not walls:
        return None
    # How steeply each kink bends the log density: rounding it over `softness` by that gives units to its width.
    bends = [P.absolute(adjoints.gradient(node) * parts[2]) for node, parts in kinks.items() if adjoints is not None]
    here = HostProgram([theta], [*bends, *walls], "numpy")(x)
    slopes = dict(zip(kinks, here, strict=False))
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = node.op.rebuild(node, [new.get(arg, arg) for arg in node.args]) if node.args else node
        if node in kinks and (parts := _as_absolute(new[node])) is not None:
            gap, smooth, factor = parts
            bent = np.isfinite(slopes[node]) & (slopes[node] > 0)
            rounded = smooth + factor * P.sqrt(P.square(gap) + P.square(softness / np.where(bent, slopes[node], 1.0)))
            new[node] = P.where(P.constant(bent) & P.isfinite(rounded), rounded, new[node])
    result = new[total]
    for gap, now in zip(walls, here[len(kinks) :], strict=True):
        ahead = np.isfinite(now) & (now >= 0)
        # Bounded above, so that distant walls do not push a parameter away to infinity.
        reach = np.max(now, where=ahead, initial=0.0) or 1.0
        result = result - softness * P.total(P.where(ahead, P.log1p(reach / P.where(gap > 0, gap, 0.0)), 0.0))
    return result
