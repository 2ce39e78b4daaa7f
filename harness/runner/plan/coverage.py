"""What a subject does not declare, and which of those cells are planned all the same."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from quantcheck.harness.ops.base import Op
from quantcheck.harness.spec.axes import BASE, NO_FALLBACK, Cell
from quantcheck.harness.spec.fallbacks import FALLBACKS
from quantcheck.harness.spec.recipes import Recipe
from quantcheck.harness.spec.subject import (
    Subject,
    find_implementation,
    implementations,
    recipes_of,
)


class Gap(NamedTuple):
    """Why a cell cannot run on any machine."""

    reason: str
    axes: tuple[str, ...] = ()  # whose values the subject lacks. Empty if the op has no such cell


def find_gap(cell: Cell, subject: Subject, op: Op, recipe: Recipe) -> Gap | None:
    found, variant = (
        find_implementation(subject, cell.op, cell.recipe),
        op.variants.get(cell.variant),
    )
    if not op.recipes_among({cell.recipe: recipe}):
        return Gap(f"{cell.op} has no recipe {cell.recipe}")
    if cell.mode not in op.modes:
        return Gap(f"{cell.op} has no mode {cell.mode}")
    if found is None:
        has_op = any(each.op == cell.op for each in implementations(subject))
        axes = ["recipe" if has_op else "op"]
        axes += ["variant"] * (cell.variant != BASE) + ["fallback"] * (cell.fallback != NO_FALLBACK)
        return Gap(f"{cell.subject} does not implement {cell.op} in this recipe", tuple(axes))
    if variant is None or not variant.applies_to(recipe):
        return Gap(f"{cell.op} in {cell.recipe} has no variant {cell.variant}")
    if cell.fallback != NO_FALLBACK and not (
        op.has_fallback(cell.fallback, variant)
        and FALLBACKS[cell.fallback].applies_to(recipe, cell.variant)
    ):
        return Gap(
            f"{cell.op} in {cell.recipe}, variant {cell.variant}, has no fallback {cell.fallback}"
        )
    if variant.declared_as not in found.variants:
        return Gap(f"{cell.subject} does not declare this variant", ("variant",))
    if cell.fallback not in found.fallbacks:
        return Gap(f"{cell.subject} does not declare this fallback", ("fallback",))
    return None


def unasked_for(gaps: Mapping[Cell, Gap | None], named: Collection[str]) -> set[Cell]:
    """The cells whose subject lacks a value that the user did not name, on the axes `named`.

    Each subject keeps a cell for each combination of named values, so that it says why it has none
    to run, and a subject of which nothing is judged never drops out of a run unseen.
    """
    unnamed: dict[tuple[str, ...], dict[Cell, int]] = defaultdict(dict)
    for cell, gap in gaps.items():
        asked = tuple(getattr(cell, axis) for axis in ("subject", *named))
        unnamed[asked][cell] = sum(axis not in named for axis in gap.axes) if gap else 0
    left_out = set()
    for counts in unnamed.values():
        nearest = min(counts, key=counts.__getitem__)
        left_out |= {cell for cell, count in counts.items() if count and cell != nearest}
    return left_out


def lacking(subject: Subject, op: Op) -> dict[str, list[str]] | None:
    """By axis, the op's values that the subject declares nowhere. None if it lacks the op."""
    own = [each for each in implementations(subject) if each.op == op.name]
    if not own:
        return None
    recipes = op.recipes_among(recipes_of(subject))
    trains = any(not each.fixed_weights for each in own)
    variants = dict.fromkeys(
        variant.declared_as
        for variant in op.variants.values()
        if trains or not variant.is_for_training
    )
    return {
        "recipe": [name for name in recipes if not any(name in each.recipes for each in own)],
        "variant": [name for name in variants if not any(name in each.variants for each in own)],
        "fallback": [n for n in op.fallbacks if trains and not any(n in e.fallbacks for e in own)],
    }
