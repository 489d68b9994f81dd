"""Times two large fits on JAX's default device and on the CPU, each in a process of its own.

python benchmarks/accelerator.py [EVENTS]
"""

import os
import subprocess
import sys
import time

import numpy as np


def peak_on_background(n, rng):
    y = np.where(rng.random(n) < 0.2, rng.normal(5.0, 0.3, n), rng.exponential(4.0, n))
    source = f"""
    seen = external(cartpow(reals, {n}))
    m = elementof(reals); s = elementof(posreals); rate = elementof(posreals); f = elementof(unitinterval)
    mixture = superpose(weighted(f, Normal(m, s)), weighted(1 - f, Exponential(rate)))
    L = likelihoodof(functionof(iid(mixture, {n})), seen)"""
    return source, {"seen": y}, {"m": 4.8, "s": 0.4, "rate": 0.3, "f": 0.1}


def logistic_regression(n, rng):
    n //= 10
    x = rng.normal(size=(n, 40))
    source = f"""
    X = external(cartpow(reals, [{n}, 40])); seen = external(cartpow(booleans, {n})); m = elementof(cartpow(reals, 40))
    L = likelihoodof(functionof(Bernoulli.(invlogit.(X * m))), seen)"""
    return source, {"X": x, "seen": rng.logistic(size=n) < x @ np.linspace(0.3, -0.3, 40)}, None


def measure(name, events):
    source, data, start = globals()[name](int(events), np.random.default_rng(1))
    times = [time.perf_counter()]
    import flatfit
    import flatppl

    model = flatppl.flatppl(source).set(**data)
    for _ in range(3):
        fit = flatfit.fit(model, start=start)
        times.append(time.perf_counter())
    import jax

    first, _, repeat = np.diff(times)
    answer = f"{np.ravel(fit.values['m'])[0]:.9f} ± {np.ravel(fit.errors['m'])[0]:.4e}"
    print(f"| {name} | {jax.devices()[0].device_kind} | {first:.3g} | {repeat:.3g} | {answer} |")


if __name__ == "__main__" and sys.argv[1:2] == ["--one"]:
    measure(*sys.argv[2:])
elif __name__ == "__main__":
    print("| Job | Device | First, s | Repeat, s | Answer |\n|---|---|---|---|---|", flush=True)
    for job in ("peak_on_background", "logistic_regression"):
        for platform in ({}, {"JAX_PLATFORMS": "cpu"}):
            command = [sys.executable, __file__, "--one", job, *(sys.argv[1:] or ["100000000"])]
            subprocess.run(command, env=os.environ | platform, check=True)
