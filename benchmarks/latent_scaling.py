"""Time and memory of a whole fit as the number of hidden draws grows, for a chain and for independent groups.

    python benchmarks/latent_scaling.py [--sizes 10000 100000 1000000]

Each fit runs in a process of its own, on simulated Poisson counts. Memory is what the fit adds to the peak.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from scipy.signal import lfilter

import flatfit
import flatppl

CHAIN = """
count = external(cartpow(nonnegintegers, {size}))
level = elementof(reals)
phi = elementof(interval(-1.0, 1.0))
sd = elementof(posreals)
first ~ Normal(0.0, sd / sqrt(1.0 - phi ^ 2))
rest ~ markovchain((last, p) -> Normal(p.phi * last, p.sd), first, {size} - 1, record(phi = phi, sd = sd))
y ~ Poisson.(exp.(level .+ cat([first], rest)))
L = likelihoodof(kernelof(record(y = y), level = level, phi = phi, sd = sd), record(y = count))
"""
GROUPS = """
count = external(cartpow(nonnegintegers, 3 * {size}))
group = external(cartpow(posintegers, 3 * {size}))
level = elementof(reals)
sd = elementof(posreals)
u ~ iid(Normal(0.0, sd), {size})
y ~ Poisson.(exp.(level .+ u[group]))
L = likelihoodof(kernelof(record(y = y), level = level, sd = sd), record(y = count))
"""


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(kind: str, size: int) -> str:
    rng = np.random.default_rng(0)
    noise = 0.4 * rng.normal(size=size)
    if kind == "chain":
        source, data = CHAIN, {"count": rng.poisson(np.exp(2 + lfilter([1], [1, -0.8], noise)))}
    else:
        group = np.repeat(np.arange(size), 3)
        source, data = GROUPS, {"count": rng.poisson(np.exp(2 + noise[group])), "group": group + 1}
    memory, wall, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    fit = flatfit.fit(flatppl.flatppl(source.format(size=size)).set(**data), integrate="laplace")
    memory, wall, cpu = peak_megabytes() - memory, time.perf_counter() - wall, time.process_time() - cpu
    each = f"{1e6 * cpu / size:12.1f} {1e6 * memory / size:11.0f}"
    return f"{kind:6} {size:9} {wall:8.2f} {cpu:8.2f} {memory:7.0f} {each} {fit.values['sd']:7.4f} {fit.ok!s:>5}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    sizes = parser.parse_args().sizes
    print("model    latents   wall s    CPU s      MB  CPU us/each  bytes/each  sd=0.4    ok")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for kind in ("chain", "groups"):
            for size in sizes:
                print(pool.submit(measure, kind, size).result(), flush=True)


if __name__ == "__main__":
    main()
