"""Packing: many like expressions, as a generated model has them, become one expression over a stack.

It starts from a long sum, product or vector, and follows the operands down while they are alike.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import reduce

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.linear import total
from flatppl.program.node import Node, ancestors
from flatppl.program.reductions import product
from flatppl.program.routines import Nested
from flatppl.program.shaping import Concatenate, concatenate, gathered, reshape, stack, take

_FEWEST_PACKED = 6
_DEEPEST = 48


class _Packer:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._forms: dict[Node, tuple[int, int]] = {}
        self._packed: dict[tuple[Node, ...], Node] = {}

    def form(self, root: Node) -> int:
        """A number that is equal for expressions that differ only in their leaves."""
        forms = self._forms
        for node in ancestors([root], forms.__contains__) if root not in forms else ():
            if node not in forms:
                depth = 1 + max((forms[arg][1] for arg in node.args), default=0)
                is_leaf = not node.args or depth > _DEEPEST or isinstance(node.op, Nested) or gathered(node)
                inner = () if is_leaf else (node.op, *(forms[arg][0] for arg in node.args))
                number = self._numbers.setdefault((node.shape, node.kind, *inner), len(self._numbers))
                forms[node] = number, 0 if is_leaf else depth
        return forms[root][0]

    def classes(self, nodes: Sequence[Node]) -> list[list[int]]:
        """The positions of `nodes`, grouped by form."""
        groups: dict[int, list[int]] = {}
        for position, node in enumerate(nodes):
            groups.setdefault(self.form(node), []).append(position)
        return list(groups.values())

    def pack(self, nodes: tuple[Node, ...]) -> Node:
        """The stack of expressions of one form."""
        if nodes not in self._packed:
            first = nodes[0]
            columns = list(zip(*(node.args for node in nodes), strict=True)) if self._forms[first][1] else []
            mapped = [len(set(column)) > 1 for column in columns]
            if any(mapped):
                args = [
                    self.pack(column) if differs else column[0] for column, differs in zip(columns, mapped, strict=True)
                ]
                self._packed[nodes] = first.op.batch(first, args, mapped, len(nodes))
            else:
                self._packed[nodes] = stack(nodes)
        return self._packed[nodes]

    def chain(self, op: ew.Elementwise, operands: list[Node]) -> Node | None:
        groups = self.classes(operands)
        if max(map(len, groups)) < _FEWEST_PACKED:
            return None
        parts: list[Node] = []
        for group in groups:
            members = tuple(operands[position] for position in group)
            is_worth = len(members) >= _FEWEST_PACKED and members[0].size < 4096
            parts += [(total if op is ew.add else product)(self.pack(members), 0)] if is_worth else members
        return reduce(op, parts)

    def vector(self, node: Node, parts: list[Node]) -> Node | None:
        groups = self.classes(parts)
        if max(map(len, groups)) < _FEWEST_PACKED:
            return None
        starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        pieces, order = list[Node](), []
        for group in groups:
            members = tuple(parts[position] for position in group)
            rows = (len(members) * members[0].shape[0], *node.shape[1:])
            pieces += [reshape(self.pack(members), rows)] if len(members) >= _FEWEST_PACKED else members
            order += [np.arange(starts[position], starts[position + 1]) for position in group]
        return take(concatenate(pieces), np.argsort(np.concatenate(order)))


def packed(outputs: Sequence[Node]) -> list[Node]:
    nodes = ancestors(outputs)
    uses = Counter([*outputs, *(arg for node in nodes for arg in node.args)])
    #: The links of a chain: used once, by the same operation.
    links = {
        arg
        for node in nodes
        if node.op in (ew.add, ew.mul)
        for arg in node.args
        if arg.op is node.op and uses[arg] == 1
    }
    packer = _Packer()
    new: dict[Node, Node] = {}
    for node in nodes:
        args = tuple(new[arg] for arg in node.args)
        result = None
        if isinstance(node.op, ew.Elementwise) and node not in links and not links.isdisjoint(node.args):
            operands = [new[x] for x in _operands(node, links)]
            result = packer.chain(node.op, operands) if len(operands) >= _FEWEST_PACKED else None
        elif node.op == Concatenate(0) and len(args) >= _FEWEST_PACKED:
            result = packer.vector(node, list(args))
        new[node] = result if result is not None else node if args == node.args else node.op.rebuild(node, args)
    return [new[node] for node in outputs]


def _operands(chain: Node, links: set[Node]) -> list[Node]:
    operands, pending = [], list(chain.args[::-1])
    while pending:
        node = pending.pop()
        if node in links:
            pending += node.args[::-1]
        else:
            operands.append(node)
    return operands
