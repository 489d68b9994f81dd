"""The standard module `particle-physics`."""

from __future__ import annotations

from flatppl.builtins.registry import Library
from flatppl.builtins.standard import interpolation, kinematics, landau, line_shapes, peak_shapes
from flatppl.measures.base import Mass
from flatppl.measures.discrete import Poisson
from flatppl.measures.family import constructor
from flatppl.values.sets import NONNEGREALS

MODULE = Library(interpolation.MODULE | kinematics.MODULE)


class ContinuedPoisson(Poisson):
    """The Poisson formula at any real count. It is not a probability measure."""

    support = NONNEGREALS
    log_tails = None  # type: ignore[assignment]
    mass = Mass.UNKNOWN


_FAMILIES = (
    peak_shapes.CrystalBall,
    peak_shapes.DoubleSidedCrystalBall,
    peak_shapes.BifurcatedNormal,
    line_shapes.Argus,
    line_shapes.RelativisticBreitWigner,
    line_shapes.Voigtian,
    landau.Landau,
    ContinuedPoisson,
)
MODULE.update({family.__name__: constructor(family) for family in _FAMILIES})
