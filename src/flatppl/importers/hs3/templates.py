"""Reads a `histfactory_dist`. As in ROOT, each bin of a per-bin modifier has a scalar parameter of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from flatppl.importers.documents import Json
from flatppl.importers.histfactory import (
    DEFAULT_SCALING,
    DEFAULT_SHIFT,
    Sample,
    Variations,
    relative_error,
    require_usable,
)
from flatppl.importers.hs3.constraints import ConstraintTerms, Measured
from flatppl.importers.hs3.scope import UNBOUNDED, Scope, edges_of

#: The standard's names and ROOT's codes. They disagree on how the other interpolations combine.
_INTERPOLATIONS: dict[str, dict[object, str]] = {
    "histosys": {4: DEFAULT_SHIFT, "poly6": DEFAULT_SHIFT, "lin": "interp_pwlin", "parabolic": "interp_poly2_lin"},
    "normsys": {
        **dict.fromkeys((4, 5), DEFAULT_SCALING),
        **dict.fromkeys((1, "log"), "interp_pwexp"),
        **{"lin": "interp_pwlin", "parabolic": "interp_poly2_lin", "poly6": "interp_poly6_lin"},
    },
}
_FAMILIES = {"Gauss": "normal", "Gaussian": "normal", "Poisson": "poisson", "Const": None}
#: What ROOT puts in place of a `normsys` factor that is not positive.
_SMALLEST_FACTOR = float(np.finfo(float).eps)


@dataclass
class Templates:
    """The channels of one likelihood."""

    scope: Scope
    constraints: ConstraintTerms
    #: For each parameter or function that a modifier names, the type of the first such modifier.
    kinds: dict[str, str] = field(default_factory=dict)

    def channel(self, distribution: Json) -> list[Sample]:
        size = math.prod(edges_of(axis).size - 1 for axis in distribution["axes"].items())
        samples: list[Sample] = []
        staterrors: dict[tuple[str, ...], list[tuple[Json, np.ndarray, np.ndarray]]] = {}
        for json in distribution["samples"].items():
            sample = Sample(json["data"]["contents"].numbers(size))
            rows: dict[tuple[str, str], list[tuple[str, object, object]]] = {}
            for modifier in json.get("modifiers", []):
                match kind := modifier["type"].text:
                    case "normfactor" | "custom":
                        sample.factors.append(self._factor(modifier))
                    case "normsys" | "histosys":
                        rows.setdefault((kind, _interpolation(modifier)), []).append(self._variation(modifier, size))
                    case "shapefactor" | "shapesys" | "staterror":
                        names = self._per_bin(modifier, distribution["name"].text, size)
                        sample.bin_factors.append([(name, 0) for name in names])
                        if kind == "staterror":
                            entry = modifier, sample.nominal, _errors(modifier, json).numbers(size)
                            staterrors.setdefault(names, []).append(entry)
                        elif kind == "shapesys":
                            self._constrain_bins(modifier, names, modifier["data"]["vals"].numbers(size), "Poisson")
                    case _:
                        raise modifier["type"].error(f"the modifier type `{kind}` is not supported")
            for (kind, function), entries in rows.items():
                parameters, low, high = zip(*entries, strict=True)
                variations = Variations(parameters, np.array(low), np.array(high))
                (sample.shifts if kind == "histosys" else sample.scalings)[function] = variations
            samples.append(sample)
        default = distribution.get("statError", {}).get("constraint", "Poisson").text  # where older ROOT puts it
        for names, carriers in staterrors.items():
            modifiers, nominals, errors = zip(*carriers, strict=True)
            self._constrain_bins(modifiers[0], names, relative_error(nominals, errors), default)
        return samples

    def _declare(
        self, name: str, modifier: Json, start: float, ends: tuple[float, float], values: str = "reals"
    ) -> str:
        """`start` and `ends` are ROOT's for a parameter that the file does not describe."""
        if self.scope.named(name, modifier, values).observables:
            raise modifier.error(f"`{name}` depends on an observable, which a modifier cannot")
        variable = self.scope.variable(name)
        if variable.value is None:
            variable.value, variable.range = start, ends if variable.range == UNBOUNDED else variable.range
        self.kinds.setdefault(name, modifier["type"].text)
        return name

    def _named_constraint(self, modifier: Json) -> bool:
        """Adds the distribution that a modifier names as its constraint, if it does."""
        name = (
            modifier.first_of("constraint_name", "constraint")
            if {"constraint_name", "constraint"} & {*modifier.value}
            else None
        )
        if name is None or (name.key == "constraint" and name.text not in self.scope.distributions):
            return False
        self.constraints.add(name)
        return True

    def _factor(self, modifier: Json) -> str:
        name = self._declare(modifier.first_of("parameter", "name").text, modifier, 1.0, (-3.0, 5.0))
        if not self._named_constraint(modifier) and _family(modifier, "Const"):
            raise modifier.error("the constraint of a factor must be the name of a distribution")
        return name

    def _variation(self, modifier: Json, size: int) -> tuple[str, object, object]:
        name = modifier.first_of("parameter", "name").text
        if "parameter" not in modifier and name not in self.scope.variables:
            name = f"alpha_{name}"
        self._declare(name, modifier, 0.0, (-5.0, 5.0))
        if not self._named_constraint(modifier) and (family := _family(modifier, "Gauss")):
            if family != "normal":
                raise modifier.error(f"a {modifier['type'].text} can only have a Gaussian constraint")
            observed = self.scope.variable(f"nom_{name}").value or 0.0
            self.constraints.imply(Measured(name, family, 1.0, observed), modifier)
        low, high = modifier["data"]["lo"], modifier["data"]["hi"]
        if modifier["type"].text == "histosys":
            return name, low["contents"].numbers(size), high["contents"].numbers(size)
        if _interpolation(modifier) == DEFAULT_SCALING:
            return name, *(end.number if end.number > 0 else _SMALLEST_FACTOR for end in (low, high))  # type: ignore[return-value]
        return name, low.number, high.number

    def _per_bin(self, modifier: Json, channel: str, size: int) -> tuple[str, ...]:
        if "parameters" in modifier:
            names = tuple(name.text for name in modifier["parameters"].items(size))
        else:
            is_staterror = modifier["type"].text == "staterror"
            stem = (
                f"stat_{channel.removeprefix('model_')}"
                if is_staterror
                else modifier.first_of("parameter", "name").text
            )
            names = tuple(f"gamma_{stem}_bin_{at}" for at in range(size))
        return tuple(self._declare(name, modifier, 1.0, (0.0, 10.0), "posreals") for name in names)

    def _constrain_bins(self, modifier: Json, names: tuple[str, ...], errors: np.ndarray, default: str) -> None:
        """`errors` are relative. A bin without one has no constraint, and is fixed unless the file says otherwise."""
        if "constraints" in modifier:
            for constraint in modifier["constraints"]:
                if constraint.value is not None:
                    self.constraints.add(constraint)
        elif family := _family(modifier, default):
            require_usable(errors[errors > 0], modifier)
            for name, error in zip(names, errors.tolist(), strict=True):
                if error > 0:
                    scale, observed = (error, 1.0) if family == "normal" else (error**-2, error**-2)
                    self.constraints.imply(Measured(name, family, scale, observed), modifier)
                elif self.scope.variable(name).is_constant is None:
                    self.scope.variable(name).is_constant = True


def _family(modifier: Json, default: str) -> str | None:
    word = modifier.get("constraint_type" if "constraint_type" in modifier else "constraint", default)
    if word.text not in _FAMILIES:
        raise word.error(f"the constraint `{word.text}` is not supported")
    return _FAMILIES[word.text]


def _interpolation(modifier: Json) -> str:
    holder = modifier["data"] if "interpolation" in modifier["data"] else modifier
    code, known = holder.get("interpolation", 4), _INTERPOLATIONS[modifier["type"].text]
    if not isinstance(code.value, str | int) or code.value not in known:
        raise code.expected(f"one of the interpolations {', '.join(map(str, known))}")
    return known[code.value]


def _errors(modifier: Json, sample: Json) -> Json:
    data = modifier.get("data", None)
    if data.value is None:
        return sample["data"]["errors"]
    return data if isinstance(data.value, list) else data["uncertainties"]
