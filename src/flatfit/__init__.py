"""Best fits, errors, intervals, limits, posteriors and evidence for FlatPPL models and JAX functions.

Each name is imported when it is first used, so that a program pays only for what it calls.
"""

lazy from flatfit.bayesian.evidence import Evidence, evidence
lazy from flatfit.bayesian.grid import Grid, grid
lazy from flatfit.bayesian.laplace import Laplace, laplace
lazy from flatfit.bayesian.posterior import Posterior, posterior
lazy from flatfit.frequentist.contour import Contour
lazy from flatfit.frequentist.derived import Derived
lazy from flatfit.frequentist.fit import Fit, fit
lazy from flatfit.frequentist.fits import Fits
lazy from flatfit.frequentist.goodness import Goodness
lazy from flatfit.frequentist.hypotest import HypoTest, Significance, hypotest, significance
lazy from flatfit.frequentist.impacts import Impacts
lazy from flatfit.frequentist.limits import Limit, upper_limit
lazy from flatfit.frequentist.many import fit_many
lazy from flatfit.frequentist.profile import Interval, Profile
lazy from flatfit.frequentist.scan import Scan, scan
lazy from flatfit.frequentist.toys import toy_data, toys
lazy from flatfit.problems import FitError, FitWarning, InputError, Problem
lazy from flatfit.results import load_result

__all__ = [
    "Contour",
    "Derived",
    "Evidence",
    "Fit",
    "FitError",
    "FitWarning",
    "Fits",
    "Goodness",
    "Grid",
    "HypoTest",
    "Impacts",
    "InputError",
    "Interval",
    "Laplace",
    "Limit",
    "Posterior",
    "Problem",
    "Profile",
    "Scan",
    "Significance",
    "evidence",
    "fit",
    "fit_many",
    "grid",
    "hypotest",
    "laplace",
    "load_result",
    "posterior",
    "scan",
    "significance",
    "toy_data",
    "toys",
    "upper_limit",
]
