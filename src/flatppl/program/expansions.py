"""Scans and factorisations as stages, so that a fit through them needs no compilation.

Each becomes its own value, frozen, plus its Taylor series in the displacements `x - frozen(x)` of its
arguments. Those are zero, so the value is unchanged, and the first and second derivatives are exact.
The third are NOT: this is for the Hessian of a fit, and not for a program that is differentiated again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program import matrices
from flatppl.program.batching import vectorize
from flatppl.program.gradient import gradient
from flatppl.program.linear import Gram, Matmul, matmul, total
from flatppl.program.node import Kind, Node, NotStaged, ancestors, constant, dependents, depends, make, variable
from flatppl.program.ranges import uniform_value
from flatppl.program.real_parts import in_real_parts
from flatppl.program.recurrence import recurrence
from flatppl.program.routines import Routine, Scan, unpack
from flatppl.program.shaping import (
    Concatenate,
    broadcast,
    cast,
    concatenate,
    expand,
    flatten,
    reshape,
    section,
    stack,
    take,
    transpose,
)

_LARGEST_STATE = 8
#: Past this many steps a loop in Python costs more than compiling the scan.
_MOST_LOOPED_STEPS = 4000


def _moved(x: Node) -> Node:
    return x - ew.frozen(x)


def _inverse(a: Node, lower: bool = False) -> Node:
    return matrices.solve(ew.frozen(a), constant(np.eye(a.shape[0])), lower)


def _solve(x: Node, a: Node, b: Node, lower: bool = False) -> Node:
    inverse, change = _inverse(a, lower), _moved(a) * (np.tri(a.shape[0]) if lower else 1.0)
    first = matmul(inverse, _moved(b) - matmul(change, x))
    return x + first - matmul(inverse, matmul(change, first))


def _cholesky(factor: Node, a: Node) -> Node:
    inverse, half = _inverse(factor, lower=True), np.tri(a.shape[0]) - np.eye(a.shape[0]) / 2
    first = half * matmul(matmul(inverse, _moved(a)), transpose(inverse))
    return factor + matmul(factor, first - half * matmul(first, transpose(first)))


def _log_det_change(inverse: Node, a: Node) -> Node:
    relative = matmul(inverse, _moved(a))
    return total(transpose(inverse) * _moved(a)) - total(relative * transpose(relative)) / 2


_SERIES: dict[Callable[..., object], Callable[..., Node]] = {
    matrices.factor_with: _cholesky,
    matrices.solve_with: _solve,
    matrices.solve_lower_with: lambda x, a, b: _solve(x, a, b, lower=True),
    matrices.log_abs_det_with: lambda value, a: value + _log_det_change(_inverse(a), a),
}


def gaussian_change(residuals: Node, covariance: Node) -> Node:
    """The series of a Gaussian log density, summed over the rows of `residuals`, less its value.

    It takes a fifth of the matrix products that the series of a factor and a solve take.
    """
    covariance = (covariance + transpose(covariance)) / 2
    inverse, rows = (
        _inverse(covariance),
        reshape(residuals, (residuals.size // covariance.shape[0], covariance.shape[0])),
    )
    pulls = matmul(ew.frozen(rows), inverse)
    spread = matmul(pulls, _moved(covariance))
    apart = _moved(rows) - spread
    quadratic = total(pulls * (2 * _moved(rows) - spread)) + total(apart * matmul(apart, inverse))
    return -(quadratic + rows.shape[0] * _log_det_change(inverse, covariance)) / 2


def _routine(node: Node, args: Sequence[Node]) -> Node:
    op = node.op
    assert isinstance(op, Routine)
    value = make(op, [ew.frozen(arg) for arg in args], node.shape, node.kind)
    lanes = int(np.prod(op.lanes))
    cells = {variable("cell", x.shape[len(op.lanes) :]): x for x in (value, *args)}
    stacks = {cell: reshape(x, (lanes, *cell.shape)) for cell, x in cells.items()}
    series = _SERIES[op.function]
    return reshape(vectorize([series(*cells)], stacks, lanes)[0], node.shape) if op.lanes else series(value, *args)


def _scan(node: Node, args: Sequence[Node]) -> Node:
    """The path solves `path = step(path shifted by one)`. Its series solves that to the second order."""
    op, (steps, size) = node.op, node.shape
    assert isinstance(op, Scan)
    fed = op.states + op.sequences
    state, items = (
        variable("state", (size,)),
        [variable("item", x.shape, x.kind) for x in op.body.inputs[op.states : fed]],
    )
    parts = [
        cast(part, x.kind) for part, x in zip(unpack(state, [x.shape for x in args[: op.states]]), args, strict=False)
    ]
    after = concatenate([flatten(cast(x, Kind.REAL)) for x in op.body(*parts, *items, *args[fed:])])
    slopes = stack([gradient(take(after, index), [state])[0] for index in range(size)])
    first = expand(concatenate([flatten(cast(x, Kind.REAL)) for x in args[: op.states]]), 0)

    def along(before: Node, each: Node) -> Node:
        return vectorize([each], {state: before, **dict(zip(items, args[op.states : fed], strict=True))}, steps)[0]

    def shifted(path: Node, start: Node) -> Node:
        return concatenate([start, section(path, 0, steps - 1)])

    nowhere = shifted(broadcast(0.0, node.shape), first)
    if not any(depends(x, [state]) for x in (slopes, *_switches(after))):
        path = recurrence(ew.frozen(along(nowhere, after)), ew.frozen(along(nowhere, slopes)))
    elif steps <= _MOST_LOOPED_STEPS:
        path = make(op, [ew.frozen(arg) for arg in args], node.shape, node.kind)
    else:
        raise NotStaged("a long scan that is not linear in its state")
    before = shifted(path, first)
    coupling, push = ew.frozen(along(before, slopes)), _moved(along(before, after))
    change = shifted(recurrence(push, coupling), broadcast(0.0, first.shape))
    # What the coupling misses of the step from `before + change`, by the trapezoid rule.
    bend = (_moved(along(before, slopes)) + _moved(along(before + change, slopes))) / 2
    return path + recurrence(push + total(bend * expand(change, 1), -1), coupling)


def _switches(step: Node) -> list[Node]:
    """What a step reads without a derivative. If the state is among that, a constant slope does not make it linear."""
    return [x for x in ancestors([step]) if x.kind < Kind.REAL or getattr(x.op, "partials", True) is None]


def as_stages(output: Node, parameters: Node) -> Node:
    """`output` with the same value, gradient and Hessian, in which the stages reach further."""
    (output,) = in_real_parts([output], parameters)
    new: dict[Node, Node] = {}
    active = {parameters}
    for node in dependents([output], [parameters])[1:]:
        op, args = node.op, [new.get(arg, arg) for arg in node.args]
        if op is not ew.frozen and node.kind == Kind.REAL and not active.isdisjoint(node.args):
            active.add(node)
        if node in active and isinstance(op, Routine) and op.function in _SERIES:
            new[node] = _routine(node, args)
        elif node in active and isinstance(op, Scan) and node.shape[1] <= _LARGEST_STATE:
            new[node] = _scan(node, args)
        elif tuple(args) != node.args:
            new[node] = op.rebuild(node, args)
    return new.get(output, output)


def at_the_centre(outputs: Sequence[Node]) -> list[Node]:
    """Derivatives of a series without the work on its displacements, which are zero from here on."""
    nodes = ancestors(outputs)
    if not any(map(_is_displacement, nodes)):
        return list(outputs)
    new: dict[Node, Node] = {}
    zeros: set[Node] = set()
    for node in nodes:
        op, args = node.op, tuple(new.get(arg, arg) for arg in node.args)
        is_product = op is ew.mul or isinstance(op, Matmul | Gram)
        if op is ew.where or op is ew.add or op is ew.sub or isinstance(op, Concatenate):
            vanishes = zeros.intersection(node.args) and all(
                x in zeros or uniform_value(x) == 0 for x in node.args[op is ew.where :]
            )
        else:
            first_only = op.linear or op in (ew.neg, ew.div, ew.square)
            vanishes = zeros.intersection(node.args if is_product else node.args[:1] if first_only else ())
        rebuilt = node if vanishes or args == node.args else op.rebuild(node, args)
        if vanishes or _is_displacement(rebuilt):
            zeros.add(node)
        new[node] = broadcast(cast(0, node.kind), node.shape) if node in zeros else rebuilt
    return [new[node] for node in outputs]


def _is_displacement(node: Node) -> bool:
    return node.op is ew.sub and node.args[1].op is ew.frozen and node.args[1].args[0] is node.args[0]
