"""Diagnostics of Markov chains (Vehtari, Gelman, Simpson, Carpenter and Buerkner 2021).

Each function takes an array of chains, draws and columns, and gives a number for each column.
"""

from __future__ import annotations

import numpy as np
lazy from scipy.special import ndtri

from flatfit.objective.base import Array

_COLUMNS_AT_ONCE = 256


def _halved(chains: Array) -> Array:
    half = chains.shape[1] // 2
    return np.concatenate([chains[:, :half], chains[:, half : 2 * half]])


def _variances(chains: Array) -> tuple[Array, Array]:
    """Within the chains, and in all."""
    within = chains.var(axis=1, ddof=1).mean(axis=0)
    return within, within * (1 - 1 / chains.shape[1]) + chains.mean(axis=1).var(axis=0, ddof=1)


def _normal_scores(chains: Array) -> Array:
    """Ranks on the scale of a standard normal, so that heavy tails do no harm."""
    rows = np.ascontiguousarray(chains.reshape(-1, chains.shape[2]).T)
    count, scores = rows.shape[1], np.empty(rows.shape)
    np.put_along_axis(scores, rows.argsort(axis=1), ndtri((np.arange(count) + 0.625) / (count + 0.25)), axis=1)
    return scores.T.reshape(chains.shape)


def r_hat(chains: Array) -> Array:
    """The larger of the split R-hat of the ranks and that of the distances from the median."""
    distances = np.abs(chains - np.median(chains, axis=(0, 1)))
    pairs = [_variances(_halved(_normal_scores(values))) for values in (chains, distances)]
    return np.asarray(np.sqrt(np.max([total / within for within, total in pairs], axis=0)))


def chain_size(chains: Array) -> Array:
    """The effective sample size of the mean, by Geyer's initial monotone sequence."""
    if chains.shape[2] > _COLUMNS_AT_ONCE:
        return np.concatenate([chain_size(part) for part in np.array_split(chains, 2, axis=2)])
    chains = _halved(chains)
    count, length, _ = chains.shape
    spectrum = np.fft.rfft(chains - chains.mean(axis=1, keepdims=True), 2 * length, axis=1)
    covariances = np.fft.irfft(np.square(np.abs(spectrum)).mean(axis=0), axis=0)[: length // 2 * 2] / length
    within, total = _variances(chains)
    with np.errstate(all="ignore"):
        correlations = 1 - (within - covariances) / total
    pairs = np.minimum.accumulate(correlations[::2] + correlations[1::2], axis=0)
    time = 2 * np.maximum(pairs, 0).sum(axis=0) - 1
    return np.asarray(count * length / np.maximum(time, 1 / np.log10(count * length)))
