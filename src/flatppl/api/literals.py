"""Values to FlatPPL text, and literals of a model to Python values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatppl.errors import CompilationError
from flatppl.graph.nodes import ModuleGraph
from flatppl.syntax import tree
from flatppl.syntax.tokens import ESCAPES
from flatppl.values.data import Fields, Items, Table, Tensor, Text, Tuple, Value, nodes_of
from flatppl.values.states import STATE_TAG, is_state

_ESCAPED = {ord(character): f"\\{letter}" for letter, character in ESCAPES.items()}
_NAMED_NUMBERS = {"inf": math.inf, "pi": math.pi, "im": 1j}


@dataclass(frozen=True)
class Fixed:
    """`fixed(value)` in a literal."""

    value: Any


@dataclass(frozen=True)
class Reference:
    """A binding that a literal names."""

    name: str


def number_text(x: complex) -> str:
    if isinstance(x, complex):
        return f"base.complex({number_text(x.real)}, {number_text(x.imag)})"
    return repr(x).lower().replace("inf", "base.inf")


def _array_text(array: Any, levels: tuple[int, ...]) -> str:
    if not levels:
        return number_text(array.item())
    outer, inner = array.shape[: levels[0]], array.shape[levels[0] :]
    if 0 in outer:  # a size of 0 may be computed, but not written
        sizes = ", ".join(str(length or "1 - 1") for length in outer)
        return f"base.fill({_array_text(np.zeros(inner, array.dtype), levels[1:])}, [{sizes}])"
    if len(outer) > 1:
        flat = _array_text(array.reshape(-1), (1,))
        return f"base.array({flat}, {list(array.shape)}, {list(range(1, array.ndim + 1))})"
    items = (_array_text(item, levels[1:]) for item in array) if inner else map(number_text, array.tolist())
    return f"[{', '.join(items)}]"


def written(value: Value) -> str:
    """An expression for a known value. It names built-ins through `base`, since a model may have rebound them."""
    if isinstance(value, Text):
        return f'"{value.text.translate(_ESCAPED)}"'
    if is_state(value):
        octets = nodes_of(value)[0].value
        tagged = np.concatenate([np.broadcast_to(STATE_TAG, (*octets.shape[:-1], STATE_TAG.size)), octets], -1)
        return f"base.rngstate{'.' * (octets.ndim > 1)}({tagged.tolist()})"
    if isinstance(value, Fields):
        fields = ", ".join(f"{name} = {written(field)}" for name, field in value.fields.items())
        return f"base.{'table' if isinstance(value, Table) else 'record'}({fields})"
    if isinstance(value, Tuple | Items):
        items = ", ".join(map(written, value.items))
        return f"({items})" if isinstance(value, Tuple) else f"[{items}]"
    assert isinstance(value, Tensor)
    return _array_text(np.asarray(value.node.value), value.levels)


def as_python(value: Value) -> Any:
    """A copy of a known value."""
    if isinstance(value, Text):
        return value.text
    if isinstance(value, Fields):
        return {name: as_python(field) for name, field in value.fields.items()}
    if isinstance(value, Tuple | Items):
        return (tuple if isinstance(value, Tuple) else list)(map(as_python, value.items))
    assert isinstance(value, Tensor)
    return np.array(value.node.value) if value.node.shape else value.node.value.item()


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.ndarray)


def _vector(items: list[Any]) -> Any:
    return np.array(items) if all(map(_is_numeric, items)) and len(set(map(np.shape, items))) == 1 else items


def _built(name: str | None, args: list[Any], keywords: Mapping[str, Any]) -> Any:
    """What a built-in that only arranges its arguments gives, or None."""
    if keywords:
        return dict(keywords) if name in ("record", "table") else None
    if name in ("vector", "tuple", "fixed"):
        return _vector(args) if name == "vector" else tuple(args) if name == "tuple" else Fixed(*args)
    if not all(map(_is_numeric, args)):
        return None
    if name == "array":
        data, size, order = args
        return data.reshape(size[order - 1]).transpose(np.argsort(order))
    arrangements = {"neg": lambda x: -1 * x, "complex": complex, "rowstack": np.array, "colstack": np.transpose}
    return arrangements[name](*args) if name in arrangements else None


def literal(expression: tree.Expression, module: ModuleGraph) -> Any:
    """The Python value of an expression that is written out in full."""

    def builtin(name: tree.Expression) -> str | None:
        match name:
            case tree.Builtin() | tree.Member(owner=tree.Name(name="base")):
                return name.name
            case tree.Name() if name.name not in module.statements:
                return name.name
        return None

    value = None
    match expression:
        case tree.Literal():
            value = expression.value.copy() if isinstance(expression.value, np.ndarray) else expression.value
        case tree.Name(name=name) | tree.Member(owner=tree.Name(name="self"), name=name) if name in module.bindings:
            value = Reference(name)
        case tree.Call():
            args = [literal(arg, module) for arg in expression.args]
            keywords = {name: literal(arg, module) for name, arg in expression.keywords.items()}
            value = _built(builtin(expression.callee), args, keywords)
        case _:
            value = _NAMED_NUMBERS.get(builtin(expression) or "")
    if value is None:
        raise CompilationError("this is not a literal", expression.span, "constant")
    return value
