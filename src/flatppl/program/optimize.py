"""The passes that make a program faster without changing its value beyond rounding."""

from __future__ import annotations

from collections.abc import Sequence

from flatppl.program.node import Node, rewrite
from flatppl.program.packing import packed
from flatppl.program.ranges import without_proven_checks
from flatppl.program.statistics import with_common_parts_first, with_repeated_rows_merged, with_sufficient_statistics


def optimize(outputs: Sequence[Node], parameters: Sequence[Node], sufficient_statistics: bool = True) -> list[Node]:
    """What does not depend on `parameters` counts as data, which is worth summarising once."""
    outputs = packed(rewrite(outputs, without_proven_checks))
    if not sufficient_statistics:
        return outputs
    outputs = rewrite(outputs, lambda node: with_sufficient_statistics(node, parameters))
    return rewrite(outputs, lambda node: with_repeated_rows_merged(with_common_parts_first(node)))
