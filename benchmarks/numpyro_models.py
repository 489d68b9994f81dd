"""Thirteen PosteriorDB posteriors in NumPyro, for `gradients.py`.

Each function takes the data as NumPy arrays, does all work on data alone, and returns the model. Parameters have the
names and the free coordinates of the FlatPPL versions.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro import factor, sample
from numpyro.distributions import constraints


def flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def glmm_poisson(C, year):
    powers = year[:, None] ** np.arange(1, 4)

    def model():
        alpha = sample("alpha", dist.Uniform(-20, 20))
        beta = [sample(f"beta{k}", dist.Uniform(-10, 10)) for k in (1, 2, 3)]
        eps = sample("eps", dist.Normal(0, sample("sigma", dist.Uniform(0, 5))).expand(year.shape))
        trend = sum(slope * power for slope, power in zip(beta, powers.T, strict=True))
        sample("y", dist.Poisson(jnp.exp(alpha + trend + eps)), obs=C)

    return model


def capture_recapture(y):
    captures = y.sum(1)

    def model():
        omega, p = sample("omega", dist.Uniform()), sample("p", dist.Uniform())
        sample("y", dist.ZeroInflatedDistribution(dist.Binomial(y.shape[1], p), gate=1 - omega), obs=captures)

    return model


def survey(nmax, m, k):
    sizes = np.arange(k.max(), nmax + 1)[:, None]  # smaller ones are impossible

    def model():
        theta = sample("theta", dist.Uniform())
        factor("y", logsumexp(dist.Binomial(sizes, theta).log_prob(k).sum(1)))

    return model


def autoregression(y, order=5):
    lagged = np.stack([y[order - lag : -lag] for lag in range(1, order + 1)], 1)

    def model():
        alpha, beta = sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10).expand([order]))
        sample("y", dist.Normal(alpha + lagged @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y[order:])

    return model


def arma(y):
    def model():
        mu = sample("mu", dist.Normal(0, 10))
        phi, theta = sample("phi", dist.Normal(0, 2)), sample("theta", dist.Normal(0, 2))

        def step(error, surprise):
            error = surprise - theta * error
            return error, error

        _, errors = jax.lax.scan(step, 0.0, y - mu - phi * jnp.append(mu, y[:-1]))
        sample("y", dist.Normal(y - errors, sample("sigma", dist.HalfCauchy(2.5))), obs=y)

    return model


def dogs(y):
    shocks = np.cumsum(y, 1) - y
    avoidances = np.arange(y.shape[1]) - shocks

    def model():
        beta = sample("beta", dist.Normal(0, 100).expand([3]))
        sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * avoidances + beta[2] * shocks), obs=y)

    return model


def dugongs(x, Y):
    def model():
        alpha, beta = sample("alpha", dist.Normal(0, 1000)), sample("beta", dist.Normal(0, 1000))
        decay, tau = sample("lambda", dist.Uniform(0.5, 1)), sample("tau", dist.Gamma(1e-4, 1e-4))
        sample("y", dist.Normal(alpha - beta * decay**x, 1 / jnp.sqrt(tau)), obs=Y)

    return model


def eight_schools(y, sigma):
    def model():
        effects = sample("theta_trans", dist.Normal().expand(y.shape))
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        sample("y", dist.Normal(mu + tau * effects, sigma), obs=y)

    return model


def garch(y, sigma1):
    def model():
        mu, alpha0 = flat("mu"), flat("alpha0", constraints.positive)
        alpha1, beta1 = flat("alpha1", constraints.unit_interval), flat("beta1", constraints.unit_interval)
        factor("stationary", jnp.where(alpha1 + beta1 < 1, 0.0, -jnp.inf))

        def step(variance, news):
            return news + beta1 * variance, variance

        _, variances = jax.lax.scan(step, sigma1**2, alpha0 + alpha1 * (y - mu) ** 2)
        sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)

    return model


def gaussian_process(x, y):
    squares = (x[:, None] - x) ** 2

    def model():
        rho = sample("rho", dist.Gamma(25, 4))
        alpha, sigma = sample("alpha", dist.HalfNormal(2)), sample("sigma", dist.HalfNormal(1))
        covariance = alpha**2 * jnp.exp(-0.5 * squares / rho**2) + sigma * np.eye(x.size)
        sample("y", dist.MultivariateNormal(np.zeros(x.size), covariance), obs=y)

    return model


def hidden_markov(y):
    def model():
        moves = jnp.log(jnp.stack([sample(name, dist.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")]))
        mu = flat("mu", constraints.ordered_vector, (2,))
        factor("prior", jnp.where(mu[0] > 0, dist.Normal(np.array([3.0, 10.0])).log_prob(mu).sum(), -jnp.inf))
        emitted = dist.Normal(mu).log_prob(y[:, None])

        def step(forward, emission):
            return logsumexp(forward[:, None] + moves, 0) + emission, None

        factor("y", logsumexp(jax.lax.scan(step, emitted[0], emitted[1:])[0]))

    return model


def kid_score(kid_score, mom_hs, mom_iq):
    design = np.stack([np.ones(mom_hs.size), mom_hs, mom_iq, mom_hs * mom_iq], 1)

    def model():
        mean = design @ flat("beta", constraints.real_vector, (4,))
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=kid_score)

    return model


def gaussian_mixture(y):
    def model():
        mu = flat("mu", constraints.ordered_vector, (2,))
        factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
        sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
        shares = dist.Categorical(jnp.stack([theta, 1 - theta]))
        sample("y", dist.MixtureSameFamily(shares, dist.Normal(mu, sigma)), obs=y)

    return model


MODELS = {
    "pdb_GLMM_Poisson_model": glmm_poisson,
    "pdb_M0_model": capture_recapture,
    "pdb_Survey_model": survey,
    "pdb_arK": autoregression,
    "pdb_arma11": arma,
    "pdb_dogs": dogs,
    "pdb_dugongs": dugongs,
    "pdb_eight_schools_noncentered": eight_schools,
    "pdb_garch11": garch,
    "pdb_gp_regr": gaussian_process,
    "pdb_hmm_example": hidden_markov,
    "pdb_kidscore_interaction": kid_score,
    "pdb_low_dim_gauss_mix": gaussian_mixture,
}
