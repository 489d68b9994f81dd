"""The standard module `particle-physics`."""

from __future__ import annotations

from flatppl.builtins.registry import Library
from flatppl.builtins.standard import interpolation
from flatppl.measures.base import Mass
from flatppl.measures.discrete import Poisson
from flatppl.measures.family import constructor
from flatppl.values.sets import NONNEGREALS

MODULE = Library(interpolation.MODULE)


class ContinuedPoisson(Poisson):
    """The Poisson formula at any real count. It is not a probability measure."""

    support = NONNEGREALS
    log_tails = None  # type: ignore[assignment]
    mass = Mass.UNKNOWN


MODULE["ContinuedPoisson"] = constructor(ContinuedPoisson)
