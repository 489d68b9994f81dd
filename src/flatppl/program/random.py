"""Counter-based random numbers, the same in NumPy and in JAX.

A draw is a hash of where it stands: the seed, the path to it through the model, and its index in each
array, chain or retry around it. So it never depends on how many other draws are made, or in what order.
The hash is the SplitMix64 generator (Steele, Lea and Flood 2014), applied once for each index.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
lazy import jax

from flatppl.program import elementwise as ew
from flatppl.program.node import Kind, Node, Op, Operand, Shape, constant, make
from flatppl.program.shaping import align, broadcast, cast, common_shape, unbroadcast
from flatppl.program.special_functions import ndtri

_STRIDE, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@dataclass(frozen=True)
class _Halves:
    """An unsigned 64-bit integer as two of 32 bits, for JAX without x64."""

    high: Any
    low: Any

    def __add__(self, other: _Halves) -> _Halves:
        low = self.low + other.low
        return _Halves(self.high + other.high + (low < self.low), low)

    def __xor__(self, other: _Halves) -> _Halves:
        return _Halves(self.high ^ other.high, self.low ^ other.low)

    def __rshift__(self, bits: int) -> _Halves:
        if bits >= 32:
            return _Halves(self.high ^ self.high, self.high >> (bits - 32))
        return _Halves(self.high >> bits, self.low >> bits | self.high << (32 - bits))

    def __mul__(self, other: _Halves) -> _Halves:
        a, b, c, d = self.low >> 16, self.low & 0xFFFF, other.low >> 16, other.low & 0xFFFF
        middle = a * d + (b * d >> 16)
        carry = a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16)
        return _Halves(carry + self.high * other.low + self.low * other.high, self.low * other.low)

    def astype(self, dtype: Any) -> Any:
        return self.low.astype(dtype)


def _whole(high: Any, low: Any) -> Any:
    return high.astype(np.uint64) << 32 | low


@dataclass(frozen=True)
class Hash(Op):
    """Arguments: the high and the low word of a seed, then indices. Each counts modulo 2^32."""

    salt: int
    part: Literal["uniform", "high", "low"]

    def _compute(self, join: Callable[[Any, Any], Any], *args: Any) -> Any:
        def number(value: int) -> Any:
            return join(np.uint32(value >> 32), np.uint32(value & 0xFFFFFFFF))

        def mixed(z: Any) -> Any:
            z ^= z >> 30
            z *= number(_FIRST_FACTOR)
            z ^= z >> 27
            z *= number(_SECOND_FACTOR)
            z ^= z >> 31
            return z

        high, low, *indices = (arg.astype(np.uint32) for arg in args)
        with np.errstate(over="ignore"):
            z = mixed(join(high, low) + number(self.salt))
            for index in indices:
                z = mixed(z + join(np.uint32(0), index) * number(_STRIDE))
        if self.part != "uniform":
            return (z >> 32 if self.part == "high" else z).astype(np.uint32).astype(args[0].dtype)
        # Midpoints of a grid that the precision can hold, so never 0 or 1.
        dtype, bits = (np.float64, 52) if args[0].dtype.itemsize == 8 else (np.float32, 23)
        z >>= 64 - bits
        u = z.astype(dtype)
        u += 0.5
        u *= 2.0**-bits
        return u

    def numpy(self, node: Node) -> Callable[..., Any]:
        return partial(self._compute, _whole)

    def jax(self, node: Node) -> Callable[..., Any]:
        config = jax.config
        return lambda *args: self._compute(_whole if config.jax_enable_x64 else _Halves, *args)

    def __call__(self, *args: Node) -> Node:
        small = [unbroadcast(arg) for arg in args]
        kind = Kind.REAL if self.part == "uniform" else Kind.INT
        node = make(self, small, common_shape(*(arg.shape for arg in small)), kind)
        return broadcast(node, common_shape(*(arg.shape for arg in args)))

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return self(*(align(arg, node.ndim) if has else arg for arg, has in zip(args, mapped, strict=True)))


@dataclass(frozen=True)
class Key:
    """One place in the tree of random numbers. Use it for one draw, or derive other keys from it."""

    #: The two words of the seed, then the indices.
    args: tuple[Node, ...]
    salt: int = 0

    @classmethod
    def from_seed(cls, seed: int) -> Key:
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise ValueError(f"the seed must be an integer from 0 to 2^64 - 1, not {seed!r}")
        return cls(tuple(map(constant, divmod(int(seed), 2**32))))

    def branch(self, label: int | str) -> Key:
        """An independent key for each label."""
        digest = hashlib.blake2b(f"{self.salt} {label!r}".encode(errors="replace"), digest_size=8).digest()
        return replace(self, salt=int.from_bytes(digest, "little"))

    def at(self, index: Operand) -> Key:
        """An independent key for each value of an integer, such as a variable that `vectorize` fans out."""
        return Key((*self.args, cast(index, Kind.INT)), self.branch("at").salt)

    def over(self, shape: Shape) -> Key:
        """A key whose draws are arrays of independent elements."""
        return self.at(np.arange(math.prod(shape)).reshape(shape)) if shape else self

    def words(self) -> tuple[Node, Node]:
        """64 random bits, as two integers."""
        return Hash(self.salt, "high")(*self.args), Hash(self.salt, "low")(*self.args)

    def uniform(self) -> Node:
        """Strictly between 0 and 1."""
        return Hash(self.salt, "uniform")(*self.args)

    def normal(self) -> Node:
        return ndtri(self.uniform())

    def exponential(self) -> Node:
        return -ew.log(self.uniform())
