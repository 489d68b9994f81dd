"""`flatfit check --explain`: the paths that a fit of a model takes, read off the programs that it would run."""

from __future__ import annotations

from flatfit.arguments import Setup
from flatfit.objective.density import ModelDensity
from flatfit.objective.staged import Programs, StagedObjective, total_of
from flatfit.objective.structure import DENSE
from flatfit.problems import listed
from flatppl import program as P
from flatppl.executors.numpy_executor import has_accelerator, repays_compiling, work_of
from flatppl.executors.rows import passes_of
from flatppl.program.optimize import optimize


def _longest(total: P.Node, theta: P.Node) -> int:
    """The size of the largest array that has to be computed anew for each point."""
    return max((P.unbroadcast(node).size for node in P.dependents([total], [theta]) if node is not theta), default=1)


def _summaries(programs: Programs) -> str:
    plain = optimize([total_of(programs.terms)], [programs.theta], sufficient_statistics=False)[0]
    before, after = work_of([plain], 0), work_of([programs.total], 0)
    if after > 0.9 * before:
        return "none: each evaluation reads all the data, which do not reduce to sums or to repeated rows."
    return (
        f"sums and repeated rows of the data are taken once, which leaves {max(after, 1) / before:.2g} of the "
        f"arithmetic. The length of the longest array falls from {_longest(plain, programs.theta):,} "
        f"to {_longest(programs.total, programs.theta):,}."
    )


def _staged(programs: Programs) -> dict[str, str]:
    program = programs.derivatives
    if program.left_to_jax is not None:
        return {
            "derivatives": f"by JAX, because the stages do not reach all of this model: {program.left_to_jax}.",
            "executor": "JAX for the derivatives, so the first fit waits for its import and a compilation.",
            "sufficient statistics": _summaries(programs),
        }
    passes = passes_of(program.outputs)
    compiled = [rows for rows in passes if rows.is_elementwise or has_accelerator()]
    work = sum(work_of(rows.body(rows.length).outputs, 0) for rows in compiled)
    runs = next((2**k for k in range(14) if repays_compiling(2**k * work)), None)
    if not compiled:
        executor = "NumPy, with no compilation: " + (
            "its long sums hold matrix products, at which BLAS beats XLA."
            if passes
            else "it has no long sum over rows."
        )
    elif programs.backend is not None:
        executor = f"{'XLA' if programs.backend == 'jax' else 'NumPy'} runs the row passes, as --backend asks."
    elif runs is None:
        executor = "NumPy: the row passes are too short for a fit to repay their compilation."
    else:
        executor = f"NumPy at first. The row passes move to XLA after about {runs} evaluations, when that repays."
    grams = [node for node in P.ancestors(program.outputs) if isinstance(node.op, P.Gram)]
    return {
        "derivatives": "staged: the gradient and the Hessian are exact programs, built without JAX.",
        "curvature": "a dense matrix." if programs.structure is DENSE else "sparse: most parameters meet in no term.",
        "executor": executor,
        "sufficient statistics": _summaries(programs),
        "fused row passes": "; ".join(f"{len(rows.sums)} sums in one pass over {rows.length:,} rows" for rows in passes)
        or "none: no sum is long enough to leave the cache.",
        "X'WX": "; ".join(f"{' x '.join(map(str, g.shape))} from {g.args[0].shape[-1]:,} rows, by BLAS" for g in grams)
        or "not used: no rows read a linear predictor with a dense matrix.",
    }


def _latents(setup: Setup) -> str:
    assert isinstance(setup.density, ModelDensity)
    hidden = {latent.name: latent.variable.size for term in setup.density.terms for latent in term.latents}
    if not hidden:
        return "none are left to integrate numerically."
    return (
        f"{listed(list(hidden))}, {sum(hidden.values()):,} values, are integrated out ({setup.objective.method})."
        " The gradient of that integral is exact, and the curvature comes from its differences."
    )


def _search(setup: Setup, search: bool | None) -> str:
    if search is not None:
        return "yes, as --search asks." if search else "no, as --no-search asks."
    if setup.objective.has_one_maximum():
        return "no: the form of the density shows that it has one maximum."
    if not (unset := setup.coordinates.labels_of((setup.box.free & ~setup.given).nonzero()[0])):
        return "only if the climb from the start fails, since every parameter has one."
    return f"yes, since other maxima cannot be ruled out and there is no start for {listed(unset)}."


def explanation(setup: Setup, search: bool | None) -> dict[str, str]:
    """A sentence for each topic."""
    staged = _staged(setup.objective.programs) if isinstance(setup.objective, StagedObjective) else {}
    return {**staged, "latents": _latents(setup), "search": _search(setup, search)}
