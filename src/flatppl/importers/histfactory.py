"""The HistFactory model as FlatPPL, for both formats.

    expected[bin] = sum over samples of (nominal + shifts) * factors

The number of statements does not grow with the modifiers or the samples: each kind of modifier is one operation on
vectors that span the whole model. A "cell" is one bin of one sample.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flatppl.importers.documents import Json
from flatppl.importers.writer import Writer, literal

DEFAULT_SHIFT, DEFAULT_SCALING = "interp_poly6_lin", "interp_poly6_exp"
#: With both anchors in this range `interp_poly6_exp` is positive at every alpha. Outside it, it need not be.
POSITIVE_ANCHORS = (1e-6, 4.0)
_MOST_FACTORS_WRITTEN_OUT = 4
#: A matrix is written out unless its fullest row is emptier than this.
_LEAST_DENSITY = 1 / 8


class Variations(NamedTuple):
    """Modifiers of one sample: for each parameter, a row of the values at -1 and at +1."""

    parameters: Sequence[str]
    low: np.ndarray
    high: np.ndarray


@dataclass
class Sample:
    nominal: np.ndarray
    #: `histosys` and `normsys` modifiers, by the function that interpolates them.
    shifts: dict[str, Variations] = field(default_factory=dict)
    scalings: dict[str, Variations] = field(default_factory=dict)
    #: Parameters that multiply all bins.
    factors: list[str] = field(default_factory=list)
    #: For each per-bin modifier, the parameter of each bin and the element of it.
    bin_factors: list[Sequence[tuple[str, int]]] = field(default_factory=list)


class Constraints(NamedTuple):
    """Auxiliary measurements of one family, of the parameters at `positions`. `observed` is an expression."""

    positions: Sequence[int]
    #: The standard deviations of normal ones; the rates per unit of Poisson ones.
    scales: Sequence[float]
    observed: str


def _padded(rows: Sequence[Sequence[float] | np.ndarray], fill: float = 0) -> np.ndarray:
    lengths = np.array([len(row) for row in rows])
    table = np.full((len(rows), lengths.max()), fill)
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.concatenate(rows)
    return table


def _grouped(groups: np.ndarray, values: np.ndarray, count: int, fill: float = 0) -> np.ndarray:
    """A padded table with the `values` of each of `count` groups in its row."""
    ends = np.cumsum(np.bincount(groups, minlength=count))
    return _padded(np.split(values[np.argsort(groups, kind="stable")], ends[:-1]), fill)


@dataclass
class Model:
    """Writes formulas of the vector `parameters`, in which each name starts at `positions[name]`, counted from 1."""

    writer: Writer
    parameters: str
    positions: Mapping[str, int]
    #: Whether a template is cut off at 0 after its shifts, as in ROOT.
    clips: bool = False

    def expected(self, channels: Sequence[Sequence[Sample]]) -> str:
        """Binds the expected counts of all bins, channel after channel."""
        w = self.writer
        samples = [sample for channel in channels for sample in channel]
        sizes = [channel[0].nominal.size for channel in channels]
        starts = np.cumsum([0, *sizes])
        bins = np.concatenate(
            [np.tile(np.arange(*starts[at : at + 2]), len(channel)) for at, channel in enumerate(channels)]
        )
        owners = np.repeat(np.arange(len(samples)), [sample.nominal.size for sample in samples])
        templates, cells = self._templates(samples)
        factors = [templates]
        if scales := self._sample_factors(samples):
            factors.append(f"{scales}[{w.table('sample_of_cell', owners[cells] + 1)}]")
        if any(sample.bin_factors for sample in samples):
            w.section("Factors of single bins: staterror, shapesys and shapefactor.")
            rows = [
                [self.positions[factor[at][0]] + factor[at][1] for factor in sample.bin_factors]
                for sample in samples
                for at in range(sample.nominal.size)
            ]
            factors += self._products("bin_factor", self.parameters, _padded(rows)[cells])
        w.section("The yield of each cell, and their sum in each bin.")
        yields = w.bind("yields", " .* ".join(factors))
        members = _grouped(bins[cells], np.arange(1, cells.size + 1), starts[-1])
        return w.bind("expected", self._sums("cells_of_bin", yields, members))

    def _places(self, names: Sequence[str]) -> np.ndarray:
        return np.array([self.positions[name] for name in names], int)

    def _pick(self, name: str, vector: str, positions: np.ndarray, neutral: float) -> str:
        """Elements of a vector, where position 0 stands for `neutral`."""
        if not positions.all():
            vector, positions = self.writer.call("cat", literal([neutral]), vector), positions + 1
        return f"{vector}[{self.writer.table(name, positions.ravel())}]"

    def _by_rows(self, reduction: str, vector: str, width: int) -> str:
        return vector if width == 1 else self.writer.each(reduction, self.writer.call("partition", vector, str(width)))

    def _sums(self, name: str, vector: str, positions: np.ndarray) -> str:
        return self._by_rows("sum", self._pick(name, vector, positions, 0.0), positions.shape[1])

    def _products(self, name: str, vector: str, positions: np.ndarray) -> list[str]:
        """Vectors whose product is that of the elements in each row of `positions`. It is exact at a zero factor."""
        if positions.shape[1] > _MOST_FACTORS_WRITTEN_OUT:
            return [self._by_rows("prod", self._pick(f"{name}_index", vector, positions, 1.0), positions.shape[1])]
        return [self._pick(f"{name}_index", vector, column, 1.0) for column in positions.T]

    def _templates(self, samples: Sequence[Sample]) -> tuple[str, np.ndarray]:
        """The shifted templates, and which cell each element is. Cells that are always 0 are left out."""
        w = self.writer
        nominal = np.concatenate([sample.nominal for sample in samples])
        starts = np.cumsum([0, *(sample.nominal.size for sample in samples)])
        entries: dict[str, list[tuple[np.ndarray, ...]]] = {}
        for start, sample in zip(starts, samples, strict=False):
            for function, (names, low, high) in sample.shifts.items():
                down, up = sample.nominal - low, high - sample.nominal
                row, at = np.nonzero((down != 0) | (up != 0))
                if row.size:
                    entry = start + at, self._places(names)[row], (up + down)[row, at] / 2, (up - down)[row, at] / 2
                    entries.setdefault(function, []).append(entry)
            if self.clips and sample.shifts:
                cells = slice(start, start + sample.nominal.size)
                still = ~np.any(
                    [(v.low != sample.nominal) | (v.high != sample.nominal) for v in sample.shifts.values()], 0
                )
                nominal[cells] = np.where(still.all(0), np.maximum(nominal[cells], 0), nominal[cells])
        tables = {function: [*map(np.concatenate, zip(*rows, strict=True))] for function, rows in entries.items()}
        moves = np.zeros(nominal.size, bool)
        for table in tables.values():
            moves[table[0]] = True
        moving, resting = np.flatnonzero(moves), np.flatnonzero(~moves & ((nominal != 0) | ~nominal.any()))
        w.section("A cell is one bin of one sample. Its template is its nominal yield plus the histosys shifts.")
        parts = []
        if moving.size:
            terms = [w.table("nominal", nominal[moving])]
            for function, (cell, place, slope, bend) in tables.items():
                terms.append(self._shifts(function, np.searchsorted(moving, cell), moving.size, place, slope, bend))
            parts.append(w.each("max", "0.0", " + ".join(terms)) if self.clips else " + ".join(terms))
        if resting.size:
            parts.append(w.table("unshifted", nominal[resting]))
        return w.bind("templates", w.joined([], parts)), np.concatenate([moving, resting])

    def _shifts(
        self, function: str, rows: np.ndarray, count: int, places: np.ndarray, slope: np.ndarray, bend: np.ndarray
    ) -> str:
        """Each additive interpolation is `slope * alpha + bend * even(alpha)`, with an even function of its own."""
        w = self.writer
        used, columns = np.unique(places, return_inverse=True)
        alpha = w.bind("histosys_alpha", f"{self.parameters}[{w.table('histosys_index', used)}]")
        even = w.bind("histosys_even", f"{w.member(function)}.(1.0, 0.0, 1.0, {alpha})")
        if np.bincount(rows).max() >= _LEAST_DENSITY * used.size:
            matrices = np.zeros((2, count, used.size))
            for matrix, values in zip(matrices, (slope, bend), strict=True):
                np.add.at(matrix, (rows, columns), values)
            slopes, bends = w.table("histosys_slope", matrices[0]), w.table("histosys_bend", matrices[1])
            return w.bind("shifts", f"{slopes} * {alpha} + {bends} * {even}")
        picks = _grouped(rows, columns + 1, count, 1)
        index = w.table("histosys_of_cell", picks.ravel())
        slopes = w.table("histosys_slope", _grouped(rows, slope, count, 0.0).ravel())
        bends = w.table("histosys_bend", _grouped(rows, bend, count, 0.0).ravel())
        terms = f"{slopes} .* {alpha}[{index}] + {bends} .* {even}[{index}]"
        return w.bind("shifts", self._by_rows("sum", terms, picks.shape[1]))

    def _sample_factors(self, samples: Sequence[Sample]) -> str | None:
        """For each sample, the product of what multiplies all its bins."""
        w = self.writer
        entries: dict[str, list[np.ndarray]] = {}
        for index, sample in enumerate(samples):
            for function, (names, low, high) in sample.scalings.items():
                entries.setdefault(function, []).append(
                    np.stack([np.full(len(names), index), self._places(names), low, high])
                )
        if not entries and not any(sample.factors for sample in samples):
            return None
        w.section("Factors of whole samples: normfactor, lumi and normsys.")
        factors = self._products("normfactor", self.parameters, _padded([self._places(s.factors) for s in samples]))
        for function, rows in entries.items():
            table = np.concatenate(rows, 1)
            table = table[:, (table[2:] != 1).any(0)]
            positive = ((table[2:] >= POSITIVE_ANCHORS[0]) & (table[2:] <= POSITIVE_ANCHORS[1])).all(0)
            positive &= function == DEFAULT_SCALING
            if positive.any():  # a sum of logs has far cheaper derivatives than a long product
                values, members = self._scalings("normsys", function, table[:, positive], len(samples))
                factors.append(w.each("exp", self._sums("normsys_of_sample", w.each("log", values), members)))
            if not positive.all():
                values, members = self._scalings("signed_normsys", function, table[:, ~positive], len(samples))
                factors += self._products("signed_normsys_of_sample", values, members)
        return w.bind("sample_factors", " .*\n    ".join(factors)) if factors else None

    def _scalings(self, name: str, function: str, table: np.ndarray, count: int) -> tuple[str, np.ndarray]:
        """The distinct factors among columns of (sample, position, low, high), and those of each sample."""
        w = self.writer
        order = np.lexsort(table[:0:-1])
        owners, keys = table[0, order].astype(int), table[1:, order]
        is_new = np.concatenate([[True], (np.diff(keys) != 0).any(0)])
        places, low, high = keys[:, is_new]
        alpha = f"{self.parameters}[{w.table(f'{name}_index', places.astype(int))}]"
        anchors = f"{w.table(f'{name}_lo', low)}, 1.0, {w.table(f'{name}_hi', high)}"
        return w.bind(name, f"{w.member(function)}.({anchors}, {alpha})"), _grouped(owners, np.cumsum(is_new), count)

    def counts(self, expected: str, observed: str) -> str:
        """The likelihood of counts, which need not be whole."""
        return self.writer.likelihood(f"{self.writer.member('ContinuedPoisson')}.({expected})", observed)

    def constraints(self, family: str, constraints: Constraints) -> str:
        """Binds the likelihood of all "normal" or all "poisson" constraints."""
        w = self.writer
        w.section(f"The auxiliary measurements that are {family.title()}.")
        values = f"{self.parameters}[{w.table(f'{family}_index', constraints.positions)}]"
        scales = w.table("normal_sigma" if family == "normal" else "poisson_tau", constraints.scales)
        observed = w.bind(f"{family}_auxdata", constraints.observed)
        if family == "normal":
            return w.bind("normal_constraints", w.likelihood(w.each("Normal", values, scales), observed))
        return w.bind("poisson_constraints", self.counts(f"{values} .* {scales}", observed))


def relative_error(nominals: Sequence[np.ndarray], errors: Sequence[np.ndarray]) -> np.ndarray:
    """Of the sum of samples in each bin; 0 where that sum is not positive."""
    total = np.sum(nominals, 0)
    return np.hypot.reduce(np.abs(errors), 0) / np.where(total > 0, total, np.inf)


def require_usable(relative_errors: np.ndarray, modifier: Json) -> None:
    """Refuses an error whose inverse square, the count of a Poisson constraint, is no float64."""
    if not ((relative_errors > 1e-150) & (relative_errors < 1e150)).all():
        raise modifier.error("a relative uncertainty must be 0, or between 1e-150 and 1e150")
