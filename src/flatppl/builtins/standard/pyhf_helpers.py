"""The standard module `pyhf-helpers`."""

from __future__ import annotations

from flatppl import program as P
from flatppl.builtins.registry import Library, Real
from flatppl.builtins.standard.arguments import reals
from flatppl.builtins.standard.interpolation import interp_poly6_exp, interp_poly6_lin
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import Tensor, numbers

MODULE = Library()


@MODULE.function
def normsys_factor(lo: Real, hi: Real, alpha: Real) -> Node:
    return interp_poly6_exp(*reals(lo, P.constant(1.0), hi, alpha))


@MODULE.function
def histosys_shift(lo: Real, nominal: Real, hi: Real, alpha: Real) -> Node:
    lo, nominal, hi, alpha = reals(lo, nominal, hi, alpha)
    return interp_poly6_lin(lo - nominal, P.constant(0.0), hi - nominal, alpha)


def _array(value: Tensor, name: str, *axes: str) -> Node:
    node = numbers(value, f"`{name}`", kind=Kind.REAL)
    if node.ndim != len(axes):
        raise CompilationError(f"`{name}` must have the axes [{', '.join(axes)}], but is {value.describe()}")
    return P.cast(node, Kind.REAL)


@MODULE.function
def sample_yields(nominal: Tensor, shifts: Tensor, factors: Tensor) -> Node:
    base = _array(nominal, "nominal", "samples", "bins")
    added = _array(shifts, "shifts", "samples", "shifts", "bins")
    scales = _array(factors, "factors", "samples", "factors", "bins")
    if not base.shape == added.shape[::2] == scales.shape[::2]:
        shapes = ", ".join(str(list(node.shape)) for node in (base, added, scales))
        raise CompilationError(f"the arguments of `sample_yields` must agree in samples and bins, unlike {shapes}")
    return (base + P.total(added, 1)) * P.product(scales, 1)


@MODULE.function
def expected_counts(samples: Tensor) -> Node:
    return P.total(_array(samples, "samples", "samples", "bins"), 0)
