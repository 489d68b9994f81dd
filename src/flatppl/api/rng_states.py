"""RNG states at a call: two unsigned 64-bit words for the 16 bytes that a program holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flatppl.executors.jax_executor import DTYPES
from flatppl.program import Kind
from flatppl.values.data import Fields, Tuple, Value, nodes_of
from flatppl.values.states import is_state

_SHIFTS = np.arange(0, 64, 8, dtype=np.uint64)


def _holds_state(value: Value) -> bool:
    items = value.fields.values() if isinstance(value, Fields) else value.items if isinstance(value, Tuple) else ()
    return is_state(value) or any(map(_holds_state, items))


def require_x64_for_states(values: Iterable[Value]) -> None:
    if not jax.config.read("jax_enable_x64") and any(map(_holds_state, values)):
        raise ValueError('an RNG state needs 64-bit JAX: call jax.config.update("jax_enable_x64", True) first')


def words_shape(state: Value) -> tuple[int, ...]:
    return (*nodes_of(state)[0].shape[:-1], 2)


def state_bytes(given: Any, slot: Value, precision: str, what: str) -> Any:
    if isinstance(given, list | tuple) and all(type(word) is int and 0 <= word < 2**64 for word in given):
        given = np.array(given, np.uint64)
    words = given if isinstance(given, jax.Array) else np.asarray(given)
    if words.dtype != np.uint64 and not (
        isinstance(words, np.ndarray) and words.dtype.kind in "iu" and (words >= 0).all()
    ):
        raise TypeError(f"{what} must be an RNG state of uint64 values, not {words.dtype}")
    if words.shape != words_shape(slot):
        raise ValueError(f"{what} must have shape {words_shape(slot)}, not {words.shape}")
    digits = words.astype(np.uint64)[..., None] >> _SHIFTS & 255
    return digits.reshape(*words.shape[:-1], 16).astype(DTYPES[precision][Kind.INT])


def state_words(digits: Any) -> Any:
    return jnp.sum(digits.astype(np.uint64).reshape(*digits.shape[:-1], 2, 8) << _SHIFTS, -1)
