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
    from flatfit.frequentist.contour import Contour as Contour
    from flatfit.frequentist.derived import Derived as Derived
    from flatfit.frequentist.fit import Fit as Fit
    from flatfit.frequentist.fit import fit as fit
    from flatfit.frequentist.fits import Fits as Fits
    from flatfit.frequentist.goodness import Goodness as Goodness
    from flatfit.frequentist.hypotest import HypoTest as HypoTest
    from flatfit.frequentist.hypotest import Significance as Significance
    from flatfit.frequentist.hypotest import hypotest as hypotest
    from flatfit.frequentist.hypotest import significance as significance
    from flatfit.frequentist.impacts import Impacts as Impacts
    from flatfit.frequentist.limits import Limit as Limit
    from flatfit.frequentist.limits import upper_limit as upper_limit
    from flatfit.frequentist.many import fit_many as fit_many
    from flatfit.frequentist.profile import Interval as Interval
    from flatfit.frequentist.profile import Profile as Profile
    from flatfit.frequentist.scan import Scan as Scan
    from flatfit.frequentist.scan import scan as scan
    from flatfit.frequentist.toys import toy_data as toy_data
    from flatfit.frequentist.toys import toys as toys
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
    "frequentist.contour": ("Contour",),
    "frequentist.derived": ("Derived",),
    "frequentist.fits": ("Fits",),
    "frequentist.goodness": ("Goodness",),
    "frequentist.hypotest": ("hypotest", "significance", "HypoTest", "Significance"),
    "frequentist.impacts": ("Impacts",),
    "frequentist.limits": ("upper_limit", "Limit"),
    "frequentist.many": ("fit_many",),
    "frequentist.scan": ("scan", "Scan"),
    "frequentist.toys": ("toys", "toy_data"),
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
