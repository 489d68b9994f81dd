"""Writes the FlatPPL text of `Module.query`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from flatppl.api import set_trees
from flatppl.api.bindings import Binding, reached
from flatppl.api.context import registered_for_queries
from flatppl.builtins.registry import Library
from flatppl.errors import Source, quoted, suggestion
from flatppl.syntax.parser import parse

if TYPE_CHECKING:
    from flatppl.api.module import Module

_RESERVED = ("point", "theta", "inputs", "outputs", "flatppl_compat")


def _binding(module: Module, name: str) -> Binding:
    if name not in module.bindings:
        raise ValueError(f"no public binding named `{name}`{suggestion(name, module.bindings)}")
    return module.bindings[name]


def _declared(binding: Binding) -> str:
    domain = binding.domain or set_trees.UNKNOWN
    if binding.size is None and domain["set"] != "rngstates":
        raise ValueError(f"the set of `{binding.name}` is unknown or has an unbound size; bind sizes with Module.set")
    return set_trees.set_text(domain, "base.")


def _tuple(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"({', '.join(items)})"


def _result(module: Module, outputs: str | Sequence[str] | Mapping[str, str]) -> tuple[str, list[str]]:
    """The expression of the outputs, and the names of the module that it uses."""
    if not outputs:
        raise ValueError("a query needs at least one output")
    if not isinstance(outputs, Mapping):
        names = [_binding(module, name).name for name in ([outputs] if isinstance(outputs, str) else outputs)]
        return _tuple(names), list(dict.fromkeys(names))
    used: dict[str, None] = {}
    for key, expression in outputs.items():
        statements = parse(Source(f"<output {key}>", f"{key} = {expression}"))
        if len(statements) != 1 or [name.name for name in statements[0].names] != [key]:
            raise ValueError(f"the output `{key}` must have a FlatPPL name and be one expression")
        used.update((use.name, None) for use in statements[0].uses if use.name in module._graph.statements)
    fields = "".join(f"    {key} = ({expression}\n    ),\n" for key, expression in outputs.items())
    return f"base.record(\n{fields})", list(used)


def _first_argument(parameters: Sequence[Binding], layout: str) -> tuple[str, dict[str, str]]:
    """Its set, and the expression that takes each parameter from it."""
    if layout == "record":
        fields = ", ".join(f"{binding.name} = {_declared(binding)}" for binding in parameters)
        return f"base.cartprod({fields})", {binding.name: f"point.{binding.name}" for binding in parameters}
    parts, sets, start = {}, [], 1
    for binding in parameters:
        declared, size = _declared(binding), binding.size or 0
        if binding.value_type not in ("real", f"real[{size}]"):
            raise ValueError(
                f"the flat layout takes real scalars and vectors, and `{binding.name}` is {binding.value_type}"
            )
        parts[binding.name] = f"theta[{list(range(start, start + size)) if binding.shape else start}]"
        sets.append(declared if binding.shape else f"base.cartpow({declared}, 1)")
        start += size
    return f"base.cartprod({', '.join(sets)})", parts


def query_text(
    module: Module, outputs: str | Sequence[str] | Mapping[str, str], inputs: str | Sequence[str], layout: str
) -> str:
    if layout not in ("record", "flat"):
        raise ValueError(f'layout must be "record" or "flat", not {layout!r}')
    argument, model = "point" if layout == "record" else "theta", module._graph
    result, used = _result(module, outputs)
    libraries = [name for name in used if isinstance(model.modules.get(name), Library)]
    members = [_binding(module, name) for name in used if name not in libraries]
    if random := [binding.name for binding in members if binding.phase == "stochastic"]:
        raise ValueError(f"{quoted(random)} is a draw or depends on one; ask for the density of its law")
    if inputs == "parameters":
        needed = {*used, *reached(module, used)}
        listed = [b for name, b in module.bindings.items() if name in needed and b.kind == "parameter"]
    else:
        listed = [_binding(module, name) for name in dict.fromkeys([inputs] if isinstance(inputs, str) else inputs)]
    parameters = [binding for binding in listed if binding.kind == "parameter"]
    externals = [binding for binding in listed if binding.kind == "observation" and binding.name in model.externals]
    if len(parameters) + len(externals) < len(listed):
        others = [binding.name for binding in listed if binding not in (*parameters, *externals)]
        raise ValueError(f"{quoted(others)} cannot be an input: it is not a parameter or an unbound external")
    if clashes := [binding.name for binding in (*members, *listed) if binding.name in _RESERVED]:
        raise ValueError(f"the binding {quoted(clashes)} has a name that the query needs for itself")

    lines, given = [], {binding.name: binding.name for binding in externals}
    arguments = [argument] * bool(parameters) + list(given)
    if parameters:
        declared, parts = _first_argument(parameters, layout)
        lines.append(f"{argument} = base.elementof({declared})")
        given |= parts
    lines += [f"{binding.name} = base.external({_declared(binding)})" for binding in externals]
    path = registered_for_queries(module.context, module._unit)
    substitutions = "".join(f", {name} = {value}" for name, value in given.items())
    lines.append(f'_model = base.load_module("{path}"{substitutions})')
    lines += [model.statements[name].span.text for name in libraries]
    lines += [f"{binding.name} = _model.{binding.name}" for binding in members if binding.name not in arguments]
    lines += [f"inputs = {_tuple(arguments)}"] if arguments else []
    return "\n".join([*lines, f"outputs = {result}\n"])
