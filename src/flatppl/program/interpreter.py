"""Runs a program one node after another. Both executors are built on this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flatppl.program.node import Node, Variable, ancestors


def _with_numpy(node: Node) -> Callable[..., Any]:
    return node.op.numpy(node)


class Interpreter:
    """`outputs` as a function of `inputs`, which may be any nodes. By default NumPy evaluates each node."""

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        kernel: Callable[[Node], Callable[..., Any]] = _with_numpy,
        load: Callable[[Node], Any] = lambda node: node.value,
    ) -> None:
        slots = {node: slot for slot, node in enumerate(inputs)}
        nodes = [node for node in ancestors(outputs, slots.__contains__) if node not in slots]
        last_use = {arg: node for node in nodes for arg in node.args if arg.args and arg not in slots}
        for node in outputs:
            last_use.pop(node, None)
        self._constants: list[Any] = []
        self._steps: list[tuple[Callable[..., Any], int, int, int, list[int]]] = []
        spare: list[int] = []
        for node in nodes:
            if isinstance(node.op, Variable):
                raise ValueError(f"the program reads `{node.op.name}`, which is not one of its inputs")
            # Reusing a slot frees the array in it while that is still in the cache.
            spare.extend(slots[arg] for arg in dict.fromkeys(node.args) if last_use.get(arg) is node)
            if node.args and spare:
                slots[node] = spare.pop()
            else:
                slots[node] = len(inputs) + len(self._constants)
                self._constants.append(None if node.args else load(node))
            if node.args:
                args = [slots[arg] for arg in node.args]
                first, second = args[0] if len(args) < 3 else -1, args[1] if len(args) == 2 else -1
                self._steps.append((kernel(node), slots[node], first, second, args))
        self._results = [slots[node] for node in outputs]

    def run(self, *inputs: Any) -> list[Any]:
        slots = [*inputs, *self._constants]
        for function, result, first, second, args in self._steps:
            if second >= 0:
                slots[result] = function(slots[first], slots[second])
            elif first >= 0:
                slots[result] = function(slots[first])
            else:
                slots[result] = function(*[slots[arg] for arg in args])
        return [slots[slot] for slot in self._results]
