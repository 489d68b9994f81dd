"""The built-in functions, sets and measure operations of the base module, and the standard modules."""

import math
from importlib import import_module

from flatppl.builtins.registry import BASE
from flatppl.measures.family import FAMILIES, constructor
from flatppl.values.data import tensor

for _name in ("continuous", "discrete", "multivariate", "circular", "matrix_laws"):
    import_module(f"flatppl.measures.{_name}")
for _name in ("scalars", "operators", "arrays", "access", "containers", "reductions", "linear_algebra", "binning"):
    import_module(f"{__name__}.{_name}")
for _name in ("sets", "higher_order", "measure_algebra", "dependent_measures", "random", "kernels"):
    import_module(f"{__name__}.{_name}")

BASE.update({name: constructor(family) for name, family in FAMILIES.items()})
BASE.update(inf=tensor(math.inf), pi=tensor(math.pi), im=tensor(1j))

__all__ = ["BASE"]
