"""States of the random number generator.

A state is a record of 16 bytes, under a field name that no model can write. So arrays of states are tables, and
broadcasts and scans carry them exactly at any precision.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.program import Node
from flatppl.program.random import Key
from flatppl.values.data import Fields, Record, Value, nodes_of, tensor
from flatppl.values.sets import NONNEGINTEGERS, RecordSet

#: The bytes of a state follow these, which name the generator and its layout.
STATE_TAG = np.frombuffer(b"FPS1", np.uint8)
_FIELD = "RNG state"
_PLACES = 256 ** np.arange(4)
BYTES = replace(NONNEGINTEGERS, high=P.constant(255.0))
RNGSTATES = RecordSet({_FIELD: BYTES.power((16,))})


def is_state(value: Value) -> bool:
    """Whether it is a state or an array of them."""
    return isinstance(value, Fields) and _FIELD in value.fields


def state_of(state_bytes: Node) -> Record:
    return Record({_FIELD: tensor(state_bytes)})


def state_from(first: Key, second: Key) -> Record:
    words = P.expand(P.stack([*first.words(), *second.words()]))
    return state_of(P.flatten(P.remainder(P.floor_divide(words, _PLACES), 256)))


def advance(state: Value, what: str) -> tuple[Key, Record]:
    """The key for one draw, and the next state."""
    if not is_state(state) or not isinstance(state, Record):
        raise CompilationError(f"{what} must be an RNG state from `rnginit`, not {state.describe()}")
    words = P.total(P.reshape(nodes_of(state)[0], (4, 4)) * _PLACES, 1)
    a, b, c, d = (P.take(words, index) for index in range(4))
    # Each half is mapped one to one, so a sequence of states does not run into a short cycle.
    return Key((a, b, c, d)).branch("draw"), state_from(Key((a, b)), Key((c, d, a, b)))
