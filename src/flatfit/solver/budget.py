"""How much of a search or a diagnosis an objective can afford. It counts work, not time, so that results repeat."""

from __future__ import annotations

from flatfit.objective.base import Objective

#: In the units of `Objective.work`: about a second.
BUDGET = 3e9


def work_of_step(objective: Objective) -> float:
    """The derivatives, and the several factorisations of a step far from a maximum."""
    size, structure = objective.size, objective.structure
    return objective.work + (4 * structure.work if hasattr(structure, "work") else size**2 * (600 + size))


def affordable(objective: Objective, steps: float, least: int, most: int) -> int:
    """How many tasks of so many steps fit into the budget."""
    return int(min(max(BUDGET / (steps * work_of_step(objective)), least), most))
