"""Refuses a model that is short to write but would take too long to write out.

Numbers are shared wherever they are used. Functions, measures, sets and records are walked once for each use, so
one that uses the one before it twice doubles the work.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from flatppl import limits
from flatppl.errors import CompilationError
from flatppl.graph import nodes as graph
from flatppl.measures.likelihood import Likelihood
from flatppl.values.data import Fields, Items, Tensor, Tuple, Value, is_data


def too_much_work() -> CompilationError:
    return CompilationError(
        f"written out in full, this has more than {limits.EXPANDED_OPERATIONS:,} operations, which is the limit; "
        "repeat a step with a broadcast, `scan` or `iid`"
    )


class Sizes:
    """For each composite value, how many operations it stands for and how deeply they nest."""

    def __init__(self) -> None:
        self._known: dict[Value, tuple[int, int]] = {}

    def record(self, node: graph.Node, args: Sequence[Value], result: Value) -> None:
        if type(result) is Tensor or result in self._known:
            return
        own = 1
        parts: Iterable[Value] = args
        if isinstance(result, (Fields, Tuple, Items)):
            parts = result.fields.values() if isinstance(result, Fields) else result.items
            own = len(parts)
        elif isinstance(node, (graph.Function, graph.Law)):
            captured = {capture: value for capture, value in zip(node.args, args, strict=True) if not is_data(value)}
            own = len(node.body.nodes)
            parts = [captured[arg] for inner in node.body.nodes for arg in inner.args if arg in captured]
        sizes = [self._known[part] for part in parts if part in self._known]
        operations = own + sum(count for count, _ in sizes)
        nests = not isinstance(result, Likelihood) and not isinstance(node, graph.Builtin)
        depth = nests + max((depth for _, depth in sizes), default=0)
        if operations > limits.EXPANDED_OPERATIONS:
            raise too_much_work()
        if depth > limits.COMPOSITION_DEPTH:
            raise CompilationError(
                f"this is built from functions, measures or records more than {limits.COMPOSITION_DEPTH} deep, which "
                "is the limit; combine many in one call, or repeat a step with `scan` or `markovchain`"
            )
        self._known[result] = operations, depth
