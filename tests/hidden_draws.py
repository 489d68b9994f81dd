"""Small models with hidden draws, and integrals over those by brute force."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import flatppl
from flatfit.arguments import prepare


def model(body, parameters, observed, **columns):
    """The likelihood of the draw `y` of `body`. `parameters` maps names to sets, and `columns` are its data."""
    lines = []
    for name, column in {"observed": observed, **columns}.items():
        kind = "integers" if np.asarray(column).dtype.kind == "i" else "reals"
        shape = np.shape(column)
        lines.append(f"{name} = external(cartpow({kind}, {shape[0] if len(shape) == 1 else list(shape)}))")
    lines += [f"{name} = elementof({values})" for name, values in parameters.items()]
    lines += [line.strip() for line in body.strip().splitlines()]
    inputs = ", ".join(f"{name} = {name}" for name in parameters)
    lines.append(f"L = likelihoodof(kernelof(record(y = y), {inputs}), record(y = observed))")
    return flatppl.flatppl("\n".join(lines)).set(observed=observed, **columns)


def marginal(module, x, **options):
    """The value and the gradient at one point."""
    value, gradient, _ = prepare(module, **options).objective.derivatives(np.array([x], float))
    return value[0], gradient[0]


def groups(count, size):
    """The one-based group of each row."""
    return np.repeat(np.arange(1, count + 1), size)


def slope_of(function, x, step=1e-4):
    x = np.array(x, float)
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in step * np.eye(x.size)])


def errors_of(function, x, step=1e-3):
    """From the inverse of a Hessian by differences."""
    return np.sqrt(np.diag(np.linalg.inv(-slope_of(lambda at: slope_of(function, at, step), x, step))))


def flat(values):
    return np.hstack(list(values.values()))


def is_maximum(fit, reference, near=0.01):
    """The fit is within `near` errors of the maximum of `reference`, and has its height and errors."""
    x = flat(fit.values)
    assert fit.ok, fit.problems
    assert fit.logdensity == pytest.approx(reference(x), abs=1e-3)
    assert np.abs(fit.covariance @ slope_of(reference, x) / flat(fit.errors)).max() < near
    np.testing.assert_allclose(flat(fit.errors), errors_of(reference, x), rtol=0.01)


def on_grid(log_rows, group, sd, points=801):
    """The log integral of independent groups over `Normal(0, sd)`. `log_rows(u)` scores all rows for a column `u`."""
    z = np.linspace(-9, 9, points)
    by_group = log_rows(sd * z[:, None]) @ (group[:, None] == np.unique(group))
    return special.logsumexp(by_group + stats.norm.logpdf(z)[:, None], axis=0, b=z[1] - z[0]).sum()


def by_laplace(log_joint, size):
    """Laplace's method for independent scalars: `log_joint` gives one number for each of `size` draws."""
    h = 1e-3
    mode = optimize.newton(lambda u: (log_joint(u + 1e-5) - log_joint(u - 1e-5)) / 2e-5, np.zeros(size), tol=1e-9)
    bend = (2 * log_joint(mode) - log_joint(mode + h) - log_joint(mode - h)) / h**2
    return np.sum(log_joint(mode) + np.log(2 * np.pi / bend) / 2)


def dense_laplace(precision, log_rows):
    """Laplace's method for `u ~ N(0, inv(precision))`. `log_rows(u)` gives each row's score and two derivatives."""
    u = np.zeros(len(precision))
    for _ in range(40):
        value, slope, bend = log_rows(u)
        curvature = precision - np.diag(bend)
        u = u + np.clip(np.linalg.solve(curvature, slope - precision @ u), -1, 1)
    return value.sum() + (np.linalg.slogdet(precision)[1] - np.linalg.slogdet(curvature)[1] - u @ precision @ u) / 2


def one_way(seed=0, count=12, size=5, sd=1.0):
    """A balanced Gaussian model of group means, and its data by group."""
    rng, group = np.random.default_rng(seed), groups(count, size)
    y = 3 + sd * rng.normal(size=count)[group - 1] + rng.normal(size=group.size)
    body = f"u ~ iid(Normal(0.0, tau), {count})\ny ~ Normal.(mu .+ u[group], sigma)"
    parameters = {"mu": "reals", "tau": "posreals", "sigma": "posreals"}
    return model(body, parameters, y, group=group), y.reshape(count, size)
