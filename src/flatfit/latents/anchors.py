"""Points at which the draws have been integrated out, from which the modes at other points are predicted."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from flatfit.objective.base import Array

#: How many numbers are kept for one data set, and for all.
_PER_DATA_SET, _IN_ALL = 2e6, 2e7


@dataclass
class Anchor:
    x: Array
    gradient: Array
    curvature: Array
    mode: Array
    #: For each parameter, how the mode moves with it.
    response: Array
    #: If `curvature` is only an estimate, how far it is from the part that is known. Otherwise None.
    excess: Array | None = None

    def predicted(self, x: Array) -> Array:
        return np.asarray(self.mode + (x - self.x) @ self.response)

    def distance(self, x: Array) -> float:
        """In conditional standard errors."""
        return float(np.sqrt(np.square(x - self.x) @ np.abs(self.curvature.diagonal())))


class Anchors:
    def __init__(self, numbers_each: int) -> None:
        self._each, self._kept = numbers_each, dict[int, deque[Anchor]]()

    def nearest(self, x: Array, data_set: int) -> Anchor | None:
        if not (kept := self._kept.get(data_set)):
            return None
        offsets = np.array([anchor.x for anchor in kept]) - x
        # The curvatures of far points may be next to nothing, so the latest one measures all the distances.
        return kept[int((np.square(offsets) @ np.abs(kept[0].curvature.diagonal())).argmin())]

    def add(self, anchor: Anchor, data_set: int) -> None:
        if not np.isfinite(anchor.curvature.sum() + anchor.response.sum()):
            return
        if data_set not in self._kept:
            if self._kept and 2 * len(self._kept) * self._each > _IN_ALL:
                del self._kept[next(iter(self._kept))]
            most = 2 if data_set else int(np.clip(_PER_DATA_SET / self._each, 2, 48))
            self._kept[data_set] = deque(maxlen=most)
        self._kept[data_set].appendleft(anchor)
