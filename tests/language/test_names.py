"""Our tables against every name that the language defines, and against the reference page made from them."""

import runpy
from pathlib import Path

import pytest

from flatppl.builtins import standard, whole_base
from flatppl.graph.builder import SPECIAL_FORMS

ROOT = Path(__file__).parents[2]
FUNCTIONS = """
    identity checked vector array fill zeros ones eye onehot linspace extlinspace load_data get cat rowstack
    colstack tile splitblocks joinblocks partition reverse addaxes blockdiagmat bandedmat conv crosscorr boolean
    integer real imag complex string exp expm1 log log2 log10 log1p sqrt abs abs2 sin cos tan atan asin acos atan2
    sinh cosh tanh asinh acosh atanh min max floor ceil round div mod conj cis gamma loggamma logit invlogit
    probit invprobit add sub mul divide neg pow equal unequal lt le gt ge isfinite isinf isnan iszero land lor
    lnot lxor lany lall ifelse transpose adjoint det logabsdet inv trace linsolve qr lower_cholesky row_gram
    col_gram self_outer cross diagmat diag quadform sum prod mean var std maximum minimum median quantile lengthof
    sizeof indicesof indicesof0 cumsum cumprod cummax cummin l1norm l2norm linfnorm l1unit l2unit logsumexp
    softmax logsoftmax in filter selectbins bincounts polynomial bernstein stepwise rnginit rand rngstate
    builtin_logdensityof builtin_sample builtin_touniform builtin_fromuniform builtin_tonormal builtin_fromnormal
    get0
"""
DISTRIBUTIONS = """
    Uniform Normal GeneralizedNormal Cauchy StudentT Logistic LogNormal Exponential Gamma Weibull Pareto
    InverseGamma Beta ChiSquared VonMises Laplace Bernoulli Categorical Categorical0 Binomial Geometric
    NegativeBinomial NegativeBinomial2 Poisson MvNormal Wishart InverseWishart LKJ LKJCholesky Dirichlet
    Multinomial PoissonProcess BinnedPoissonProcess
"""
MEASURE_OPERATIONS = """
    Lebesgue Counting Dirac weighted logweighted normalize totalmass tilt superpose ksuperpose joint iid
    jointchain kchain markovchain kscan truncate pushfwd locscale bijection likelihoodof joint_likelihood
    bayesupdate disintegrate restrict densityof logdensityof
"""
SETS = """
    reals posreals nonnegreals unitinterval integers posintegers nonnegintegers booleans complexes rngstates
    anything interval cartpow cartprod stdsimplex ordered zerosum corrcholesky valueset
"""
CORE = """
    elementof external draw lawof functionof kernelof fn relabel fchain broadcast broadcasted reduce scan
    aggregate metricsum load_module standard_module record table tuple fixed all only inf pi im
"""
MODULES = {
    "particle-physics": """
        Argus BifurcatedNormal ContinuedPoisson CrystalBall DoubleSidedCrystalBall Landau RelativisticBreitWigner
        Voigtian blatt_weisskopf breakup_momentum interp_poly2_lin interp_poly6_exp interp_poly6_lin interp_pwexp
        interp_pwlin kallen resonance_breitwigner wignerD wignerD_doublearg wignerd wignerd_doublearg
    """,
    "pyhf-helpers": """
        expected_counts histosys_shift normsys_factor sample_yields
    """,
    "regression": """
        BernoulliLogitGLM BetaLogitGLM BinomialLogitGLM CategoricalLogitGLM GammaLogGLM NegativeBinomial2LogGLM
        NormalGLM OrderedLogitGLM PoissonLogGLM StudentTGLM
    """,
    "ext-linear-algebra": """
        cholesky_solve cond eigen eigh eigmax eigmin eigvalsh kron lstsq lu lu_solve matexp pinv rank solve_triangular
        svd
    """,
    "special-functions": """
        airy bessel_i bessel_i_scaled bessel_j bessel_k bessel_k_scaled bessel_y beta betainc betaincc digamma erf
        erfc erfcx gammainc gammaincc log_bessel_i log_bessel_k log_betainc log_betaincc log_gammainc log_gammaincc
        log_ndtr logbeta polygamma
    """,
    "polynomials": """
        chebyshev hermite laguerre legendre
    """,
    "splines": """
        bspline_basis bspline_derivative bspline_integral bspline_penalty interp_cubic interp_linear interp_pchip
        thinplate_basis thinplate_penalty
    """,
    "distances": """
        chebyshev cosine cross_distance euclidean jensenshannon manhattan minkowski pairwise_distance
        squared_euclidean
    """,
}


def test_the_base_module():
    assert (len(FUNCTIONS.split()), len(DISTRIBUTIONS.split())) == (150, 33)
    defined = (FUNCTIONS + DISTRIBUTIONS + MEASURE_OPERATIONS + SETS + CORE).split()
    assert sorted(defined) == sorted({*whole_base(), *SPECIAL_FORMS} - {"->"})


@pytest.mark.parametrize("name", standard.MODULES)
def test_a_standard_module(name):
    assert len(standard.MODULES) == len(MODULES)
    assert sorted(standard.standard_module(name)) == MODULES[name].split()


def test_the_reference_page_is_current():
    page = runpy.run_path(str(ROOT / "tools/language_reference.py"))["page"]()
    assert page == (ROOT / "docs/language-reference.md").read_text(), "run python tools/language_reference.py"
