"""The built-ins that make, combine and query measures."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from flatppl import program as P
from flatppl.builtins.binning import checked_edges
from flatppl.builtins.higher_order import call_with, in_one_cell, one_by_one
from flatppl.builtins.registry import Size, builtin
from flatppl.errors import CompilationError, quoted
from flatppl.measures import chains, fundamental, maps, products, sums, weights
from flatppl.measures.base import Mass, Measure, Term, summed, without_latents
from flatppl.measures.binned import BinnedPoissonProcess as Binned
from flatppl.measures.likelihood import Likelihood, Observation, Posterior
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells
from flatppl.values.data import Fields, Tensor, Value, expect, has_items, is_data, length_of, numbers
from flatppl.values.functions import Arguments, Callback, Function, Keywords, operation
from flatppl.values.sets import RecordSet, Set

#: While a weight is evaluated: the terms of each density that it asks for. They tell which exact rule applies.
_DENSITIES: ContextVar[dict[Node, list[Term]] | None] = ContextVar("densities", default=None)


def lifted(name: str, operands: Sequence[Value], build: Callable[..., Measure]) -> Value:
    """`build` of measures. If some operands are kernels, the kernel that applies it to their results."""
    kernels = [operand for operand in operands if isinstance(operand, Function)]

    def apply(bound: dict[str, Value]) -> Measure:
        results = [
            x.run({key: bound[key] for key in x.inputs if key in bound}) if isinstance(x, Function) else x
            for x in operands
        ]
        return build(
            *(expect(result, Measure, f"an argument of `{name}`", "a measure or a kernel") for result in results)
        )

    if not kernels:
        return apply({})

    def domain(key: str) -> Set | None:
        return next((found for kernel in kernels if key in kernel.inputs and (found := kernel.domain(key))), None)

    inputs = tuple(dict.fromkeys(key for kernel in kernels for key in kernel.inputs))
    ordered = kernels[0].ordered and (len(operands) == 1 or name != "joint") and inputs == kernels[0].inputs
    return Function(f"the kernel from `{name}`", inputs, apply, ordered, domain=domain)


@builtin
def Lebesgue(support: Set) -> Value:
    return fundamental.Flat(support)


@builtin
def Counting(support: Set) -> Value:
    return fundamental.counting(support)


@builtin
def Uniform(support: Set) -> Value:
    return weights.normalized(fundamental.Flat(support))


@builtin
def Dirac(value: Value) -> Value:
    if not is_data(value):
        raise CompilationError(f"`Dirac` takes a value, not {value.describe()}")
    return fundamental.Dirac(value)


@builtin
def PoissonProcess(intensity: Value) -> Value:
    def build(measure: Measure) -> Measure:
        if measure.mass == Mass.LOCALLY_FINITE:
            raise CompilationError("the intensity of a `PoissonProcess` must have finite mass")
        return products.PoissonProcess(measure)

    return lifted("PoissonProcess", [intensity], build)


@builtin
def BinnedPoissonProcess(bins: Value, intensity: Value) -> Value:
    axes: dict[str | None, Value] = {**bins.fields} if isinstance(bins, Fields) else {None: bins}  # type: ignore[dict-item]
    edges = {name: checked_edges(numbers(axis, "bin edges", 1, Kind.REAL)) for name, axis in axes.items()}

    def build(measure: Measure) -> Measure:
        event = measure.support()
        if (set(event.fields) if isinstance(event, RecordSet) else {None}) != set(edges) or any(
            part.shape for part in event.parts()
        ):
            raise CompilationError("`bins` needs one vector of edges for a scalar event, or for each of its fields")
        return Binned(edges, measure)

    return lifted("BinnedPoissonProcess", [intensity], build)


def _weighted(name: str, weight: Value, base: Value, extra: Arguments, named: Keywords) -> Value:
    def log_of(value: Value) -> Node:
        node = P.cast(numbers(value, f"the weight of `{name}`", 0, Kind.REAL), Kind.REAL)
        return P.log(node) if name == "weighted" else node

    if isinstance(weight, Function):
        callback = Callback(weight, extra, named)

        def terms(x: Value) -> list[Term]:
            densities: dict[Node, list[Term]] = {}
            token = _DENSITIES.set(densities)
            try:
                log_weight = log_of(callback(x))
            finally:
                _DENSITIES.reset(token)
            return densities.get(log_weight, [Term(log_weight)])

        return lifted(name, [base], lambda measure: weights.Weighted(measure, terms))
    if extra or named:
        raise CompilationError(f"`{name}` takes further arguments only for a weight that is a function")
    log_weight = log_of(weight)
    if name == "logweighted":
        return lifted(name, [base], lambda measure: weights.LogScaled(measure, log_weight))
    factor = P.cast(numbers(weight, "the weight"), Kind.REAL)
    if factor.value is not None and factor.value < 0:
        raise CompilationError("a weight cannot be negative")
    return lifted(name, [base], lambda measure: weights.Scaled(measure, factor))


@builtin
def weighted(weight: Value, base: Value, /, *extra: Value, **named: Value) -> Value:
    return _weighted("weighted", weight, base, extra, named)


@builtin
def logweighted(logweight: Value, base: Value, /, *extra: Value, **named: Value) -> Value:
    return _weighted("logweighted", logweight, base, extra, named)


@builtin
def normalize(M: Value, /) -> Value:
    return lifted("normalize", [M], weights.normalized)


@builtin
def tilt(M: Value, B: Value, /) -> Value:
    if isinstance(M, Function) and isinstance(B, Function) and set(M.inputs) != set(B.inputs):
        raise CompilationError(f"the kernels of `tilt` differ in their inputs: {quoted(M.inputs)}; {quoted(B.inputs)}")
    return lifted("tilt", [M, B], weights.tilted)


@builtin
def truncate(M: Value, S: Set, /) -> Value:
    return lifted("truncate", [M], lambda measure: weights.Truncated(measure, S))


@builtin
def superpose(*components: Value) -> Value:
    return lifted("superpose", components, lambda *measures: sums.Superposition(measures))


def _by_first_axis(value: Value) -> Value:
    if isinstance(value, Tensor) and value.levels and value.levels[0] > 1:
        return Tensor(value.node, (1, value.levels[0] - 1, *value.levels[1:]))
    return value


@builtin
def ksuperpose(kernel: Function, weights: Tensor, /, *args: Value, **keywords: Value) -> Value:
    if not args and not keywords:  # the older, curried spelling, in which only the first axis runs over components

        def apply(args: Arguments, keywords: Keywords) -> Value:
            named = {name: _by_first_axis(value) for name, value in keywords.items()}
            return ksuperpose(kernel, weights, *map(_by_first_axis, args), **named)

        return operation("`ksuperpose`", apply)
    if any(has_items(operand) for operand in (*args, *keywords.values())):
        if (rows := one_by_one([weights, *args, *keywords.values()])) is None:
            raise CompilationError("strings or ragged vectors in `ksuperpose` need operands of one axis and length")
        return superpose(*(weighted(weight, call_with(kernel, own, keywords)) for weight, *own in rows))
    cells, component, (weight,) = in_one_cell(kernel, args, keywords, weights)
    weight_node = P.cast(numbers(weight, "each weight", 0, Kind.REAL), Kind.REAL)
    return sums.KernelSuperposition(
        cells or Cells((1,)), weight_node, expect(component, Measure, "the result of the kernel")
    )


@builtin
def joint(*components: Value, **named: Value) -> Value:
    if components and named:
        raise CompilationError("name all components of `joint`, or none")

    def build(*measures: Measure) -> Measure:
        result = products.Joint(measures, tuple(named) or None)
        if not named:
            result.support()  # refuses a mix of scalars, vectors and records
        return result

    return lifted("joint", components or list(named.values()), build)


@builtin
def iid(M: Value, size: Size, /) -> Value:
    return lifted("iid", [M], lambda measure: products.Product(Cells(size), measure))


@builtin
def markovchain(kernel: Function, init: Value, n: int, /, *extra: Value, **named: Value) -> Value:
    if n < 0:
        raise CompilationError("the length of a `markovchain` cannot be negative")
    return chains.MarkovChain(Callback(kernel, extra, named), init, n)


@builtin
def kscan(kernel: Function, init: Value, xs: Value, /, *extra: Value, **named: Value) -> Value:
    callback = Callback(kernel, extra, named)
    callback.refuse_if_ambiguous(xs, "kscan")
    return chains.MarkovChain(callback, init, length_of(xs), xs)


@builtin
def pushfwd(f: Function, M: Value, /, *extra: Value, **named: Value) -> Value:
    return lifted("pushfwd", [M], lambda measure: maps.Pushforward(Callback(f, extra, named), measure))


@builtin
def locscale(m: Value, shift: Tensor, scale: Tensor, /) -> Value:
    def affine(x: Value) -> Value:
        node = numbers(x, "the variate of `locscale`")
        if shift.node.shape not in ((), node.shape) or scale.node.shape not in ((), node.shape, node.shape * 2):
            raise CompilationError(f"{shift.describe()} and {scale.describe()} cannot shift and scale {x.describe()}")
        scaled = P.matmul(scale.node, node) if scale.node.ndim == 2 * node.ndim == 2 else scale.node * node
        return Tensor(scaled + shift.node, expect(x, Tensor, "the variate").levels)

    return lifted("locscale", [m], lambda measure: maps.Pushforward(affine, measure))


@builtin
def likelihoodof(K: Value, obs: Value, /) -> Value:
    if not isinstance(K, Function | Measure):
        raise CompilationError(f"`likelihoodof` takes a kernel, not {K.describe()}; make one with `kernelof`")
    if not is_data(obs):
        raise CompilationError(f"the observation must be a value, not {obs.describe()}")
    return Likelihood([Observation(K, obs)])


@builtin
def joint_likelihood(*likelihoods: Likelihood) -> Value:
    return Likelihood([observation for likelihood in likelihoods for observation in likelihood.observations])


@builtin
def bayesupdate(L: Likelihood, prior: Value, /) -> Value:
    return lifted("bayesupdate", [prior], lambda measure: Posterior(measure, L))


@builtin
def totalmass(M: Measure, /) -> Node:
    mass = M.total_mass()
    if mass.value is None or 1e-300 < mass.value < math.inf:
        return mass
    # Out of range, it is left as an exponential that is not folded, which `log` can undo.
    log_mass = M.log_mass()
    return Node(P.exp, (log_mass,), (), Kind.REAL) if math.isfinite(log_mass.value) else mass


@builtin
def logdensityof(M: Value, x: Value) -> Node:
    if isinstance(M, Function):
        raise CompilationError(f"a density needs a measure, but this kernel still has the inputs {quoted(M.inputs)}")
    if not isinstance(M, Measure | Likelihood):
        hint = "; for the law of a draw write `lawof(...)`" if is_data(M) else ""
        raise CompilationError(f"a density needs a measure or a likelihood, not {M.describe()}{hint}")
    with without_latents():
        terms = M.terms(x)
    log_density = summed(terms)
    if (densities := _DENSITIES.get()) is not None:
        densities[log_density] = terms
    return log_density


@builtin
def densityof(M: Value, x: Value) -> Node:
    return P.exp(logdensityof(M, x))
