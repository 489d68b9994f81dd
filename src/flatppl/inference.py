"""`LogDensity`: a model's density in the form that optimisers and samplers take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flatppl import program as P
from flatppl.api.compiled import Options, to_python
from flatppl.api.module import Module, target_of
from flatppl.api.transformed import TransformedFunction, transform, transform_query
from flatppl.errors import Unknown
from flatppl.executors.jax_executor import as_precision
from flatppl.measures.base import summed
from flatppl.measures.likelihood import Likelihood
from flatppl.target import Space, as_reals, flat_labels
from flatppl.values.data import nodes_of, tensor
from flatppl.values.sets import ArraySet, Box, Constrained, Joined


@dataclass(frozen=True)
class FlatLogDensity:
    """The same density over one vector: fields sorted by name, arrays row by row."""

    fn: Callable[[Any], Any]
    grad: Callable[[Any], Any]
    potential: Callable[[Any], Any]
    init: Any
    unravel: Callable[[Any], Any]
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class LogDensity:
    """`fn` with its gradient, its negative `potential`, a start, and the maps between coordinates."""

    fn: Callable[[Any], Any]
    grad: Callable[[Any], Any]
    potential: Callable[[Any], Any]
    init: Any
    constrain: Callable[[Any], Any]
    unconstrain: Callable[[Any], Any]
    names: tuple[str, ...]
    shapes: Mapping[str, tuple[int, ...]]
    bounds: tuple[Any, Any]
    fixed: Mapping[str, Any]
    dtype: str
    unconstrained: bool
    jacobian: bool
    flat: FlatLogDensity
    transformed: TransformedFunction

    def __call__(self, position: Any) -> Any:
        return self.fn(position)


def _ends(values: ArraySet) -> tuple[Any, Any]:
    """The bounds of each element; for a complex one, of its real and imaginary parts."""
    if isinstance(values, Joined):
        pieces = [
            [end.reshape(*values.shape[:-1], -1, *end.shape[len(p.shape) :]) for end in _ends(p)] for p in values.pieces
        ]
        if values.kind == P.Kind.COMPLEX:
            pieces = [
                [end if end.ndim > len(values.shape) else np.stack([end, np.zeros_like(end)], -1) for end in ends]
                for ends in pieces
            ]
        low, high = (np.concatenate(ends, len(values.shape) - 1) for ends in zip(*pieces, strict=True))
        return low, high
    ends: Any = (-np.inf, np.inf)
    if isinstance(values, Box):
        ends = values.widened().low.value, values.widened().high.value
    elif isinstance(values, Constrained):
        ends = {"stdsimplex": (0.0, 1.0), "corrcholesky": (-1.0, 1.0), "correlation": (-1.0, 1.0)}.get(
            values.constraint, ends
        )
    shape = values.shape + (2,) * (values.kind == P.Kind.COMPLEX)
    return np.broadcast_to(ends[0], shape), np.broadcast_to(ends[1], shape)


def _with_derivatives(fn: Callable[[Any], Any]) -> tuple[Callable[[Any], Any], ...]:
    return fn, jax.jit(jax.grad(fn)), jax.jit(lambda position: -fn(position))


def _flattened(fn: Callable[[Any], Any], space: Space, start: list[P.Node], precision: str) -> FlatLogDensity:
    order = sorted(range(len(start)), key=lambda index: space.blocks[index].name.split("."))
    reals = [as_reals(node) for node in start]
    offsets = dict(zip(order, np.cumsum([0, *(reals[index].size for index in order)]), strict=False))

    def leaves(vector: Any) -> Iterator[Any]:
        for index, node in enumerate(start):
            leaf = vector[offsets[index] : offsets[index] + reals[index].size].reshape(reals[index].shape)
            yield leaf[..., 0] + 1j * leaf[..., 1] if node.kind == P.Kind.COMPLEX else leaf

    def unravel(vector: Any) -> Any:
        if jnp.shape(vector) != init.shape:
            raise ValueError(f"the flat position must have shape {init.shape}, not {jnp.shape(vector)}")
        return to_python(space.position, leaves(jnp.asarray(vector)))

    init = jnp.asarray(np.concatenate([np.ravel(reals[index].value) for index in order]), precision)
    names = tuple(label for index in order for label in flat_labels(space.blocks[index].name, reals[index].shape))
    flat, grad, potential = _with_derivatives(jax.jit(lambda vector: fn(unravel(vector))))
    return FlatLogDensity(flat, grad, potential, init, unravel, names)


def _of_binding(
    module: Module, name: str, options: Options, jacobian: bool
) -> tuple[TransformedFunction, Space, dict[str, Any]]:
    try:
        target = target_of(module, name, options.lowering)
        if isinstance(target.subject, Likelihood) and not target.subject.inputs:
            raise ValueError(f"the likelihood `{name}` has no inputs")
        space = target.space
        total = target.lowered(lambda: summed(target.terms(space.position)))
        target.require_closed([total], space.variables)
    except Unknown as error:
        raise ValueError(error.message) from None
    inputs = target.subject.inputs if isinstance(target.subject, Likelihood) else ()
    shapes = {block.name: block.values.shape for block in space.blocks}
    fixed = {key: np.zeros(shapes[key], bool) if shapes.get(key) else False for key in inputs}
    return transform("point", space, tensor(total), options, jacobian), space, fixed


def log_density_of(
    module: Module, name: str | None, options: Options, unconstrained: bool, jacobian: bool
) -> LogDensity:
    fixed: dict[str, Any] = {}
    if name is None:
        transformed, space = transform_query(module, options, jacobian)
    else:
        transformed, space, fixed = _of_binding(module, name, options, jacobian)
    precision = options.precision
    start = [P.constant(np.zeros(block.chart.shape)) for block in space.blocks]
    start = start if unconstrained else nodes_of(space.from_free(start)[0])
    init = to_python(space.position, (jnp.asarray(as_precision(node.value, node.kind, precision)) for node in start))
    ends = [_ends(block.values) for block in space.blocks]
    lower, upper = (to_python(space.position, (np.array(pair[side], precision) for pair in ends)) for side in (0, 1))
    fn, grad, potential = _with_derivatives(transformed.unconstrained if unconstrained else transformed.constrained)
    shapes = {block.name: block.values.shape for block in space.blocks}
    return LogDensity(
        fn=fn,
        grad=grad,
        potential=potential,
        init=init,
        constrain=transformed.constrain,
        unconstrain=transformed.unconstrain,
        names=tuple(shapes),
        shapes=MappingProxyType(shapes),
        bounds=(lower, upper),
        fixed=MappingProxyType(fixed),
        dtype=precision,
        unconstrained=unconstrained,
        jacobian=jacobian,
        flat=_flattened(fn, space, start, precision),
        transformed=transformed,
    )
