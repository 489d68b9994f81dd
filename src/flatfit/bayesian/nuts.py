"""BlackJAX's No-U-Turn sampler, in coordinates that a Gaussian whitens. One compiled block serves all of a run."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import dual_averaging_adaptation
from blackjax.mcmc import nuts

from flatfit.bayesian.chains import chain_size, r_hat
from flatfit.bayesian.decentring import Decentring, box_program
from flatfit.bayesian.free import FreeDensity, volume_of
from flatfit.bayesian.modes import Mode, root_of
from flatfit.bayesian.weights import bulk
from flatfit.display.progress import progress
from flatfit.objective.base import Array
from flatfit.objective.density import kept_with
from flatfit.objective.staged import StagedObjective
from flatfit.objective.traced import FunctionObjective
from flatppl import program as P
from flatppl.executors.jax_executor import tracer
from flatppl.executors.numpy_executor import core_count

CHAINS, WORST_R_HAT = 4, 1.01
_BLOCK = 100
#: The blocks in each window of the warm-up. The metric is estimated again after all but the last.
_WINDOWS = (1, 1, 2, 3, 1)
#: The acceptance rates that are tried in turn while trajectories diverge.
_ACCEPTANCE = (0.8, 0.95, 0.99)
#: A run gives up after this many draws, or this many gradients, for each effective draw that is wanted.
_MOST_DRAWS, _MOST_GRADIENTS = 40, 3000


@dataclass(frozen=True)
class Chains:
    #: Chains, draws and free coordinates.
    points: Array
    is_divergent: Array
    r_hat: Array
    sizes: Array

    @classmethod
    def of(cls, points: Array, is_divergent: Array) -> Chains:
        trimmed = bulk(points.reshape(-1, points.shape[2])).reshape(points.shape)
        return cls(points, is_divergent, r_hat(points), chain_size(trimmed))


def _traced(density: FreeDensity, frame: Decentring) -> Callable[[Any], Any]:
    objective, (theta, volume) = density.setup.objective, volume_of(density.coordinates)
    x, log_slope = box_program(density, frame.u)
    if isinstance(objective, StagedObjective):
        (total,) = P.substitute([objective.programs.total + volume], {theta: x})
        run = tracer([frame.w], [total + log_slope + frame.log_jacobian], "float64")
        return lambda w: run(w)[0]
    assert isinstance(objective, FunctionObjective)
    place, function = tracer([frame.w], [x, log_slope], "float64"), objective.function

    def log_density(u: Any) -> Any:
        x, log_slope = place(u)
        return function(x) + log_slope

    return log_density


def _block_of(log_density: Callable[[Any], Any]) -> Callable[..., Any]:
    kernel = nuts.build_kernel()

    def block(seed: Any, v: Any, centre: Any, root: Any, step: Any, acceptance: Any, adapts: Any) -> Any:
        def whitened(v: Any) -> Any:
            value = log_density(centre + root @ v)
            return jnp.where(jnp.isfinite(value), value, -jnp.inf)

        begin, update, final = dual_averaging_adaptation(acceptance)

        def advance(carry: Any, key: Any) -> Any:
            state, tuning = carry
            size = jnp.where(adapts, jnp.exp(tuning.log_step_size), step)
            state, info = kernel(key, state, whitened, size, jnp.ones(v.size))
            outputs = state.position, info.is_divergent, info.num_integration_steps
            return (state, update(tuning, jnp.nan_to_num(info.acceptance_rate))), outputs

        keys = jax.random.split(jax.random.key(seed), _BLOCK)
        (_, tuning), outputs = jax.lax.scan(advance, (nuts.init(v, whitened), begin(step)), keys)
        return jnp.where(adapts, final(tuning), step), *outputs

    return jax.jit(block)


def _refitted(metric: Mode, points: Array) -> Mode:
    """Correlations are shrunk towards those of the old metric or towards none, whichever fits the points better."""
    count, size = points.shape
    spread = points.std(axis=0)
    if not spread.all():
        return Mode(metric.centre, metric.root / 10, 0.0)
    options = []
    for root in (metric.root, np.diag(spread)):
        covariance = np.atleast_2d(np.cov(Mode(metric.centre, root, 0.0).whitened(points).T))
        scales = np.sqrt(covariance.diagonal())
        correlation = covariance / np.outer(scales, scales)
        excess = np.square(correlation).sum() - size
        noise = 3 * size * (size - 1) / count  # with draws a third as good as independent ones
        trust = max(0.0, 1 - noise / max(excess, 1e-300)) * count / (count + 3)
        shrunk = (trust * correlation + (1 - trust) * np.eye(size)) * np.outer(scales, scales)
        options.append((excess, root @ root_of(shrunk)))
    return Mode(points.mean(axis=0), min(options, key=lambda option: option[0])[1], 0.0)


class _Run:
    def __init__(self, density: FreeDensity, metric: Mode, rng: np.random.Generator, advance: Callable) -> None:
        box, setup, self.frame = density.setup.box, density.setup, Decentring(density, metric)
        settings = box.low, box.high, box.free, setup.start[~box.free], self.frame.places
        key = ("nuts", *(array.tobytes() for array in settings))
        self.block = kept_with(setup.density, key, lambda: _block_of(_traced(density, self.frame)))
        self.metric, self.rng, self.advance, self.gradients = self.frame.start, rng, advance, 0
        self.steps = np.full(CHAINS, 0.5 / density.size**0.25)
        # Starts that are spread out let R-hat see chains that do not meet.
        shrunk = 0.5 ** np.arange(30)[:, None, None] * rng.standard_normal((CHAINS, density.size))
        tried = metric.centre + shrunk @ metric.root.T
        values = density.values(tried.reshape(-1, density.size)).reshape(-1, CHAINS)
        starts = tried[(values > values[-1] - 2 * density.size - 10).argmax(axis=0), np.arange(CHAINS)]
        self.w = self.frame.from_free(starts)

    def blocks(self, count: int, acceptance: float | None = None) -> tuple[Array, Array]:
        """The points in the frame's coordinates, and which diverged. The step sizes adapt to any `acceptance` rate."""
        metric, seeds = self.metric, self.rng.integers(2**31, size=(CHAINS, count))

        def chain(index: int) -> list[Array]:
            v, parts = metric.whitened(self.w[index]), []
            for seed in seeds[index]:
                with jax.enable_x64(True):
                    settings = self.steps[index], acceptance or 0.0, acceptance is not None
                    self.steps[index], *part = map(
                        np.asarray, self.block(seed, v, metric.centre, metric.root, *settings)
                    )
                parts.append(part)
                v = part[0][-1]
                if not index:
                    self.advance(CHAINS * _BLOCK)
            return [np.concatenate(column) for column in zip(*parts, strict=True)]

        with ThreadPoolExecutor(min(CHAINS, core_count())) as pool:
            # The very first block compiles, which several threads would each do.
            results = list((pool.map if self.gradients else map)(chain, range(CHAINS)))
        v, is_divergent, gradients = map(np.array, zip(*results, strict=True))
        points = metric.centre + v @ metric.root.T
        self.w, self.gradients = points[:, -1], self.gradients + int(gradients.sum())
        return points, is_divergent

    def warm_up(self) -> Mode:
        """Fits the metric, and gives the centre and the widths that the chains have seen, in free coordinates."""
        for window in _WINDOWS[:-1]:
            points = self.blocks(window, _ACCEPTANCE[0])[0][:, _BLOCK // 4 :].reshape(-1, self.w.shape[1])
            self.metric = _refitted(self.metric, points)
        u = self.frame.to_free(points)
        return Mode(u.mean(axis=0), np.diag(u.std(axis=0)), 0.0)


def run_chains(density: FreeDensity, start: Mode, wanted: float, rng: np.random.Generator) -> Chains:
    """Runs until every coordinate has the effective size `wanted` and the chains agree, or the budget ends."""
    first = max(5, int(np.ceil(wanted / CHAINS / _BLOCK)))
    with progress("NUTS", CHAINS * _BLOCK * (sum(_WINDOWS) + first)) as advance:
        run = _Run(density, start, rng, advance)
        seen = run.warm_up()
        if not np.array_equal(Decentring(density, seen).places, run.frame.places):  # the start misjudged the scales
            run = _Run(density, seen, rng, advance)
            run.warm_up()
        for acceptance in _ACCEPTANCE:
            run.blocks(_WINDOWS[-1], acceptance)
            run.steps[:] = np.median(run.steps)
            points, is_divergent = run.blocks(first)
            while True:
                found = Chains.of(run.frame.to_free(points), is_divergent)
                is_spent = points[..., 0].size >= _MOST_DRAWS * wanted or run.gradients > _MOST_GRADIENTS * wanted
                may_retry = is_divergent.any() and acceptance < _ACCEPTANCE[-1]
                if may_retry or is_spent or (found.sizes.min() >= wanted and found.r_hat.max() <= WORST_R_HAT):
                    break
                more = np.clip(1.1 * wanted / np.nan_to_num(found.sizes.min(), nan=1.0) - 1, 0.25, 1.5)
                further = run.blocks(int(np.ceil(more * points.shape[1] / _BLOCK)))
                points, is_divergent = (np.hstack(pair) for pair in zip((points, is_divergent), further, strict=True))
            if not is_divergent.any() or run.gradients > _MOST_GRADIENTS * wanted:
                break
    return found
