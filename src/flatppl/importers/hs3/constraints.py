"""The constraint terms of one HS3 likelihood. Each counts once, however many channels name it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flatppl.importers.documents import Json
from flatppl.importers.hs3.distributions import Distributions
from flatppl.importers.hs3.scope import number_in

_GAUSSIANS = ("gaussian_dist", "normal_dist")
_NEGLIGIBLE_SIGMAS = 10


class Measured(NamedTuple):
    """A "normal" or "poisson" measurement of one parameter, with a known sigma or rate per unit."""

    parameter: str
    family: str
    scale: float
    auxdata: float

    @property
    def settings(self) -> dict[str, Any]:
        width = self.scale if self.family == "normal" else self.scale**-0.5
        return {"constraint": self.family, "width": width, "auxdata": self.auxdata}


@dataclass
class ConstraintTerms:
    distributions: Distributions
    #: By the name of the constraint's distribution, or else by its parameter.
    measured: dict[tuple[str, str], Measured] = field(default_factory=dict)
    #: The likelihoods of all others.
    others: dict[str, str] = field(default_factory=dict)

    def imply(self, measured: Measured, modifier: Json) -> None:
        """Adds the constraint that a modifier stands for."""
        if self.measured.setdefault(("implied", measured.parameter), measured) != measured:
            raise modifier.error(f"`{measured.parameter}` has another constraint in another modifier")

    def add(self, name: Json) -> None:
        """Adds a distribution whose observed value is not in the data."""
        scope, w = self.distributions.scope, self.distributions.writer
        distribution = self.distributions.find(name)
        kind = distribution["type"].text
        if kind == "product_dist":
            with scope.opened(name.text, name):
                for factor in distribution["factors"]:
                    self.add(factor)
        elif (value := self._observed_near_an_edge(distribution)) is not None:
            self.others[name.text] = self.observed_at(name, value, truncated=True)
        elif kind in _GAUSSIANS and (sides := self._sides(distribution["x"], distribution["mean"])):
            centre, observed = sides
            sigma = scope.constant(distribution["sigma"])
            mean = scope.value(centre).text
            if centre.value in scope.parameters and sigma is not None:
                distribution["sigma"].require(sigma > 0, "a positive number")
                self.measured["named", name.text] = Measured(centre.text, "normal", sigma, observed)
            else:
                measure = w.call("Normal", mean, scope.value(distribution["sigma"], "posreals").text)
                self.others[name.text] = w.likelihood(measure, repr(observed))
        elif kind == "multivariate_normal_dist":
            for centre_key, observed_key in (("mean", "x"), ("x", "mean")):
                values = [self._observed(item) for item in distribution[observed_key].items()]
                if None not in values:
                    measure = self.distributions.multivariate_normal(distribution, centre_key)
                    self.others[name.text] = w.likelihood(measure, repr(values))
                    return
            self._add_density(name)
        elif "x" in distribution and (value := self._observed(distribution["x"])) is not None:
            self.others[name.text] = self.observed_at(name, value, truncated=False)
        else:
            self._add_density(name)

    def _observed(self, field: Json) -> float | None:
        """The value of a number, or of a variable that is constant or that no distribution depends on."""
        scope = self.distributions.scope
        if isinstance(field.value, list):
            return None
        if number_in(field) is None and field.text in scope.observables:
            return scope.variable(field.text).value
        return scope.constant(field)

    def _observed_near_an_edge(self, distribution: Json) -> float | None:
        """The value of a global observable whose range cuts the distribution off, which changes its normaliser."""
        scope, x = self.distributions.scope, distribution.get("x", None)
        if (
            not isinstance(x.value, str)
            or x.text not in scope.observables
            or distribution["type"].text == "poisson_dist"
        ):
            return None
        variable = scope.variable(x.text)
        if variable.value is None:
            return None
        sigma = scope.constant(distribution["sigma"]) if distribution["type"].text in _GAUSSIANS else None
        room = min(abs(end - variable.value) for end in variable.range)
        return variable.value if room < _NEGLIGIBLE_SIGMAS * (sigma or math.inf) else None

    def _sides(self, x: Json, mean: Json) -> tuple[Json, float] | None:
        """The centre and the observed value of a Gaussian, which files write in either order."""
        is_argument = number_in(x) is None and x.text in self.distributions.scope.arguments
        for centre, observed in [(x, mean), (mean, x)] if is_argument else [(mean, x), (x, mean)]:
            if (value := self._observed(observed)) is not None:
                return centre, value
        return None

    def observed_at(self, name: Json, value: float, truncated: bool) -> str:
        """The likelihood of one number."""
        distributions, w = self.distributions, self.distributions.writer
        distribution = distributions.find(name)
        if distribution["type"].text == "poisson_dist" and not (truncated and value.is_integer()):
            rate = distributions.scope.value(distribution["mean"], "posreals").text
            count = value // 1 if distribution.get("integer", False).value else value
            return w.likelihood(f"{w.member('ContinuedPoisson')}({rate})", repr(count))
        family = None if truncated else distributions.family(distribution)
        return w.likelihood(family.text if family else distributions.density(name).measure, repr(value))

    def _add_density(self, name: Json) -> None:
        """A density of parameters, with no observed value: it becomes the weight of a certain outcome."""
        w = self.distributions.writer
        log_density = self.distributions.log_density(self.distributions.density(name), name)
        if log_density.observables:
            missing = min(log_density.observables)
            raise name.error(f"`{name.text}` depends on `{missing}`, which is neither in the data nor a parameter")
        self.others[name.text] = w.likelihood(w.call("logweighted", log_density.text, w.call("Dirac", "0")), "0")
