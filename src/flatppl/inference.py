"""`LogDensity`: a model's density in the form that optimisers and samplers take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flatppl import program as P
from flatppl.api.compiled import CompiledFunction, Options
from flatppl.api.densities import Density, boxes_of, density_of, is_finite, with_data_as_variables
from flatppl.api.literals import written
from flatppl.api.module import Module, rebound, unit_of
from flatppl.api.signatures import to_python
from flatppl.api.transformed import TransformedFunction, transform
from flatppl.errors import CompilationError, suggestion
from flatppl.executors.jax_executor import as_precision
from flatppl.target import Space, as_reals, flat_labels
from flatppl.values.data import Value, nodes_of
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
    _origin: tuple[Module, _Compilation] = field(repr=False)

    def __call__(self, position: Any) -> Any:
        return self.fn(position)

    def with_data(self, /, **externals: Any) -> LogDensity:
        """The same density with new values for externals that `Module.set` had bound.

        Data of the same shape reuse every compilation. A new size or bound needs a new one.
        """
        module, compilation = self._origin
        for name in externals:
            if name not in (bound := unit_of(module).constants):
                message = f"`{name}` is not a bound external of this module{suggestion(name, bound)}"
                raise CompilationError(message, stage="set", source=module.source_name)
        return log_density_of(rebound(module, externals), compilation.request, compilation)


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


def _start(density: Density, precision: str) -> tuple[list[P.Node], list[P.Node]]:
    """In free and in model coordinates, one array for each block."""
    space = density.space
    given = {
        block: P.cast(density.starts[block.name], block.variable.kind)
        for block in space.blocks
        if block.name in density.starts
    }
    free = [P.constant(np.zeros(block.chart.shape)) for block in space.blocks]
    model = space.resolved(
        [
            given[block] if block in given else block.chart.constrain(u)[0]
            for block, u in zip(space.blocks, free, strict=True)
        ]
    )
    at = dict(zip(space.variables, model, strict=True))
    for index, block in enumerate(space.blocks):
        rounded = P.cast(as_precision(model[index].value, model[index].kind, precision), model[index].kind)
        exact, nearby = P.substitute([block.chart.free_of(x) for x in (model[index], rounded)], at)
        if not np.isfinite(exact.value).all() or not np.isfinite(nearby.value).all():
            raise ValueError(f"the start of `{block.name}` is on or outside a domain boundary")
        free[index] = exact if block in given else free[index]
    return free, model


def _same_coordinates(a: Space, b: Space) -> bool:
    def ends(space: Space) -> list[P.Node]:
        return [end for box in boxes_of(space) for end in (box.low, box.high)]

    if [x.shape for x in a.variables] != [x.shape for x in b.variables] or len(ends(a)) != len(ends(b)):
        return False
    pairs = zip(ends(a), P.substitute(ends(b), dict(zip(b.variables, a.variables, strict=True))), strict=True)
    return all(x is y or (x.value is not None and np.array_equal(x.value, y.value)) for x, y in pairs)


class _OnData:
    """A jitted function of data and a position, for one data set. All data sets share its compilation."""

    def __init__(self, jitted: Callable[[Any, Any], Any], source: CompiledFunction) -> None:
        self._jitted, self._source = jitted, source

    def __call__(self, position: Any) -> Any:
        return self._jitted(self._source._prepared, position)

    def trace(self, *args: Any) -> Any:
        return jax.jit(self).trace(*args)

    def lower(self, *args: Any) -> Any:
        return jax.jit(self).lower(*args)


def _with_derivatives(fn: Callable[[Any, Any], Any]) -> list[Callable[[Any, Any], Any]]:
    return [jax.jit(fn), jax.jit(jax.grad(fn, 1)), jax.jit(lambda prepared, position: -fn(prepared, position))]


def _flattening(space: Space, start: list[P.Node], precision: str) -> tuple[Any, Callable[[Any], Any], tuple[str, ...]]:
    """The start as one vector, the map back from such a vector, and the labels of its entries."""
    order = sorted(range(len(start)), key=lambda index: space.blocks[index].name.split("."))
    reals = [as_reals(node) for node in start]
    offsets = dict(zip(order, np.cumsum([0, *(reals[index].size for index in order)]), strict=False))

    def leaves(vector: Any) -> Iterator[Any]:
        for index, node in enumerate(start):
            leaf = vector[offsets[index] : offsets[index] + reals[index].size].reshape(reals[index].shape)
            yield leaf[..., 0] + 1j * leaf[..., 1] if node.kind == P.Kind.COMPLEX else leaf

    def unravel(vector: Any) -> Any:
        vector = jnp.asarray(vector, precision)
        if vector.shape != init.shape:
            raise ValueError(f"the flat position must have shape {init.shape}, not {vector.shape}")
        return to_python(space.position, leaves(vector))

    init = jnp.asarray(np.concatenate([np.ravel(reals[index].value) for index in order]).astype(precision))
    names = tuple(label for index in order for label in flat_labels(space.blocks[index].name, reals[index].shape))
    return init, unravel, names


@dataclass(frozen=True)
class Request:
    """The arguments of `Module.logdensity`."""

    name: str | None
    options: Options
    unconstrained: bool
    jacobian: bool
    bounds: bool


class _Compilation:
    """All of a log density that its data do not change."""

    def __init__(self, module: Module, request: Request, density: Density, total: P.Node) -> None:
        self.request, self.density, self.constants = request, density, unit_of(module).constants
        output, self.variables = with_data_as_variables(module, density, total)
        data = dict(zip((x for nodes in self.variables.values() for x in nodes), self._data(module), strict=True))
        self.transformed = transform(density.argument, density.space, output, request.options, request.jacobian, data)
        self.start = _start(density, request.options.precision)[0 if request.unconstrained else 1]
        self.flattening = _flattening(density.space, self.start, request.options.precision)
        run, unravel = self._fn(self.transformed)._run, self.flattening[1]
        self.jitted = _with_derivatives(run) + _with_derivatives(
            lambda prepared, vector: run(prepared, unravel(vector))
        )

    def _fn(self, transformed: TransformedFunction) -> CompiledFunction:
        return transformed.unconstrained if self.request.unconstrained else transformed.constrained

    def _data(self, module: Module) -> list[P.Node]:
        return [node for name in self.variables for node in nodes_of(unit_of(module).constants[name])]

    def serves(self, module: Module, density: Density) -> bool:
        """Whether a module differs from its own only in the values of data that are variables."""

        def same(name: str, new: Value) -> bool:
            old = self.constants[name]
            if name in self.variables:
                types = [[(x.shape, x.kind) for x in nodes_of(value)] for value in (old, new)]
                return types[0] == types[1] and is_finite(new)
            return old is new or written(old) == written(new)

        alike = all(same(name, value) for name, value in unit_of(module).constants.items())
        return alike and _same_coordinates(self.density.space, density.space)

    def log_density(self, module: Module) -> LogDensity:
        space, request, precision = self.density.space, self.request, self.request.options.precision
        data, shared = self._data(module), self.transformed
        transformed = replace(
            shared, constrained=shared.constrained._with_data(data), unconstrained=shared.unconstrained._with_data(data)
        )
        fn = self._fn(transformed)
        _, grad, potential, *flat = (_OnData(jitted, fn) for jitted in self.jitted)
        ends = [_ends(block.values) for block in space.blocks]
        lower, upper = (
            to_python(space.position, (np.array(as_precision(pair[side], P.Kind.REAL, precision)) for pair in ends))
            for side in (0, 1)
        )
        shapes = {block.name: block.values.shape for block in space.blocks}
        return LogDensity(
            fn=fn,
            grad=grad,
            potential=potential,
            init=to_python(space.position, (jnp.asarray(as_precision(x.value, x.kind, precision)) for x in self.start)),
            constrain=transformed.constrain,
            unconstrain=transformed.unconstrain,
            names=tuple(shapes),
            shapes=MappingProxyType(shapes),
            bounds=(lower, upper),
            fixed=MappingProxyType(self.density.fixed),
            dtype=precision,
            unconstrained=request.unconstrained,
            jacobian=request.jacobian,
            flat=FlatLogDensity(flat[0], flat[1], flat[2], *self.flattening),
            transformed=transformed,
            _origin=(module, self),
        )


def log_density_of(module: Module, request: Request, earlier: _Compilation | None = None) -> LogDensity:
    density, total = density_of(module, request.name, request.options, request.bounds)
    if earlier is None or not earlier.serves(module, density):
        earlier = _Compilation(module, request, density, total)
    return earlier.log_density(module)
