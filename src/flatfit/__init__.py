"""Best fits, errors, intervals, limits, posteriors and evidence for FlatPPL models and JAX functions.

Each name is imported when it is first used, so that a program pays only for what it calls.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flatfit.bayesian.evidence import Evidence as Evidence
    from flatfit.bayesian.evidence import evidence as evidence
    from flatfit.bayesian.grid import Grid as Grid
    from flatfit.bayesian.grid import grid as grid
    from flatfit.bayesian.laplace import Laplace as Laplace
    from flatfit.bayesian.laplace import laplace as laplace
    from flatfit.bayesian.posterior import Posterior as Posterior
    from flatfit.bayesian.posterior import posterior as posterior
    from flatfit.frequentist.fit import Fit as Fit
    from flatfit.frequentist.fit import fit as fit
    from flatfit.frequentist.profile import Interval as Interval
    from flatfit.frequentist.profile import Profile as Profile
    from flatfit.problems import FitError as FitError
    from flatfit.problems import FitWarning as FitWarning
    from flatfit.problems import InputError as InputError
    from flatfit.problems import Problem as Problem
    from flatfit.results import load_result as load_result

_PUBLIC = {
    "bayesian.evidence": ("evidence", "Evidence"),
    "bayesian.grid": ("grid", "Grid"),
    "bayesian.laplace": ("laplace", "Laplace"),
    "bayesian.posterior": ("posterior", "Posterior"),
    "frequentist.fit": ("fit", "Fit"),
    "frequentist.profile": ("Interval", "Profile"),
    "problems": ("Problem", "FitError", "FitWarning", "InputError"),
    "results": ("load_result",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flatfit' has no attribute {name!r}")
    return getattr(import_module(f"flatfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
