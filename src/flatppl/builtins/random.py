"""The built-ins that make RNG states and draw with them."""

from __future__ import annotations

from flatppl import program as P
from flatppl.builtins.registry import BASE, builtin
from flatppl.errors import CompilationError, quoted
from flatppl.measures.base import Measure, require_probability
from flatppl.measures.sampling import sample
from flatppl.program import Kind, Node
from flatppl.program.random import Key
from flatppl.values import states
from flatppl.values.data import Tensor, Tuple, Value, expect, nodes_of, numbers
from flatppl.values.functions import Function
from flatppl.values.requirements import require

BASE["rngstates"] = states.RNGSTATES

_LONGEST_SEED = 4096


def _checked(ok: Node, state: Value, message: str) -> Value:
    return states.state_of(require(ok, nodes_of(state)[0], message))


@builtin
def rnginit(rngseed: Tensor) -> Value:
    seed = P.cast(numbers(rngseed, "the seed of `rnginit`", min(1, len(rngseed.levels)), Kind.INT), Kind.INT)
    if seed.size > _LONGEST_SEED:
        raise CompilationError(f"a seed of {seed.size:,} bytes is past the limit of {_LONGEST_SEED:,}")
    if seed.shape:
        ok = P.all_of(states.BYTES.inside(seed)) & (seed.size > 0)
        digits = [P.take(seed, index) for index in range(seed.size)]
    else:
        ok, digits = seed >= 0, []
        for _ in range(8):
            digits.append(P.remainder(seed, 256))
            seed = P.floor_divide(seed, 256)
    key = Key((P.constant(0), P.constant(len(digits)), *digits))
    state = states.state_from(key.branch(0), key.branch(1))
    return _checked(ok, state, "a seed must be an integer that is at least 0, or a vector of integers from 0 to 255")


@builtin
def rngstate(bytes_: Value) -> Value:
    given = numbers(bytes_, "the argument of `rngstate`", 1, Kind.INT)
    message = f"these bytes are no state of this generator, which is {states.STATE_TAG.tolist()} and then 16 more"
    if given.size != states.STATE_TAG.size + 16:
        raise CompilationError(message)
    ok = P.all_of(states.BYTES.inside(given)) & P.all_of(
        P.equal(P.section(given, 0, states.STATE_TAG.size), states.STATE_TAG)
    )
    return _checked(ok, states.state_of(P.cast(P.section(given, states.STATE_TAG.size, given.size), Kind.INT)), message)


def draw_with(measure: Measure, state: Value, name: str) -> Tuple:
    require_probability(measure, f"`{name}`")
    key, after = states.advance(state, f"the state of `{name}`")
    return Tuple((sample(measure, key), after))


@builtin
def rand(m: Value, rstate: Value) -> Value:
    if states.is_state(m):  # the older order
        m, rstate = rstate, m
    if isinstance(m, Function):
        raise CompilationError(f"`rand` needs a measure, but this kernel still has the inputs {quoted(m.inputs)}")
    return draw_with(expect(m, Measure, "`m` of `rand`"), rstate, "rand")
