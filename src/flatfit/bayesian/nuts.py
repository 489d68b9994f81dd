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
from flatfit.bayesian.decentring import FAIRLY_WEAK, WEAK, Decentring, box_program
from flatfit.bayesian.free import FreeDensity, volume_of
from flatfit.bayesian.metric import Metric
from flatfit.bayesian.modes import Mode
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
#: The transitions in each window of the warm-up. The metric is estimated again after all but the last. A poor one
#: makes for long trajectories, so the first windows are short.
_WINDOWS = (16, 30, 100, 200, 300, 100)
#: The acceptance rates that are tried in turn while trajectories diverge.
_ACCEPTANCE = (0.9, 0.98, 0.997)
#: Other coordinates are tried if a smaller share of the draws is effective, or a larger one diverges.
_SLOW, _RARE = 0.03, 0.002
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

    def block(seed: Any, length: Any, v: Any, centre: Any, root: Any, step: Any, acceptance: Any, adapts: Any) -> Any:
        def whitened(v: Any) -> Any:
            value = log_density(centre + root @ v)
            return jnp.where(jnp.isfinite(value), value, -jnp.inf)

        begin, update, final = dual_averaging_adaptation(acceptance)

        def advance(index: Any, carry: Any) -> Any:
            state, tuning, outputs = carry
            size = jnp.where(adapts, jnp.exp(tuning.log_step_size), step)
            state, info = kernel(jax.random.fold_in(key, index), state, whitened, size, jnp.ones(v.size))
            new = state.position, state.logdensity_grad, info.is_divergent, info.num_integration_steps
            outputs = [array.at[index].set(row) for array, row in zip(outputs, new, strict=True)]
            return state, update(tuning, jnp.nan_to_num(info.acceptance_rate)), outputs

        key, rows = jax.random.key(seed), jnp.zeros((_BLOCK, v.size))
        empty = [rows, rows, jnp.zeros(_BLOCK, bool), jnp.zeros(_BLOCK, int)]
        _, tuning, outputs = jax.lax.fori_loop(0, length, advance, (nuts.init(v, whitened), begin(step), empty))
        return jnp.where(adapts, final(tuning), step), *outputs

    return jax.jit(block)


class _Run:
    def __init__(
        self, density: FreeDensity, frame: Decentring, metric: Mode, rng: np.random.Generator, advance: Callable
    ) -> None:
        box, setup, self.frame, self.density = density.setup.box, density.setup, frame, density
        settings = box.low, box.high, box.free, setup.start[~box.free], self.frame.places
        key = ("nuts", *(array.tobytes() for array in settings))
        self.block = kept_with(setup.density, key, lambda: _block_of(_traced(density, self.frame)))
        self.metric, self.rng, self.advance, self.gradients = Metric.of(self.frame.start), rng, advance, 0
        self.steps = np.full(CHAINS, 0.5 / density.size**0.25)
        # Starts that are spread out let R-hat see chains that do not meet.
        shrunk = 0.5 ** np.arange(30)[:, None, None] * rng.standard_normal((CHAINS, density.size))
        tried = metric.centre + shrunk @ metric.root.T
        values = density.values(tried.reshape(-1, density.size)).reshape(-1, CHAINS)
        starts = tried[(values > values[-1] - 2 * density.size - 10).argmax(axis=0), np.arange(CHAINS)]
        self.w = self.frame.from_free(starts)

    def draws(self, count: int, acceptance: float | None = None, refits: bool = False) -> tuple[Array, Array]:
        """The points in the frame's coordinates, and which diverged. The step sizes adapt to any `acceptance` rate."""
        lengths = np.diff([*range(0, count, _BLOCK), count])
        metric, seeds = self.metric, self.rng.integers(2**31, size=(CHAINS, lengths.size))
        starts = (self.w - metric.centre) @ metric.inverse.T

        def chain(index: int) -> list[Array]:
            v, parts = starts[index], []
            for seed, length in zip(seeds[index], lengths, strict=True):
                with jax.enable_x64(True):
                    settings = self.steps[index], acceptance or 0.0, acceptance is not None
                    self.steps[index], *part = map(
                        np.asarray, self.block(seed, length, v, metric.centre, metric.factor, *settings)
                    )
                parts.append([array[:length] for array in part])
                v = part[0][length - 1]
                if not index:
                    self.advance(CHAINS * length)
            return [np.concatenate(column) for column in zip(*parts, strict=True)]

        with ThreadPoolExecutor(min(CHAINS, core_count())) as pool:
            # The very first block compiles, which several threads would each do.
            results = list((pool.map if self.gradients else map)(chain, range(CHAINS)))
        v, slopes, is_divergent, gradients = map(np.array, zip(*results, strict=True))
        points = metric.centre + v @ metric.root.T
        self.w, self.gradients = points[:, -1], self.gradients + int(gradients.sum())
        if refits:
            seen = (
                array[:, min(count, _BLOCK) // 4 :].reshape(-1, v.shape[2])
                for array in (points, slopes @ metric.inverse)
            )
            self.metric = metric.refitted(*seen)
        return points, is_divergent

    def warm_up(self) -> Mode:
        """Fits the metric, and gives the centre and the widths that the chains have seen, in free coordinates."""
        for window in _WINDOWS[:-1]:
            points = self.draws(window, _ACCEPTANCE[0], refits=True)[0]
        u = self.frame.to_free(points.reshape(-1, points.shape[2]))
        return Mode(u.mean(axis=0), np.diag(u.std(axis=0)), 0.0)

    def reframed(self, seen: Mode, weak: float) -> _Run:
        """This run, or one that is warmed up in other coordinates if what it has `seen` calls for those."""
        frame = Decentring(self.density, seen, weak)
        if np.array_equal(frame.places, self.frame.places):
            return self
        run = _Run(self.density, frame, seen, self.rng, self.advance)
        run.warm_up()
        return run

    def first_draws(self, count: int, acceptance: float) -> tuple[Array, Array]:
        self.draws(_WINDOWS[-1], acceptance)
        self.steps[:] = np.median(self.steps)
        return self.draws(count)


def run_chains(density: FreeDensity, start: Mode, wanted: float, rng: np.random.Generator) -> Chains:
    """Runs until every coordinate has the effective size `wanted` and the chains agree, or the budget ends."""
    first = max(500, int(np.ceil(wanted / CHAINS)))
    with progress("NUTS", CHAINS * (sum(_WINDOWS) + first)) as advance:
        run = _Run(density, Decentring(density, start, WEAK), start, rng, advance)
        seen = run.warm_up()
        points, is_divergent = run.first_draws(first, _ACCEPTANCE[0])
        is_slow = not chain_size(points).min() > _SLOW * is_divergent.size
        if (is_slow or is_divergent.mean() > _RARE) and (other := run.reframed(seen, WEAK)) is not run:
            run = other  # the start has misjudged the scales
            points, is_divergent = run.first_draws(first, _ACCEPTANCE[0])
        for attempt, acceptance in enumerate(_ACCEPTANCE):
            if attempt == 2:  # smaller steps alone have not helped
                run = run.reframed(seen, FAIRLY_WEAK)
            if attempt:
                points, is_divergent = run.first_draws(first, acceptance)
            while True:
                found = Chains.of(run.frame.to_free(points), is_divergent)
                is_spent = points[..., 0].size >= _MOST_DRAWS * wanted or run.gradients > _MOST_GRADIENTS * wanted
                may_retry = is_divergent.any() and acceptance < _ACCEPTANCE[-1]
                if may_retry or is_spent or (found.sizes.min() >= wanted and found.r_hat.max() <= WORST_R_HAT):
                    break
                more = np.clip(1.1 * wanted / np.nan_to_num(found.sizes.min(), nan=1.0) - 1, 0.25, 1.5)
                further = run.draws(int(more * points.shape[1]))
                points, is_divergent = (np.hstack(pair) for pair in zip((points, is_divergent), further, strict=True))
            if not is_divergent.any() or run.gradients > _MOST_GRADIENTS * wanted:
                break
    return found
