"""`CompiledFunction`: a program as a JAX function of Python values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.experimental import checkify

from flatppl import program as P
from flatppl.api.faults import with_faults
from flatppl.api.signatures import fields_text, leaves_of, named_schemas, schema_of, schema_text, to_arrays, to_python
from flatppl.errors import CompilationError
from flatppl.executors.jax_executor import DTYPES, JaxProgram, as_precision
from flatppl.executors.jax_gradient import ScalarProgram
from flatppl.measures.base import Integration, Lowering
from flatppl.measures.sampling import as_returned
from flatppl.program import Node
from flatppl.program.optimize import optimize_for_xla
from flatppl.values.data import Tuple, Value, nodes_of
from flatppl.values.requirements import INDEX_OUT_OF_RANGE, INVALID_PARAMETER
from flatppl.values.states import is_state


@dataclass(frozen=True)
class Options:
    precision: str
    autodiff: bool
    lowering: Lowering
    checks: str
    sufficient_statistics: bool

    @classmethod
    def checked(
        cls, dtype: Any, autodiff: bool, integration: Any, target: str | None, checks: str, sufficient_statistics: bool
    ) -> Options:
        try:
            precision = None if dtype is None else jnp.dtype(dtype).name
        except TypeError:
            precision = None
        if precision not in DTYPES:
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')
        if checks not in ("nan", "raise"):
            raise ValueError(f'checks must be "nan" or "raise", not {checks!r}')
        if target not in (None, "cpu", "gpu"):
            raise ValueError(f'target must be "cpu", "gpu" or None, not {target!r}')
        if integration is not None:
            if not isinstance(integration, Integration):
                raise TypeError("integration must be an Integration or None")
            tolerances = (integration.rtol, integration.atol)
            if (
                not all(0 <= value < math.inf for value in tolerances)
                or not any(tolerances)
                or integration.max_intervals < 2
            ):
                raise CompilationError(
                    "Integration needs finite tolerances, at least 0 and not both 0, and max_intervals >= 2"
                )
        options = cls(str(precision), autodiff, Lowering(integration), checks, sufficient_statistics)
        options.require_x64()
        return options

    def require_x64(self) -> None:
        if self.precision == "float64":
            _require_x64("float64")


def _require_x64(reason: str) -> None:
    if not jax.config.read("jax_enable_x64"):
        raise ValueError(f'{reason} needs 64-bit JAX: call jax.config.update("jax_enable_x64", True) first')


@jax.custom_jvp
def _values_only(arrays: Sequence[Any]) -> Sequence[Any]:
    return arrays


@_values_only.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError("this function was compiled with autodiff=False, so it cannot be differentiated")


class _Program:
    """`outputs` as JAX runs them. What depends on `data` alone is computed on the host, once for each data set."""

    def __init__(self, inputs: Sequence[Node], data: Sequence[Node], outputs: Sequence[Node], options: Options) -> None:
        self._inputs, self._data, self._outputs, self._options = inputs, data, outputs, options

    @cached_property
    def _built(self) -> tuple[JaxProgram | ScalarProgram, list[Node], list[str]]:
        outputs, reports = with_faults(self._outputs, self._inputs)
        if self._options.checks == "nan":
            reports.pop(INVALID_PARAMETER, None)
        outputs = optimize_for_xla([*outputs, *reports.values()], self._inputs, self._options.sufficient_statistics)
        body, summaries = (
            P.close(self._inputs, outputs) if self._data else (P.Body(tuple(self._inputs), tuple(outputs)), [])
        )
        is_scalar = [(node.shape, node.kind) for node in self._outputs] == [((), P.Kind.REAL)]
        program = (ScalarProgram if is_scalar else JaxProgram)(body.inputs, body.outputs, self._options.precision)
        return program, summaries, list(reports)

    def prepare(self, values: Sequence[Node]) -> list[Any]:
        """What the program reads of these values of `data`."""
        if not self._data:
            return []
        summaries = P.substitute(self._built[1], dict(zip(self._data, values, strict=True)))
        with jax.ensure_compile_time_eval():
            return [jnp.asarray(as_precision(x.value, x.kind, self._options.precision)) for x in summaries]

    def __call__(self, arrays: Sequence[Any], prepared: Sequence[Any]) -> Sequence[Any]:
        program, _, faults = self._built
        results, count = program(*arrays, *prepared), len(self._outputs)
        for fault, occurred in zip(faults, results[count:], strict=True):
            self._report(fault, occurred)
        return list(results[:count])

    def _report(self, fault: str, occurred: Any) -> None:
        message = "FlatPPL: " + fault.replace("{", "{{").replace("}", "}}")
        if not isinstance(occurred, jax.core.Tracer):
            if (self._options.checks == "raise" or fault != INDEX_OUT_OF_RANGE) and occurred:
                checkify.check(False, message)
        elif self._options.checks == "raise":
            checkify.check(~occurred, message)
        else:  # NaN is the result, unless the caller has wrapped the function in `checkify`
            checkify.debug_check(~occurred, message)


class CompiledFunction:
    """A function of JAX arrays, for `jit`, `grad`, `vmap` and the like."""

    def __init__(
        self,
        inputs: Mapping[str, Value],
        output: Value,
        options: Options,
        data: Mapping[Node, Node] | None = None,
        output_names: tuple[str | None, ...] = (None,),
        gradient: bool = False,
    ) -> None:
        """`data` gives the other variables of `output` their values. With `gradient` it also returns its Jacobian."""
        leaves = [leaf for name, value in inputs.items() for leaf in leaves_of(value, f"the input `{name}`")]
        self._has_states = any(map(is_state, [*leaves, *leaves_of(output, "an output")]))
        self._inputs, self._output, self._options = dict(inputs), output, options
        self._output_names, self._gradient = output_names, gradient
        self._variables = [node for value in inputs.values() for node in nodes_of(value)]
        self._program = _Program(self._variables, list(data or ()), as_returned(output), options)
        self._data = list((data or {}).values())
        self._require_x64()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError("a compiled function is immutable")
        super().__setattr__(name, value)

    def _require_x64(self) -> None:
        self._options.require_x64()
        if self._has_states:
            _require_x64("an RNG state")

    def _with_data(self, values: Sequence[Node]) -> CompiledFunction:
        """The same compiled program, for other values of the variables of `data`."""
        other = copy(self)
        other._data = list(values)
        vars(other).pop("_prepared", None)
        return other

    @cached_property
    def _prepared(self) -> list[Any]:
        self._require_x64()
        return self._program.prepare(self._data)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        given = dict(zip(self._inputs, args, strict=False))
        if (
            len(args) > len(self._inputs)
            or given.keys() & keywords.keys()
            or given.keys() | keywords.keys() != self._inputs.keys()
        ):
            raise TypeError(
                f"expected the arguments {list(self._inputs)}, each once, not {len(args)} and {list(keywords)}"
            )
        given.update(keywords)
        arguments = [given[name] for name in self._inputs]
        result = self._run(self._prepared, *arguments)
        if not self._gradient:
            return result
        name, slot = next(iter(self._inputs.items()))
        first = to_python(slot, to_arrays(arguments[0], slot, self._options.precision, name))
        return result, jax.jacrev(self._run, 1)(self._prepared, first, *arguments[1:])

    def _run(self, prepared: Sequence[Any], *arguments: Any) -> Any:
        self._require_x64()
        arrays = [
            array
            for given, (name, slot) in zip(arguments, self._inputs.items(), strict=True)
            for array in to_arrays(given, slot, self._options.precision, name)
        ]
        results = self._program(arrays if self._options.autodiff else _values_only(arrays), prepared)
        return to_python(self._output, iter(results))

    def example_input(self, fill: float = 0.0) -> dict[str, Any]:
        """Arguments of the right types and shapes, all equal to `fill`."""
        dtypes = DTYPES[self._options.precision]
        arrays = (jnp.asarray(np.full(node.shape, fill).astype(dtypes[node.kind])) for node in self._variables)
        return {name: to_python(value, arrays) for name, value in self._inputs.items()}

    @cached_property
    def schema(self) -> Mapping[str, Any]:
        """The types and shapes of the arguments and of the result."""
        return MappingProxyType(
            {
                "entry_point": "main",
                "inputs": named_schemas(self._inputs, self._options.precision, itertools.count()),
                "output": schema_of(self._output, self._options.precision),
                "multiple_outputs": isinstance(self._output, Tuple),
                "output_names": self._output_names,
            }
        )

    def __repr__(self) -> str:
        return f"<CompiledFunction ({fields_text(self.schema['inputs'])}) -> {schema_text(self.schema['output'])}>"
