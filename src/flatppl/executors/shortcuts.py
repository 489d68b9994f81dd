"""Steps that NumPy does in fewer or quicker calls than the program spells out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.program import Kind, Node

_MOST_FILLED = 2048
#: `dot` copies a matrix that is a strided view.
_LARGEST_SMALL_MATRIX = 2**14


@dataclass(frozen=True)
class _Dot(P.Op):
    """The sum of a product over the last axis, without the product in between."""

    copies = True

    def numpy(self, node: Node) -> Callable[..., Any]:
        return np.vecdot if node.shape else np.ndarray.dot


@dataclass(frozen=True)
class _Vector(P.Op):
    """A vector of scalars, in one step."""

    def numpy(self, node: Node) -> Callable[..., Any]:
        return lambda *scalars: np.array(scalars, node.kind.dtype)


@dataclass(frozen=True)
class _Filled(P.Op):
    """A small broadcast, for which a copy is quicker to make than a view."""

    copies = True

    def numpy(self, node: Node) -> Callable[..., Any]:
        shape, dtype = node.shape, node.kind.dtype

        def filled(x: Any) -> Any:
            result = np.empty(shape, dtype)
            result[...] = x
            return result

        return filled


@dataclass(frozen=True)
class _Product(P.Op):
    """A matrix times a vector."""

    copies = True

    def numpy(self, node: Node) -> Callable[..., Any]:
        return np.ndarray.dot


def _matrix_and_vector(node: Node) -> tuple[Node, Node] | None:
    """The factors, if `node` is such a product, which a program spells with the vector as a column."""
    if isinstance(node.op, P.Reshape) and node.ndim == 1 and isinstance(node.args[0].op, P.Matmul):
        matrix, column = node.args[0].args
        is_vector = isinstance(column.op, P.Reshape) and column.args[0].shape == matrix.shape[1:] == (column.size,)
        if is_vector and matrix.size <= _LARGEST_SMALL_MATRIX:
            return matrix, column.args[0]
    return None


def _is_one_scalar(node: Node) -> bool:
    return isinstance(node.op, P.Reshape) and not node.args[0].shape


def with_fewer_steps(outputs: Sequence[Node]) -> list[Node]:
    nodes = P.ancestors(outputs)
    uses = Counter([*outputs, *(arg for node in nodes for arg in node.args)])
    new: dict[Node, Node] = {}

    @cache
    def as_array(number: Node) -> Node:
        """Beside an array, NumPy would convert a scalar at each call."""
        return Node(number.op, (), (), number.kind, np.asarray(number.value))

    for node in nodes:
        op, args = node.op, node.args
        if isinstance(op, P.Sum) and op.axes == (node.ndim,) and node.kind == Kind.REAL and args[0].op is P.mul:
            length = args[0].shape[-1]
            if uses[args[0]] == 1 and length > 32 and all(x.shape[-1:] == (length,) for x in args[0].args):
                op, args = _Dot(), args[0].args
        elif isinstance(op, P.Concatenate) and node.shape == (len(args),) and all(map(_is_one_scalar, args)):
            op, args = _Vector(), tuple(arg.args[0] for arg in args)
        elif isinstance(op, P.Broadcast) and node.size <= _MOST_FILLED:
            op = _Filled()
        elif (factors := _matrix_and_vector(node)) is not None and uses[args[0]] == 1:
            op, args = _Product(), factors
        is_ufunc = node.shape and isinstance(op, P.Elementwise) and isinstance(op.formula, str)
        args = tuple(as_array(x) if is_ufunc and x.value is not None and not x.shape else new[x] for x in args)
        if op is P.frozen:
            new[node] = args[0]
        else:  # all are made anew, so that they keep their order, in which each array is used soon after it is made
            new[node] = Node(op, args, node.shape, node.kind, node.value) if args else node
    return [new[node] for node in outputs]
