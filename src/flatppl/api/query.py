"""A module's `inputs` and `outputs`, lowered to a program."""

from __future__ import annotations

from flatppl.api.compiled import CompiledFunction, Options
from flatppl.api.module import Module, evaluator_of, externals_of, graph_of
from flatppl.errors import CompilationError
from flatppl.graph import nodes as graph
from flatppl.syntax import tree
from flatppl.target import require_closed
from flatppl.values.data import Value, nodes_of, stand_in


def input_nodes(module: Module) -> dict[str, graph.Node]:
    """The bindings that `inputs` lists, less the externals that have been bound since."""
    model = graph_of(module)
    if "inputs" not in model.statements:
        return {}
    listed = model.statements["inputs"].value
    is_tuple = isinstance(listed, tree.Call) and getattr(listed.callee, "name", None) == "tuple"
    inputs: dict[str, graph.Node] = {}
    for entry in listed.args if isinstance(listed, tree.Call) and is_tuple else [listed]:
        node = model.bindings.get(entry.name) if isinstance(entry, tree.Name) else None
        if not isinstance(entry, tree.Name) or node is None or node in inputs.values() or isinstance(node, graph.Draw):
            raise CompilationError(
                "each entry of `inputs` must name a different binding of this module, and not a draw", entry.span
            )
        inputs[entry.name] = node
    unbound = externals_of(module)
    return {name: node for name, node in inputs.items() if not isinstance(node, graph.External) or name in unbound}


class Query:
    """`output` in terms of the variables of `inputs`."""

    def __init__(self, module: Module, options: Options) -> None:
        model, self.options = graph_of(module), options
        if "outputs" not in model.bindings:
            raise CompilationError("a query needs an `outputs` binding", stage="lower", source=module.source_name)
        self.nodes = input_nodes(module)
        self.span = model.statements["outputs"].span
        with options.lowering.applied():
            self.evaluator = evaluator_of(module)
            given = {node: self._slot(name, node) for name, node in self.nodes.items()}
            self.inputs = dict(zip(self.nodes, given.values(), strict=True))
            evaluator = evaluator_of(module, given)
            self.output = evaluator(model.bindings["outputs"])
        with self.span:
            require_closed(
                evaluator, nodes_of(self.output), [n for v in given.values() for n in nodes_of(v)], "`outputs`"
            )

    def _slot(self, name: str, node: graph.Node) -> Value:
        with node.span:
            if isinstance(node, graph.Parameter | graph.External | graph.LoadData):
                return self.evaluator.value_set(node).template(name)
            return stand_in(self.evaluator(node), name)

    def compile(self) -> CompiledFunction:
        with self.span:
            return CompiledFunction(self.inputs, self.output, self.options)
