"""A module's `inputs` and `outputs`, lowered to a program."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from flatppl import program as P
from flatppl.api.compiled import CompiledFunction, Options
from flatppl.api.module import Module, evaluator_of, graph_of
from flatppl.errors import CompilationError, Refusal
from flatppl.graph import nodes as graph
from flatppl.syntax import tree
from flatppl.target import Space, require_closed
from flatppl.values.data import Tuple, Value, nodes_of, stand_in


def _entries(model: graph.ModuleGraph, name: str) -> list[tree.Expression]:
    listed = model.statements[name].value
    is_tuple = isinstance(listed, tree.Call) and getattr(listed.callee, "name", None) == "tuple"
    return listed.args if isinstance(listed, tree.Call) and is_tuple else [listed]


def input_nodes(module: Module) -> dict[str, graph.Node]:
    """The bindings that `inputs` lists, less the externals that have been bound since."""
    model = graph_of(module)
    if "inputs" not in model.statements:
        return {}
    inputs: dict[str, graph.Node] = {}
    seen: set[graph.Node] = set()
    for entry in _entries(model, "inputs"):
        node = model.bindings.get(entry.name) if isinstance(entry, tree.Name) else None
        if not isinstance(entry, tree.Name) or node is None or node in seen or isinstance(node, graph.Draw):
            raise CompilationError(
                "each entry of `inputs` must name a different binding of this module, and not a draw", entry.span
            )
        inputs[entry.name] = node
        seen.add(node)
    return {name: node for name, node in inputs.items() if node not in module._bound}


class Query:
    """`output` in terms of the variables of `inputs`, and of those in the values that are `given` for other nodes."""

    def __init__(self, module: Module, options: Options, given: Mapping[graph.Node, Value] | None = None) -> None:
        model, self.options = graph_of(module), options
        if "outputs" not in model.bindings:
            raise CompilationError("a query needs an `outputs` binding", stage="lower", source=module.source_name)
        self.nodes = input_nodes(module)
        self.span = model.statements["outputs"].span
        self._output_names = tuple(
            entry.name if isinstance(entry, tree.Name) and entry.name in model.bindings else None
            for entry in _entries(model, "outputs")
        )
        with options.lowering.applied():
            self.evaluator = evaluator_of(module)
            values = {node: self._slot(name, node) for name, node in self.nodes.items()} | dict(given or {})
            self.inputs = {name: values[node] for name, node in self.nodes.items()}
            evaluator = evaluator_of(module, values)
            self.output = evaluator(model.bindings["outputs"])
        with self.span:
            variables = P.variables(node for value in values.values() for node in nodes_of(value))
            require_closed(evaluator, nodes_of(self.output), variables, "`outputs`")

    def _slot(self, name: str, node: graph.Node) -> Value:
        with node.span:
            if isinstance(node, graph.Parameter | graph.External | graph.LoadData):
                return self.evaluator.value_set(node).template(name)
            return stand_in(self.evaluator(node), name)

    def space(self) -> tuple[str, Space]:
        """The name and the coordinates of the only input."""
        with self.span:
            if len(self.nodes) != 1 or not all(isinstance(node, graph.Parameter) for node in self.nodes.values()):
                raise Refusal("coordinates need a query whose only input is an `elementof`")
            ((name, position),) = self.inputs.items()
            space = Space(position, self.evaluator.value_set(self.nodes[name]), name)
            ends = [block.chart.constrain(P.constant(np.zeros(block.chart.shape)))[0] for block in space.blocks]
            require_closed(self.evaluator, ends, space.variables, f"the set of `{name}`")
            return name, space

    def compile(self, gradient: bool) -> CompiledFunction:
        names = self._output_names
        if isinstance(self.output, Tuple) and len(names) == 1:
            names = (None,) * len(self.output.items)
        with self.span:
            return CompiledFunction(self.inputs, self.output, self.options, output_names=names, gradient=gradient)
