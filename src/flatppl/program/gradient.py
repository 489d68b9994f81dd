"""Reverse-mode differentiation, from a program to a program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from flatppl.program import elementwise as ew
from flatppl.program.branches import Branches
from flatppl.program.factors import Factors
from flatppl.program.linear import scatter_add
from flatppl.program.node import Kind, Node, NotStaged, dependents
from flatppl.program.shaping import Take, broadcast, concatenate, flatten


def active_nodes(outputs: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, None]:
    """The nodes through which a change of `inputs` can reach `outputs`, arguments first."""
    varying: dict[Node, None] = {}
    sources = set(inputs)
    for node in dependents(outputs, inputs):
        blocks = node.kind < Kind.REAL or (isinstance(node.op, ew.Elementwise) and node.op.partials is None)
        if node in sources or (not blocks and any(arg in varying for arg in node.args)):
            varying[node] = None
    needed = set(outputs)
    for node in reversed(varying):
        if node in needed and node not in sources:
            needed.update(node.args)
    active = {node: None for node in varying if node in needed}
    if any(node.kind == Kind.COMPLEX for node in active):
        raise NotStaged("complex arithmetic")
    return active


def partials_of(node: Node, active: dict[Node, None]) -> dict[int, Factors]:
    """The derivatives of an elementwise node by its active arguments."""
    assert isinstance(node.op, ew.Elementwise) and node.op.partials is not None
    found = {}
    for index, slope in enumerate(node.op.partials(*node.args, node)):
        if slope is not None and node.args[index] in active:
            if slope is NotImplemented:
                raise NotStaged(node.op.name)
            found[index] = Factors.of(slope)
    return found


class Adjoints:
    """The derivative of the sum of all elements of `output` by each active node."""

    def __init__(self, output: Node, inputs: Sequence[Node]) -> None:
        self.active = active_nodes([output], inputs)
        self.branches = Branches([output])
        self.of: dict[Node, Factors] = {}
        self._pending: dict[Node, list[Factors]] = {output: [Factors()]}
        #: What was taken from a vector goes back to it in one scatter.
        self._taken: dict[Node, list[tuple[Node, Node]]] = {}
        #: The parts that share a mask are added up first.
        self._unmasked: dict[Node, dict[Node, Factors]] = {}
        sources = set(inputs)
        for node in reversed(self.active):
            parts = self._pending.pop(node, [])
            parts += [part.only_where(mask) for mask, part in self._unmasked.pop(node, {}).items()]
            if taken := self._taken.pop(node, None):
                values, index = (concatenate([flatten(x) for x in column]) for column in zip(*taken, strict=True))
                parts.append(Factors([scatter_add(values, index, node.size)]))
            if parts:
                self.of[node] = reduce(Factors.__add__, parts)
                if node not in sources:
                    self._hand_on(node, self.of[node])

    def _hand_on(self, node: Node, adjoint: Factors) -> None:
        if node.op is ew.where:
            chosen = {1: node.args[0], 2: ~node.args[0]}
            handed = {i: adjoint.only_where(chosen[i]) for i in chosen if node.args[i] in self.active}
        elif isinstance(node.op, ew.Elementwise):
            handed = {index: adjoint * slope for index, slope in partials_of(node, self.active).items()}
        elif node.op == Take(0) and node.args[0].ndim == 1:
            self._taken.setdefault(node.args[0], []).append((broadcast(adjoint.node, node.shape), node.args[1]))
            return
        else:
            scalar, rest = adjoint.split(lambda factor: not factor.shape)
            for index, arg in enumerate(node.args):
                if arg in self.active:
                    pulled = node.op.pull_back(node, broadcast(rest.node, node.shape), index)
                    self._pending.setdefault(arg, []).append(scalar * Factors.of(pulled))
            return
        for index, part in handed.items():
            arg = node.args[index]
            if (mask := self.branches.mask(node, arg)) is not None and arg.shape == node.shape:
                waiting = self._unmasked.setdefault(arg, {})
                waiting[mask] = waiting[mask] + part if mask in waiting else part
            else:
                self._pending.setdefault(arg, []).append(part.only_where(mask).summed(node.shape, arg.shape))

    def gradient(self, node: Node) -> Node:
        return broadcast(self.of[node].node if node in self.of else 0.0, node.shape)


def gradient(output: Node, inputs: Sequence[Node]) -> list[Node]:
    """The derivatives of the sum of all elements of `output`. Raises `NotStaged` where only JAX has a rule."""
    adjoints = Adjoints(output, inputs)
    return [adjoints.gradient(node) for node in inputs]
