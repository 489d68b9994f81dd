"""The distributions of HS3 as measures. Each is normalised over the ranges of its observables, as in ROOT."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flatppl.errors import quoted, suggestion
from flatppl.importers.documents import Json
from flatppl.importers.hs3.scope import UNBOUNDED, Formula, Scope, edges_of, number_in
from flatppl.importers.writer import listed, literal


class Density(NamedTuple):
    #: A probability measure: on numbers for one variate, and else on records of them.
    measure: str
    variates: tuple[str, ...]
    #: Of an extended distribution: `measure` times the expected number of events.
    intensity: str | None = None
    #: What the distribution's own name is bound to, if it is not `measure`.
    whole: str | None = None


class _Family(NamedTuple):
    #: With a dot in front, a member of the module `particle-physics`.
    constructor: str
    variate: str
    fields: tuple[str, ...]


_SIDED = ("m0", "sigma_L", "sigma_R", "alpha_L", "alpha_R", "n_L", "n_R")
_FAMILIES = {
    "gaussian_dist": _Family("Normal", "x", ("mean", "sigma")),
    "normal_dist": _Family("Normal", "x", ("mean", "sigma")),
    "poisson_dist": _Family("Poisson", "x", ("mean",)),
    "lognormal_dist": _Family("LogNormal", "x", ("mu", "sigma")),
    "generalized_normal_dist": _Family("GeneralizedNormal", "x", ("mean", "alpha", "beta")),
    "argus_dist": _Family(".Argus", "mass", ("resonance", "slope", "power")),
    "ARGUS_dist": _Family(".Argus", "mass", ("resonance", "slope", "power")),
    "landau_dist": _Family(".Landau", "x", ("mean", "sigma")),
    "bifurkated_gaussian_dist": _Family(".BifurcatedNormal", "x", ("mean", "sigmaL", "sigmaR")),
    "crystalball_doublesided_dist": _Family(".DoubleSidedCrystalBall", "m", _SIDED),
}
_POSITIVE = re.compile(r"(sigma|n)(_?[LR])?|beta|gamma|power|rate|norm")
#: A Crystal Ball tail that starts this far out is 0 in float64.
_NO_TAIL = ("1000.0", "2.0")
_RULES: dict[str, Callable[[Distributions, Json], Density]] = {}


def _rule(
    *kinds: str,
) -> Callable[[Callable[[Distributions, Json], Density]], Callable[[Distributions, Json], Density]]:
    def register(rule: Callable[[Distributions, Json], Density]) -> Callable[[Distributions, Json], Density]:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


class Distributions:
    """Binds each distribution when it is first asked for."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.writer = scope, scope.writer
        self._written: dict[str, Density] = {}

    def find(self, name: Json) -> Json:
        if name.text not in self.scope.distributions:
            hint = suggestion(name.text, self.scope.distributions)
            raise name.error(f"there is no distribution `{name.text}`{hint}")
        return self.scope.distributions[name.text]

    def density(self, name: Json) -> Density:
        if name.text not in self._written:
            distribution = self.find(name)
            kind = distribution["type"]
            if kind.text not in _RULES:
                how = " as a part of another" if kind.text == "histfactory_dist" else suggestion(kind.text, _RULES)
                raise kind.error(f"the distribution type `{kind.text}` is not supported{how}")
            with self.scope.opened(name.text, name):
                density = _RULES[kind.text](self, distribution)
            binding = self.writer.define(self.scope.binding(name.text), density.whole or density.measure)
            if density.whole is None:
                density = density._replace(measure=binding)
            elif density.whole == density.intensity:
                density = density._replace(measure=self.writer.call("normalize", binding), intensity=binding)
            self._written[name.text] = density._replace(whole=binding)
        return self._written[name.text]

    def _argument(self, field: Json, positive: bool = False) -> Formula:
        return self.scope.value(field, "posreals" if positive or _POSITIVE.fullmatch(str(field.key)) else "reals")

    def _fixed(self, field: Json, positive: bool = False) -> str:
        """An argument that is the same for all events."""
        formula = self._argument(field, positive)
        if formula.observables:
            raise field.error(f"this cannot depend on the observable {quoted(sorted(formula.observables))}")
        return formula.text

    def _variate(self, field: Json) -> str:
        if number_in(field) is not None or field.text in self.scope.functions:
            raise field.error("the variate must be a variable, unless the distribution is a constraint")
        return field.text

    def _finite_range(self, field: Json) -> tuple[float, float]:
        ends = self.scope.variable(self._variate(field)).range
        if not all(map(math.isfinite, ends)):
            raise field.error(f"`{field.text}` needs a finite range in a domain")
        return ends

    def _truncated(self, measure: str, field: Json) -> Density:
        w, ends = self.writer, self.scope.variable(self._variate(field)).range
        if ends != UNBOUNDED:
            measure = w.call("normalize", w.call("truncate", measure, self.scope.interval(*ends)))
        return Density(measure, (field.text,))

    def _weighted(self, weight: Formula, user: Json, kind: str = "weighted") -> str:
        """The measure with this density over the ranges of its observables."""
        w, scope, names = self.writer, self.scope, sorted(weight.observables)
        if not names:
            raise user.error("this depends on no observable")
        ranges = [scope.interval(*scope.variable(name).range) for name in names]
        fields = [f"{scope.binding(name)} = {ends}" for name, ends in zip(names, ranges, strict=True)]
        support = ranges[0] if len(names) == 1 else w.call("cartprod", *fields)
        return w.call(kind, scope.function_of(weight, user), w.call("Lebesgue", f"support = {support}"))

    def _shaped(self, weight: Formula, user: Json, kind: str = "weighted") -> Density:
        measure = self.writer.call("normalize", self._weighted(weight, user, kind))
        return Density(measure, tuple(sorted(weight.observables)))

    def _observable(self, field: Json) -> Formula:
        if self._variate(field) not in self.scope.observables:
            raise field.error(f"`{field.text}` is a parameter elsewhere, so it cannot be the variate of this type")
        return self.scope.value(field)

    def log_density(self, density: Density, user: Json) -> Formula:
        """At the values of its variates."""
        values = {self.scope.binding(name): self.scope.named(name, user) for name in density.variates}
        fields = [f"{key} = {value.text}" for key, value in values.items()]
        point = f"record({', '.join(fields)})" if len(fields) > 1 else next(iter(values.values())).text
        return self.scope.combined(self.writer.call("logdensityof", density.measure, point), values.values())

    def family(self, distribution: Json) -> Formula | None:
        """A distribution of the language with these arguments, before any truncation."""
        if (family := _FAMILIES.get(distribution["type"].text)) is None:
            return None
        positive = {"Poisson": "mean", "GeneralizedNormal": "alpha"}.get(family.constructor)
        args = [self._argument(distribution[field], field == positive) for field in family.fields]
        for field in family.fields[1:] if family.fields[0] in ("mean", "m0") else family.fields:
            self._fixed(distribution[field])  # the standard and ROOT agree only on a location that varies
        name = family.constructor
        callee = self.writer.member(name[1:]) if name[0] == "." else self.writer.builtin(name)
        return self.scope.combined(f"{callee}({', '.join(arg.text for arg in args)})", args)

    @_rule(*_FAMILIES)
    def _of_family(self, distribution: Json) -> Density:
        measure, variate = self.family(distribution), distribution[_FAMILIES[distribution["type"].text].variate]
        assert measure is not None
        if not measure.observables:
            return self._truncated(measure.text, variate)
        if distribution["type"].text == "poisson_dist":
            self._fixed(distribution["mean"])
        x = self._observable(variate)
        shape = self.scope.combined(self.writer.call("logdensityof", measure.text, x.text), [measure, x])
        return self._shaped(shape, distribution, "logweighted")

    @_rule("crystalball_dist")
    def _crystal_ball(self, distribution: Json) -> Density:
        if any(field in distribution for field in _SIDED[1:]):
            args = [self._fixed(distribution.first_of(field, field.partition("_")[0])) for field in _SIDED]
            name = "DoubleSidedCrystalBall"
        else:
            name, args = "CrystalBall", [self._fixed(distribution[field]) for field in ("m0", "sigma", "alpha", "n")]
            alpha = distribution["alpha"]
            if (number_in(alpha) or self.scope.variable(str(alpha.value)).value or 0) < 0:  # the tail is on the right
                m0, sigma, _, n = args
                name, args = "DoubleSidedCrystalBall", [m0, sigma, sigma, _NO_TAIL[0], f"-{args[2]}", _NO_TAIL[1], n]
        return self._truncated(f"{self.writer.member(name)}({', '.join(args)})", distribution["m"])

    def _is_positive(self, field: Json) -> bool:
        """Whether its range shows that a value cannot be negative."""
        if (number := number_in(field)) is not None:
            return number > 0
        function = self.scope.functions.get(field.text)
        negated = re.fullmatch(r"-(\w+)", str(function.value.get("expression"))) if function else None
        variable = self.scope.variable(negated[1] if negated else field.text)
        ends = (variable.value or 0,) if variable.is_constant else variable.range
        return min(-end if negated else end for end in ends) >= 0 and any(ends)

    @_rule("exponential_dist")
    def _exponential(self, distribution: Json) -> Density:
        rate, x = self._fixed(distribution["c"]), distribution["x"]
        low, high = self.scope.variable(self._variate(x)).range
        if (low, high) == UNBOUNDED or (low >= 0 and (high == math.inf or self._is_positive(distribution["c"]))):
            return self._truncated(self.writer.call("Exponential", rate), x)
        value = self._observable(x)  # the slope may have either sign
        shape = f"-{rate} * ({value.text} - {low if low > -math.inf else high!r})"
        return self._shaped(value._replace(text=shape), distribution, "logweighted")

    @_rule("gamma_dist")
    def _gamma(self, distribution: Json) -> Density:
        if number_in(distribution.get("mu", 0)) != 0:
            raise distribution["mu"].error("only a `mu` of 0 is supported")
        shape, scale = self._fixed(distribution["gamma"]), self._fixed(distribution["beta"])
        return self._truncated(self.writer.call("Gamma", shape, f"1.0 / {scale}"), distribution["x"])

    @_rule("uniform_dist")
    def _uniform(self, distribution: Json) -> Density:
        x = distribution["x"]
        fields = x.items() if isinstance(x.value, list) else [x]
        uniforms = [self.writer.call("Uniform", self.scope.interval(*self._finite_range(field))) for field in fields]
        return self._joint([Density(measure, (field.text,)) for measure, field in zip(uniforms, fields, strict=True)])

    def multivariate_normal(self, distribution: Json, centre: str = "mean") -> str:
        w, size = self.writer, len(distribution["x"].items())
        rows = [f"[{', '.join(map(self._fixed, row.items(size)))}]" for row in distribution["covariances"].items(size)]
        mean = listed([self._fixed(item) for item in distribution[centre].items(size)])
        return w.call("MvNormal", f"[{mean}]", w.call("rowstack", f"[{listed(rows)}]"))

    @_rule("multivariate_normal_dist")
    def _multivariate_normal(self, distribution: Json) -> Density:
        names = tuple(self._variate(field) for field in distribution["x"].items())
        if len(set(names)) < max(2, len(names)):
            raise distribution["x"].error("expected two or more different variables")
        labels = listed([literal(self.scope.binding(name)) for name in names])
        density = Density(self.writer.call("relabel", self.multivariate_normal(distribution), f"[{labels}]"), names)
        if all(self.scope.variable(name).range == UNBOUNDED for name in names):
            return density
        return self._shaped(self.log_density(density, distribution), distribution, "logweighted")

    @_rule("polynomial_dist", "chebychev_dist", "bernstein_poly_dist")
    def _polynomial(self, distribution: Json) -> Density:
        w, x = self.writer, self._observable(distribution["x"])
        low, high = self._finite_range(distribution["x"])
        coefficients = [self._fixed(item) for item in distribution["coefficients"].items()]
        unit = f"({x.text} - {low!r}) / {high - low!r}"
        if distribution["type"].text == "chebychev_dist":
            chebyshev = w.member("chebyshev", "polynomials")
            terms = [f"{a} * {chebyshev}({k}, 2.0 * {unit} - 1.0)" for k, a in enumerate(coefficients, 1)]
            shape = " + ".join(["1.0", *terms])
        elif distribution["type"].text == "bernstein_poly_dist":
            shape = w.call("bernstein", f"[{listed(coefficients)}]", unit)
        else:
            shape = w.call("polynomial", f"[{listed(coefficients)}]", x.text)
        return self._shaped(x._replace(text=shape), distribution)

    @_rule("generic_dist")
    def _generic(self, distribution: Json) -> Density:
        return self._shaped(self.scope.expression(distribution["expression"]), distribution)

    @_rule("histogram_dist")
    def _histogram(self, distribution: Json) -> Density:
        w, data = self.writer, distribution["data"]
        axis = data["axes"].items(1)[0]
        edges = edges_of(axis)
        counts = data["contents"].numbers(edges.size - 1)
        data["contents"].require((counts >= 0) & counts.any(), "a count of at least 0, and not all 0")
        # As a mixture it needs no numerical integration across the steps.
        bins = zip((counts / counts.sum()).tolist(), edges.tolist(), edges[1:].tolist(), strict=False)
        parts = [w.call("weighted", repr(p), w.call("Uniform", self._bin(*ends))) for p, *ends in bins if p]
        return self._truncated(w.call("normalize", w.call("superpose", listed(parts))), axis["name"])

    def _bin(self, low: float, high: float) -> str:
        return self.scope.interval(low, math.nextafter(high, low))

    @_rule("density_function_dist", "log_density_function_dist")
    def _of_function(self, distribution: Json) -> Density:
        kind = "logweighted" if distribution["type"].text.startswith("log") else "weighted"
        return self._shaped(self.scope.value(distribution["function"]), distribution, kind)

    @_rule("efficiency_product_pdf_dist")
    def _with_efficiency(self, distribution: Json) -> Density:
        w, density = self.writer, self.density(distribution["pdf"])
        efficiency = self.scope.value(distribution["eff"])
        if not efficiency.observables <= set(density.variates):
            raise distribution["eff"].error("the efficiency depends on an observable that `pdf` does not have")
        weight = self.scope.function_of(efficiency, distribution, density.variates)
        return Density(w.call("normalize", w.call("weighted", weight, density.measure)), density.variates)

    @_rule("mixture_dist")
    def _mixture(self, distribution: Json) -> Density:
        w, summands = self.writer, distribution["summands"].items()
        parts = [self.density(summand) for summand in summands]
        for summand, part in zip(summands, parts, strict=True):
            if set(part.variates) != set(parts[0].variates):
                raise summand.error(f"the summands differ in their observables: {quoted(parts[0].variates)} come first")
        given = distribution.get("coefficients", [])
        weights = [self._fixed(item) for item in given]
        if not weights and all(part.intensity for part in parts):
            extended, terms = True, [str(part.intensity) for part in parts]
        else:
            extended = distribution.get("extended", len(weights) == len(parts)).value
            if len(weights) == len(parts) - 1 and not extended:
                weights.append(" - ".join(["1.0", *weights]))
            if len(weights) != len(parts):
                raise given.error(f"{len(parts)} summands cannot have {len(weights)} coefficients")
            terms = [w.call("weighted", weight, part.measure) for weight, part in zip(weights, parts, strict=True)]
        total = w.call("superpose", listed(terms)) if len(terms) > 1 else terms[0]
        density = Density(w.call("normalize", total), parts[0].variates)
        return density._replace(intensity=total, whole=total) if extended else density

    def _joint(self, parts: Sequence[Density]) -> Density:
        """Of densities that share no variate."""
        if len(parts) == 1:
            return Density(*parts[0][:2])
        w, variates = self.writer, tuple(name for part in parts for name in part.variates)
        if len(variates) == len(parts):
            return Density(
                w.call("joint", *(f"{self.scope.binding(p.variates[0])} = {p.measure}" for p in parts)), variates
            )
        records = [
            w.call("relabel", p.measure, f"[{literal(self.scope.binding(*p.variates))}]")
            if len(p.variates) == 1
            else p.measure
            for p in parts
        ]
        return Density(w.call("joint", *records), variates)

    @_rule("product_dist")
    def _product(self, distribution: Json) -> Density:
        return self.product(distribution["factors"].items(), distribution)

    def product(self, factors: Sequence[Json], user: Json) -> Density:
        w, parts = self.writer, [self.density(factor) for factor in factors]
        if len(parts) == 1:
            return parts[0]._replace(whole=None)
        variates = [name for part in parts for name in part.variates]
        if len(set(variates)) == len(variates):
            density = self._joint(parts)
        elif any(self.find(factor)["type"].text == "poisson_dist" for factor in factors):
            raise user.error("a `poisson_dist` cannot share its variate with another factor")
        else:
            logs = [self.log_density(part, user) for part in parts]
            density = self._shaped(self.scope.combined(" + ".join(log.text for log in logs), logs), user, "logweighted")
        rates = [w.call("totalmass", part.intensity) for part in parts if part.intensity]
        if len(rates) > 1:
            raise user.error("only one factor of a product can be extended")
        return density._replace(intensity=w.call("weighted", *rates, density.measure)) if rates else density

    def _process(self, density: Density, distribution: Json) -> Density:
        w = self.writer
        assert density.intensity is not None
        if distribution["type"].text.startswith("bincounts"):
            edges = literal(edges_of(distribution["axes"].items(1)[0]))
            return density._replace(whole=w.call("BinnedPoissonProcess", edges, density.intensity))
        return density._replace(whole=w.call("PoissonProcess", density.intensity))

    @_rule("rate_extended_dist", "bincounts_extended_dist", "extend_pdf")
    def _extended(self, distribution: Json) -> Density:
        if "range" in distribution:
            raise distribution["range"].error("a rate that refers to a part of the range is not supported")
        density = self.density(distribution.first_of("dist", "distribution", "pdf"))
        rate = self._fixed(distribution.first_of("rate", "norm"))
        return self._process(
            density._replace(intensity=self.writer.call("weighted", rate, density.measure)), distribution
        )

    @_rule("rate_density_dist", "bincounts_density_dist")
    def _of_intensity(self, distribution: Json) -> Density:
        weight = self.scope.value(distribution.first_of("density", "function"))
        density = self._shaped(weight, distribution)._replace(intensity=self._weighted(weight, distribution))
        return self._process(density, distribution)
