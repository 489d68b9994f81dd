"""Integrates hidden draws out of a list of terms."""

from __future__ import annotations

from flatppl.errors import Refusal
from flatppl.measures.base import LOWERING, Term
from flatppl.program import Kind


def integrate_out(terms: list[Term]) -> list[Term]:
    for term in terms:
        for latent in term.latents:
            if not LOWERING.get().keep_latents or latent.variable.kind != Kind.REAL:
                place = term.origin.span if term.origin else None
                raise Refusal(f"the draw `{latent.name}` is hidden, and its marginal has no closed form", place)
    return terms


def log_integral(measure, region):
    raise Refusal(f"the mass of {measure.name} has no closed form")
