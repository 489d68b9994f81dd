"""Likelihoods and posteriors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

from flatppl.errors import CompilationError, Deferred, quoted
from flatppl.measures.base import LOWERING, Mass, Measure, Origin, Term
from flatppl.measures.weights import Derived
from flatppl.values.data import Record, Tensor, Value, expect, same_fields
from flatppl.values.functions import Function
from flatppl.values.sets import Set


@dataclass(eq=False)
class Observation:
    """A kernel and the value that it was seen to give. A kernel without inputs is a measure."""

    kernel: Function | Measure
    observed: Value
    origin: Origin | None = None
    #: The latest law and what it was made from, since a density and its toys ask for the same one.
    _latest: tuple[object, Measure] | None = field(default=None, init=False, repr=False)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.kernel.inputs if isinstance(self.kernel, Function) else ()

    def measure(self, point: Record) -> Measure:
        """The law of the observed value at a point, which may hold further parameters."""
        if isinstance(self.kernel, Measure):
            return self.kernel
        inputs = {name: point[name] for name in self.inputs}
        key = (LOWERING.get(), *(vars(x) if isinstance(x, Tensor) else x for x in inputs.values()))
        if (latest := self._latest) is not None and latest[0] == key:
            return latest[1]
        result = self.kernel.run(inputs)
        if not isinstance(result, Measure):
            raise CompilationError(
                f"a likelihood needs a kernel, but this function gives {result.describe()}; use `kernelof`"
            )
        self._latest = key, result
        return result

    def terms(self, point: Record) -> list[Term]:
        with (self.origin and self.origin.span) or nullcontext():
            return [
                replace(term, origin=term.origin or self.origin) for term in self.measure(point).terms(self.observed)
            ]


@dataclass(eq=False)
class Likelihood(Value):
    """The product of independent observations. Inputs of the same name are one parameter."""

    observations: Sequence[Observation]

    @cached_property
    def _owners(self) -> dict[str, list[Function]]:
        owners: dict[str, list[Function]] = {}
        for observation in self.observations:
            for name in observation.inputs:
                owners.setdefault(name, []).append(expect(observation.kernel, Function, "a kernel"))
        return owners

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._owners)

    def domain(self, name: str) -> Set | None:
        return next((domain for kernel in self._owners[name] if (domain := kernel.domain(name))), None)

    def point(self, value: Value) -> Record:
        """`value` as a record of the inputs. Older models give a lone input bare, or whole as a record."""
        if len(self.inputs) == 1 and not (isinstance(value, Record) and tuple(value.fields) == self.inputs):
            if isinstance(value, Record) and self._shape_of(self.inputs[0]) is not None:
                same_fields(value.fields, self.inputs, "the point of this likelihood")
            value = Record({self.inputs[0]: value})
        record = expect(value, Record, "the point of a likelihood", f"a record with {quoted(self.inputs)}")
        if self.inputs:
            same_fields(record.fields, self.inputs, "the point of this likelihood")
        domains = {name: self._shape_of(name) for name in self.inputs}
        return Record(
            {name: s.conform(record[name], f"`{name}`") if s else record[name] for name, s in domains.items()}
        )

    def _shape_of(self, name: str) -> Set | None:
        try:
            return self.domain(name)
        except Deferred:
            return None

    def terms(self, value: Value) -> list[Term]:
        point = self.point(value)
        return [term for observation in self.observations for term in observation.terms(point)]


@dataclass(eq=False)
class Posterior(Derived):
    """The prior `base` times a likelihood, not normalised."""

    likelihood: Likelihood
    name = "a posterior"

    @property
    def mass(self) -> Mass:
        return Mass.UNKNOWN

    def terms(self, x: Value) -> list[Term]:
        return [*self.base.terms(x), *self.likelihood.terms(x)]
