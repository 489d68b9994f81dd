"""Resolves the names of a syntax tree, and builds the model graph from it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

import numpy as np

from flatppl.builtins import BASE, whole_base
from flatppl.builtins.registry import Library
from flatppl.errors import CompilationError, Source, Span, quoted, suggestion
from flatppl.graph import nodes as graph
from flatppl.graph.nodes import ModuleGraph, Node, Phase, Substitution
from flatppl.graph.versions import LANGUAGE_VERSION, require_version
from flatppl.syntax import tree
from flatppl.syntax.parser import parse
from flatppl.values.data import Value

_BINDABLE = re.compile(r"[A-Za-z]\w*|_[A-Za-z](\w*[A-Za-z0-9])?|__[A-Za-z0-9]\w*|_")
PLACEHOLDER = re.compile(r"_([A-Za-z](?:\w*[A-Za-z0-9])?)_")
#: Which argument of a built-in is a size, which may be 0 if computed but not if written.
_SIZES = {"cartpow": 2, "iid": 2, "fill": 2, "zeros": 1, "ones": 1, "markovchain": 3}
Namespace = ModuleGraph | Library


class Files(Protocol):
    """Finds what a module loads, from that module's own place."""

    def read(self, path: str) -> bytes: ...

    def module(self, path: str, substitutions: Mapping[str, Substitution]) -> ModuleGraph: ...


class Scope:
    """The inputs of the function being built. `kind` is "lambda", "fn" or "functionof"."""

    def __init__(self, kind: str, outer: Scope | None) -> None:
        self.kind, self.outer = kind, outer
        self.inputs: dict[str, graph.Input] = {}


class Axes:
    """The axes of the aggregation being built, by label, and how often each occurs."""

    def __init__(self, is_metric: bool) -> None:
        self.is_metric = is_metric
        self.inputs: dict[str, graph.Input] = {}
        self.uses: list[str] = []


def _check_written_size(size: tree.Expression | None) -> None:
    if isinstance(size, tree.Literal) and not isinstance(size.value, str) and np.min(size.value) < 1:
        raise CompilationError("a size that is written out must be at least 1", size.span)


#: The built-ins that act on the graph, not on values. `special_forms.py` fills it.
SPECIAL_FORMS: dict[str, Callable[[Builder, tree.Call], Node | Namespace]] = {}


class Builder:
    def __init__(
        self, source: Source, files: Files, substitutions: Mapping[str, Substitution], constants: Mapping[str, Value]
    ) -> None:
        self.files, self.substitutions, self.constants = files, substitutions, constants
        self._builtins: dict[str, Node] = {}
        self.statements = parse(source)
        self.module = ModuleGraph()
        self.scope: Scope | None = None
        self.axes: Axes | None = None
        self.name = ""  # of the binding being built
        #: The `elementof` nodes of this module itself, as opposed to those of modules that it loads.
        self.own_parameters: set[Node] = set()

    def build(self) -> ModuleGraph:
        owners = self._owners()
        needs = {
            index: [owners[use.name] for use in s.uses if use.name in owners] for index, s in enumerate(self.statements)
        }
        in_order = all(need < index for index, needed in needs.items() for need in needed)
        try:
            order = list(needs if in_order else TopologicalSorter(needs).static_order())
        except CycleError as error:
            cycle = [self.statements[index].names[0] for index in reversed(error.args[1])]
            names = " -> ".join(name.name for name in cycle[:12])
            raise CompilationError(f"these bindings depend on one another in a cycle: {names}", cycle[0].span) from None
        for index in order:
            with self.statements[index].span:
                self._statement(self.statements[index])
        if unknown := [name for name in self.substitutions if name not in self.module.bindings]:
            raise CompilationError(f"the loaded module has no input {quoted(unknown)}")
        self.module.bindings = {name: self.module.bindings[name] for name in owners if name in self.module.bindings}
        self.module.statements = {name: self.statements[index] for name, index in owners.items()}
        if compat := self.module.bindings.get("flatppl_compat"):
            with self.module.statements["flatppl_compat"].span:
                require_version(self.text(compat, "`flatppl_compat`"), LANGUAGE_VERSION, "the language")
        return self.module

    def _owners(self) -> dict[str, int]:
        owners: dict[str, int] = {}
        for index, statement in enumerate(self.statements):
            for name in statement.names:
                if not _BINDABLE.fullmatch(name.name) or name.name in ("self", "base"):
                    raise CompilationError(f"`{name.name}` cannot be bound: it is reserved or ill-formed", name.span)
                if name.name in owners:
                    line = self.statements[owners[name.name]].span.location.line
                    raise CompilationError(f"`{name.name}` is already bound on line {line}", name.span)
                if name.name != "_":
                    owners[name.name] = index
        return owners

    def _statement(self, statement: tree.Statement) -> None:
        self.name, count = statement.names[0].name, len(statement.names)
        value = self.resolve(statement.value)
        if not isinstance(value, Node):
            if count > 1:
                raise CompilationError("a module cannot be taken apart; use its members by name")
            self.module.modules[self.name] = value
            return
        for index, name in enumerate(target.name for target in statement.names):
            node = value if count == 1 else graph.Component(statement.span, (value,), index, count, name=name)
            is_declared = node.span == statement.value.span
            if is_declared and isinstance(node, graph.External):
                self.module.externals[name] = node.span.start, node.span.end
            if name in self.constants:
                node, is_declared = graph.Literal(node.span, (), self.constants[name]), False
            if name in self.substitutions:
                node = self._substituted(name, node if is_declared else None)
            if not node.is_named and not isinstance(node, graph.Builtin):
                node.name, node.is_named = name, True
            if name == "_":
                self.module.unnamed.append(node)
            else:
                self.module.bindings[name] = node

    def _substituted(self, name: str, declared: Node | None) -> Node:
        given, span = self.substitutions[name]
        if not isinstance(declared, graph.Parameter | graph.External):
            raise CompilationError(
                f"`{name}` of the loaded module is no `external` or `elementof`, so it cannot be replaced", span
            )
        if given.phase != declared.phase:
            wanted = "a fixed value" if declared.phase == Phase.FIXED else "a parameter, not a constant or a draw"
            raise CompilationError(f"`{name}` of the loaded module must be replaced by {wanted}", span)
        node: Node = graph.Substitute(span, (given, *declared.args), name=name)
        if isinstance(given, graph.Parameter):  # it keeps its identity, so that both modules can reify over it
            self.module.unnamed.append(node)
            node = given
        if isinstance(declared, graph.Parameter):
            self.own_parameters.add(node)
        return node

    def text(self, node: Node, what: str) -> str:
        if not isinstance(node, graph.Literal) or not isinstance(node.value, str):
            raise CompilationError(f"{what} must be a string literal")
        return node.value

    def outdated(self, span: Span, meaning: str) -> None:
        self.module.outdated[span] = meaning

    def node(self, expression: tree.Expression) -> Node:
        result = self.resolve(expression)
        if not isinstance(result, Node):
            raise CompilationError(
                "a module is not a value; use one of its members, as in `module.name`", expression.span
            )
        return result

    def resolve(self, expression: tree.Expression) -> Node | Namespace:
        span = expression.span
        if type(expression) is tree.Literal:
            return graph.Literal(span, (), expression.value, name=self.name)
        with span:
            match expression:
                case tree.Name(name=name):
                    return self._name(span, name)
                case tree.Call():
                    return self._call(expression)
                case tree.Chain():
                    return self._chain(expression)
                case tree.Member():
                    return self._member(expression)
                case tree.Lambda():
                    return SPECIAL_FORMS["->"](self, tree.Call(span, expression, []))
                case tree.Builtin(name=name):
                    return self.builtin(span, name)
        raise CompilationError("an axis can only be a whole index, as in `A[.i]`, inside an aggregation", span)

    def builtin(self, span: Span, name: str) -> Node:
        if name in self._builtins:
            return self._builtins[name]
        if name in ("all", "only"):
            raise CompilationError(f"`{name}` can only be an index")
        if name in SPECIAL_FORMS:
            raise CompilationError(f"`{name}` can only be called, not used as a value")
        if name not in BASE and name not in whole_base():
            known = [
                *BASE,
                *SPECIAL_FORMS,
                *(target.name for statement in self.statements for target in statement.names),
            ]
            raise CompilationError(f"`{name}` is not defined{suggestion(name, known)}")
        return self._builtins.setdefault(name, graph.Builtin(span, (), name, BASE[name], name=name))

    def argument(self, name: str) -> graph.Input | None:
        scope = self.scope
        while scope is not None and not (scope.kind == "lambda" and name in scope.inputs):
            scope = scope.outer
        return scope.inputs[name] if scope else None

    def _bound(self, name: str) -> Node | Namespace | None:
        return self.module.bindings.get(name) or self.module.modules.get(name)

    def _name(self, span: Span, name: str) -> Node | Namespace:
        if (found := self.argument(name) or self._bound(name)) is not None:
            return found
        if name == "_":
            if self.scope is None or self.scope.kind != "fn":
                raise CompilationError("a hole `_` can only stand directly inside `fn(...)`")
            name = f"arg{len(self.scope.inputs) + 1}"
        elif not PLACEHOLDER.fullmatch(name):
            return self.builtin(span, name)
        elif self.scope is None or self.scope.kind != "functionof":
            raise CompilationError(f"the placeholder `{name}` must be listed by the nearest `functionof` or `kernelof`")
        return self.scope.inputs.setdefault(name, graph.Input(span, (), self.scope, name=name))

    def _member(self, member: tree.Member) -> Node | Namespace:
        span, name = member.span, member.name
        if isinstance(member.owner, tree.Name) and member.owner.name in ("self", "base"):
            found = self._bound(name) if member.owner.name == "self" else self.builtin(span, name)
            if found is None:
                raise CompilationError(f"this module has no binding `{name}`")
            return found
        owner = self.resolve(member.owner)
        if isinstance(owner, Node):
            return self.call(span, "get", owner, graph.Literal(span, (), name))
        members: Mapping[str, object] = owner if isinstance(owner, Library) else owner.bindings
        if name not in members or name.startswith("_"):
            raise CompilationError(f"the module has no public member `{name}`{suggestion(name, members)}")
        if isinstance(owner, Library):
            return graph.Builtin(span, (), f"{member.owner.span.text}.{name}", owner[name], name=self.name)
        if owner.bindings[name].phase == Phase.STOCHASTIC:
            raise CompilationError(f"`{name}` is random; a module must export it through `lawof` or `kernelof`")
        return owner.bindings[name]

    def builtin_name(self, callee: tree.Expression) -> str | None:
        """The member of the base module that an expression names, unless the model has bound that name."""
        match callee:
            case tree.Builtin(name=name) | tree.Member(owner=tree.Name(name="base"), name=name):
                return name
            case tree.Name(name=name) if name == "fn" or (self.argument(name) or self._bound(name)) is None:
                return name
        return None

    def call(self, span: Span, name: str, *args: Node, dotted: bool = False) -> Node:
        callee = self.builtin(span, name)
        return graph.Call(
            span, (self.builtin(span, "broadcast"), callee, *args) if dotted else (callee, *args), name=self.name
        )

    def _call(self, call: tree.Call) -> Node | Namespace:
        name = self.builtin_name(call.callee)
        if name in SPECIAL_FORMS:
            return SPECIAL_FORMS[name](self, call)
        if name == "vector" and not call.args and not call.keywords:
            raise CompilationError("a vector needs at least one element", stage="parse")
        if name is not None and name.startswith("builtin_"):
            call = replace(call, args=list(map(self._bare_support, call.args)))
        args = [self.node(call.callee)]
        args += [
            self._selector(arg) if index and name in ("get", "get0") else self.node(arg)
            for index, arg in enumerate(call.args)
        ]
        if name == "builtin_sample":  # its third argument is a size only after a measure, which shows later
            for size in call.args[3:]:
                _check_written_size(size)
        if name in _SIZES:
            _check_written_size(
                call.args[_SIZES[name] - 1] if len(call.args) >= _SIZES[name] else call.keywords.get("size")
            )
        args += map(self.node, call.keywords.values())
        return graph.Call(call.span, tuple(args), tuple(call.keywords), name=self.name)

    def _bare_support(self, given: tree.Expression) -> tree.Expression:
        """The input of `Uniform` is written `record(support = S)`, although no other record can hold a set."""
        if isinstance(given, tree.Call) and self.builtin_name(given.callee) == "record" and not given.args:
            return given.keywords["support"] if list(given.keywords) == ["support"] else given
        return given

    def _selector(self, selector: tree.Expression) -> Node:
        if isinstance(selector, tree.Builtin) and selector.name in ("all", "only"):
            return graph.Builtin(selector.span, (), selector.name, BASE[selector.name])
        if not isinstance(selector, tree.Axis) or self.axes is None:
            return self.node(selector)
        label = self.axis_label(selector, self.axes)
        self.axes.uses.append(label)
        return self.axes.inputs.setdefault(label, graph.Input(selector.span, (), self.axes, name=f".{label}"))

    def axis_label(self, axis: tree.Axis, axes: Axes) -> str:
        if bool(axis.marker) != axes.is_metric:
            raise CompilationError("every axis of a metric sum, and no other, is marked `^` or `_`", axis.span)
        return axis.name + axis.marker

    def _chain(self, chain: tree.Chain) -> Node:
        left = self.node(chain.first)
        result = None
        for link in chain.links:
            span = Span(chain.span.source, chain.span.start, max(link.operand.span.end, chain.span.start))
            right = self.node(link.operand)
            step = self.call(span, link.function, left, right, dotted=link.dotted)
            result = self.call(span, "land", result, step, dotted=link.dotted) if chain.compares and result else step
            left = right if chain.compares else step
        assert result is not None
        return result
