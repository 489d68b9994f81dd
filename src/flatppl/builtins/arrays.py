"""Building, reshaping and combining arrays."""

from __future__ import annotations

import math

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import Integer, Real, Size, Vector, builtin
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import (
    Items,
    Tensor,
    Tuple,
    Value,
    checked_shape,
    concatenated,
    elements,
    known,
    length_of,
    numbers,
    select_rows,
    shape_from,
    tensor,
    vector_of,
)
from flatppl.values.requirements import require


@builtin
def vector(*elements: Value) -> Value:
    return vector_of(elements)


@builtin
def cat(*parts: Value) -> Value:
    return concatenated(parts)


@builtin
def array(data: Vector, size: Size, dimorder: Size) -> Node:
    if sorted(dimorder) != list(range(1, len(size) + 1)):
        raise CompilationError(f"`dimorder` of `array` must be a permutation of 1 to {len(size)}")
    if math.prod(size) != data.size:
        raise CompilationError(f"{data.size} numbers do not fill an array of shape {list(size)}")
    return P.transpose(P.reshape(data, tuple(size[axis - 1] for axis in dimorder)), np.argsort(dimorder).tolist())


@builtin
def fill(x: Tensor, size: Size) -> Value:
    return Tensor(P.broadcast(x.node, checked_shape(size + x.node.shape)), (len(size), *x.levels))


@builtin
def zeros(size: Size) -> Node:
    return P.broadcast(0.0, size)


@builtin
def ones(size: Size) -> Node:
    return P.broadcast(1.0, size)


def _count(n: int, what: str) -> int:
    if n < 1:
        raise CompilationError(f"{what} must be at least 1, not {n}")
    return checked_shape((n,))[0]


@builtin
def eye(n: int) -> Node:
    checked_shape((_count(n, "`n` of `eye`"), n))
    return P.constant(np.eye(n))


@builtin
def onehot(i: Integer, n: int) -> Node:
    ones = P.cast(P.equal(i, np.arange(1, _count(n, "`n` of `onehot`") + 1)), Kind.REAL)
    return require((i >= 1) & (i <= n), ones, f"`i` of `onehot` must be between 1 and {n}")


@builtin
def linspace(from_: Real, to: Real, n: int) -> Node:
    t = np.linspace(0.0, 1.0, _count(n, "`n` of `linspace`"))
    return require(P.equal(from_, to) | (n > 1), (1 - t) * from_ + t * to, "`linspace` of one point needs equal ends")


@builtin
def extlinspace(from_: Real, to: Real, n: int) -> Node:
    return P.concatenate([np.array([-math.inf]), linspace(from_, to, n), np.array([math.inf])])


@builtin
def rowstack(vs: Value) -> Node:
    if not isinstance(vs, Tensor) or vs.levels != (1, 1):
        raise CompilationError(f"only a vector of vectors of one length can be stacked, not {vs.describe()}")
    return vs.node


@builtin
def colstack(vs: Value) -> Node:
    return P.transpose(rowstack(vs))


def _per_axis(A: Tensor, size: Size, what: str) -> tuple[int, ...]:
    if len(size) != len(A.outer_shape) or 0 in size:
        raise CompilationError(f"{what} needs one positive number for each axis of {A.describe()}")
    return A.node.shape[len(size) :]


def _interleaved(first: Size, second: Size) -> tuple[int, ...]:
    return tuple(length for pair in zip(first, second, strict=True) for length in pair)


@builtin
def tile(A: Tensor, size: Size) -> Value:
    _per_axis(A, size, "`size` of `tile`")
    return joinblocks(Tensor(P.broadcast(A.node, checked_shape(size + A.node.shape)), (len(size), *A.levels)))


@builtin
def splitblocks(A: Tensor, blocksize: Size) -> Value:
    inner, rank = _per_axis(A, blocksize, "`blocksize` of `splitblocks`"), len(blocksize)
    if any(length % block for length, block in zip(A.outer_shape, blocksize, strict=True)):
        raise CompilationError(f"blocks of shape {list(blocksize)} do not divide {A.describe()}")
    counts = tuple(length // block for length, block in zip(A.outer_shape, blocksize, strict=True))
    node = P.reshape(A.node, _interleaved(counts, blocksize) + inner)
    order = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), *range(2 * rank, node.ndim)]
    return Tensor(P.transpose(node, order), (rank, *A.levels))


@builtin
def joinblocks(A: Tensor) -> Value:
    if len(A.levels) < 2 or A.levels[0] != A.levels[1]:
        raise CompilationError(f"`joinblocks` takes an array of arrays of the same rank, not {A.describe()}")
    rank, shape = A.levels[0], A.node.shape
    order = [*_interleaved(tuple(range(rank)), tuple(range(rank, 2 * rank))), *range(2 * rank, len(shape))]
    joined = tuple(shape[axis] * shape[rank + axis] for axis in range(rank))
    return Tensor(P.reshape(P.transpose(A.node, order), joined + shape[2 * rank :]), A.levels[1:])


@builtin
def partition(xs: Tensor, spec: Tensor) -> Value:
    sizes = [
        int(size) for size in np.atleast_1d(known(numbers(spec, "`spec` of `partition`", kind=Kind.INT), "`spec`"))
    ]
    if not spec.levels:
        return splitblocks(xs, shape_from(spec))
    if sum(sizes) != length_of(xs) or min(sizes) < 1:
        raise CompilationError(f"pieces of lengths {sizes} do not make up {xs.describe()}")
    ends = np.cumsum(sizes)
    return vector_of([select_rows(xs, np.arange(end - size, end)) for size, end in zip(sizes, ends, strict=True)])


@builtin
def reverse(xs: Value) -> Value:
    return select_rows(xs, np.arange(length_of(xs))[::-1])


@builtin
def addaxes(A: Tensor, n_leading: int, n_trailing: int) -> Value:
    if not A.levels or min(n_leading, n_trailing) < 0 or n_leading + n_trailing > 16:
        raise CompilationError("`addaxes` takes an array and two counts from 0 to 16")
    outer = (1,) * n_leading + A.outer_shape + (1,) * n_trailing
    return Tensor(P.reshape(A.node, checked_shape(outer + A.node.shape[A.levels[0] :])), (len(outer), *A.levels[1:]))


@builtin
def blockdiagmat(mats: Value) -> Node:
    blocks = [numbers(block, "each element of `mats`", 2) for block in elements(mats)]
    if not blocks:
        raise CompilationError("`blockdiagmat` needs at least one matrix")
    checked_shape(tuple(sum(block.shape[axis] for block in blocks) for axis in (0, 1)))
    width, start, rows = sum(block.shape[1] for block in blocks), 0, []
    for block in blocks:
        rows.append(P.scatter_add(block, start + np.arange(block.shape[1]), width, axis=1))
        start += block.shape[1]
    return P.concatenate(rows)


@builtin
def bandedmat(v: Vector, rows: int) -> Node:
    checked_shape((_count(rows, "`rows` of `bandedmat`"), rows + v.size - 1))
    offset = np.arange(rows + v.size - 1) - np.arange(rows)[:, None]
    return P.where((offset >= 0) & (offset < v.size), P.take(v, np.clip(offset, 0, v.size - 1)), 0)


@builtin
def crosscorr(v: Vector, kernel: Vector) -> Node:
    if not 0 < kernel.size <= v.size:
        raise CompilationError(f"a kernel of length {kernel.size} does not fit in a vector of length {v.size}")
    checked_shape((v.size - kernel.size + 1, kernel.size))
    return P.matmul(P.take(v, np.arange(v.size - kernel.size + 1)[:, None] + np.arange(kernel.size)), kernel)


@builtin
def conv(v: Vector, kernel: Vector) -> Node:
    return crosscorr(v, P.reverse(kernel))


@builtin
def lengthof(x: Value) -> int:
    return length_of(x)


def _extents(x: Value) -> tuple[int, ...]:
    return x.outer_shape if isinstance(x, Tensor) and x.levels else (length_of(x),)


@builtin
def sizeof(x: Value) -> Node:
    if not isinstance(x, Tensor | Items):
        raise CompilationError(f"`sizeof` takes an array, not {x.describe()}")
    return P.constant(np.array(_extents(x)))


def _indices(x: Value, first: int) -> Value:
    indices = tuple(tensor(np.arange(first, first + length)) for length in _extents(x))
    return indices[0] if len(indices) == 1 else Tuple(indices)


@builtin
def indicesof(x: Value) -> Value:
    return _indices(x, 1)


@builtin
def indicesof0(x: Value) -> Value:
    return _indices(x, 0)
