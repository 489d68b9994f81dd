"""The standard module `regression`.

Each model is the product over its rows of a base distribution, just like the broadcast that it abbreviates. Where the
base formula would overflow, a subclass takes `log` of a parameter that is an `exp`, which gives the predictor back.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import Integer, Library, Real, RealMatrix, RealVector
from flatppl.builtins.standard.arguments import differences, increasing, reals
from flatppl.errors import CompilationError
from flatppl.measures import continuous, discrete
from flatppl.measures.base import Measure
from flatppl.measures.family import COUNT, NONNEGATIVE, POSITIVE, REAL, REAL_VECTOR, Distribution, Domain, Family
from flatppl.measures.products import Product
from flatppl.program import Kind, Node
from flatppl.program.random import Key
from flatppl.values.cells import Cells
from flatppl.values.sets import Box, interval

MODULE = Library()


class BernoulliLogit(discrete.Bernoulli):
    support = interval(0, 1, Kind.INT)

    @staticmethod
    def sample(key: Key, p: Node) -> Node:
        return P.cast(discrete.Bernoulli.sample(key, p), Kind.INT)


class BinomialLogit(discrete.Binomial):
    parameters = {**discrete.Binomial.parameters, "n": COUNT._replace(wording="at least 1", test=lambda n: n >= 1)}


class CategoricalLogit(discrete.Categorical):
    parameters = {"p": REAL_VECTOR}

    @staticmethod
    def log_density(k: Node, p: Node) -> Node:
        return P.take(P.log(p), P.minimum(P.maximum(k - 1, 0), p.size - 1))


class NegativeBinomial2Log(discrete.NegativeBinomial2):
    parameters = {"mu": NONNEGATIVE, "psi": POSITIVE}

    @staticmethod
    def log_density(k: Node, mu: Node, psi: Node) -> Node:
        log_mu = P.log(mu)
        return P.log_rising(psi, k) + k * log_mu + (k + psi) * P.log_sigmoid(P.log(psi) - log_mu) - P.lgamma(k + 1)


class GammaLog(continuous.Gamma):
    parameters = {"shape": POSITIVE, "rate": NONNEGATIVE}


class BetaLogit(continuous.Beta):
    parameters = {"alpha": NONNEGATIVE, "beta": NONNEGATIVE}

    @staticmethod
    def log_density(x: Node, alpha: Node, beta: Node) -> Node:
        n = alpha + beta
        log_beta = P.log_beta(alpha + 1, beta + 1) + P.log(n) + P.log1p(n) - P.log(alpha) - P.log(beta)
        return P.xlogy(alpha - 1, x) + P.xlog1py(beta - 1, -x) - log_beta


class ShiftedStudentT(Family):
    parameters = {"nu": POSITIVE, "mu": REAL, "sigma": POSITIVE}
    decays = True

    @staticmethod
    def log_density(x: Node, nu: Node, mu: Node, sigma: Node) -> Node:
        return continuous.StudentT.log_density((x - mu) / sigma, nu) - P.log(sigma)

    @staticmethod
    def log_tails(x: Node, nu: Node, mu: Node, sigma: Node) -> tuple[Node, Node]:
        return continuous.StudentT.log_tails((x - mu) / sigma, nu)

    @staticmethod
    def mean(nu: Node, mu: Node, sigma: Node) -> Node:
        return P.valid_if(nu > 1, mu)

    @staticmethod
    def sample(key: Key, nu: Node, mu: Node, sigma: Node) -> Node:
        return mu + sigma * continuous.StudentT.sample(key, nu)


class OrderedLogit(Family):
    parameters = {"eta": REAL, "cutpoints": Domain("finite and strictly increasing", increasing, 1)}

    @staticmethod
    def support(eta: Node, cutpoints: Node) -> Box:
        return interval(1, cutpoints.size + 1, Kind.INT)

    @staticmethod
    def log_density(k: Node, eta: Node, cutpoints: Node) -> Node:
        """A difference of two sigmoids is a product of two, times a factor of their gap."""
        last = cutpoints.size
        index = P.minimum(P.maximum(k - 1, 0), last)
        lower, upper = P.take(cutpoints, P.maximum(index - 1, 0)), P.take(cutpoints, P.minimum(index, last - 1))
        gaps = P.concatenate([np.zeros(1), P.log_one_minus_exp(-differences(cutpoints)), np.zeros(1)])
        ends = (index > 0) * P.log_sigmoid(eta - lower) + (index < last) * P.log_sigmoid(upper - eta)
        return ends + P.take(gaps, index)

    @staticmethod
    def quantile(u: Node, eta: Node, cutpoints: Node) -> Node:
        return 1.0 + P.total(P.expand(eta + P.logit(u)) > cutpoints, -1)


def _law(family: type[Family], *parameters: Node) -> Distribution:
    return Distribution(family, tuple(reals(*parameters)))


def _rows(x: Node, alpha: P.Operand, beta: Node, law: Callable[[Node], Measure]) -> Measure:
    """`law` of the linear predictor, for each row of a matrix `x` or for the one observation that a vector is."""
    if x.shape[-1] != beta.shape[0]:
        raise CompilationError(f"`x` has {x.shape[-1]} predictors, but `beta` has {beta.shape[0]}")
    eta = alpha + P.matmul(*reals(x, beta))
    if x.ndim == 1:
        return law(eta)
    cells = Cells(x.shape[:1])
    return Product(cells, law(cells.enter_node(eta)))


@MODULE.function
def BernoulliLogitGLM(x: RealMatrix, alpha: Real, beta: RealVector) -> Measure:
    return _rows(x, alpha, beta, lambda eta: _law(BernoulliLogit, P.sigmoid(eta)))


@MODULE.function
def BinomialLogitGLM(x: RealMatrix, n: Integer, alpha: Real, beta: RealVector) -> Measure:
    return _rows(x, alpha, beta, lambda eta: _law(BinomialLogit, n, P.sigmoid(eta)))


@MODULE.function
def CategoricalLogitGLM(x: RealMatrix, alpha: RealVector, beta: RealMatrix) -> Measure:
    if not 0 < alpha.size == beta.shape[1]:
        raise CompilationError(f"`alpha` has {alpha.size} categories and `beta` {beta.shape[1]}: they need the same")
    return _rows(x, alpha, beta, lambda eta: _law(CategoricalLogit, P.exp(eta - P.logsumexp(eta))))


@MODULE.function
def NormalGLM(x: RealMatrix, alpha: Real, beta: RealVector, sigma: Real) -> Measure:
    return _rows(x, alpha, beta, lambda eta: _law(continuous.Normal, eta, sigma))


@MODULE.function
def PoissonLogGLM(x: RealMatrix, alpha: Real, beta: RealVector) -> Measure:
    return _rows(x, alpha, beta, lambda eta: _law(discrete.Poisson, P.exp(eta)))


@MODULE.function
def NegativeBinomial2LogGLM(x: RealMatrix, alpha: Real, beta: RealVector, psi: Real) -> Measure:
    return _rows(x, alpha, beta, lambda eta: _law(NegativeBinomial2Log, P.exp(eta), psi))


@MODULE.function
def StudentTGLM(x: RealMatrix, nu: Real, alpha: Real, beta: RealVector, sigma: Real) -> Measure:
    return _rows(x, alpha, beta, lambda eta: _law(ShiftedStudentT, nu, eta, sigma))


@MODULE.function
def GammaLogGLM(x: RealMatrix, alpha: Real, beta: RealVector, shape: Real) -> Measure:
    return _rows(x, alpha, beta, lambda eta: _law(GammaLog, shape, P.exp(P.log(shape) - eta)))


@MODULE.function
def OrderedLogitGLM(x: RealMatrix, beta: RealVector, cutpoints: RealVector) -> Measure:
    if not cutpoints.size:
        raise CompilationError("`OrderedLogitGLM` needs at least one cutpoint")
    return _rows(x, 0.0, beta, lambda eta: _law(OrderedLogit, eta, cutpoints))


@MODULE.function
def BetaLogitGLM(x: RealMatrix, alpha: Real, beta: RealVector, precision: Real) -> Measure:
    scale = P.valid_if(precision > 0, P.log(precision))

    def law(eta: Node) -> Measure:
        return _law(BetaLogit, P.exp(scale + P.log_sigmoid(eta)), P.exp(scale + P.log_sigmoid(-eta)))

    return _rows(x, alpha, beta, law)


def _of_one_row(model: Callable[..., Measure]) -> Callable[..., Measure]:
    clone = FunctionType(model.__code__, model.__globals__)
    clone.__annotations__ = {**model.__annotations__, "x": "RealVector"}
    return clone


#: The module's predecessor, `generalized-linear-models`, in which `x` is one observation.
ONE_ROW = Library()
for _model in (BernoulliLogitGLM, BinomialLogitGLM, CategoricalLogitGLM, NormalGLM, PoissonLogGLM):
    ONE_ROW.add(_model.__name__, _of_one_row(_model))
