"""A traced JAX function as a program, so that it gets the stages and needs no compilation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from flatppl import program as P
from flatppl.program import Kind, Node

_JAX_HOME = str(Path(jax.__file__).parent)


def _divided(a: Node, b: Node) -> Node:
    if a.kind != Kind.REAL:
        raise P.NotStaged("division of integers")
    return a / b


def _chosen(which: Node, *cases: Node) -> Node:
    if which.kind != Kind.BOOL:
        raise P.NotStaged("a choice by number")
    return P.where(which, cases[1], cases[0])


def _logical(op: Callable[..., Node]) -> Callable[..., Node]:
    def apply(*args: Node) -> Node:
        if args[0].kind != Kind.BOOL:
            raise P.NotStaged("bitwise arithmetic")
        return op(*args)

    return apply


def _converted(x: Node, new_dtype: Any, **_: Any) -> Node:
    if x.kind == Kind.REAL and np.dtype(new_dtype).kind != "f":
        raise P.NotStaged("rounding by a cast")
    return P.cast(x, P.constant(np.zeros((), new_dtype)).kind)


def _spread(x: Node, shape: P.Shape, broadcast_dimensions: Sequence[int], **_: Any) -> Node:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return P.broadcast(P.reshape(x, tuple(sizes.get(axis, 1) for axis in range(len(shape)))), shape)


def _sliced(x: Node, start_indices: Any, limit_indices: Any, strides: Any) -> Node:
    for axis, ends in enumerate(zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)):
        x = x if ends == (0, x.shape[axis], 1) else P.take(x, np.arange(*ends), axis)
    return x


def _gathered(x: Node, index: Node, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> Node:
    """Only `x[index]`, for known indices within range."""
    leading = index.ndim - 1
    expected = (tuple(range(leading, leading + x.ndim - 1)), (0,), (0,), (), ())
    if index.value is None or tuple(dimension_numbers) != expected or tuple(slice_sizes) != (1, *x.shape[1:]):
        raise P.NotStaged("a general gather")
    if ((index.value < 0) | (index.value >= x.shape[0])).any():
        raise P.NotStaged("an index out of range")
    return P.take(x, index.value[..., 0])


def _dot(a: Node, b: Node, dimension_numbers: Any, **_: Any) -> Node:
    (left, right), stacked = dimension_numbers
    if any(stacked) or len(left) != 1 or b.ndim > 2:
        raise P.NotStaged("a general contraction")
    return P.matmul(P.move_axis(a, left[0], -1), P.move_axis(b, right[0], 0))


def _log_of_sum(a: Node, b: Node) -> Node:
    a, b = (b, a) if P.uniform_value(a) == 0 else (a, b)
    return -P.log_sigmoid(-a) if P.uniform_value(b) == 0 else P.log_mixture([a, b])


def _integer_power(x: Node, y: int) -> Node:
    return P.square(x) if y == 2 else _divided(P.cast(1, x.kind), x) if y == -1 else x**y


_SAME_NAME = "add sub mul neg exp log log1p expm1 sqrt square sin cos tan sinh cosh tanh atan atan2 asinh lgamma floor"
#: Primitives whose parameters do not change their meaning.
_ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: getattr(P, name) for name in _SAME_NAME.split()},
    **{"abs": P.absolute, "max": P.maximum, "min": P.minimum, "pow": P.power, "logistic": P.sigmoid, "div": _divided},
    **{"sign": P.sign, "is_finite": P.isfinite, "stop_gradient": P.frozen, "select_n": _chosen, "copy": lambda x: x},
    **{"lt": P.less, "le": P.less_equal, "gt": lambda a, b: b < a, "ge": lambda a, b: b <= a, "eq": P.equal},
    **{"and": _logical(P.logical_and), "or": _logical(P.logical_or), "not": _logical(P.logical_not)},
    **{"ne": lambda a, b: ~P.equal(a, b), "rsqrt": lambda x: 1 / P.sqrt(x)},
}
_WITH_PARAMETERS: dict[str, Callable[..., Node]] = {
    "broadcast_in_dim": _spread,
    "concatenate": lambda *parts, dimension: P.concatenate(parts, dimension),
    "convert_element_type": _converted,
    "dot_general": _dot,
    "gather": _gathered,
    "integer_pow": _integer_power,
    "reduce_and": lambda x, axes, **_: P.all_of(x, axes),
    "reduce_max": lambda x, axes, **_: P.largest(x, axes),
    "reduce_or": lambda x, axes, **_: P.any_of(x, axes),
    "reduce_sum": lambda x, axes, **_: P.total(x, axes),
    "reshape": lambda x, new_sizes, dimensions, **_: P.reshape(P.transpose(x, dimensions or range(x.ndim)), new_sizes),
    "rev": lambda x, dimensions: reduce(P.reverse, dimensions, x),
    "slice": _sliced,
    "squeeze": lambda x, dimensions: P.reshape(x, P.without(x.shape, dimensions)),
    "stack": lambda *parts, axis: P.stack(parts, axis),
    "transpose": lambda x, permutation: P.transpose(x, permutation),
}
#: JAX's own functions, taken whole. Any other function with a derivative rule is left to JAX, which follows the rule.
_OF_JAX: dict[str, Callable[..., Node]] = {
    "_betaln": lambda a, b: P.where((a > 0) & (b > 0), P.log_beta(a, b), P.lgamma(a) + P.lgamma(b) - P.lgamma(a + b)),
    "logaddexp": _log_of_sum,
    "logit": P.logit,
    "relu": lambda x: P.maximum(0.0, x),
    "xlog1py": P.xlog1py,
    "xlogy": P.xlogy,
}


def _applied(equation: Any, args: list[Node]) -> list[Node]:
    name, parameters = equation.primitive.name, equation.params
    if name in ("jit", "custom_jvp_call"):
        inner = parameters["jaxpr" if name == "jit" else "call_jaxpr"]
        source = inner.jaxpr.debug_info
        if source.func_name in _OF_JAX and (source.func_filename or "").startswith(_JAX_HOME):
            return [_OF_JAX[source.func_name](*(P.cast(x, Kind.REAL) for x in args))]
        if name == "jit":
            return _evaluated(inner, args)
    elif any(x.aval.dtype not in (np.float64, np.int64, np.int32, bool) for x in equation.outvars):
        name = f"`{name}` at another precision"
    elif name in _ELEMENTWISE:
        return [_ELEMENTWISE[name](*args)]
    elif name in _WITH_PARAMETERS:
        return [_WITH_PARAMETERS[name](*args, **parameters)]
    raise P.NotStaged(name)


def _by_jax(equation: Any, args: list[Node]) -> list[Node]:
    """What reads only data needs no translation."""
    values = [np.asarray(x.value, given.aval.dtype) for x, given in zip(args, equation.invars, strict=True)]
    if "call_jaxpr" in equation.params:
        return list(map(_constant, core.jaxpr_as_fun(equation.params["call_jaxpr"])(*values)))
    return list(map(_constant, jax.tree.leaves(equation.primitive.bind(*values, **equation.params))))


def _constant(value: Any) -> Node:
    if jax.dtypes.issubdtype(dtype := jax.typeof(value).dtype, jax.dtypes.extended) or dtype == np.uint64:
        raise P.NotStaged("random numbers")
    return P.constant(np.array(value))


def _evaluated(closed: Any, args: Sequence[Node]) -> list[Node]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, closed.consts), *args], strict=True))

    def read(x: Any) -> Node:
        return _constant(x.val) if isinstance(x, core.Literal) else known[x]

    for equation in jaxpr.eqns:
        given = list(map(read, equation.invars))
        try:
            results = _applied(equation, given)
        except P.NotStaged:
            if equation.effects or any(x.value is None for x in given):
                raise
            results = _by_jax(equation, given)
        known.update((x, P.broadcast(y, x.aval.shape)) for x, y in zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def translated(closed: Any, theta: Node) -> Node:
    """The one result of a closed jaxpr of one vector. Raises `NotStaged` if it has an operation that programs lack."""
    with jax.enable_x64(True):
        return _evaluated(closed, [theta])[0]
