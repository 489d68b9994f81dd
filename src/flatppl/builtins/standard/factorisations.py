"""The library routines behind `ext-linear-algebra`, for NumPy and JAX. Several results are flattened and joined."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
lazy import jax
lazy from jax import lax

from flatppl.program import scipy_linalg

Routine = Callable[..., Any]
_MOST_SQUARINGS = 64


def _joined(xp: Any, *parts: Any) -> Any:
    return xp.concatenate([part.ravel() for part in parts])


def precision(xp: Any, x: Any) -> Any:
    return xp.finfo(x.dtype).eps


def lu(xp: Any, a: Any) -> Any:
    permutation, lower, upper = scipy_linalg(xp).lu(a)
    return _joined(xp, permutation.T, lower, upper)


def svd(xp: Any, a: Any) -> Any:
    """The phases are fixed, so that both executors give the same vectors."""
    left, values, right = xp.linalg.svd(a, full_matrices=False)
    phase = _phase(xp, left)
    return _joined(xp, left / phase, values, right.conj().T / phase)


def singular_values(xp: Any, a: Any) -> Any:
    return xp.linalg.svd(a, compute_uv=False)


def _at_largest(xp: Any, vectors: Any, of: Any) -> Any:
    """For each column, its entry where the same column of `of` is first largest, but for rounding."""
    size = abs(of)
    first = xp.argmax(size >= size.max(0) * (1 - 16 * precision(xp, size)), axis=0)
    return xp.take_along_axis(vectors, first[None], axis=0)


def _phase(xp: Any, vectors: Any) -> Any:
    largest = _at_largest(xp, vectors, vectors)
    return largest / abs(largest)


def eigh(xp: Any, a: Any) -> Any:
    values, vectors = xp.linalg.eigh(a)
    return _joined(xp, values, vectors / _phase(xp, vectors))


def eigvalsh(xp: Any, a: Any) -> Any:
    return xp.linalg.eigvalsh(a)


def _pivoted_eig(xp: Any, a: Any) -> tuple[Any, Any]:
    """Eigenvalues in rising order, and eigenvectors whose largest entry is 1."""
    values, vectors = xp.linalg.eig(a)
    order = xp.lexsort((values.imag, values.real))
    return values[order] + 0j, (vectors / _at_largest(xp, vectors, vectors))[:, order] + 0j


@cache
def _eig(xp: Any) -> Callable[[Any], tuple[Any, Any]]:
    """JAX has no derivative of eigenvectors, and so no second derivative of eigenvalues."""
    if xp is np:
        return lambda a: _pivoted_eig(np, a)
    eig = jax.custom_jvp(lambda a: _pivoted_eig(xp, a))

    @eig.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        values, vectors = eig(*primals)
        change = xp.linalg.solve(vectors, tangents[0] @ vectors)
        own = xp.eye(values.size, dtype=bool)
        turn = vectors @ xp.where(own, 0, change / xp.where(own, 1, values - values[:, None]))
        return (values, vectors), (xp.diagonal(change), turn - vectors * _at_largest(xp, turn, vectors))

    return eig


def eigen(xp: Any, a: Any) -> Any:
    values, vectors = _eig(xp)(a)
    return _joined(xp, values, vectors / xp.sqrt((vectors * vectors.conj()).real.sum(0)))


def eigenvalues(xp: Any, a: Any) -> Any:
    return _eig(xp)(a)[0]


def exponential(xp: Any, a: Any) -> Any:
    if xp is np:
        return scipy_linalg(np).expm(a).ravel()
    # JAX's own scales down too little, which costs up to eight digits.
    halvings = xp.maximum(0, xp.ceil(xp.log2(abs(lax.stop_gradient(a)).sum(0).max() / 4)))

    def square(power: Any, step: Any) -> tuple[Any, None]:
        return lax.cond(step < halvings, lambda x: x @ x, lambda x: x, power), None

    small = scipy_linalg(xp).expm(a / 2**halvings, max_squarings=1)
    return xp.where(halvings <= _MOST_SQUARINGS, lax.scan(square, small, xp.arange(_MOST_SQUARINGS))[0], np.nan).ravel()


def pseudoinverse(xp: Any, a: Any, values: Any, cutoff: Any) -> Any:
    def truncated(a: Any) -> Any:
        left, sizes, right = xp.linalg.svd(a, full_matrices=False)
        kept = values > cutoff
        return (right.conj().T * xp.where(kept, 1 / xp.where(kept, sizes, 1), 0)) @ left.conj().T

    if xp is np:
        return truncated(a)
    # JAX's derivative of `pinv` holds at repeated singular values, but only if all that are dropped are 0.
    noise = float(max(a.shape) * precision(xp, values))
    exact_rank = ((values > cutoff) == (values > noise * values[0])).all()
    return lax.cond(exact_rank, lambda a: xp.linalg.pinv(a, rtol=noise), truncated, a)
