"""A mean and a precision under their conjugate prior: each of flatfit's answers beside the closed form.

python examples/normal_gamma.py
"""

import math
import warnings
from pathlib import Path

import numpy as np

import flatfit

model = Path(__file__).with_suffix(".flatppl")

# The prior is worth a quarter of a measurement at 1, so the posterior is Normal-Gamma again.
y = np.array([2.3, 1.1, 1.9, 2.8, 1.4, 2.2, 0.9, 1.7])
weight, shape = 0.25 + y.size, 2 + y.size / 2
mean = (0.25 + y.sum()) / weight
rate = 1 + (y @ y + 0.25 - weight * mean**2) / 2
log_evidence = math.lgamma(shape) - shape * math.log(rate) + (math.log(0.25 / weight) - y.size * math.log(math.tau)) / 2

print(flatfit.fit(model, "L"), f"in closed form: mu {y.mean():.4f}, tau {1 / y.var():.4f}\n", sep="\n")
print(flatfit.fit(model), f"in closed form: mu {mean:.4f}, tau {(shape - 0.5) / rate:.4f}\n", sep="\n")

summary = flatfit.posterior(model).summary(["mu", "tau", "sigma"])
print(summary, f"in closed form: the means are {mean:.4f} and {shape / rate:.4f}\n", sep="\n")

with warnings.catch_warnings(action="ignore", category=flatfit.FitWarning):  # any problem is printed with the result
    print(flatfit.laplace(model), end="\n\n")
print(flatfit.evidence(model), f"in closed form: {log_evidence:.10f}", sep="\n")
