"""The passes that make a program faster without changing its value beyond rounding."""

from __future__ import annotations

from collections.abc import Sequence

from flatppl.program.node import Node


def optimize(outputs: Sequence[Node], inputs: Sequence[Node], sufficient_statistics: bool = True) -> list[Node]:
    return list(outputs)
