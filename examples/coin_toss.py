"""The bias of a coin: its exact posterior, a Gaussian and a coarse grid, with a figure for each.

python examples/coin_toss.py FOLDER
"""

import argparse
import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import flatfit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path, help="where to save the figures")
parser.add_argument("--format", choices=("pdf", "svg", "png"), default="pdf")
arguments = parser.parse_args()
arguments.folder.mkdir(parents=True, exist_ok=True)
model = Path(__file__).with_suffix(".flatppl")


def save(plot, name):
    plot(width=4.0, path=arguments.folder / f"{name}.{arguments.format}")


# One head and ten tails turn the flat prior into Beta(2, 11), and the evidence is 1/132.
exact = flatfit.grid(model)
print(exact, f"in closed form {-math.log(132):.8g}\n", sep="\n")
save(exact.plot_update, "prior_likelihood_posterior")

# The posterior's mode is 1/11. A flat prior makes that the best fit too.
fit = flatfit.fit(model, start={"bias": 0.5})
print(fit, end="\n\n")
save(partial(fit.plot, kind="trace"), "climb")
save(fit.profile("bias", points=np.linspace(0.002, 0.5, 60)).plot, "profile")

# So skewed a posterior is no Gaussian, and `laplace` says so. In the log odds it comes nearer to one.
with warnings.catch_warnings(action="ignore", category=flatfit.FitWarning):
    for coordinates in ("model", "free"):
        gaussian = flatfit.laplace(model, coordinates=coordinates)
        print(gaussian, end="\n\n")
        save(gaussian.plot, f"laplace_{coordinates}")

coarse = flatfit.grid(model, points={"bias": np.linspace(0.01, 0.99, 20)})
print(coarse)
save(coarse.plot, "grid")
