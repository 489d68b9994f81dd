"""Small models that the tests of limits, toys and plots share."""

import json

import numpy as np

import flatppl

#: A count of signal and background, and a Gaussian measurement of the background.
COUNTING = """
n_seen = external(nonnegintegers)
b_seen = external(reals)
mu = elementof(nonnegreals)
b = elementof(posreals)
rate = mu * {signal} + b
n ~ Poisson(rate)
aux ~ Normal(b, {width})
L = likelihoodof(kernelof(record(n = n, aux = aux), mu = mu, b = b), record(n = n_seen, aux = b_seen))
"""
#: The estimate of mu is x - a, with the error 0.5.
GAUSSIAN = """
x_seen = external(reals)
a_seen = external(reals)
mu = elementof({mu})
b = elementof(reals)
x ~ Normal(mu + b, 0.4)
a ~ Normal(b, 0.3)
L = likelihoodof(kernelof(record(x = x, a = a), mu = mu, b = b), record(x = x_seen, a = a_seen))
"""
PEAK = """
count = external(nonnegintegers)
events = external(cartpow(reals, count))
s = elementof(nonnegreals)
b = elementof(nonnegreals)
peak = normalize(truncate(Normal(5.0, 0.7), interval(0.0, 10.0)))
process = PoissonProcess(superpose(weighted(s, peak), weighted(b, Uniform(interval(0.0, 10.0)))))
L = likelihoodof(functionof(process, s = s, b = b), events)
"""
LINE = """
n = external(posintegers)
x = external(cartpow(reals, n))
seen = external(cartpow(reals, n))
a = elementof(reals)
b = elementof(reals)
mean = a .+ b .* x
root = -a / b
both = record(sum = a + b, difference = a - b)
y ~ Normal.(mean, 0.5)
L = likelihoodof(kernelof(y, a = a, b = b), seen)
"""
SAMPLE = """
seen = external(cartpow(reals, {n}))
mu = elementof(reals)
sigma = elementof(posreals)
y ~ iid(Normal(mu, sigma), {n})
L = likelihoodof(kernelof(y, mu = mu, sigma = sigma), seen)
"""


def counting(signal=10.0, width=4.0):
    return flatppl.flatppl(COUNTING.format(signal=signal, width=width))


def gaussian(x=None, mu="reals"):
    module = flatppl.flatppl(GAUSSIAN.format(mu=mu))
    return module if x is None else module.set(x_seen=x, a_seen=0.0)


def line_data(n=12, seed=0):
    x = np.linspace(-1, 3, n)
    return {"x": x, "seen": 1 + 2 * x + 0.5 * np.random.default_rng(seed).normal(size=n)}


def signal(scale=1.0):
    modifiers = [
        {"name": "mu", "type": "normfactor", "data": None},
        {"name": "theory", "type": "normsys", "data": {"lo": 0.9, "hi": 1.15}},
    ]
    return {"name": "signal", "data": [3.0 * scale, 9.0 * scale, 6.0 * scale], "modifiers": modifiers}


def workspace(scale=1.0):
    """With `scale` None it has no signal."""
    shape = {"name": "shape", "type": "histosys", "data": {"lo_data": [56, 39, 17], "hi_data": [63, 42, 24]}}
    main = [shape, {"name": "norm", "type": "normfactor", "data": None}]
    search = [
        {
            "name": "main",
            "data": [60, 40, 20],
            "modifiers": [*main, {"name": "stat", "type": "staterror", "data": [3, 2, 2]}],
        },
        {"name": "rare", "data": [5, 4, 3], "modifiers": [{"name": "few", "type": "shapesys", "data": [1, 1, 1]}]},
    ]
    control = [{"name": "main", "data": [200, 150], "modifiers": main[1:]}]
    return {
        "channels": [
            {"name": "search", "samples": search + ([] if scale is None else [signal(scale)])},
            {"name": "control", "samples": control},
        ],
        "observations": [{"name": "search", "data": [62, 52, 27]}, {"name": "control", "data": [195, 160]}],
        "measurements": [{"name": "main", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }


def imported(scale=1.0):
    return flatppl.from_pyhf(json.dumps(workspace(scale)))


def patch_set(scales):
    """`scales` gives the signal's size for each place in the grid."""
    patches = [
        {
            "metadata": {"name": f"m_{a}_{b}", "values": [a, b]},
            "patch": [{"op": "add", "path": "/channels/0/samples/2", "value": signal(scale)}],
        }
        for (a, b), scale in scales.items()
    ]
    return json.dumps(workspace(None)), json.dumps({"metadata": {"labels": ["m1", "m2"]}, "patches": patches})
