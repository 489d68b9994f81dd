"""Orthogonal polynomials by their three-term recurrence, for a degree that may be known only at run time."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
lazy from jax import lax

from flatppl import program as P
from flatppl.program import Node
from flatppl.values.requirements import require

MOST_DEGREE = 100_000
#: Up to here a known degree becomes plain arithmetic, which fuses with its neighbours.
_MOST_UNROLLED = 12


def recurrence(coefficients: Callable[..., tuple[Any, Any, Any]]) -> Callable[..., Node]:
    """`f(n, x, *indices)` with `f_0 = 1` and `f_{k+1} = (a x + b) f_k - c f_{k-1}`.

    `coefficients(k, *indices)` gives `a`, `b` and `c`, from numbers, arrays or nodes alike.
    """

    def advance(k: Any, before: list[Any], current: list[Any], x: Any, *indices: Any) -> list[Any]:
        """One step of the polynomial and of its derivatives."""
        a, b, c = coefficients(k, *indices)
        ahead = [(a * x + b) * now - c * past for past, now in zip(before, current, strict=True)]
        return [ahead[0], *(ahead[r] + r * a * current[r - 1] for r in range(1, len(ahead)))]

    @cache
    def derivative(order: int) -> P.Elementwise:
        def formula(xp: Any, *args: Any) -> Any:
            n, x, *indices = xp.broadcast_arrays(*args)

            def step(k: Any, state: Any) -> Any:
                ahead = advance(xp.asarray(k, x.dtype), *state, x, *indices)
                return state[1], [xp.where(k < n, new, old) for new, old in zip(ahead, state[1], strict=True)]

            zero, steps = xp.zeros_like(x), xp.where(n <= MOST_DEGREE, n, 0).max(initial=0).astype(np.int32)
            state = [zero] * (order + 1), [zero + 1] + [zero] * order
            if xp is np:
                return reduce(lambda state, k: step(k, state), range(steps), state)[1][order][()]
            return lax.fori_loop(np.int32(0), steps, step, state)[1][order]

        def partials(n: Node, x: Node, *rest: Node) -> list[Node | None]:
            return [None, derivative(order + 1)(n, x, *rest[:-1]), *[None] * len(rest[:-1])]

        return P.Elementwise(f"{coefficients.__name__}_{order}", formula, partials, derivative="ours")

    def unrolled(n: Node, x: Node, *indices: Node) -> Node | None:
        degree = P.uniform_value(n)
        if degree is None or degree > _MOST_UNROLLED:
            return None
        before, current = [P.constant(0.0)], [P.constant(1.0)]
        for k in range(int(degree)):
            before, current = current, advance(k, before, current, x, *indices)
        return current[0]

    derivative(0).rules.append(unrolled)

    def polynomial(n: Node, x: Node, *indices: Node) -> Node:
        message = f"the degree of a polynomial must be from 0 to {MOST_DEGREE:,}"
        return require((n >= 0) & (n <= MOST_DEGREE), derivative(0)(n, x, *indices), message)

    return polynomial
