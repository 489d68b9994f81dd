"""The built-ins that chain kernels together, and take joint measures apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from flatppl.builtins.access import get
from flatppl.builtins.measure_algebra import lifted
from flatppl.builtins.registry import builtin
from flatppl.errors import CompilationError, Deferred, quoted
from flatppl.measures.base import Measure
from flatppl.measures.chains import Chain, JointChain
from flatppl.measures.conditioning import Disintegration, fields_named, restricted
from flatppl.measures.factors import placeholder
from flatppl.measures.law import Network
from flatppl.program import Kind
from flatppl.values.data import (
    Fields,
    Text,
    Tuple,
    Value,
    concatenated,
    expect,
    known,
    length_of,
    names_from,
    numbers,
    select_rows,
)
from flatppl.values.functions import Function, Operation


def _step(kernel: Function, labels: Sequence[str], extras: Sequence[Value]) -> Callable[[Sequence[Value]], Measure]:
    """`kernel` as a function of the earlier variates, which have the `labels` in the keyword form."""

    def call(earlier: Sequence[Value]) -> Value:
        if labels:
            if unknown := [name for name in kernel.inputs if name not in labels]:
                raise CompilationError(f"the input {quoted(unknown)} of {kernel.name} is none of {quoted(labels)}")
            return kernel.run({name: earlier[labels.index(name)] for name in kernel.inputs})
        feed = earlier[0] if len(earlier) == 1 else concatenated(earlier)
        splats = isinstance(feed, Fields) and set(feed.fields) == set(kernel.inputs)
        takes_extras = kernel.ordered and not splats and len(kernel.inputs) == 1 + len(extras)
        return kernel(feed, *extras) if takes_extras else kernel(feed)

    return lambda earlier: expect(call(earlier), Measure, f"the result of {kernel.name}")


def _chain(name: str, positional: Sequence[Value], named: Mapping[str, Value]) -> Value:
    if bool(positional) == bool(named):
        raise CompilationError(f"`{name}` needs a measure and kernels: all with names, or none")
    first, *later = positional or named.values()
    kernels = [expect(step, Function, f"each later argument of `{name}`", "a kernel with inputs") for step in later]
    labels = tuple(named)

    def build(start: Value, extras: Sequence[Value] = ()) -> Value:
        steps = [_step(kernel, labels[:index], extras) for index, kernel in enumerate(kernels, 1)]
        chain = Chain(expect(start, Measure, f"the start of `{name}`"), steps, labels or None, name == "jointchain")
        result = JointChain(chain) if chain.keeps_all else Network(chain)
        with suppress(Deferred):
            result.support()  # refuses a step that cannot take what it is fed
        return result

    if not isinstance(first, Function) or isinstance(first, Operation):
        return build(first)
    extra_inputs = first.inputs[1:] if first.ordered else ()

    def run(bound: dict[str, Value]) -> Value:
        return build(first.run(bound), [bound[key] for key in extra_inputs if key in bound])

    return Function(f"the kernel from `{name}`", first.inputs, run, first.ordered, first.optional, first.domain)


@builtin
def jointchain(*components: Value, **named: Value) -> Value:
    return _chain("jointchain", components, named)


@builtin
def kchain(*components: Value, **named: Value) -> Value:
    return _chain("kchain", components, named)


@builtin
def disintegrate(selector: Value, joint_measure: Measure, /) -> Value:
    variate = placeholder(joint_measure.support(), "")
    get(variate, selector)  # refuses an unknown name and an index out of range
    if isinstance(variate, Fields):
        names = [selector.text] if isinstance(selector, Text) else names_from(selector, "the selector")
        rest = [name for name in variate.fields if name not in names]
        count, left, complement = len(names), len(rest), fields_named(rest)
    else:
        picked = np.ravel(known(numbers(selector, "the selector", kind=Kind.INT), "the selector")) - 1
        others = np.setdiff1d(np.arange(length_of(variate)), picked)
        if picked.size + others.size > length_of(variate):
            raise CompilationError("the selector repeats an index")
        count, left, complement = picked.size, others.size, lambda x: select_rows(x, others)
    if not count or not left:
        raise CompilationError("`disintegrate` must select some parts of the variate, and leave some")
    split = Disintegration(joint_measure, lambda x: get(x, selector), complement)
    return Tuple((split.kernel(), split.base()))


@builtin
def restrict(M: Value, x: Value, /) -> Value:
    fixed = expect(x, Fields, "the second argument of `restrict`", "a record or a table")
    return lifted("restrict", [M], lambda measure: restricted(measure, fixed))
