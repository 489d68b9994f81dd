"""Keeps the branch of a `where` that is not chosen out of every derivative.

An infinite slope in the unused branch would otherwise meet a zero adjoint and make NaN. Each node
gets the condition under which its value is used, and adjoints are masked where they leave that region.
"""

from __future__ import annotations

from collections.abc import Sequence

from flatppl.program import elementwise as ew
from flatppl.program.linear import broadcast_axes
from flatppl.program.node import Kind, Node, ancestors
from flatppl.program.reductions import any_of
from flatppl.program.shaping import broadcast, common_shape, reshape, unbroadcast

#: These hand a zero adjoint on as an exact zero.
_HARMLESS = (ew.add, ew.sub, ew.neg, ew.where)


def _passes(node: Node) -> bool:
    return isinstance(node.op, ew.Elementwise) and node.op.partials is not None and node.kind >= Kind.REAL


def _fitted(live: Node | None, node: Node) -> Node | None:
    """`live` for a node that may be broadcast against it: used if any copy is."""
    if live is None or (shape := common_shape(live.shape, node.shape)) == node.shape:
        return live
    return unbroadcast(reshape(any_of(broadcast(live, shape), broadcast_axes(shape, node.shape)), node.shape))


class Branches:
    """For each node that is not always used, `live` holds the condition under which it is."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        nodes = ancestors(outputs)
        live: dict[Node, Node | None] = dict.fromkeys(outputs)
        for node in reversed(nodes if any(node.op is ew.where for node in nodes) else []):
            if node not in live or node.kind < Kind.REAL or node.op is ew.frozen:
                continue  # no derivative flows through it
            own = live[node]
            conditions = [own] * len(node.args)
            if node.op is ew.where:
                conditions[1:] = [c if own is None else own & c for c in (node.args[0], ~node.args[0])]
            for arg, condition in zip(node.args, conditions, strict=True):
                used = _fitted(condition, arg) if _passes(arg) else None
                before = live.get(arg, used)
                live[arg] = None if before is None or used is None or ~before is used else before | used
        self.live = {node: condition for node, condition in live.items() if condition is not None}
        #: The nodes whose adjoint may be anything outside their region, since a mask is still to come.
        self._masking: set[Node] = set()
        for node in filter(self.live.__contains__, nodes):
            ahead = (arg.value is not None or self._masks(arg, self.live[node]) for arg in node.args)
            if node.op not in _HARMLESS or (node.op is not ew.where and all(ahead)):
                self._masking.add(node)

    def _masks(self, node: Node, region: Node) -> bool:
        return node in self._masking and self.live[node] is region

    def mask(self, node: Node, arg: Node) -> Node | None:
        """The condition outside which the adjoint that `node` hands to `arg` must be set to zero."""
        own = self.live.get(node)
        if own is None or node.op in _HARMLESS or arg.kind < Kind.REAL:
            return None
        return None if self._masks(arg, own) else own


def with_gates(outputs: Sequence[Node]) -> list[Node]:
    """The program with the masks as `gate` nodes, so that JAX's differentiation honours them."""
    branches = Branches(outputs)
    if not branches.live:
        return list(outputs)
    new: dict[Node, Node] = {}
    for node in ancestors(outputs):
        masks = [branches.mask(node, arg) for arg in node.args]
        args = tuple(
            new[x] if mask is None else ew.gate(mask, new[x]) for x, mask in zip(node.args, masks, strict=True)
        )
        new[node] = node if args == node.args else node.op.rebuild(node, args)
    return [new[node] for node in outputs]
