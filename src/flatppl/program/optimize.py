"""The passes that make a program faster without changing its value beyond rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flatppl.program import elementwise as ew
from flatppl.program.least_squares import with_factored_squares
from flatppl.program.node import Kind, Node, rewrite
from flatppl.program.packing import packed
from flatppl.program.ranges import value_range, without_proven_checks
from flatppl.program.scans import with_lean_loops
from flatppl.program.statistics import with_common_parts_first, with_repeated_rows_merged, with_sufficient_statistics


def optimize(outputs: Sequence[Node], parameters: Sequence[Node], sufficient_statistics: bool = True) -> list[Node]:
    """What does not depend on `parameters` counts as data, which is worth summarising once."""
    outputs = packed(rewrite(outputs, without_proven_checks))
    if not sufficient_statistics:
        return outputs
    outputs = rewrite(outputs, lambda node: with_sufficient_statistics(node, parameters))
    return rewrite(outputs, lambda node: with_repeated_rows_merged(with_common_parts_first(node)))


def _with_one_logarithm(node: Node) -> Node:
    """A rewrite rule: many powers of one positive number as exponentials, which XLA vectorises."""
    if node.op is not ew.power or node.kind != Kind.REAL or node.args[0].size == node.size:
        return node
    (base, exponent), (low, high) = node.args, value_range(node.args[0])
    is_safe = low > 0 and all(map(math.isfinite, (high, *value_range(exponent))))
    return ew.exp(exponent * ew.log(base)) if is_safe else node


def optimize_for_xla(outputs: Sequence[Node], parameters: Sequence[Node], sufficient_statistics: bool) -> list[Node]:
    """`optimize`, and the passes that repay their cost in a function that is compiled once and called often."""
    outputs = rewrite(outputs, lambda node: _with_one_logarithm(with_lean_loops(node)))
    outputs = optimize(outputs, parameters, sufficient_statistics)
    return rewrite(outputs, with_factored_squares) if sufficient_statistics else outputs
