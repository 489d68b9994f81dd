"""Running a program over a new leading axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flatppl.program.node import Node, dependents
from flatppl.program.shaping import broadcast


def vectorize(outputs: Sequence[Node], lanes: Mapping[Node, Node], size: int) -> list[Node]:
    """`outputs` for each of `size` lanes. `lanes` maps a node to the stack of its values."""
    new = dict(lanes)
    for node in dependents(outputs, lanes):
        if node not in new:
            args = [new.get(arg, arg) for arg in node.args]
            new[node] = node.op.batch(node, args, [arg in new for arg in node.args], size)
    return [new[node] if node in new else broadcast(node, (size, *node.shape)) for node in outputs]
