"""Marginals and fits of many kinds of model, against closed forms and brute force."""

import numpy as np
import pytest
from hidden_draws import by_laplace, dense_laplace, flat, groups, is_maximum, marginal, model, on_grid, slope_of
from scipy import special, stats

import flatfit

REAL, POSITIVE, CORRELATION = "reals", "posreals", "interval(-1.0, 1.0)"


def agrees(module, x, reference, tolerance=1e-7, **options):
    value, gradient = marginal(module, x, **options)
    assert value == pytest.approx(reference(np.array(x)), abs=tolerance)
    np.testing.assert_allclose(gradient, slope_of(reference, x), rtol=1e-5, atol=1e3 * tolerance)


def gaussian(y, mean, covariance):
    return stats.multivariate_normal.logpdf(y, mean + 0 * y, covariance)


def negative_binomial(rng, group, u):
    y = rng.negative_binomial(4, 4 / (4 + np.exp(1 + u)))
    line = "y ~ NegativeBinomial2.(exp.(b .+ u[group]), k)"
    return y, line, POSITIVE, 4.0, lambda b, k, u: stats.nbinom.logpmf(y, k, k / (k + np.exp(b + u)))


def zero_inflated(rng, group, u):
    y = rng.poisson(np.exp(1.5 + u)) * (rng.random(u.size) > 0.25)
    line = """counts = rate -> normalize(superpose(weighted(k, Poisson(0.0)), weighted(1.0 - k, Poisson(rate))))
              y ~ counts.(exp.(b .+ u[group]))"""

    def rows(b, k, u):
        return np.logaddexp(np.where(y == 0, np.log(k), -np.inf), np.log1p(-k) + stats.poisson.logpmf(y, np.exp(b + u)))

    return y, line, "unitinterval", 0.25, rows


@pytest.mark.parametrize("kind", [negative_binomial, zero_inflated])
def test_counts_in_groups(kind):
    rng, group = np.random.default_rng(1), groups(20, 8)
    y, line, values, k, rows = kind(rng, group, 0.6 * rng.normal(size=20)[group - 1])
    module = model(f"u ~ iid(Normal(0.0, sd), 20)\n{line}", {"b": REAL, "k": values, "sd": POSITIVE}, y, group=group)

    def laplace(x):
        return by_laplace(
            lambda u: np.bincount(group - 1, rows(*x[:2], u[group - 1])) + stats.norm.logpdf(u, 0, x[2]), 20
        )

    def exact(x):
        return on_grid(lambda u: rows(*x[:2], u), group, x[2], 301)

    value, gradient = marginal(module, x := [1.2, k, 0.5])
    assert value == pytest.approx(laplace(x), abs=1e-5)
    np.testing.assert_allclose(gradient, slope_of(laplace, x, 1e-3), rtol=1e-3, atol=1e-3)
    agrees(module, x, exact, integrate="quadrature")
    is_maximum(flatfit.fit(module, integrate="quadrature"), exact)
    assert flatfit.fit(module).method == "laplace"


def test_growth_curves():
    rng, tree, age = np.random.default_rng(2), groups(10, 7), np.tile(np.linspace(1, 13, 7), 10)
    height = (20 + 3 * rng.normal(size=10))[tree - 1]
    y = height * special.expit((age - 6 - rng.normal(size=10)[tree - 1]) / 2) + 0.8 * rng.normal(size=70)
    body = """top ~ iid(Normal(a, sd_top), 10)
              middle ~ iid(Normal(m, sd_middle), 10)
              y ~ Normal.(top[tree] .* invlogit.((age .- middle[tree]) ./ width), sigma)"""
    parameters = {"a": REAL, "m": REAL, **dict.fromkeys(("width", "sd_top", "sd_middle", "sigma"), POSITIVE)}
    module, z = model(body, parameters, y, tree=tree, age=age), np.linspace(-7, 7, 201)

    def exact(x):
        """Given the middle the model is linear in the top, which leaves one integral for each tree."""
        a, m, width, sd_top, sd_middle, sigma = x
        shape = special.expit((age[:7] - m - sd_middle * z[:, None]) / width)
        residuals, inner = y.reshape(10, 1, 7) - a * shape, sigma**2 + sd_top**2 * np.sum(shape**2, 1)
        squares = (np.sum(residuals**2, 2) - sd_top**2 * np.sum(residuals * shape, 2) ** 2 / inner) / sigma**2
        logs = -(squares + np.log(inner * sigma**12) + 7 * np.log(2 * np.pi)) / 2 + stats.norm.logpdf(z)
        return special.logsumexp(logs, axis=1, b=z[1] - z[0]).sum()

    is_maximum(flatfit.fit(module, integrate="quadrature"), exact)
    default = flatfit.fit(module)
    assert default.ok
    assert default.logdensity == pytest.approx(exact(flat(default.values)), abs=0.05)


def chain_precision(size, phi, sigma):
    steps = np.eye(size) - phi * np.eye(size, k=-1)
    steps[0, 0] = np.sqrt(1 - phi**2)
    return steps.T @ steps / sigma**2


CHAIN = """first ~ Normal(mu, sigma / sqrt(1.0 - phi ^ 2))
           step = (last, p) -> Normal(p.mu + p.phi * (last - p.mu), p.sigma)
           rest ~ markovchain(step, first, {}, record(mu = mu, phi = phi, sigma = sigma))
           h = cat([first], rest)
           """


def chain(rng, size, phi, sigma):
    return np.linalg.solve(np.linalg.cholesky(chain_precision(size, phi, sigma)).T, rng.normal(size=size))


def test_stochastic_volatility():
    rng = np.random.default_rng(3)
    y = np.exp((chain(rng, 200, 0.9, 0.4) - 8) / 2) * rng.normal(size=200)
    parameters = {"mu": REAL, "phi": CORRELATION, "sigma": POSITIVE}
    module = model(CHAIN.format(199) + "y ~ Normal.(0.0, exp.(h ./ 2.0))", parameters, y)

    def laplace(x):
        def rows(u):
            half = y**2 * np.exp(-x[0] - u) / 2
            return -half - (x[0] + u + np.log(2 * np.pi)) / 2, half - 0.5, -half

        return dense_laplace(chain_precision(200, *x[1:]), rows)

    def filtered(x):
        mu, phi, sigma = x
        u = np.linspace(-6, 6, 241)
        moves = stats.norm.pdf(u[:, None], phi * u, sigma) * (u[1] - u[0])
        state, total = stats.norm.pdf(u, 0, sigma / np.sqrt(1 - phi**2)) * (u[1] - u[0]), 0.0
        for density in stats.norm.pdf(y[:, None], 0, np.exp((mu + u) / 2)):
            total += np.log(mass := state @ density)
            state = moves @ (state * density / mass)
        return total

    agrees(module, [-7.5, 0.8, 0.5], laplace)
    fit = flatfit.fit(module)
    assert fit.ok
    assert fit.logdensity == pytest.approx(filtered(flat(fit.values)), abs=0.5)
    assert np.abs(fit.covariance @ slope_of(filtered, flat(fit.values)) / flat(fit.errors)).max() < 0.5


def test_gaussian_chain_far_from_zero():
    rng = np.random.default_rng(4)
    y = 900 + chain(rng, 150, 0.85, 60) + 70 * rng.normal(size=150)
    parameters = {"mu": REAL, "phi": CORRELATION, "sigma": POSITIVE, "noise": POSITIVE}
    fit = flatfit.fit(model(CHAIN.format(149) + "y ~ Normal.(h, noise)", parameters, y))
    is_maximum(fit, lambda x: gaussian(y, x[0], np.linalg.inv(chain_precision(150, *x[1:3])) + x[3] ** 2 * np.eye(150)))


@pytest.mark.parametrize("width", [2, 7])
def test_chain_of_vectors(width):
    y, apart = np.random.default_rng(0).normal(size=10 * width), 1 - np.eye(width)
    body = f"""S = sd ^ 2 .* (1.0 .- (1.0 - rho) .* apart)
               h ~ markovchain((last, p) -> MvNormal(last, p.S), fill(0.0, {width}), 10, record(S = S))
               at = (i, j) -> h[i][j]
               y ~ Normal.(at.(step, part), 1.0)"""
    places = {"step": groups(10, width), "part": np.tile(np.arange(1, width + 1), 10)}
    module = model(body, {"sd": POSITIVE, "rho": "unitinterval"}, y, apart=apart, **places)
    walk = np.minimum.outer(np.arange(1, 11), np.arange(1, 11))
    agrees(
        module,
        [0.7, 0.4],
        lambda x: gaussian(y, 0, np.kron(walk, x[0] ** 2 * (1 - (1 - x[1]) * apart)) + np.eye(y.size)),
    )


def test_measurement_error():
    rng = np.random.default_rng(5)
    truth = 2 + 1.5 * rng.normal(size=60)
    seen = np.concatenate([truth + 0.5 * rng.normal(size=60), 1 - 2 * truth + rng.normal(size=60)])
    body = """t ~ iid(Normal(centre, spread), 60)
              y ~ Normal.(cat(t, a .+ b .* t), cat(fill(0.5, 60), fill(sigma, 60)))"""
    parameters = {"centre": REAL, "spread": POSITIVE, "a": REAL, "b": REAL, "sigma": POSITIVE}

    def exact(x):
        centre, spread, a, b, sigma = x
        covariance = spread**2 * np.outer([1, b], [1, b]) + np.diag([0.25, sigma**2])
        return stats.multivariate_normal.logpdf(seen.reshape(2, 60).T, [centre, a + b * centre], covariance).sum()

    is_maximum(flatfit.fit(model(body, parameters, seen)), exact)


@pytest.mark.parametrize("counts", [False, True])
def test_spatial_lattice(counts):
    """Each row of the lattice follows its two nearest neighbours in the row before."""
    side, rng = 18, np.random.default_rng(6)
    beside = np.roll(np.arange(1, side + 1), 1)
    body = f"""edge ~ iid(Normal(0.0, sd), {side})
               step = (row, p) -> Normal.(p.rho .* (row .+ row[beside]) ./ 2.0, p.sd)
               rows ~ markovchain(step, edge, {side - 1}, record(rho = rho, sd = sd))
               at = (i, j) -> rows[i][j]
               field = cat(edge, at.(across, along))
               """
    across, along = groups(side - 1, side), np.tile(np.arange(1, side + 1), side - 1)
    near = np.kron(np.eye(side, k=-1), (np.eye(side) + np.eye(side)[beside - 1]) / 2)

    def precision(rho, sd):
        steps = np.eye(side**2) - rho * near
        return steps.T @ steps / sd**2

    field = np.linalg.solve(np.eye(side**2) - 0.8 * near, 0.5 * rng.normal(size=side**2))
    y = rng.poisson(np.exp(2 + field)) if counts else 2 + field + 0.3 * rng.normal(size=side**2)
    body += "y ~ Poisson.(exp.(b .+ field))" if counts else "y ~ Normal.(b .+ field, 0.3)"
    module = model(body, {"b": REAL, "rho": CORRELATION, "sd": POSITIVE}, y, beside=beside, across=across, along=along)

    def reference(x):
        if not counts:
            return gaussian(y, x[0], np.linalg.inv(precision(*x[1:])) + 0.09 * np.eye(y.size))
        return dense_laplace(
            precision(*x[1:]), lambda u: (stats.poisson.logpmf(y, rate := np.exp(x[0] + u)), y - rate, -rate)
        )

    fit = flatfit.fit(module)
    assert fit.ok
    agrees(module, flat(fit.values) + 0.05, reference)
    assert fit._setup.objective.programs.structure.pattern.slots < 8 * side**2


def test_crossed_factors_and_a_design_matrix():
    rng = np.random.default_rng(7)
    a, b = rng.integers(1, 31, 200), rng.integers(1, 13, 200)
    za, zb = np.eye(30)[a - 1], np.eye(12)[b - 1]
    y = 1 + za @ rng.normal(size=30) + zb @ rng.normal(size=12) + rng.normal(size=200)
    draws = "u ~ iid(Normal(0.0, sa), 30)\nv ~ iid(Normal(0.0, sb), 12)\n"
    parameters = {"mu": REAL, "sa": POSITIVE, "sb": POSITIVE, "sigma": POSITIVE}

    def exact(x):
        return gaussian(y, x[0], x[1] ** 2 * za @ za.T + x[2] ** 2 * zb @ zb.T + x[3] ** 2 * np.eye(200))

    is_maximum(flatfit.fit(model(draws + "y ~ Normal.(mu .+ u[a] .+ v[b], sigma)", parameters, y, a=a, b=b)), exact)
    by_matrix = model(draws + "y ~ Normal.(mu .+ Z * u .+ v[b], sigma)", parameters, y, Z=za, b=b)
    agrees(by_matrix, [1.0, 0.7, 1.2, 0.9], exact)


def test_correlated_slopes():
    rng, group, t = np.random.default_rng(8), groups(15, 6), np.tile(np.arange(6.0), 15)
    effects = rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.25]], 15)[group - 1]
    y = 2 + effects[:, 0] + effects[:, 1] * t + 0.5 * rng.normal(size=90)
    body = """u ~ iid(MvNormal([0.0, 0.0], rowstack([[s ^ 2, rho * s * r], [rho * s * r, r ^ 2]])), 15)
              U = rowstack(u)
              y ~ Normal.(mu .+ U[group, 1] .+ U[group, 2] .* t, sigma)"""
    parameters = {"mu": REAL, "s": POSITIVE, "r": POSITIVE, "rho": CORRELATION, "sigma": POSITIVE}

    def exact(x, y=y):
        mu, s, r, rho, sigma = x
        within = s**2 + rho * s * r * (t + t[:, None]) + r**2 * np.outer(t, t)
        return gaussian(y, mu, within * (group == group[:, None]) + sigma**2 * np.eye(90))

    is_maximum(flatfit.fit(model(body, parameters, y, group=group, t=t)), exact)
    # With slopes in proportion to the intercepts, and noise that explains neither, the correlation is 1.
    noise = 0.5 * rng.normal(size=(15, 6))
    noise -= noise @ np.linalg.pinv(design := np.vander(t[:6], 2)).T @ design.T
    tied = 2 + effects[:, 0] * (1 + t / 2) + noise.ravel()
    fit = flatfit.fit(model(body, parameters, tied, group=group, t=t))
    assert [(problem.kind, problem.parameters) for problem in fit.problems] == [("at_bound", ("rho",))]
    assert fit.values["rho"] == 1
    assert fit.logdensity == pytest.approx(exact(flat(fit.values), tied), abs=1e-6)
    assert np.isfinite([fit.errors[name] for name in ("mu", "s", "r", "sigma")]).all()


def test_positive_draws():
    """Poisson counts with gamma rates are negative binomial."""
    y = np.random.default_rng(9).negative_binomial(3, 0.3, 80)
    body = "rate ~ iid(Gamma(k, k), 80)\ny ~ Poisson.(exp(b) .* rate)"
    fit = flatfit.fit(model(body, {"b": REAL, "k": POSITIVE}, y), integrate="quadrature")
    is_maximum(fit, lambda x: stats.nbinom.logpmf(y, x[1], x[1] / (x[1] + np.exp(x[0]))).sum())
    k, mean = fit.values["k"], np.exp(fit.values["b"])
    np.testing.assert_allclose(fit.latents["rate"], (y + k) / (mean + k), rtol=1e-6)


def test_draws_in_an_interval():
    y = stats.betabinom.rvs(12, 3, 5, size=50, random_state=10)
    module = model("p ~ iid(Beta(a, b), 50)\ny ~ Binomial.(12, p)", {"a": POSITIVE, "b": POSITIVE}, y)
    is_maximum(flatfit.fit(module, integrate="quadrature"), lambda x: stats.betabinom.logpmf(y, 12, *x).sum())


def test_gaussian_process():
    """JAX differentiates the factor of the covariance matrix."""
    rng, t = np.random.default_rng(11), np.linspace(0, 10, 25)
    apart = np.abs(t - t[:, None])
    y = rng.poisson(np.exp(2 + np.linalg.cholesky(np.exp(-apart / 2)) @ rng.normal(size=25)))
    body = "f ~ MvNormal(fill(0.0, 25), sd ^ 2 .* exp.(-apart ./ reach))\ny ~ Poisson.(exp.(b .+ f))"
    module = model(body, {"b": REAL, "sd": POSITIVE, "reach": POSITIVE}, y, apart=apart)

    def laplace(x):
        precision = np.linalg.inv(x[1] ** 2 * np.exp(-apart / x[2]))
        return dense_laplace(precision, lambda u: (stats.poisson.logpmf(y, rate := np.exp(x[0] + u)), y - rate, -rate))

    is_maximum(flatfit.fit(module), laplace)


def test_a_model_that_only_jax_differentiates():
    rng, group = np.random.default_rng(12), groups(40, 3)
    y = rng.poisson(np.exp(1.5 + 0.5 * rng.normal(size=40)[group - 1]))
    parameters = {"b": REAL, "sd": POSITIVE}
    plain, detour = (
        flatfit.fit(model(f"u ~ iid(Normal(0.0, sd), 40)\ny ~ Poisson.({rate})", parameters, y, group=group))
        for rate in ("exp.(b .+ u[group])", "real.(exp.(complex.(b .+ u[group], 0.0)))")
    )
    programs = detour._setup.objective.programs
    assert type(programs).__name__ == "TracedPrograms"
    assert programs.structure.pattern.slots == 40
    assert detour.logdensity == pytest.approx(plain.logdensity, abs=1e-6)
    for name in ("values", "errors", "latents", "latent_errors"):
        np.testing.assert_allclose(flat(getattr(detour, name)), flat(getattr(plain, name)), rtol=3e-3, atol=1e-4)
