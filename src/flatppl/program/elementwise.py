"""The elementwise primitives: for each, how it is evaluated and its derivatives as expressions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, Literal

import numpy as np

from flatppl.program.node import ELEMENTWISE, Kind, Node, Op, Operand, constant, make
from flatppl.program.shaping import align, broadcast, cast, common_shape, unbroadcast

INF = math.inf
Partials = Callable[..., Sequence[Operand | None]]


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """A function of scalars, applied over arrays with NumPy's broadcasting.

    `formula` is the name of a function in `numpy` and `jax.numpy`; `"special.NAME"` for one in
    `scipy.special` and `jax.scipy.special`; or a function of `(xp, *args)`.
    `partials(*args, result)` gives one derivative for each argument, None where that is zero. Without
    it the function is piecewise constant; a `NotImplemented` entry leaves that derivative to JAX.
    """

    name: str
    formula: str | Callable[..., Any]
    partials: Partials | None = None
    #: Arguments are promoted to their common kind, and at least to this one.
    least: Kind = Kind.REAL
    #: The kind of the result, if it is not that of the arguments.
    result: Kind | None = None
    #: The range of the result for real arguments.
    image: tuple[float, float] = (-INF, INF)
    #: A faster equivalent for the NumPy executor.
    host: Callable[..., Any] | None = None
    #: Whose derivative JAX uses. "ours" is for functions whose own is missing, wrong or unsafe.
    derivative: Literal["jax", "ours"] = "jax"
    #: Identities, tried in order as a node is built. Each gives a simpler node or None.
    rules: list[Callable[..., Node | None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        ELEMENTWISE[self.name] = self

    def __call__(self, *operands: Operand) -> Node:
        args = [constant(operand) for operand in operands]
        shape = common_shape(*[arg.shape for arg in args])
        selector = [unbroadcast(args.pop(0))] if self in (where, gate, checked) else []
        kind = max(self.least, *[arg.kind for arg in args])
        args = selector + [cast(unbroadcast(arg), kind) for arg in args]
        if any(arg.value is None for arg in args):
            for rule in self.rules:
                if (simpler := rule(*args)) is not None:
                    return broadcast(simpler, shape)
        small = common_shape(*[arg.shape for arg in args])
        return broadcast(make(self, args, small, kind if self.result is None else self.result), shape)

    def function(self, xp: Any) -> Callable[..., Any]:
        if not isinstance(self.formula, str):
            return partial(self.formula, xp)
        module, _, name = self.formula.rpartition(".")
        found: Callable[..., Any] = getattr(special(xp) if module else xp, name)
        return found

    def numpy(self, node: Node) -> Callable[..., Any]:
        if self is where and not node.shape:
            return choose
        return self.host or self.function(np)

    def jax(self, node: Node) -> Callable[..., Any]:
        import jax.numpy as jnp

        return self.function(jnp)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return self(*args)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return self(*(align(arg, node.ndim) if has else arg for arg, has in zip(args, mapped, strict=True)))


def choose(condition: Any, a: Any, b: Any) -> Any:
    return a if condition else b


def special(xp: Any) -> Any:
    """The special functions that go with `xp`. They are imported late, because that is slow."""
    return import_module("scipy.special" if xp is np else "jax.scipy.special")


def _stop(xp: Any, x: Any) -> Any:
    return x if xp is np else import_module("jax.lax").stop_gradient(x)


def _converter(kind: Kind, partials: Partials | None = None) -> Elementwise:
    def convert(xp: Any, x: Any) -> Any:
        return (x.real if kind < Kind.COMPLEX else x).astype(kind.dtype)

    return Elementwise(f"to_{kind.name.lower()}", convert, partials, least=Kind.BOOL, result=kind)


_E, _B, _I = Elementwise, Kind.BOOL, Kind.INT
_POSITIVE, _UNIT = (0.0, INF), (0.0, 1.0)

CASTS = (_converter(_B), _converter(_I), *(_converter(k, lambda x, y: [1.0]) for k in (Kind.REAL, Kind.COMPLEX)))

# Arithmetic
add = _E("add", "add", lambda a, b, y: (1.0, 1.0), _I, host=operator.add)
sub = _E("sub", "subtract", lambda a, b, y: (1.0, -1.0), _I, host=operator.sub)
mul = _E("mul", "multiply", lambda a, b, y: (b, a), _I, host=operator.mul)
div = _E("div", "true_divide", lambda a, b, y: (1 / b, -y / b), host=operator.truediv)
neg = _E("neg", "negative", lambda x, y: [-1.0], _I, host=operator.neg)
square = _E("square", "square", lambda x, y: [2 * x], _I, image=_POSITIVE, host=lambda x: x * x)
power = _E("power", "power", lambda a, b, y: (_power_slope(a, b), xlogy(y, a)), derivative="ours")
integer_power = _E("integer_power", "power", None, _I)
floor_divide = _E("floor_divide", "floor_divide", None, _I)
remainder = _E("remainder", "remainder", None, _I)
absolute = _E("absolute", "abs", lambda x, y: [sign(x)], _I, image=_POSITIVE)
sign: Elementwise = _E("sign", "sign", None, _I, image=(-1.0, 1.0))
floor, ceil, rint = _E("floor", "floor"), _E("ceil", "ceil"), _E("rint", "rint")
maximum = _E("maximum", "maximum", lambda a, b, y: (a >= b, a < b), _B)
minimum = _E("minimum", "minimum", lambda a, b, y: (a <= b, a > b), _B)


def _power_slope(base: Node, exponent: Node) -> Node:
    return exponent * power(base, where(equal(exponent, 0) & equal(base, 0), 1.0, exponent - 1))


# Comparisons and selection
less = _E("less", "less", None, _B, _B, host=operator.lt)
less_equal = _E("less_equal", "less_equal", None, _B, _B, host=operator.le)
equal = _E("equal", "equal", None, _B, _B, host=operator.eq)
logical_and = _E("logical_and", "logical_and", None, _B, _B, host=operator.and_)
logical_or = _E("logical_or", "logical_or", None, _B, _B, host=operator.or_)
logical_not = _E("logical_not", "logical_not", None, _B, _B, host=operator.invert)
isfinite, isinf, isnan = (_E(name, name, result=_B) for name in ("isfinite", "isinf", "isnan"))
where: Elementwise = _E("where", "where", lambda c, a, b, y: (None, c, ~c), _B)
#: The value of its argument, held constant in every derivative.
frozen = _E("frozen", _stop, None, _B, host=lambda x: x)
#: `gate(live, x)` is `x`, and lets derivatives through only where `live` holds.
gate: Elementwise = _E("gate", lambda xp, live, x: xp.where(live, x, _stop(xp, x)), lambda live, x, y: (None, live))
#: `checked(ok, n)` is the integer `n` where `ok` holds. Elsewhere it is no index, and NaN as a real.
checked: Elementwise = _E("checked", lambda xp, ok, n: xp.where(ok, n, -(2**30)), None, _I)


def valid_if(ok: Operand, x: Node) -> Node:
    """`x`, or no value where `ok` fails."""
    if x.kind == Kind.INT:
        return checked(ok, x)
    return x if x.kind == Kind.BOOL else x + where(ok, 0.0, math.nan)


# Elementary functions
exp = _E("exp", "exp", lambda x, y: [y], image=_POSITIVE)
expm1 = _E("expm1", "expm1", lambda x, y: [exp(x)], image=(-1.0, INF), derivative="ours")
log = _E("log", "log", lambda x, y: [1 / x])
log1p = _E("log1p", "log1p", lambda x, y: [1 / (1 + x)])
sqrt = _E("sqrt", "sqrt", lambda x, y: [0.5 / y], image=_POSITIVE)
sin: Elementwise = _E("sin", "sin", lambda x, y: [cos(x)], image=(-1.0, 1.0))
cos: Elementwise = _E("cos", "cos", lambda x, y: [-sin(x)], image=(-1.0, 1.0))
tan = _E("tan", "tan", lambda x, y: [1 + square(y)])
asin = _E("asin", "arcsin", lambda x, y: [1 / sqrt((1 - x) * (1 + x))], image=(-math.pi / 2, math.pi / 2))
acos = _E("acos", "arccos", lambda x, y: [-1 / sqrt((1 - x) * (1 + x))], image=(0.0, math.pi))
atan = _E("atan", "arctan", lambda x, y: [1 / (1 + square(x))], image=(-math.pi / 2, math.pi / 2))
atan2 = _E("atan2", "arctan2", lambda a, b, y: (b / (square(a) + square(b)), -a / (square(a) + square(b))))
sinh: Elementwise = _E("sinh", "sinh", lambda x, y: [cosh(x)])
cosh: Elementwise = _E("cosh", "cosh", lambda x, y: [sinh(x)], image=(1.0, INF))
tanh = _E("tanh", "tanh", lambda x, y: [4 * sigmoid(2 * x) * sigmoid(-2 * x)], image=(-1.0, 1.0))
asinh = _E("asinh", "arcsinh", lambda x, y: [1 / cosh(y)])
acosh = _E("acosh", "arccosh", lambda x, y: [1 / sinh(y)], image=_POSITIVE)
atanh = _E("atanh", "arctanh", lambda x, y: [1 / ((1 - x) * (1 + x))])

# Complex numbers, which only JAX differentiates
real = _E("real", "real", lambda x, y: [NotImplemented], result=Kind.REAL)
imag = _E("imag", "imag", lambda x, y: [NotImplemented], result=Kind.REAL)
conj = _E("conj", "conj", lambda x, y: [NotImplemented], _I)
modulus = _E("modulus", "abs", lambda x, y: [NotImplemented], result=Kind.REAL, image=_POSITIVE)

# Forms that stay accurate in the tails
sigmoid: Elementwise = _E(
    "sigmoid", lambda xp, x: 1 / (1 + xp.exp(-x)), lambda x, y: [y * sigmoid(-x)], image=_UNIT, derivative="ours"
)
logit = _E("logit", lambda xp, p: xp.log(p / (1 - p)), lambda p, y: [1 / (p * (1 - p))])
log_sigmoid = _E(
    "log_sigmoid",
    lambda xp, x: xp.minimum(x, 0) - xp.log1p(xp.exp(-abs(x))),
    lambda x, y: [sigmoid(-x)],
    image=(-INF, 0.0),
    derivative="ours",
)


def _log1p_square(xp: Any, x: Any) -> Any:
    huge = abs(x) > 1e17
    if xp is np and not huge.any():
        return np.log1p(x * x)
    return xp.where(huge, 2, 1).astype(x.dtype) * xp.log1p(xp.where(huge, abs(x), x * x))


_log1p_square_slope = _E(
    "log1p_square_slope",
    lambda xp, x: 2 / (x + 1 / x),
    lambda x, y: [2 / (1 + square(x)) - square(y)],
    derivative="ours",
)
#: `log(1 + x^2)`, also where the square overflows.
log1p_square = _E("log1p_square", _log1p_square, lambda x, y: [_log1p_square_slope(x)], image=_POSITIVE)


def _over(count: Node, rate: Node) -> Node:
    """`count / rate`, with 0 / 0 taken as 0 in the value and in every derivative."""
    return count / where(equal(count, 0) & equal(rate, 0), 1.0, rate)


#: `a b`, and 0 at `a = 0` even where `b` is the logarithm of 0.
times_log = _E("times_log", lambda xp, a, b: a * xp.where(a == 0, 0, b), lambda a, b, y: (b, a), derivative="ours")
#: `a log(b)`, and 0 at `a = 0`.
xlogy: Elementwise = _E(
    "xlogy",
    lambda xp, a, b: a * xp.log(xp.where(a == 0, 1, b)),
    lambda a, b, y: (log(b), _over(a, b)),
    derivative="ours",
)
#: `a log(1 + b)`, and 0 at `a = 0`.
xlog1py = _E(
    "xlog1py",
    lambda xp, a, b: a * xp.log1p(xp.where(a == 0, 0, b)),
    lambda a, b, y: (log1p(b), _over(a, 1 + b)),
    derivative="ours",
)


def _deviance(xp: Any, count: Any, rate: Any) -> Any:
    empty = count == 0
    safe, excess = count + empty, rate - count
    relative = excess / safe
    return excess - count * xp.where(relative > -0.5, xp.log1p(relative), xp.log(rate / safe + empty))


#: Half the Poisson deviance, `rate - count - count log(rate / count)`, without its cancellation.
deviance = _E(
    "deviance", _deviance, lambda k, rate, y: (log(k / rate), 1 - _over(k, rate)), image=_POSITIVE, derivative="ours"
)
