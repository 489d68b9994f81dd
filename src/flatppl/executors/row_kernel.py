"""One pass over rows as an XLA kernel: all its sums in a single vectorised reduction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flatppl import program as P
from flatppl.executors.jax_executor import JaxProgram
from flatppl.program import Kind, Node

#: Reordering the sum is what lets it use vector instructions. Infinities and NaN keep their meaning.
_CPU_OPTIONS = {
    "xla_cpu_enable_fast_math": True,
    **{f"xla_cpu_fast_math_honor_{what}": True for what in ("infs", "nans", "division", "functions")},
}


@dataclass(frozen=True)
class _Sums(P.Op):
    """The stack of the sums of its arguments, which have one shape."""

    axes: tuple[int, ...]

    def jax(self, node: Node) -> Callable[..., Any]:
        def add(a: Any, b: Any) -> Any:
            return tuple(x + y for x, y in zip(a, b, strict=True))

        return lambda *args: jnp.stack(lax.reduce(args, (0.0,) * len(args), add, self.axes))


def _with_joint_sums(outputs: Sequence[Node]) -> list[Node]:
    groups: dict[tuple[P.Op, P.Shape], list[Node]] = {}
    for node in dict.fromkeys(outputs):
        if isinstance(node.op, P.Sum):
            groups.setdefault((node.op, node.args[0].shape), []).append(node)
    new = {}
    for sums in groups.values():
        op, shape = _Sums(getattr(sums[0].op, "axes", ())), (len(sums), *sums[0].shape)
        joint = P.make(op, [node.args[0] for node in sums], shape, Kind.REAL)
        new.update({node: P.take(joint, index) for index, node in enumerate(sums)})
    return [new.get(node, node) for node in outputs]


@cache
def on_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=_CPU_OPTIONS if on_cpu() else None)


class RowKernel:
    """Gives all results of `body`, flattened and joined."""

    def __init__(self, body: P.Body) -> None:
        joined = P.concatenate([P.flatten(node) for node in _with_joint_sums(body.outputs)])
        self._program = JaxProgram(body.inputs, [joined], "float64", _compile, differentiable=False)

    @staticmethod
    def to_device(array: Any) -> Any:
        with jax.enable_x64(True):
            return jax.device_put(array)

    def __call__(self, *arrays: Any) -> Any:
        with jax.enable_x64(True):
            return jax.device_get(self._program(*arrays)[0])
