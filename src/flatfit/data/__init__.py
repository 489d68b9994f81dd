"""Models and data as users have them, to a module with its externals bound."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

import flatppl
from flatppl.api.module import externals_of


class Bound(NamedTuple):
    module: flatppl.Module
    #: For each column of text labels, the labels that 1, 2, ... stand for.
    codings: dict[str, tuple[str, ...]]


def read_model(model: flatppl.Module | str | os.PathLike[str]) -> flatppl.Module:
    return model if isinstance(model, flatppl.Module) else flatppl.load(model)


def bind(module: flatppl.Module, data: Any) -> Bound:
    if data is None:
        return Bound(module, {})
    if isinstance(data, str | os.PathLike):
        table = np.genfromtxt(data, delimiter=",", names=True, dtype=None)
        data = {name: table[name] for name in table.dtype.names or ()}
    return Bound(module.set(**{name: data[name] for name in externals_of(module) if name in data}), {})
