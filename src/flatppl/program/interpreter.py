"""Runs a program one node after another. Both executors are built on this.

The steps are written out as one Python function, which takes a third of the time of a loop over them
where most are scalars. Its text holds only numbered names: nothing from a model ever enters it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.node import Node, Variable, ancestors

_INLINE: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.neg: "-{}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    ew.choose: "{1} if {0} else {2}",
}
_FEWEST_OVERWRITTEN = 512


@lru_cache(maxsize=64)
def _compiled(text: str) -> CodeType:
    """Models that differ only in their numbers and sizes, as those of a scan do, have the same text."""
    return compile(text, "<program>", "exec")


def _with_numpy(node: Node) -> Callable[..., Any]:
    return node.op.numpy(node)


def _ufuncs(nodes: Sequence[Node]) -> dict[Node, np.ufunc]:
    """The large steps that give a new array, and can be told where to put it."""
    plain = [x for x in nodes if isinstance(x.op, ew.Elementwise) and x.size >= _FEWEST_OVERWRITTEN]
    found = {x: getattr(np, x.op.formula, None) for x in plain if isinstance(x.op.formula, str)}  # type: ignore[attr-defined]
    return {node: function for node, function in found.items() if isinstance(function, np.ufunc)}


class Interpreter:
    """`run` gives `outputs` from `inputs`, which may be any nodes. By default NumPy evaluates each node."""

    run: Callable[..., list[Any]]

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        kernel: Callable[[Node], Callable[..., Any]] = _with_numpy,
        load: Callable[[Node], Any] = lambda node: node.value,
    ) -> None:
        names = {node: f"x{index}" for index, node in enumerate(inputs)}
        nodes = [node for node in ancestors(outputs, names.__contains__) if node not in names]
        last_use = {arg: node for node in nodes for arg in node.args if arg.args and arg not in names}
        for node in outputs:
            last_use.pop(node, None)
        ufuncs = _ufuncs(nodes) if kernel is _with_numpy else {}
        # An array may be overwritten after its last use, unless some step may have kept a view of it.
        viewed = {arg for node in nodes if node not in ufuncs and not node.op.copies for arg in node.args}
        scope: dict[str, Any] = {}
        lines = [f"def run({', '.join(f'x{index}' for index in range(len(inputs)))}):"]
        spare: list[str] = []
        for index, node in enumerate(nodes):
            if isinstance(node.op, Variable):
                raise ValueError(f"the program reads `{node.op.name}`, which is not one of its inputs")
            if not node.args:
                names[node] = f"c{index}"
                scope[names[node]] = load(node)
                continue
            args = [names[arg] for arg in node.args]
            ended = [arg for arg in dict.fromkeys(node.args) if last_use.get(arg) is node]
            function = ufuncs.get(node) or kernel(node)
            if node in ufuncs:
                fits = (
                    x for x in ended if x in ufuncs and x not in viewed and (x.shape, x.kind) == (node.shape, node.kind)
                )
                args += [f"out={names[x]}" for x in fits][:1]
            scope[f"f{index}"] = function
            # Reusing a name frees the array under it while that is still in the cache.
            spare += [names[arg] for arg in ended]
            names[node] = spare.pop() if spare else f"v{index}"
            call = _INLINE[function].format(*args) if function in _INLINE else f"f{index}({', '.join(args)})"
            lines.append(f" {names[node]} = {call}")
        lines.append(f" return [{', '.join(names[node] for node in outputs)}]")
        exec(_compiled("\n".join(lines)), scope)
        self.run = scope.pop("run")
