"""The Normal-Gamma evidence as a first answer: `flatfit.evidence` beside a 401 x 401 grid in plain JAX.

    python benchmarks/evidence.py [REPEATS]

Each run is a new process. The first answer counts from the end of the imports, and includes parsing or compiling.
"""

import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

MODEL = Path(__file__).parents[1] / "examples/normal_gamma.flatppl"
Y = np.array([2.3, 1.1, 1.9, 2.8, 1.4, 2.2, 0.9, 1.7])


def closed_form():
    weight, shape = 0.25 + Y.size, 2 + Y.size / 2
    rate = 1 + (Y @ Y + 0.25 - (0.25 + Y.sum()) ** 2 / weight) / 2
    return math.lgamma(shape) - shape * math.log(rate) + (math.log(0.25 / weight) - Y.size * math.log(math.tau)) / 2


def with_flatfit():
    from flatfit import evidence

    return lambda: evidence(MODEL).log_evidence


def with_jax(compiles):
    import jax
    import jax.numpy as jnp
    from jax.scipy import stats

    jax.config.update("jax_enable_x64", True)

    def log_density(mu, log_tau):
        tau = jnp.exp(log_tau)
        prior = stats.gamma.logpdf(tau, 2.0) + stats.norm.logpdf(mu, 1.0, 2 / jnp.sqrt(tau)) + log_tau
        return prior + stats.norm.logpdf(Y, mu, 1 / jnp.sqrt(tau)).sum()

    def answer():
        mu, log_tau = np.linspace(-6, 9, 401), np.linspace(-5, 3, 401)
        table = jax.vmap(jax.vmap(log_density, (None, 0)), (0, None))
        values = np.exp((jax.jit(table) if compiles else table)(mu, log_tau))
        return math.log(np.trapezoid(np.trapezoid(values, log_tau), mu))

    return answer


ENTRANTS = {"flatfit": with_flatfit, "JAX grid": lambda: with_jax(False), "JAX grid, jit": lambda: with_jax(True)}


def run_here(name):
    answer = ENTRANTS[name]()
    began = time.perf_counter()
    error = abs(answer() - closed_form())
    print(json.dumps([time.perf_counter() - began, error]))


def run_apart(name):
    began = time.perf_counter()
    output = subprocess.run([sys.executable, __file__, "--run", name], capture_output=True, check=True).stdout
    return time.perf_counter() - began, *json.loads(output)


def main(repeats=5):
    runs = [{name: run_apart(name) for name in ENTRANTS} for _ in range(int(repeats))]
    medians = {name: [statistics.median(run[name][at] for run in runs) for at in range(3)] for name in ENTRANTS}
    for name, (process, first, error) in medians.items():
        ratio = first / medians["flatfit"][1]
        print(f"{name}: first answer {first:.3f} s ({ratio:.1f}x), process {process:.2f} s, error {error:.1e}")


if __name__ == "__main__":
    run_here(sys.argv[2]) if sys.argv[1:2] == ["--run"] else main(*sys.argv[1:])
