"""Adaptive Gauss-Kronrod 7/15 quadrature in log space.

A primitive searches for the nodes, on inputs that are held constant. The integral is then an ordinary
expression over those nodes, so it has derivatives of every order, also through its bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from jax import lax

from flatppl import program as P
from flatppl.program import moving_jumps
from flatppl.program.breaks import segment_edges, solved_breaks
from flatppl.program.node import Kind, Node


def _mirrored(outer: Sequence[float], inner: Sequence[float], sign: float = 1.0) -> np.ndarray:
    half = np.array([*outer, *inner])
    return np.concatenate([sign * half[:-1], half[::-1]])


# The nodes and weights on [0, 1].
_NODES = 0.5 + 0.5 * _mirrored(
    [0.9914553711208126, 0.9491079123427585, 0.8648644233597691, 0.7415311855993945],
    [0.5860872354676911, 0.4058451513773972, 0.20778495500789848, 0.0],
    -1.0,
)
_KRONROD = 0.5 * _mirrored(
    [0.022935322010529224, 0.06309209262997856, 0.10479001032225019, 0.14065325971552592],
    [0.1690047266392679, 0.19035057806478542, 0.20443294007529889, 0.20948214108472782],
)
_GAUSS = 0.5 * _mirrored(
    [0.0, 0.1294849661688697, 0.0, 0.27970539148927664], [0.0, 0.3818300505051189, 0.0, 0.4179591836734694]
)
#: A panel is also probed at its two ends, where its nodes would miss the flank of a narrow peak next door.
_PROBED = np.array([0.0, *_NODES, 1.0])
#: The error of a panel that has none. Only an empty slot has less.
_NO_ERROR = -1e30
#: A node this far below the peak, in the logarithm, is dropped before it can overflow a derivative.
_NEGLIGIBLE = 200.0
#: From this distance on, an infinite tail may be NaN by overflow, provided the integrand has died out before.
_FAR = 30.0
#: The columns of a slot. The log values at its nodes follow.
_SEGMENT, _LEFT, _RIGHT, _VALUE, _ERROR, _LOGS = range(6)
_EMPTY_SLOT = np.array([0.0, 0.0, 1.0, *[-np.inf] * (2 + _NODES.size)])
#: How many panels one step may split.
_SPLITS = 4
#: The points in each segment between which jumps are looked for.
_GRID = 256
type ByCell = Callable[[Node], Node]


def _log_total(xp: Any, logs: Any) -> Any:
    shift = xp.clip(logs.max(-1), _NO_ERROR, -_NO_ERROR)
    return xp.log(xp.exp(logs - shift[..., None]).sum(-1)) + shift


@dataclass(frozen=True)
class NodeSearch(P.Nested):
    """Arguments: which segments are not empty, then what the body captured. Leading axes are separate integrals.

    The body gives, for a segment and a place in [0, 1], the log integrand and whether that is far out in a tail.
    The result has three rows: the segment, place and weight of each node. On failure the weights are NaN.
    """

    body: P.Body
    rtol: float
    atol: float
    slots: int

    @staticmethod
    def splits_at_once(slots: int) -> int:
        return min(_SPLITS, slots // 2)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        inputs = zip(self.body.inputs, (True, True, *mapped[1:]), strict=True)
        lanes = {x: P.variable("lanes", (size, *x.shape), x.kind) for x, has in inputs if has}
        outputs = P.vectorize(self.body.outputs, lanes, size)
        op = replace(self, body=P.Body(tuple(lanes.get(x, x) for x in self.body.inputs), tuple(outputs)))
        return P.make(op, [*P.batched(args[:1], mapped[:1], size), *args[1:]], (size, *node.shape), node.kind)

    def loop(self, xp: Any, body: Callable[..., Sequence[Any]], *args: Any) -> Any:
        def step(carried: tuple[Any, Any]) -> tuple[Any, Any]:
            panels = self._split(xp, lambda segment, place: body(segment, place, *args[1:]), *carried)
            if (room := self.slots - panels.shape[-2]) > 0:
                empty = np.broadcast_to(_EMPTY_SLOT, (*panels.shape[:-2], min(room, _SPLITS), _EMPTY_SLOT.size))
                panels = np.concatenate([panels, empty], -2)
            return self._ranked(xp, panels)

        carried = self._ranked(xp, self._first_panels(xp, args[0]))
        if xp is np:
            while carried[1].any():
                carried = step(carried)
        else:
            carried = lax.while_loop(lambda carried: carried[1].any(), step, carried)
        return self._nodes(xp, carried[0])

    def _first_panels(self, xp: Any, occupied: Any) -> Any:
        """Equal parts of each segment, whose infinite error has them split and evaluated first."""
        count = occupied.shape[-1]
        parts = max(1, min(4 // count, self.slots // (4 * count)))
        # NumPy adds slots as it needs them; JAX needs one shape throughout.
        slots = min(self.slots, max(count * parts, _SPLITS) + _SPLITS) if xp is np else self.slots
        segment, part = np.divmod(np.arange(slots), parts)
        table = np.tile(_EMPTY_SLOT, (slots, 1))
        table[:, :_VALUE] = np.stack([np.minimum(segment, count - 1), part / parts, (part + 1) / parts], 1)
        pending = (occupied[..., np.minimum(segment, count - 1)] > 0) & (segment < count)
        is_error = np.arange(table.shape[1]) == _ERROR
        return xp.where(pending[..., None] & is_error, np.inf, xp.asarray(table, occupied.dtype))

    def _tolerance(self, xp: Any, panels: Any) -> tuple[Any, Any]:
        """The log of the error allowed, and whether it is met. No error counts that the result could not show."""
        total = _log_total(xp, panels[..., _VALUE])
        rounding = 16 * xp.finfo(panels.dtype).eps * (1 + xp.minimum(abs(total), 1e30))
        allowed = total + xp.log(xp.clip(rounding, self.rtol, max(self.rtol, 0.1)))
        allowed = xp.maximum(allowed, math.log(self.atol)) if self.atol else allowed
        return allowed, (_log_total(xp, panels[..., _ERROR]) <= allowed) & (total > -np.inf)

    def _ranked(self, xp: Any, panels: Any) -> tuple[Any, Any]:
        """The panels from the worst to the empty slots, and which of the first ones to split."""
        panels = xp.take_along_axis(panels, xp.argsort(-panels[..., _ERROR], axis=-1)[..., None], -2)
        allowed, converged = self._tolerance(xp, panels)
        count = self.splits_at_once(self.slots)
        worst, used = panels[..., :count, :], panels[..., _ERROR] > -np.inf
        share = allowed - xp.log(used.sum(-1).astype(panels.dtype))
        needed = (worst[..., _ERROR] > share[..., None]) & ~converged[..., None]
        wide = worst[..., _RIGHT] - worst[..., _LEFT] > 256 * xp.finfo(panels.dtype).eps * worst[..., _RIGHT]
        return panels, needed & wide & wide[..., :1] & ~used[..., : -count - 1 : -1]

    def _split(self, xp: Any, integrand: Callable[..., Sequence[Any]], panels: Any, chosen: Any) -> Any:
        count = chosen.shape[-1]
        segment, left, right = (panels[..., :count, column] for column in (_SEGMENT, _LEFT, _RIGHT))
        middle = 0.5 * (left + right)
        # The second halves go to the last slots, which are empty, in reverse order.
        pairs = ((segment, segment), (left, middle), (middle, right), (chosen, chosen))
        segment, left, right, chosen = (xp.concatenate([a, b[..., ::-1]], -1)[..., None] for a, b in pairs)
        halves = _evaluated(xp, integrand, segment, left, right)
        first = xp.where(chosen[..., :count, :], halves[..., :count, :], panels[..., :count, :])
        last = xp.where(chosen[..., count:, :], halves[..., count:, :], panels[..., -count:, :])
        return xp.concatenate([first, panels[..., count:-count, :], last], -2)

    def _nodes(self, xp: Any, panels: Any) -> Any:
        vanishes = (panels[..., _ERROR] <= _NO_ERROR).all(-1) & (panels[..., _VALUE] == -np.inf).all(-1)
        converged = self._tolerance(xp, panels)[1] | vanishes
        segment, left, right = (panels[..., column, None] for column in (_SEGMENT, _LEFT, _RIGHT))
        width, logs = right - left, panels[..., _LOGS:]
        columns = (xp.broadcast_to(segment, logs.shape), left + width * _like(xp, _NODES, logs))
        logs, segment, place, weight = (
            x.reshape((*logs.shape[:-2], -1)) for x in (logs, *columns, width * _like(xp, _KRONROD, logs))
        )
        best = logs.argmax(-1)[..., None]
        kept = logs > xp.take_along_axis(logs, best, -1) - _NEGLIGIBLE
        rows = [xp.where(kept, row, xp.take_along_axis(row, best, -1)) for row in (segment, place)]
        nodes = xp.stack([*rows, xp.where(converged[..., None], xp.where(kept, weight, 0.0), np.nan)], -2)
        idle = nodes[..., :1] * _like(xp, np.array([[1], [1], [0]]), nodes)
        missing = self.slots * _NODES.size - nodes.shape[-1]
        return xp.concatenate([nodes, xp.broadcast_to(idle, (*idle.shape[:-1], missing))], -1)


def _like(xp: Any, table: np.ndarray, array: Any) -> Any:
    return xp.asarray(table, array.dtype)


def _evaluated(xp: Any, integrand: Callable[..., Sequence[Any]], segment: Any, left: Any, right: Any) -> Any:
    """The slots of these panels."""
    width = right - left
    places = left + width * _like(xp, _PROBED, left)
    at_end = (places <= 0) | (places >= 1)
    places = xp.where(at_end, xp.clip(places, 1e-6 * width, 1 - 1e-6 * width), places)
    flat = (*places.shape[:-2], -1)
    results = integrand(xp.broadcast_to(segment, places.shape).reshape(flat), places.reshape(flat))
    probed, far = (xp.reshape(result, places.shape) for result in results)
    lost = xp.isnan(probed) & far
    probed = xp.where(lost | (at_end & ~xp.isfinite(probed)), -np.inf, probed)
    logs = probed[..., 1:-1]
    peak = xp.maximum(logs.max(-1, keepdims=True), _NO_ERROR)
    values, scale = xp.exp(logs - peak), peak + xp.log(width)
    value = xp.log((values * _like(xp, _KRONROD, left)).sum(-1, keepdims=True)) + scale
    error = xp.log(abs((values * _like(xp, _KRONROD - _GAUSS, left)).sum(-1, keepdims=True))) + scale
    ends, beside = probed[..., :: _PROBED.size - 1], logs[..., :: _NODES.size - 1]
    flank = xp.where((ends > beside + 1) & (ends < np.inf), ends, -np.inf) + xp.log(width * float(_NODES[0]))
    lost = lost & ~at_end
    cut = xp.where(lost[..., 1:] != lost[..., :-1], xp.maximum(probed[..., 1:], probed[..., :-1]), -np.inf)
    # Among panels without any error the widest comes first, so that a search that finds nothing spreads evenly.
    error = xp.concatenate([error, flank, cut, _NO_ERROR * (2 - width)], -1).max(-1, keepdims=True)
    return xp.concatenate([segment, left, right, value, error, logs], -1)


def _placed(edges: Node, segment: Node, place: Node) -> tuple[Node, Node, Node]:
    """The point at a place in a segment, the slope of that map, and whether the point is far out in a tail.

    The map is flat at both ends, which tames a singularity there.
    """
    index = P.cast(segment, Kind.INT)
    low, high = P.take_along(edges, index), P.take_along(edges, index + 1)
    other = 1 - place
    done, left = P.square(place) * (1 + 2 * other), P.square(other) * (1 + 2 * place)
    falls, rises = P.isinf(low), P.isinf(high)
    low, high = P.where(falls, high, low), P.where(rises, low, high)
    unit, beyond = P.frozen(1 + P.absolute(low)), P.where(rises, left, done)
    distance, infinite = unit * (P.where(rises, done, left) / beyond), falls | rises
    within = P.where(place < 0.5, low + (high - low) * done, high - (high - low) * left)
    point = P.where(infinite, low + P.where(rises, distance, -distance), within)
    slope = P.where(infinite, unit / P.square(beyond), high - low) * (6 * place * other)
    return point, slope, infinite & (distance > _FAR)


def _edges(log_integrand: Node, x: Node, low: Node, high: Node, slots: int, by_cell: ByCell) -> tuple[Node, Node]:
    """The edges of the segments, and a zero whose derivatives are NaN if a jump moves without an edge."""
    breaks, solved = solved_breaks(log_integrand, x, (low, high), max(0, slots // 4 - 1))
    edges, nodes = segment_edges(x, low, high, breaks), P.dependents([log_integrand], [x])
    # The jumps at the nodes of an inner integral are that integral's.
    inner = P.dependents([log_integrand], [node for node in nodes if isinstance(node.op, NodeSearch)])
    gaps = moving_jumps.gaps([node for node in nodes if node not in solved], x, set(inner))
    if not gaps:
        return edges, P.constant(0.0)
    segment, step = np.divmod(np.arange((edges.shape[-1] - 1) * _GRID), _GRID)
    places = np.clip(step / (_GRID - 1), 1e-3, 1 - 1e-3)
    grid = _placed(edges, *(P.broadcast(row, (*x.shape, row.size)) for row in (segment, places)))[0]
    # Empty segments lie at the lower end, where the integrand may have no value.
    inside = grid > P.expand(P.take(edges, 0, -1))
    grid = P.frozen(P.where(inside, grid, P.expand(P.smallest(P.where(inside, grid, P.INF), -1))))
    gap = P.concatenate([by_cell(gap) for gap in gaps], -1)
    jumps, lost = moving_jumps.located(log_integrand, x, gap, grid, P.frozen(edges), max(1, slots // 8))
    return segment_edges(x, low, high, [jumps, *breaks]), lost


def log_integral(
    log_integrand: Node,
    x: Node,
    low: Node,
    high: Node,
    rtol: float,
    atol: float,
    slots: int,
    by_cell: ByCell = P.flatten,
) -> Node:
    """The log integral over `x` from `low` to `high`, with at most `slots` panels. NaN if they do not suffice.

    For an array `x`, each element of `log_integrand` reads only its own element, and is one integral. `by_cell`
    then sorts the elements of a subexpression by the element of `x` that they read, along a new last axis.
    """
    edges, lost = _edges(log_integrand, x, low, high, slots, by_cell)

    def at(edges: Node, segment: Node, place: Node) -> tuple[Node, Node]:
        points, slopes, far = _placed(edges, segment, place)
        (logs,) = P.vectorize([log_integrand], {x: P.move_axis(points, -1, 0)}, points.shape[-1])
        return P.move_axis(logs, 0, -1) + P.log(slopes), far

    trial = [P.variable("a node", (*x.shape, 2 * NodeSearch.splits_at_once(slots) * _PROBED.size)) for _ in range(2)]
    body, captured = P.close(trial, at(edges, *trial))
    count = edges.shape[-1] - 1
    # A bound that is NaN leaves its segment occupied, so that the NaN reaches the result.
    occupied = P.cast(~(P.section(edges, 1, count + 1, -1) <= P.section(edges, 0, count, -1)), Kind.REAL)
    search = NodeSearch(body, rtol, atol, slots)
    nodes = P.make(
        search, [P.frozen(arg) for arg in (occupied, *captured)], (*x.shape, 3, slots * _NODES.size), Kind.REAL
    )
    segment, place, weight = (P.take(P.frozen(nodes), row, -2) for row in range(3))
    total = P.logsumexp(at(edges, segment, place)[0], -1, weight)
    return P.where(P.equal(P.total(weight, -1), 0), -math.inf, total) + lost
