"""Simulation-based calibration of `flatfit.posterior` (Talts, Betancourt, Simpson, Vehtari and Gelman 2018).

    python benchmarks/calibration.py [REPLICATIONS]

Parameters and data are simulated in NumPy. If the posterior is right, the share of its draws below the true value
is uniform. That is tested for each parameter, and for the log likelihood, which a sampler of the prior would fail.
"""

import sys
import time
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import flatfit
import flatppl

X, GROUP = np.linspace(-1, 3, 20), np.repeat(np.arange(6), 3)
LEVEL = 0.01


def regression(rng):
    truth = {"a": rng.normal(0, 2), "b": rng.normal(0, 1), "sigma": rng.gamma(2, 0.5)}
    y = rng.normal(truth["a"] + truth["b"] * X, truth["sigma"])
    return truth, y, lambda p: stats.norm.logpdf(y, p["a"][:, None] + p["b"][:, None] * X, p["sigma"][:, None])


def hierarchy(rng):
    mu, tau = rng.normal(1, 0.5), rng.exponential(0.5)
    truth = {"mu": mu, "tau": tau, "u": rng.normal(mu, tau, 6)}
    y = rng.poisson(np.exp(truth["u"][GROUP]))
    return truth, y, lambda p: stats.poisson.logpmf(y, np.exp(p["u"][:, GROUP]))


def mixture(rng):
    truth = {"mu": rng.normal(0, 3, 2), "w": rng.beta(3, 3)}
    y = rng.normal(np.where(rng.random(40) < truth["w"], *truth["mu"]))

    def rows(p):
        weights = np.stack([p["w"], 1 - p["w"]], 1)[..., None]
        return special.logsumexp(stats.norm.logpdf(y, p["mu"][..., None]), b=weights, axis=1)

    return truth, y, rows


MODELS = {
    "regression": (
        regression,
        f"""
observed = external(cartpow(reals, 20))
a ~ Normal(0.0, 2.0)
b ~ Normal(0.0, 1.0)
sigma ~ Gamma(shape = 2.0, rate = 2.0)
y ~ Normal.(a .+ b .* {X.tolist()}, sigma)
L = likelihoodof(kernelof(record(y = y), a = a, b = b, sigma = sigma), record(y = observed))
posterior = bayesupdate(L, lawof(record(a = a, b = b, sigma = sigma)))
""",
    ),
    "hierarchy": (
        hierarchy,
        f"""
observed = external(cartpow(nonnegintegers, 18))
mu ~ Normal(1.0, 0.5)
tau ~ Exponential(2.0)
u ~ iid(Normal(mu, tau), 6)
y ~ Poisson.(exp.(u[{(GROUP + 1).tolist()}]))
L = likelihoodof(kernelof(record(y = y), mu = mu, tau = tau, u = u), record(y = observed))
posterior = bayesupdate(L, lawof(record(mu = mu, tau = tau, u = u)))
""",
    ),
    "mixture": (
        mixture,
        """
observed = external(cartpow(reals, 40))
mu ~ iid(Normal(0.0, 3.0), 2)
w ~ Beta(3.0, 3.0)
y ~ iid(normalize(superpose(weighted(w, Normal(mu[1], 1.0)), weighted(1.0 - w, Normal(mu[2], 1.0)))), 40)
L = likelihoodof(kernelof(record(y = y), mu = mu, w = w), record(y = observed))
posterior = bayesupdate(L, lawof(record(mu = mu, w = w)))
""",
    ),
}


class Study(NamedTuple):
    #: For each parameter and then the log likelihood, the Kolmogorov-Smirnov p-value of its ranks.
    p_values: np.ndarray
    methods: Counter
    #: How many posteriors reported a problem. Their ranks count all the same.
    failures: int

    @property
    def passes(self):
        return self.p_values.min() > LEVEL / self.p_values.size


def calibrate(name, replications, ess=2000):
    simulate, source = MODELS[name]
    model, rng = flatppl.flatppl(source), np.random.default_rng(0)
    ranks, methods, failures = [], Counter(), 0
    for seed in range(replications):
        truth, y, log_likelihood = simulate(rng)
        with warnings.catch_warnings(action="ignore", category=flatfit.FitWarning):
            result = flatfit.posterior(model, data={"observed": y}, ess=ess, seed=seed)
        methods[result.method] += 1
        failures += not result.ok
        points = {key: np.concatenate([[value], result.draws[key]]) for key, value in truth.items()}
        values = np.column_stack([*points.values(), log_likelihood(points).sum(axis=1)])
        ranks.append(((values[1:] < values[0]).sum(axis=0) + rng.random(values.shape[1])) / len(values))
    return Study(stats.kstest(np.array(ranks), "uniform").pvalue, methods, failures)


def main(replications=500):
    passed = True
    for name in MODELS:
        began = time.perf_counter()
        study = calibrate(name, int(replications))
        passed &= study.passes
        print(
            f"{name}: {'passes' if study.passes else 'FAILS'}; least of {study.p_values.size} p-values "
            f"{study.p_values.min():.3f}; methods {dict(study.methods)}; {study.failures} with a problem; "
            f"{(time.perf_counter() - began) / int(replications):.2f} s each",
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
