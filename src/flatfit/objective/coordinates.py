"""The link between a model's named parameters and the one vector of coordinates that the solver moves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flatfit.objective.base import Array, Box
from flatfit.objective.batched import Batched
from flatfit.objective.exposed import ExposedChart
from flatfit.problems import InputError, listed
from flatppl import program as P
from flatppl.errors import suggestion
from flatppl.program import Node
from flatppl.program.gradient import gradient
from flatppl.target import Space, as_reals, flat_labels
from flatppl.values import sets
from flatppl.values.data import nodes_of


@dataclass(frozen=True)
class Parameter:
    name: str
    #: A complex parameter has a last axis for its real and imaginary parts.
    shape: tuple[int, ...]
    #: Its places among the flat model values, and among the coordinates.
    elements: Array
    coordinates: Array
    is_complex: bool = False


class Coordinates:
    """For parameters that are their own coordinates, as those of a JAX function are."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        ends = np.cumsum([0, *map(math.prod, shapes.values())])
        places = [np.arange(start, stop) for start, stop in itertools.pairwise(ends)]
        self.parameters = [Parameter(*item, at, at) for item, at in zip(shapes.items(), places, strict=True)]
        self.box = Box.unbounded(ends[-1])
        #: For each flat model value, the coordinate that equals it, or -1.
        self.own = np.arange(ends[-1])

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(label for parameter in self.parameters for label in flat_labels(parameter.name, parameter.shape))

    @cached_property
    def _elements(self) -> dict[str, Array]:
        by_label = {label: np.array(index) for index, label in enumerate(self.labels)}
        return by_label | {parameter.name: parameter.elements.reshape(parameter.shape) for parameter in self.parameters}

    @cached_property
    def is_identity(self) -> bool:
        return bool(np.array_equal(self.own, np.arange(self.box.low.size)))

    @property
    def groups(self) -> list[Array]:
        return [parameter.coordinates for parameter in self.parameters if parameter.coordinates.size > 1]

    def elements(self, name: str, what: str) -> Array:
        """The places among the flat model values of a parameter, or of one element such as "beta[2]"."""
        found = self._elements.get(name, self._elements.get(str(name).replace(" ", "")))
        if found is None:
            names = [parameter.name for parameter in self.parameters]
            hint = suggestion(str(name), names) if "[" not in str(name) else "; elements are counted from 1"
            raise InputError(f"{what} names `{name}`, but the parameters are {listed(names)}{hint}")
        return found

    def element(self, name: str, what: str) -> int:
        found = self.elements(name, what)
        if found.size != 1:
            raise InputError(
                f"{what} needs one number, but `{name}` has {found.size}; "
                f"name one, such as `{self.labels[found.flat[0]]}`"
            )
        return int(found.flat[0])

    def spread(self, given: Mapping[str, Any] | None, what: str) -> Array:
        """Values by name as flat model values, with NaN where none is given."""
        flat = np.full(len(self.labels), np.nan)
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f"{what} must be a dict from parameter names to values")
        for name, value in sorted((given or {}).items(), key=lambda item: "[" in str(item[0])):
            places = self.elements(name, what)
            try:
                numbers = np.asarray(value)
                if any(p.is_complex and p.name == name for p in self.parameters):
                    numbers = np.stack([numbers.real, numbers.imag], -1)
                flat[places] = np.broadcast_to(numbers.astype(float, casting="same_kind"), places.shape)
            except TypeError, ValueError:
                raise InputError(
                    f"`{name}` in {what} must be a number or have the shape {places.shape}, not {value!r}"
                ) from None
            if np.isnan(flat[places]).any():
                raise InputError(f"`{name}` in {what} is NaN")
        return flat

    @cached_property
    def theta(self) -> Node:
        """The program's variable for them."""
        return P.variable("theta", self.box.low.shape)

    def named(self, flat: Array) -> dict[str, Any]:
        """Flat model values, along the last axis, as arrays by name."""
        named = {}
        for parameter in self.parameters:
            array = flat[..., parameter.elements].reshape(flat.shape[:-1] + parameter.shape)
            named[parameter.name] = (array[..., 0] + 1j * array[..., 1] if parameter.is_complex else array)[()]
        return named

    def labels_of(self, coordinates: Sequence[int] | Array) -> list[str]:
        """The labels of the model values that some coordinates stand for."""
        chosen = np.isin(self.own, coordinates)
        for parameter in self.parameters if (self.own < 0).any() else ():
            if (self.own[parameter.elements] < 0).any() and np.isin(parameter.coordinates, coordinates).any():
                chosen[parameter.elements] |= self.own[parameter.elements] < 0
        return [label for label, is_chosen in zip(self.labels, chosen, strict=True) if is_chosen]

    def all_but_largest(self, elements: Sequence[int], flat: Array) -> Array:
        """`elements`, and the others of their vectors but the largest, which can make up a sum without reaching 0."""
        chosen = np.isin(np.arange(flat.size), elements)
        for parameter in self.parameters:
            if parameter.shape and chosen[parameter.elements].any() and (self.own[parameter.elements] < 0).all():
                rows = parameter.elements.reshape(-1, parameter.shape[-1])
                largest = np.where(chosen[rows], -np.inf, flat[rows]).argmax(axis=1, keepdims=True)
                chosen[rows] |= np.arange(rows.shape[1]) != largest
        return np.flatnonzero(chosen)

    def to_model(self, x: Array) -> Array:
        """The flat model values of each row of coordinates."""
        return x

    def from_model(self, flat: Array) -> Array:
        return flat

    def jacobian(self, x: Array) -> Array:
        """For each row of coordinates, the derivatives of the flat model values by them."""
        return np.broadcast_to(np.eye(x.shape[1]), (len(x), x.shape[1], x.shape[1]))

    def reported(self, x: Array, limit: Array) -> Array:
        """The model values at the point `limit`, in which undetermined coordinates are NaN or infinite."""
        finite = np.isfinite(limit)
        values = self.to_model(np.where(finite, limit, x)[None])[0]
        if not finite.all() and not self.is_identity:
            values = np.where((self.jacobian(x[None])[0][:, ~finite] != 0).any(axis=1), np.nan, values)
        return np.where(self.own >= 0, limit[self.own], values)

    def model_covariance(self, x: Array, covariance: Array) -> Array:
        """By the delta method, for each row. What depends on a coordinate without an error has none."""
        if self.is_identity:
            return covariance
        slopes, unknown = self.jacobian(x), np.isnan(covariance.diagonal(0, 1, 2))
        affected = ((slopes != 0) & unknown[:, None]).any(axis=2)
        result = slopes @ np.nan_to_num(covariance) @ slopes.swapaxes(1, 2)
        return np.where(affected[..., None] | affected[:, None], np.nan, result)


class ModelCoordinates(Coordinates):
    """The box coordinates of a FlatPPL model's position."""

    def __init__(self, space: Space, names: Mapping[str, str]) -> None:
        """`names` gives the name that a block is shown by, where that is not its own."""
        self.space = space
        ends = {name: space.ends(name) for name in ("low", "high", "open_low", "open_high")}
        self.box = Box(**ends, free=np.ones(ends["low"].size, bool))
        self.position, self.log_volume = space.from_box(space.split(self.theta))
        members = [as_reals(node) for node in nodes_of(self.position)]
        self.flat = P.concatenate([P.flatten(member) for member in members])
        self.parameters, own, element, coordinate = [], [], 0, 0
        for block, member in zip(space.blocks, members, strict=True):
            places = (
                np.arange(element, element + member.size),
                np.arange(coordinate, coordinate + math.prod(block.chart.shape)),
            )
            self.parameters.append(
                Parameter(names.get(block.name, block.name), member.shape, *places, member.shape != block.values.shape)
            )
            is_direct = block.chart.is_identity or (
                self.parameters[-1].is_complex and isinstance(block.values, sets.Box)
            )
            direct = np.arange(member.size) if is_direct else np.full(member.size, -1)
            direct = block.chart.own_coordinates(member.size) if isinstance(block.chart, ExposedChart) else direct
            own.append(np.where(direct < 0, -1, direct + coordinate))
            element, coordinate = element + places[0].size, coordinate + places[1].size
        self.own = np.concatenate(own)

    @cached_property
    def _to_model(self) -> Batched:
        return Batched([self.theta], [self.flat], "numpy")

    @cached_property
    def _jacobian(self) -> Batched:
        return Batched([self.theta], [jacobian_of(self.flat, self.theta)], "numpy")

    def to_model(self, x: Array) -> Array:
        return x if self.is_identity else self._to_model(x)[0]

    def jacobian(self, x: Array) -> Array:
        return super().jacobian(x) if self.is_identity else self._jacobian(x)[0]

    def from_model(self, flat: Array) -> Array:
        if self.is_identity:
            return flat
        given = dict(zip(self.space.variables, map(P.constant, self.named(flat).values()), strict=True))
        boxed = P.substitute([block.chart.from_model(block.variable) for block in self.space.blocks], given)
        return np.concatenate([np.ravel(node.value) for node in boxed])


def jacobian_of(vector: Node, theta: Node) -> Node:
    """One reverse pass for each element. Raises `NotStaged` where only JAX has a rule."""
    seed = P.variable("seed", vector.shape)
    return P.vectorize(gradient(seed * vector, [theta]), {seed: P.constant(np.eye(vector.size))}, vector.size)[0]
