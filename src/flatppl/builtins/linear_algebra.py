"""Linear algebra."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import Matrix, Square, Vector, builtin
from flatppl.builtins.scalars import conjugate
from flatppl.errors import CompilationError
from flatppl.program import Node
from flatppl.values.data import Record, Tensor, Value, checked_shape, numbers, tensor
from flatppl.values.requirements import require


@builtin
def transpose(A: Tensor) -> Tensor:
    if A.levels == (1,):
        return replace(A, transposed=not A.transposed)
    return tensor(P.transpose(numbers(A, "the argument of a transpose", 2)))


@builtin
def adjoint(A: Tensor) -> Value:
    return transpose(replace(A, node=conjugate(A.node)))


@builtin
def det(A: Square) -> Node:
    return P.det(A)


@builtin
def logabsdet(A: Square) -> Node:
    return P.log_abs_det(A)


@builtin
def inv(A: Square) -> Node:
    return P.solve(A, P.constant(np.eye(A.shape[0])))


@builtin
def trace(A: Square) -> Node:
    return P.total(P.diagonal(A))


def require_rows(A: Node, b: Node) -> None:
    if A.shape[0] != b.shape[0]:
        raise CompilationError(f"a matrix with {A.shape[0]} rows does not fit an operand with {b.shape[0]}")


@builtin
def linsolve(A: Square, b: Vector) -> Node:
    require_rows(A, b)
    x = P.solve(A, b)
    is_solved = P.all_of(~P.isnan(x)) | P.any_of(P.isnan(A)) | P.any_of(P.isnan(b))
    return require(is_solved, x, "the matrix of a linear solve is singular")


def _qr(xp: Any, a: Any) -> Any:
    return xp.concatenate(xp.linalg.qr(a))


@builtin
def qr(A: Matrix) -> Value:
    m, n = A.shape
    if m < n:
        raise CompilationError("`qr` needs at least as many rows as columns")
    both = P.routine(_qr, [P.inexact(A)], (m + n, n), P.inexact(A).kind)
    return Record({"Q": tensor(P.section(both, 0, m)), "R": tensor(P.section(both, m, m + n))})


@builtin
def lower_cholesky(A: Square) -> Node:
    return P.cholesky(A)


@builtin
def row_gram(A: Matrix) -> Node:
    checked_shape(A.shape[:1] * 2)
    return P.matmul(A, P.adjoint(A))


@builtin
def col_gram(A: Matrix) -> Node:
    checked_shape(A.shape[1:] * 2)
    return P.matmul(P.adjoint(A), A)


@builtin
def self_outer(x: Vector) -> Node:
    checked_shape(x.shape * 2)
    return P.expand(x) * conjugate(x)


@builtin
def cross(a: Vector, b: Vector) -> Node:
    if (a.size, b.size) != (3, 3):
        raise CompilationError("`cross` takes two vectors of length 3")
    ahead, behind = np.array([1, 2, 0]), np.array([2, 0, 1])
    return P.take(a, ahead) * P.take(b, behind) - P.take(a, behind) * P.take(b, ahead)


@builtin
def diagmat(x: Vector) -> Node:
    checked_shape(x.shape * 2)
    return P.where(np.eye(x.size, dtype=bool), x, 0)


@builtin
def diag(A: Matrix, k: int = 0) -> Node:
    return P.diagonal(A, max(-A.shape[0], min(k, A.shape[1])))


@builtin
def quadform(A: Square, x: Vector) -> Node:
    require_rows(A, x)
    return P.total(conjugate(x) * P.matmul(A, x))
