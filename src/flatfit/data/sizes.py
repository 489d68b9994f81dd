"""How the externals that are sizes follow from the others: from their lengths, or from the groups that they index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from flatppl.errors import CompilationError
from flatppl.graph import nodes as graph
from flatppl.graph.evaluate import Evaluator
from flatppl.values.data import Tensor, Value, tensor
from flatppl.values.sets import ArraySet, RecordSet, Set

#: An external, and then the fields that lead to one array in it.
Path = tuple[str, ...]
_TRIAL = 6


class Rule(NamedTuple):
    """A length is `slope * size + offset`. It is that of `axis` at `path`, or with no axis, the largest value there."""

    path: Path
    axis: int | None
    slope: int
    offset: int

    def size_for(self, array: Any) -> int:
        """The least size that makes room for the array at `path`."""
        length = array.max(initial=0) if self.axis is None else array.shape[self.axis]
        return int(-((self.offset - length) // self.slope))


def leaves(declared: Set, path: Path) -> dict[Path, Set]:
    if not isinstance(declared, RecordSet):
        return {path: declared}
    return {at: leaf for key, field in declared.fields.items() for at, leaf in leaves(field, (*path, key)).items()}


def _path_of(node: graph.Node) -> Path | None:
    if isinstance(node, graph.External):
        return (node.name,)
    if isinstance(node, graph.Call) and node.builtin == "get" and len(node.args) == 3:
        owner, key = _path_of(node.args[1]), node.args[2]
        if owner and isinstance(key, graph.Literal) and isinstance(key.value, str):
            return (*owner, key.value)
    return None


def behind(roots: Iterable[graph.Node]) -> list[graph.Node]:
    """All that `roots` are computed from, with the bodies of their functions and the sets of their parameters."""

    def parents(node: graph.Node) -> list[graph.Node]:
        if not isinstance(node, graph.Function | graph.Law):
            return list(node.args)
        inputs = [getattr(own, "stands_for", None) for own in node.body.inputs]
        return [*node.args, node.body.output, *(own for own in inputs if isinstance(own, graph.Parameter))]

    return graph.ancestors(roots, parents)


def indexed_axes(model: graph.ModuleGraph) -> dict[Path, set[tuple[graph.Node, int]]]:
    """For data that the model uses as in `effect[group]`, the arrays and axes that they index."""
    found: dict[Path, set[tuple[graph.Node, int]]] = {}
    for node in behind(model.bindings.values()):
        if isinstance(node, graph.Call) and node.builtin == "get" and not node.args[1].free:
            for axis, index in enumerate(node.args[2:]):
                if path := _path_of(index):
                    found.setdefault(path, set()).add((node.args[1], axis))
    return found


Lengths = dict[tuple[Path, int | None], int]


def _rules(sizes: Mapping[str, graph.Node], lengths: Callable[[Evaluator], Lengths]) -> dict[str, list[Rule]]:
    """Tries each size at three values. A length gives a rule if it is linear in one size and free of the others."""

    def at(name: str | None, step: int) -> Lengths:
        trial: dict[graph.Node, Value] = {node: tensor(_TRIAL + step * (key == name)) for key, node in sizes.items()}
        return lengths(Evaluator(trial))

    base = at(None, 0)
    moved = {name: (at(name, 1), at(name, 2)) for name in sizes}
    rules: dict[str, list[Rule]] = {}
    for key, length in base.items():
        slopes = {name: once.get(key, length) - length for name, (once, _) in moved.items()}
        if len(causes := [name for name, slope in slopes.items() if slope]) == 1:
            slope = slopes[causes[0]]
            if moved[causes[0]][1].get(key) == length + 2 * slope:
                rules.setdefault(causes[0], []).append(Rule(*key, slope, length - slope * _TRIAL))
    return rules


def size_rules(model: graph.ModuleGraph, sizes: Mapping[str, graph.Node], groups: bool) -> dict[str, list[Rule]]:
    """For each of these integer externals, the lengths of data that give it away; with `groups`, the indices."""

    def of_data(evaluator: Evaluator) -> Lengths:
        found: Lengths = {}
        for name in model.externals.keys() - sizes.keys():
            try:
                parts = leaves(evaluator.value_set(model.bindings[name]), (name,))
            except CompilationError:
                continue
            for path, leaf in parts.items():
                found |= {(path, axis): n for axis, n in enumerate(leaf.shape if isinstance(leaf, ArraySet) else ())}
        return dict(sorted(found.items(), key=lambda item: model.bindings[item[0][0][0]].serial))

    def of_groups(evaluator: Evaluator) -> Lengths:
        found: Lengths = {}
        for path, axes in indexed_axes(model).items():
            for node, axis in sorted(axes, key=lambda pair: pair[0].serial):
                try:
                    array = evaluator(node)
                except CompilationError:
                    continue
                if isinstance(array, Tensor) and axis < array.node.ndim:
                    found.setdefault((path, None), array.node.shape[axis])
        return found

    return _rules(sizes, of_groups if groups else of_data) if sizes else {}
