"""The jitted value and gradient of PosteriorDB models beside NumPyro, and compile time as a model grows.

    python benchmarks/gradients.py CORPUS [--models arK dogs] [--repeats 60]

CORPUS is the folder with the `pdb_` cases of the FlatPPL test corpus. Both sides take one float64 vector of the same
free coordinates, and must agree before they are timed. They take turns, and each time is the least of its repeats.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import potential_energy
from numpyro_models import MODELS

import flatppl

QUERY = """
model = load_module("query.flatppl")
point = elementof(model.Pi_post_domain)
inputs = point
outputs = logdensityof(model.Pi_post, point)
"""
START = """
model = load_module("query.flatppl")
outputs = model.Pi_post_input
"""
GROWING = """
seen = external(cartpow(reals, {size}))
point = elementof(cartprod(a = reals, s = posreals))
inputs = point
outputs = logdensityof({law}, seen)
"""
LAWS = {
    "iid": "iid(StudentT(3.0 + point.s), {size})",
    "markovchain": "markovchain((last, p) -> Normal(p.a * last, p.s), 0.0, {size}, point)",
}
SIZES = (100, 100_000)
SECONDS_A_RUN = 0.003


def both_sides(case):
    """Our value and gradient, NumPyro's, and the case's own starting point."""
    query, start = (flatppl.flatppl(text, source_path=case / "benchmark.flatppl") for text in (QUERY, START))
    ours = query.compile_transformed(logdensity=True, dtype="float64")
    position, unravel = ravel_pytree(ours.unconstrain(start.compile(dtype="float64")()))
    (data,) = (json.loads(path.read_text()) for path in (case / "data").glob("*.json"))
    model = MODELS[case.name](**{name: np.asarray(values) for name, values in data.items()})
    densities = (lambda x: ours.unconstrained(unravel(x)), lambda x: -potential_energy(model, (), {}, unravel(x)))
    return [jax.jit(jax.value_and_grad(density)) for density in densities], position


def require_agreement(name, sides, position):
    points = position + 0.05 * np.random.default_rng(0).normal(size=(5, position.size))
    (values, gradients), (peer_values, peer_gradients) = (
        map(np.array, zip(*map(side, points), strict=True)) for side in sides
    )
    if not (np.isfinite(values).all() and np.isfinite(gradients).all()):
        raise SystemExit(f"{name}: the density or its gradient is not finite")
    np.testing.assert_allclose(values - values[0], peer_values - peer_values[0], 1e-9, 1e-8, err_msg=name)
    np.testing.assert_allclose(gradients, peer_gradients, 1e-8, 1e-8, err_msg=name)


def in_a_loop(function, position):
    """Each point depends on the gradient before it, and all values are returned, so XLA can skip nothing."""

    @jax.jit
    def run(origin, count):
        def step(_, carried):
            value, gradient = function(carried[0])
            return origin + 1e-9 * gradient, carried[1] + value

        return jax.lax.fori_loop(0, count, step, (origin, 0.0))

    return lambda count: jax.block_until_ready(run(position, count))


def from_python(function, position):
    def run(count):
        for _ in range(count):
            function(position)[1].block_until_ready()

    return run


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def microseconds_each(runs, repeats):
    counts = [max(20, int(20 * SECONDS_A_RUN / min(seconds(run, 20) for _ in range(5)))) for run in runs]
    times = [[seconds(run, count) / count for run, count in zip(runs, counts, strict=True)] for _ in range(repeats)]
    return 1e6 * np.min(times, 0)


def compare(corpus, names, repeats):
    print(f"{'microseconds':30}{'in a compiled loop':>27}{'from Python':>27}")
    print(f"{'':30}" + f"{'flatppl':>9}{'NumPyro':>9}{'ratio':>9}" * 2)
    ratios = []
    for name in names:
        sides, position = both_sides(corpus / name)
        require_agreement(name, sides, position)
        pairs = [
            microseconds_each([way(side, position) for side in sides], repeats) for way in (in_a_loop, from_python)
        ]
        ratios.append([peer / ours for ours, peer in pairs])
        print(f"{name:30}" + "".join(f"{ours:9.2f}{peer:9.2f}{peer / ours:9.2f}" for ours, peer in pairs), flush=True)
    for label, summary in (("geometric mean", geometric_mean), ("least", min)):
        print(f"{label:30}" + "".join(f"{summary(column):27.2f}" for column in zip(*ratios, strict=True)))


def compile_from_text(law, seen):
    module = flatppl.flatppl(GROWING.replace("{law}", law).format(size=seen.size)).set(seen=seen)
    density = module.compile_transformed(logdensity=True, dtype="float64").unconstrained
    jax.jit(jax.value_and_grad(density)).lower({"a": 0.5, "s": 0.0}).compile()


def compile_times():
    print(f"\n{'seconds from text to compiled':30}" + "".join(f"{size:>9,}" for size in SIZES) + f"{'ratio':>9}")
    rng = np.random.default_rng(0)

    def cold(law, size):
        jax.clear_caches()
        return seconds(compile_from_text, law, rng.normal(size=size))

    for name, law in LAWS.items():
        small, large = np.min([[cold(law, size) for size in SIZES] for _ in range(4)], 0)
        print(f"{name:30}{small:9.3f}{large:9.3f}{large / small:9.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--models", nargs="+", help="time only the models with one of these in their name")
    parser.add_argument("--repeats", type=int, default=60)
    options = parser.parse_args()
    names = [name for name in MODELS if any(part in name for part in options.models or [""])]
    if not names:
        parser.error(f"the models are {', '.join(MODELS)}")
    jax.config.update("jax_enable_x64", True)
    numpyro.enable_validation(False)
    compare(options.corpus, names, options.repeats)
    if not options.models:
        compile_times()


if __name__ == "__main__":
    main()
