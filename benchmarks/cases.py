"""The jobs that `features.py` times. Each makes its own data, and gives our way and the peer's to the same numbers.

A way is a function that does all imports and set-up and returns the job, which returns a list of numbers.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

CASES = {}


class Case(NamedTuple):
    ours: object
    peer_name: str
    peer: object
    #: How far the two answers may differ, relative to their size.
    rtol: float = 1e-3


def case(*sizes):
    def register(make):
        CASES.update(
            {f"{make.__name__}_{size}": lambda size=size: make(int(size), np.random.default_rng(1)) for size in sizes}
        )

    return register


def ours(source, data, job):
    def way():
        import flatfit
        import flatppl

        model = flatppl.flatppl(source).set(**data)
        return lambda: job(flatfit, model)

    return way


def estimate(name, **options):
    def job(flatfit, model):
        fit = flatfit.fit(model, **options)
        return [np.ravel(fit.values[name])[-1], np.ravel(fit.errors[name])[-1]]

    return job


def migrad(cost, start, limits, gradient=None):
    from iminuit import Minuit

    minuit = Minuit(cost, np.array(start, float), grad=gradient)
    minuit.errordef, minuit.strategy, minuit.limits, minuit.tol = 0.5, 0, limits, 1e-3
    return minuit.migrad().hesse()


def migrad_on_jax(make_cost, start, limits, report):
    def way():
        import jax

        jax.config.update("jax_enable_x64", True)
        cost = make_cost(jax, jax.numpy)
        value, gradient = jax.jit(cost), jax.jit(jax.grad(cost))
        return lambda: report(migrad(value, start, limits, gradient))

    return way


def last(minuit):
    return [minuit.values[-1], minuit.errors[-1]]


@case(1_000, 10_000_000)
def poisson_regression(n, rng):
    x = rng.normal(size=(n, 4))
    y = rng.poisson(np.exp(0.5 + x @ [0.2, -0.1, 0.05, 0.3]))
    source = f"""
    X = external(cartpow(reals, [{n}, 4])); seen = external(cartpow(nonnegintegers, {n}))
    a = elementof(reals); b = elementof(cartpow(reals, 4))
    L = likelihoodof(functionof(Poisson.(exp.(a .+ X * b))), seen)"""

    def peer():
        from sklearn.linear_model import PoissonRegressor

        def job():
            fit = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-8).fit(x, y)
            design = np.column_stack([np.ones(n), x]) * np.sqrt(fit.predict(x))[:, None]
            return [fit.coef_[-1], np.sqrt(np.linalg.inv(design.T @ design)[-1, -1])]

        return job

    return Case(ours(source, {"X": x, "seen": y}, estimate("b")), "scikit-learn", peer)


@case(100, 10_000)
def group_effects(groups, rng):
    """One parameter for each group. The peer gives no errors, so only the estimate is compared."""
    n = 20 * groups
    group, x = rng.permutation(np.arange(n) % groups), rng.normal(size=n)
    y = rng.poisson(np.exp(rng.normal(1.5, 0.4, groups)[group] + 0.2 * x))
    source = f"""
    group = external(cartpow(posintegers, {n})); x = external(cartpow(reals, {n}))
    seen = external(cartpow(nonnegintegers, {n}))
    level = elementof(cartpow(reals, {groups})); b = elementof(reals)
    L = likelihoodof(functionof(Poisson.(exp.(level[group] .+ b .* x))), seen)"""

    def peer():
        from scipy import sparse
        from sklearn.linear_model import PoissonRegressor

        design = sparse.hstack([sparse.csr_array((np.ones(n), (np.arange(n), group))), x[:, None]]).tocsr()
        return lambda: [
            PoissonRegressor(alpha=0, fit_intercept=False, tol=1e-8, max_iter=5000).fit(design, y).coef_[-1]
        ]

    job = estimate("b")
    return Case(ours(source, {"group": group + 1, "x": x, "seen": y}, lambda *a: job(*a)[:1]), "scikit-learn", peer)


@case(500, 300_000)
def mixture_with_interval(n, rng):
    y = np.where(rng.random(n) < 0.3, rng.lognormal(1.5, 0.2, n), rng.weibull(1.3, n) * 4)
    source = f"""
    seen = external(cartpow(posreals, {n}))
    m = elementof(reals); s = elementof(posreals); k = elementof(posreals); c = elementof(posreals)
    f = elementof(unitinterval)
    mix = superpose(weighted(f, LogNormal(m, s)), weighted(1 - f, Weibull(k, c)))
    L = likelihoodof(functionof(iid(mix, {n})), seen)"""
    start = {"m": 1.4, "s": 0.3, "k": 1.0, "c": 3.0, "f": 0.4}

    def job(flatfit, model):
        interval = flatfit.fit(model, start=start).interval("f", 0.682689492)
        return [interval.low, interval.high]

    def make_cost(jax, jnp):
        log_y = np.log(y)

        def cost(p):
            m, s, k, c, f = p
            peak = jnp.exp(-0.5 * ((log_y - m) / s) ** 2) / (s * y * np.sqrt(2 * np.pi))
            t = jnp.exp(k * (log_y - jnp.log(c)))
            return -jnp.sum(jnp.log(f * peak + (1 - f) * k * t / y * jnp.exp(-t)))

        return cost

    def report(minuit):
        error = minuit.minos(4).merrors[0]
        return [minuit.values[4] + error.lower, minuit.values[4] + error.upper]

    limits = [None, (1e-3, None), (1e-3, None), (1e-3, None), (0, 1)]
    peer = migrad_on_jax(make_cost, list(start.values()), limits, report)
    return Case(ours(source, {"seen": y}, job), "iminuit + JAX", peer, 5e-3)


@case(300, 20_000)
def volatility_scan(n, rng):
    y, variance = np.zeros(n), 1.0
    for t in range(n):
        y[t] = rng.normal(0, np.sqrt(variance))
        variance = 0.1 + 0.2 * y[t] ** 2 + 0.7 * variance
    source = f"""
    seen = external(cartpow(reals, {n})); past = external(cartpow(reals, {n}))
    w = elementof(posreals); a = elementof(unitinterval); b = elementof(unitinterval)
    variance = scan((v, shock, p) -> p.w + p.a * shock^2 + p.b * v, 1.0, past, (w = w, a = a, b = b))
    L = likelihoodof(functionof(Normal.(0.0, sqrt.(variance))), seen)"""
    past, start = np.r_[0, y[:-1]], {"w": 0.2, "a": 0.1, "b": 0.6}

    def make_cost(jax, jnp):
        def cost(p):
            v = jax.lax.scan(lambda v, shock: (p[0] + p[1] * shock**2 + p[2] * v,) * 2, 1.0, past)[1]
            return jnp.sum(y**2 / v + jnp.log(v)) / 2

        return cost

    peer = migrad_on_jax(make_cost, list(start.values()), [(1e-6, None), (0, 1), (0, 1)], last)
    return Case(ours(source, {"seen": y, "past": past}, estimate("b", start=start)), "iminuit + JAX", peer, 2e-2)


@case(50, 600)
def gaussian_process(n, rng):
    """The peer gives no errors, so only the estimate is compared."""
    x = np.sort(rng.uniform(0, 10, n))
    y = np.sin(1.5 * x) + 0.2 * rng.normal(size=n)
    source = f"""
    x = external(cartpow(reals, {n})); seen = external(cartpow(reals, {n}))
    size = elementof(posreals); noise = elementof(posreals); reach = elementof(posreals)
    d2[.i, .j] := (x[.i] - x[.j])^2
    K = size .* exp.(d2 ./ (-2 * reach^2)) .+ noise .* eye({n})
    L = likelihoodof(functionof(MvNormal(zeros({n}), K)), seen)"""
    job = estimate("reach", start={"size": 1.0, "noise": 0.1, "reach": 1.0})

    def peer():
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        kernel = kernels.ConstantKernel(1.0) * kernels.RBF(1.0) + kernels.WhiteKernel(0.1)
        return lambda: [GaussianProcessRegressor(kernel).fit(x[:, None], y).kernel_.k1.k2.length_scale]

    return Case(ours(source, {"x": x, "seen": y}, lambda *a: job(*a)[:1]), "scikit-learn", peer)


@case(1_000, 200_000)
def normalised_amplitude(n, rng):
    def intensity(xp, x, m, g, r, phi):
        amplitude = 1 + r * xp.exp(1j * phi) * g / (m**2 - x**2 - 1j * m * g)
        return amplitude.real**2 + amplitude.imag**2

    grid = np.linspace(0.5, 1.5, 20_001)
    cumulative = np.cumsum(intensity(np, grid, 1.0, 0.1, 2.0, 0.7))
    y = np.interp(rng.random(n), cumulative / cumulative[-1], grid)
    source = f"""
    seen = external(cartpow(reals, {n}))
    m = elementof(interval(0.8, 1.2)); g = elementof(interval(0.02, 0.5)); r = elementof(posreals)
    phi = elementof(interval(-1.0, 2.0))
    intensity(x, p) = abs2(1 + p.r * cis(p.phi) * p.g / (p.m^2 - x^2 - im * p.m * p.g))
    shape = normalize(weighted(intensity, Lebesgue(interval(0.5, 1.5)), (m = m, g = g, r = r, phi = phi)))
    L = likelihoodof(functionof(iid(shape, {n})), seen)"""
    start = {"m": 1.02, "g": 0.12, "r": 1.8, "phi": 0.5}

    def make_cost(jax, jnp):
        nodes, weights = np.polynomial.legendre.leggauss(200)
        return lambda p: n * jnp.log(weights @ intensity(jnp, 1 + nodes / 2, *p)) - jnp.log(intensity(jnp, y, *p)).sum()

    peer = migrad_on_jax(make_cost, list(start.values()), [(0.8, 1.2), (0.02, 0.5), (0, None), (-1, 2)], last)
    return Case(ours(source, {"seen": y}, estimate("phi", start=start)), "iminuit + JAX", peer, 2e-2)


@case(200, 200_000)
def jax_function(n, rng):
    x = rng.uniform(0, 8, n)
    y = 3 * np.exp(-x / 2) + 0.5 + 0.2 * rng.standard_t(4, n)

    def make_cost(jax, jnp):
        return lambda p: jnp.sum(
            2.5 * jnp.log1p(((y - p[0] * jnp.exp(-x / p[1]) - p[2]) / p[3]) ** 2 / 4) + jnp.log(p[3])
        )

    def way():
        import jax

        import flatfit

        cost = make_cost(jax, jax.numpy)

        def logdensity(p):
            return -cost(p["p"])

        options = {"start": {"p": [2.0, 1.0, 0.3, 0.3]}, "bounds": {"p[2]": (0.01, None), "p[4]": (0.01, None)}}
        return lambda: estimate("p", **options)(flatfit, logdensity)

    peer = migrad_on_jax(make_cost, [2, 1, 0.3, 0.3], [None, (0.01, None), None, (0.01, None)], last)
    return Case(way, "iminuit + JAX", peer, 2e-2)


@case(30, 3_000)
def random_slopes(groups, rng):
    n = 8 * groups
    group, x = np.arange(n) % groups, rng.normal(size=n)
    y = 1 + rng.normal(0, 0.8, groups)[group] + (0.5 + rng.normal(0, 0.4, groups)[group]) * x + rng.normal(0, 0.5, n)
    source = f"""
    group = external(cartpow(posintegers, {n})); x = external(cartpow(reals, {n})); seen = external(cartpow(reals, {n}))
    a = elementof(reals); b = elementof(reals); rho = elementof(interval(-1.0, 1.0))
    s = elementof(posreals); t = elementof(posreals); sigma = elementof(posreals)
    u ~ iid(Normal(0.0, s), {groups})
    v ~ Normal.((rho * t / s) .* u, t * sqrt(1 - rho^2))
    y ~ Normal.(a .+ u[group] .+ (b .+ v[group]) .* x, sigma)
    L = likelihoodof(kernelof(y), seen)"""

    def peer():
        from statsmodels.regression.mixed_linear_model import MixedLM

        design = np.column_stack([np.ones(n), x])

        def job():
            fit = MixedLM(y, design, group, design).fit(reml=False)
            return [fit.fe_params[1], fit.bse_fe[1]]

        return job

    return Case(ours(source, {"group": group + 1, "x": x, "seen": y}, estimate("b")), "statsmodels", peer, 1e-2)


@case(40, 5_000)
def posterior_of_regression(n, rng):
    x = rng.normal(size=(n, 3))
    y = rng.random(n) < 1 / (1 + np.exp(-(x @ [0.5, -1.0, 1.5])))
    source = f"""
    X = external(cartpow(reals, [{n}, 3])); seen = external(cartpow(booleans, {n}))
    b ~ iid(Normal(0.0, 2.0), 3)
    y ~ Bernoulli.(invlogit.(X * b))
    posterior = bayesupdate(likelihoodof(kernelof(y, b), seen), lawof((b = b)))"""

    def job(flatfit, model):
        draws = flatfit.posterior(model).draws["b"][:, 2]
        return [draws.mean(), draws.std()]

    def peer():
        import jax
        import numpyro
        from numpyro import distributions, infer

        def model():
            b = numpyro.sample("b", distributions.Normal(0, 2).expand([3]))
            numpyro.sample("y", distributions.Bernoulli(logits=x @ b), obs=y)

        sampler = infer.MCMC(infer.NUTS(model), num_warmup=500, num_samples=2500, progress_bar=False)

        def job():
            sampler.run(jax.random.key(0))
            draws = np.asarray(sampler.get_samples()["b"][:, 2])
            return [draws.mean(), draws.std()]

        return job

    return Case(ours(source, {"X": x, "seen": y}, job), "NumPyro", peer, 0.1)


def workspace(bins, rng):
    background, signal = rng.uniform(20, 200, bins), rng.uniform(0, 12, bins)
    modifiers = [{"name": "stat", "type": "staterror", "data": (0.04 * background).tolist()}]
    for k in range(max(2, bins // 3)):
        shift = 0.03 * background * rng.normal(size=bins)
        data = {"lo_data": (background - shift).tolist(), "hi_data": (background + 1.1 * shift).tolist()}
        modifiers += [{"name": f"shape{k}", "type": "histosys", "data": data}]
        modifiers += [{"name": f"rate{k}", "type": "normsys", "data": {"lo": 0.98, "hi": 1.03}}]
    samples = [
        {"name": "signal", "data": signal.tolist(), "modifiers": [{"name": "mu", "type": "normfactor", "data": None}]},
        {"name": "background", "data": background.tolist(), "modifiers": modifiers},
    ]
    return {
        "channels": [{"name": "region", "samples": samples}],
        "observations": [{"name": "region", "data": rng.poisson(background).astype(float).tolist()}],
        "measurements": [{"name": "search", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }


@case(3, 40)
def exclusion_test(bins, rng):
    spec = workspace(bins, rng)

    def way():
        import flatfit
        import flatppl

        model = flatppl.from_pyhf(json.dumps(spec))
        return lambda: [flatfit.hypotest(model, value=0.7).cls]

    def peer():
        import pyhf

        pyhf.set_backend("numpy" if bins < 10 else "jax")  # the faster of the two at each size
        space = pyhf.Workspace(spec)
        model = space.model()
        return lambda: [float(pyhf.infer.hypotest(0.7, space.data(model), model))]

    return Case(way, "pyhf", peer, 2e-2)


@case(200, 20_000)
def toys(count, rng):
    x = np.linspace(0.5, 9.5, 10)
    source = f"""
    a = elementof(posreals); t = elementof(posreals); seen = external(cartpow(nonnegintegers, 10))
    L = likelihoodof(functionof(Poisson.(a .* exp.({x.tolist()} ./ (-t)))), seen)"""

    def job(flatfit, model):
        fits = flatfit.toys(model, truth={"a": 200.0, "t": 3.0}, n=count, seed=1)
        return [fits.values["t"].mean(), fits.errors["t"].mean()]

    def peer():
        def one(y):
            def gradient(p):
                excess = p[0] * np.exp(-x / p[1]) - y
                return [excess.sum() / p[0], excess @ x / p[1] ** 2]

            return last(
                migrad(
                    lambda p: np.sum(p[0] * np.exp(-x / p[1]) - y * (np.log(p[0]) - x / p[1])),
                    [200, 3],
                    [(1, None), (0.1, None)],
                    gradient,
                )
            )

        return lambda: list(np.mean([one(y) for y in rng.poisson(200 * np.exp(-x / 3), (count, 10))], axis=0))

    return Case(ours(source, {}, job), "iminuit", peer, 3e-2)


def command(folder, words, read):
    """A whole process in a temporary folder, which prints JSON."""

    def job():
        program = Path(sys.executable).with_name(words[0])
        return read(json.loads(subprocess.run([program, *words[1:]], cwd=folder.name, capture_output=True).stdout))

    return lambda: job


@case(100, 1_000_000)
def command_fit(n, rng):
    folder, x = tempfile.TemporaryDirectory(), rng.normal(size=n)
    table = np.column_stack([x, rng.poisson(np.exp(1 + x / 3))])
    np.savetxt(f"{folder.name}/data.csv", table, "%.6f,%d", header="x,y", comments="")
    Path(folder.name, "model.flatppl").write_text("""
    n = external(posintegers); x = external(cartpow(reals, n)); y = external(cartpow(nonnegintegers, n))
    a = elementof(reals); b = elementof(reals)
    L = likelihoodof(functionof(Poisson.(exp.(a .+ b .* x))), y)""")
    script = """if True:
    import numpy as np, polars
    from iminuit import Minuit
    x, y = polars.read_csv("data.csv").to_numpy().T
    def gradient(a, b):
        excess = np.exp(a + b * x) - y
        return excess.sum(), excess @ x
    minuit = Minuit(lambda a, b: np.sum(np.exp(a + b * x) - y * (a + b * x)), 0.0, 0.0, grad=gradient)
    minuit.errordef = 0.5
    print([minuit.migrad().hesse().values[1], minuit.errors[1]])"""
    words = ["flatfit", "fit", "model.flatppl", "--data", "data.csv", "--json"]
    way = command(folder, words, lambda fit: [fit["values"]["b"], fit["errors"]["b"]])
    return Case(way, "a script with iminuit", command(folder, ["python", "-c", script], list), 1e-2)


@case(3, 20)
def command_cls(bins, rng):
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "w.json").write_text(json.dumps(workspace(bins, rng)))
    way = command(folder, ["flatfit", "cls", "w.json", "--json"], lambda test: [test["cls"]])
    return Case(way, "pyhf cls", command(folder, ["pyhf", "cls", "w.json"], lambda test: [test["CLs_obs"]]), 2e-2)
