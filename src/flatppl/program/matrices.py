"""Dense linear algebra on single matrices. A singular or indefinite argument gives NaN."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.node import Kind, Node
from flatppl.program.routines import routine
from flatppl.program.shaping import cast, flatten, reshape, take, transpose


def scipy_linalg(xp: Any) -> Any:
    return import_module("scipy.linalg" if xp is np else "jax.scipy.linalg")


def inexact(x: Node) -> Node:
    return cast(x, max(x.kind, Kind.REAL))


def adjoint(x: Node) -> Node:
    return transpose(ew.conj(x) if x.kind == Kind.COMPLEX else x)


def diagonal(x: Node, offset: int = 0) -> Node:
    return take(flatten(x), np.diagonal(np.arange(x.size).reshape(x.shape), offset))


def factor_with(xp: Any, a: Any) -> Any:
    return xp.linalg.cholesky(a)


def cholesky(a: Node) -> Node:
    """The lower factor of the Hermitian part of `a`."""
    return routine(factor_with, [0.5 * (a + adjoint(a))], a.shape, inexact(a).kind, stacks=True)


def solve_with(xp: Any, a: Any, b: Any) -> Any:
    x = xp.linalg.solve(a, b)
    return xp.where(xp.isfinite(x), x, np.nan)


def solve_lower_with(xp: Any, a: Any, b: Any) -> Any:
    if xp is np and a.ndim > 2:
        return np.linalg.solve(np.tril(a), b)
    return scipy_linalg(xp).solve_triangular(a, b, lower=True, check_finite=False)


def solve(a: Node, b: Node, lower: bool = False) -> Node:
    """`x` with `a x = b`, for a vector or a matrix `b`. With `lower`, only that triangle of `a` is read."""
    kind = max(a.kind, b.kind, Kind.REAL)
    columns = reshape(b, (b.shape[0], 1)) if b.ndim == 1 else b
    args = [cast(a, kind), cast(columns, kind)]
    return reshape(routine(solve_lower_with if lower else solve_with, args, columns.shape, kind, stacks=True), b.shape)


def _det(xp: Any, a: Any) -> Any:
    return xp.linalg.det(a)


def log_abs_det_with(xp: Any, a: Any) -> Any:
    return xp.linalg.slogdet(a)[1]


def det(a: Node) -> Node:
    return routine(_det, [inexact(a)], (), inexact(a).kind, stacks=True)


def log_abs_det(a: Node) -> Node:
    return routine(log_abs_det_with, [inexact(a)], (), stacks=True)
