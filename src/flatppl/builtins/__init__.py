"""The built-in functions, sets and measure operations of the base module, and the standard modules."""

import math
from functools import cache
from importlib import import_module

from flatppl.builtins.registry import BASE, Library
from flatppl.measures.family import FAMILIES, constructor
from flatppl.values.data import tensor

#: The modules that add to `BASE`. Those that most models do without are imported when a name is not found.
_COMMON = {
    "measures": ("continuous", "discrete"),
    "builtins": (
        "scalars",
        "operators",
        "arrays",
        "access",
        "containers",
        "reductions",
        "sets",
        "higher_order",
        "measure_algebra",
    ),
}
_RARE = {
    "measures": ("multivariate", "circular", "matrix_laws"),
    "builtins": ("linear_algebra", "binning", "dependent_measures", "random", "kernels"),
}


def _load(modules: dict[str, tuple[str, ...]]) -> None:
    for package, names in modules.items():
        for name in names:
            import_module(f"flatppl.{package}.{name}")
    BASE.update({name: constructor(family) for name, family in FAMILIES.items() if name not in BASE})


@cache
def whole_base() -> Library:
    """The base module with all its members."""
    _load(_RARE)
    return BASE


_load(_COMMON)
BASE.update(inf=tensor(math.inf), pi=tensor(math.pi), im=tensor(1j))

__all__ = ["BASE", "whole_base"]
