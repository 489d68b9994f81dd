"""The standard module `ext-linear-algebra`."""

from __future__ import annotations

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import Library, Matrix, Real, Square
from flatppl.builtins.standard import factorisations as library
from flatppl.builtins.standard.arguments import reals
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import Record, Tensor, Value, checked_shape, expect, numbers, tensor
from flatppl.values.requirements import require

MODULE = Library()
_AUTOMATIC, _ZERO = P.constant(-1.0), P.constant(0.0)


def _record(**fields: Node) -> Record:
    return Record({name: tensor(node) for name, node in fields.items()})


def _real(x: Node) -> Node:
    return P.real(x) if x.kind == Kind.COMPLEX else x


def _factors(function: library.Routine, a: Node, *shapes: P.Shape, kind: Kind = Kind.REAL) -> list[Node]:
    kind = max(kind, a.kind)
    if not a.size:
        return [P.constant(np.zeros(shape, kind.dtype)) for shape in shapes]
    size = sum(int(np.prod(shape)) for shape in shapes)
    return P.unpack(P.routine(function, [P.inexact(a)], (size,), kind), shapes)


@MODULE.function
def lu(A: Square) -> Value:
    permutation, lower, upper = _factors(library.lu, A, A.shape, A.shape, A.shape)
    return _record(P=_real(permutation), L=lower, U=upper)


@MODULE.function
def svd(A: Matrix) -> Value:
    (m, n), k = A.shape, min(A.shape)
    left, values, right = _factors(library.svd, A, (m, k), (k,), (n, k))
    return _record(U=left, S=_real(values), V=right)


def _singular_values(a: Node) -> Node:
    return _real(_factors(library.singular_values, a, (min(a.shape),))[0])


@MODULE.function
def eigen(A: Square) -> Value:
    """Complex, unless the matrix is known and its results are real."""
    parts = _factors(library.eigen, A, A.shape[:1], A.shape, kind=Kind.COMPLEX)
    if A.kind <= Kind.REAL and all(part.value is not None and not part.value.imag.any() for part in parts):
        parts = [P.real(part) for part in parts]
    return _record(values=parts[0], vectors=parts[1])


def _real_eigenvalues(a: Node, name: str) -> Node:
    if not a.size:
        raise CompilationError(f"`{name}` needs a matrix that is not empty")
    (values,) = _factors(library.eigenvalues, a, a.shape[:1], kind=Kind.COMPLEX)
    # Rounding moves a real eigenvalue off the axis, a double one by the root of the precision.
    is_real = P.absolute(P.imag(values)) <= P.sqrt(_precision(a)) * P.largest(P.modulus(values))
    return require(is_real, P.real(values), f"`{name}` needs a matrix whose eigenvalues are real")


@MODULE.function
def eigmax(A: Square) -> Node:
    return P.largest(_real_eigenvalues(A, "eigmax"))


@MODULE.function
def eigmin(A: Square) -> Node:
    return P.smallest(_real_eigenvalues(A, "eigmin"))


def _precision(a: Node) -> Node:
    return P.routine(library.precision, [P.frozen(_real(P.inexact(P.take(P.flatten(a), 0))))], ())


def _largest_part(a: Node) -> Node:
    return P.largest(P.absolute(P.stack([P.real(a), P.imag(a)]) if a.kind == Kind.COMPLEX else a))


def _hermitian(a: Node) -> Node:
    a = P.inexact(a)
    if not a.size:
        return a
    close = _largest_part(a - P.adjoint(a)) <= 64 * a.shape[0] * _precision(a) * _largest_part(a)
    return require(close, (a + P.adjoint(a)) / 2, "the matrix must be finite, and symmetric or Hermitian")


@MODULE.function
def eigh(A: Square) -> Value:
    values, vectors = _factors(library.eigh, _hermitian(A), A.shape[:1], A.shape)
    return _record(values=_real(values), vectors=vectors)


@MODULE.function
def eigvalsh(A: Square) -> Node:
    return _real(_factors(library.eigvalsh, _hermitian(A), A.shape[:1])[0])


@MODULE.function
def matexp(A: Square) -> Node:
    return _factors(library.exponential, A, A.shape)[0]


@MODULE.function
def kron(A: Matrix, B: Matrix) -> Node:
    (m, n), (p, q) = A.shape, B.shape
    shape = checked_shape((m * p, n * q))
    return P.reshape(P.reshape(A, (m, 1, n, 1)) * P.reshape(B, (1, p, 1, q)), shape)


def _right_side(b: Tensor, a: Node) -> Node:
    node = numbers(b, "`b`", 2 if b.node.ndim > 1 else 1)
    if node.shape[0] != a.shape[0]:
        raise CompilationError(f"`b` must have {a.shape[0]} rows, like the matrix, but is {b.describe()}")
    return node


def _triangular(a: Node, b: Node, lower: bool = True, unit_diagonal: bool = False) -> Node:
    if not lower:
        return P.reverse(_triangular(P.reverse(P.reverse(a), 1), P.reverse(b), True, unit_diagonal))
    size = a.shape[0]
    used = P.where(np.tri(size, k=-1 if unit_diagonal else 0, dtype=bool), a, np.eye(size))
    x = P.solve(used, b, lower=True) if b.size else P.cast(b, max(used.kind, b.kind))
    regular = P.all_of(P.isfinite(used)) & ~P.any_of(P.equal(P.diagonal(used), 0))
    return require(regular, x, "a triangular factor must be finite and not singular")


@MODULE.function
def solve_triangular(A: Square, b: Tensor, lower: bool = True, unit_diagonal: bool = False) -> Node:
    return _triangular(A, _right_side(b, A), lower, unit_diagonal)


@MODULE.function
def lu_solve(factors: Value, b: Tensor) -> Node:
    record = expect(factors, Record, "`factors` of `lu_solve`", "the record that `lu` gives")
    permutation, lower, upper = (numbers(record[name], f"`{name}` of `factors`", 2) for name in "PLU")
    if not permutation.shape == lower.shape == upper.shape == upper.shape[::-1]:
        raise CompilationError("`P`, `L` and `U` must be square matrices of one size")
    x = _triangular(upper, _triangular(lower, P.matmul(permutation, _right_side(b, lower)), True, True), False)
    return require(P.equal(P.diagonal(lower), 1), x, "`L` of `factors` must have ones on its diagonal")


@MODULE.function
def cholesky_solve(L: Square, b: Tensor) -> Node:
    x, diagonal = _triangular(P.adjoint(L), _triangular(L, _right_side(b, L)), False), P.diagonal(L)
    positive = (_real(diagonal) > 0) & P.equal(diagonal, _real(diagonal))
    return require(positive, x, "`L` of `cholesky_solve` must have a real, positive diagonal")


def _cutoff(a: Node, rtol: Node, atol: Node) -> tuple[Node, Node]:
    """The singular values, and the size above which one is kept."""
    values, (rtol, atol) = _singular_values(P.frozen(a)), reals(rtol, atol)
    relative = P.where(P.equal(rtol, -1), max(a.shape) * _precision(a), rtol)
    valid = (relative >= 0) & (atol >= 0) & P.isfinite(rtol + atol) & P.all_of(P.isfinite(a))
    message = "the matrix must be finite, and `rtol` and `atol` finite and at least 0 (or `rtol` = -1)"
    return values, P.frozen(require(valid, P.maximum(atol, relative * P.take(values, 0)), message))


@MODULE.function
def pinv(A: Matrix, rtol: Real = _AUTOMATIC, atol: Real = _ZERO) -> Node:
    a = P.inexact(A)
    if not a.size:
        return P.transpose(a)
    values, cutoff = _cutoff(a, rtol, atol)
    return P.valid_if(~P.isnan(cutoff), P.routine(library.pseudoinverse, [a, values, cutoff], a.shape[::-1], a.kind))


@MODULE.function
def lstsq(A: Matrix, b: Tensor, rtol: Real = _AUTOMATIC, atol: Real = _ZERO) -> Node:
    return P.matmul(pinv(A, rtol, atol), _right_side(b, A))


@MODULE.function
def rank(A: Matrix, rtol: Real = _AUTOMATIC, atol: Real = _ZERO) -> Node:
    if not A.size:
        return P.constant(0)
    values, cutoff = _cutoff(P.inexact(A), rtol, atol)
    return P.valid_if(~P.isnan(cutoff), P.total(values > cutoff))


@MODULE.function
def cond(A: Matrix) -> Node:
    if not A.size:
        raise CompilationError("`cond` needs a matrix that is not empty")
    values = _singular_values(A)
    least = P.take(values, values.size - 1)
    return P.where(least <= 0, np.inf, P.take(values, 0) / least)
