"""The built-ins that act on the graph itself: inputs, draws, reification, index notation and modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from flatppl.builtins import standard
from flatppl.errors import CompilationError, Source, quoted
from flatppl.graph import nodes as graph
from flatppl.graph import reify
from flatppl.graph.builder import PLACEHOLDER, SPECIAL_FORMS, Axes, Builder, Files, Namespace, Scope
from flatppl.graph.nodes import ModuleGraph, Node, Phase, Substitution
from flatppl.graph.versions import require_version
from flatppl.syntax import tree
from flatppl.values.data import Value

Form = Callable[[Builder, tree.Call], Node | Namespace]


def build_module(
    source: Source, files: Files, substitutions: Mapping[str, Substitution], constants: Mapping[str, Value]
) -> ModuleGraph:
    """The graph of a module, with some of its inputs replaced by nodes of the module that loads it, or by values."""
    return Builder(source, files, substitutions, constants).build()


def _form(*names: str) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        SPECIAL_FORMS.update(dict.fromkeys(names, form))
        return form

    return register


def _positional(builder: Builder, call: tree.Call, count: int) -> list[tree.Expression]:
    if call.keywords or len(call.args) != count:
        name = builder.builtin_name(call.callee)
        hint = "; for a law with inputs use `kernelof`" if name == "lawof" else ""
        message = f"`{name}` takes {count} positional argument{'s' * (count > 1)} and no keywords{hint}"
        raise CompilationError(message, stage="parse" if name == "fn" else None)
    return call.args


@_form("elementof", "external", "draw", "valueset")
def _leaf(builder: Builder, call: tree.Call) -> Node:
    kinds = {"elementof": graph.Parameter, "external": graph.External, "draw": graph.Draw, "valueset": graph.ValueSet}
    argument = builder.node(*_positional(builder, call, 1))
    node: Node = kinds[builder.builtin_name(call.callee) or ""](call.span, (argument,), name=builder.name)
    if isinstance(node, graph.Parameter | graph.External) and (argument.free or argument.phase == Phase.STOCHASTIC):
        raise CompilationError("the set of an input cannot depend on a draw or on a function's argument")
    if isinstance(node, graph.Parameter):
        builder.own_parameters.add(node)
    if isinstance(node, graph.Draw) and not argument.free:
        node.written = argument
    return node


@_form("lawof")
def _lawof(builder: Builder, call: tree.Call) -> Node:
    x = builder.node(*_positional(builder, call, 1))
    builder.module.reified.append((call.span, "lawof", x))
    return reify.law_of(call.span, x, builder.name)


@contextmanager
def _scope(builder: Builder, kind: str) -> Iterator[Scope]:
    outer = builder.scope, builder.axes
    builder.scope, builder.axes = Scope(kind, builder.scope), None
    yield builder.scope
    builder.scope, builder.axes = outer


def _function(
    builder: Builder, call: tree.Call, output: Node, inputs: Mapping[str, graph.Input], ordered: bool = True
) -> Node:
    function = reify.function_of(call.span, output, inputs, builder.name, ordered)
    if captured := [node.name for node in function.args if node.phase != Phase.FIXED]:
        builder.outdated(
            call.span, f"this function closes over a parameter or a draw (in `{captured[0]}`); pass it as an argument"
        )
    return function


@_form("->")
def _lambda(builder: Builder, call: tree.Call) -> Node:
    written = call.callee
    assert isinstance(written, tree.Lambda)
    with _scope(builder, "lambda") as scope:
        for name in written.parameters:
            if name in scope.inputs or name in ("self", "base", "_") or PLACEHOLDER.fullmatch(name):
                raise CompilationError(
                    f"`{name}` cannot name an argument: it is {'repeated' if name in scope.inputs else 'reserved'}"
                )
            scope.inputs[name] = graph.Input(call.span, (), scope, name=name)
        if isinstance(written.body, tree.Lambda):
            raise CompilationError("the body of a lambda cannot be a lambda; give one function several arguments")
        return _function(builder, call, builder.node(written.body), scope.inputs)


@_form("fn")
def _fn(builder: Builder, call: tree.Call) -> Node:
    with _scope(builder, "fn") as scope:
        output = builder.node(*_positional(builder, call, 1))
        if not scope.inputs:
            raise CompilationError("`fn` needs at least one hole `_`", stage="parse")
        return _function(builder, call, output, scope.inputs)


def _listed_boundaries(builder: Builder, call: tree.Call) -> dict[str, Node]:
    if call.args[1:] and call.keywords:
        raise CompilationError("name all boundaries, or none")
    boundaries: dict[str, Node] = {}
    seen: set[Node] = set()
    for keyword, written in [*((None, arg) for arg in call.args[1:]), *call.keywords.items()]:
        with written.span:
            if not isinstance(written, tree.Name):
                raise CompilationError("a boundary must be the name of a binding or a placeholder")
            node, placeholder = builder.node(written), PLACEHOLDER.fullmatch(written.name)
            name = keyword or (placeholder[1] if placeholder else written.name)
            if name in boundaries or node in seen:
                raise CompilationError(f"`{written.name}` is a boundary twice")
            if node.phase == Phase.FIXED:
                raise CompilationError(
                    f"`{written.name}` is fixed, so it cannot be an input; declare it with `elementof`"
                )
            boundaries[name] = node
            seen.add(node)
    return boundaries


def _traced_boundaries(builder: Builder, output: Node) -> dict[str, Node]:
    parameters = reify.parameters_of(output, builder.own_parameters)
    for parameter in parameters:
        if not parameter.is_named:
            raise CompilationError("this `elementof` needs a name to become an input", parameter.span)
    return {parameter.name: parameter for parameter in sorted(parameters, key=lambda node: node.span.start)}


@_form("functionof", "kernelof")
def _reify(builder: Builder, call: tree.Call) -> Node:
    if not call.args:
        raise CompilationError("the first argument, which is reified, is given by position")
    is_kernel = builder.builtin_name(call.callee) == "kernelof"
    with _scope(builder, "functionof") as scope:
        output = builder.node(call.args[0])
        listed = _listed_boundaries(builder, call)
    if unlisted := scope.inputs.keys() - {node.name for node in listed.values()}:
        raise CompilationError(f"the placeholder {quoted(sorted(unlisted))} must be listed as an input")
    boundaries = listed or _traced_boundaries(builder, output)
    for node in boundaries.values():
        if isinstance(node, graph.Parameter) and node not in builder.own_parameters:
            raise CompilationError(f"the parameter `{node.name}` of another module cannot become an input")
    if is_kernel:
        builder.module.reified.append((call.span, "kernelof", output))
    own_scope = object()
    inputs = {name: graph.Input(node.span, (), own_scope, node, name=name) for name, node in boundaries.items()}
    output = reify.with_boundaries(output, dict(zip(boundaries.values(), inputs.values(), strict=True)))
    if is_kernel:
        output = reify.law_of(call.span, output, builder.name)
    if output.phase == Phase.STOCHASTIC and not listed:
        raise CompilationError("the result depends on a draw; use `kernelof` for its law, or make the draw an input")
    return _function(builder, call, output, inputs, bool(listed)) if inputs else output


@_form("aggregate", "metricsum")
def _aggregation(builder: Builder, call: tree.Call) -> Node:
    first, listed, written = _positional(builder, call, 3)
    if not (isinstance(listed, tree.Call) and builder.builtin_name(listed.callee) == "vector"):
        raise CompilationError("the output axes must be a list such as `[.i, .j]`", listed.span)
    reduction, outer = builder.node(first), builder.axes
    axes = builder.axes = Axes(builder.builtin_name(call.callee) == "metricsum")
    output = builder.node(written)
    builder.axes = outer
    kept: list[str] = []
    for axis in listed.args:
        label = builder.axis_label(axis, axes) if isinstance(axis, tree.Axis) else ""
        if label not in axes.inputs or label in kept:
            raise CompilationError("each output axis must be listed once, and occur in the expression", axis.span)
        kept.append(label)
    if axes.is_metric:
        _check_pairing(Counter(axes.uses), kept)
    labels = tuple(dict.fromkeys([*kept, *axes.inputs]))
    body = reify.function_body(output, [axes.inputs[label] for label in labels])
    return graph.Aggregation(
        call.span, (reduction, *body.captures), body, labels, len(kept), axes.is_metric, name=builder.name
    )


def _check_pairing(uses: Counter[str], kept: list[str]) -> None:
    for label, count in uses.items():
        partner = label[:-1] + ("_" if label[-1] == "^" else "^")
        if partner in uses if label in kept else count > 1:
            raise CompilationError(
                f"the axis `.{label[:-1]}` must be an output, or be summed once upper and once lower"
            )


@_form("load_module")
def _load_module(builder: Builder, call: tree.Call) -> Namespace:
    if len(call.args) != 1:
        raise CompilationError("`load_module` takes a path, and then inputs to replace by keyword")
    path = builder.text(builder.node(call.args[0]), "the path of a module")
    substitutions = {name: Substitution(builder.node(value), value.span) for name, value in call.keywords.items()}
    module = builder.files.module(path, substitutions)
    builder.module.loads.append(graph.Load(call.args[0].span.start, call.args[0].span.end, path, True))
    builder.module.loaded.append(module)
    return module


@_form("standard_module")
def _standard_module(builder: Builder, call: tree.Call) -> Namespace:
    name, ranges = (builder.text(builder.node(arg), "each argument") for arg in _positional(builder, call, 2))
    library = standard.standard_module(name)
    require_version(ranges, standard.VERSION, f"the module `{name}`")
    if today := getattr(standard, "FORMER_NAMES", {}).get(name):
        builder.outdated(call.span, f'"{name}" is a former name; today\'s module is "{today}"')
    return library


@_form("load_data")
def _load_data(builder: Builder, call: tree.Call) -> Node:
    given = dict(zip(("source", "valueset"), call.args, strict=False)) | call.keywords
    if len(call.args) + len(call.keywords) != 2 or given.keys() != {"source", "valueset"}:
        raise CompilationError("`load_data` takes `source` and `valueset`")
    args = builder.node(given["source"]), builder.node(given["valueset"])
    path = args[0].value if isinstance(args[0], graph.Literal) and isinstance(args[0].value, str) else None
    builder.module.loads.append(graph.Load(given["source"].span.start, given["source"].span.end, path, False))
    return graph.LoadData(call.span, args, builder.files.read, name=builder.name)
