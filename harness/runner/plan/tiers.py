"""Which cells a tier, narrowed by the axis flags, holds for one subject."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from quantcheck.harness.ops import OPS, ops_of
from quantcheck.harness.ops.base import Op
from quantcheck.harness.ops.variants import Variant
from quantcheck.harness.spec.axes import (
    AOT_EAGER,
    BASE,
    EAGER,
    MODES,
    NO_FALLBACK,
    SHAPES,
    STATIC,
    Cell,
)
from quantcheck.harness.spec.fallbacks import FALLBACKS
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.harness.spec.subject import Subject, find_implementation, recipes_of
from quantcheck.harness.spec.workloads import LINEAR

Named = Mapping[str, Sequence[str]]

# The quick tier deals these out to an op's recipes.
_QUICK_COMPILES = (
    ("reduce-overhead", "static"),
    ("default", "dynamic"),
    ("aot_eager", "auto"),
    ("max-autotune", "static"),
    ("regional", "static"),
    ("full", "static"),
)
_PLAIN = NO_FALLBACK, BASE


def axis_values(subjects: Sequence[Subject]) -> Named:
    ops = [op for subject in subjects for op in ops_of(subject).values()] or list(OPS.values())
    return {
        "op": tuple(dict.fromkeys(op.name for op in ops)),
        "recipe": tuple(RECIPES | {n: r for each in subjects for n, r in recipes_of(each).items()}),
        "mode": tuple(MODES),
        "shapes": tuple(SHAPES),
        "fallback": tuple(FALLBACKS),
        "variant": tuple(dict.fromkeys(name for op in ops for name in op.variants)),
    }


def full_tier(
    subject: Subject, named: Named, *, on_gpu: bool, others: Sequence[Subject] = ()
) -> list[Cell]:
    """A named axis takes exactly its values, whether or not the tier would pair them.

    It may name an op of one of the `others`.
    """
    cells, ops = [], ops_of(*others, subject)
    for op in (ops[name] for name in named.get("op", ops_of(subject))):
        for change in _changes(op, named):
            if change == _PLAIN:
                triples = _base(subject, op, named, on_gpu=on_gpu)
            else:
                triples = _changed(subject, op, change, named)
            cells += [
                Cell(subject.name, op.name, recipe, mode, shapes, *change)
                for recipe, mode, shapes in triples
                if mode in op.modes or ("op" in named and "mode" in named)
            ]
    return cells


def quick_tier(
    subject: Subject, named: Named, *, on_gpu: bool, others: Sequence[Subject] = ()
) -> list[Cell]:
    def key(cell: Cell) -> tuple[str, ...]:
        return tuple(getattr(cell, axis) for axis in named)

    wanted = set(itertools.product(*named.values()))
    sample = [cell for op in ops_of(subject).values() for cell in _quick_base(subject, op)]
    cells = [cell for cell in (*sample, *_quick_changes(subject)) if key(cell) in wanted]
    covered = set(map(key, cells))
    # What is named always runs, in a recipe that the subject has where there is a choice.
    for cell in sorted(
        full_tier(subject, named, on_gpu=on_gpu, others=others),
        key=lambda cell: find_implementation(subject, cell.op, cell.recipe) is None,
    ):
        if key(cell) not in covered:
            covered.add(key(cell))
            cells.append(cell)
    return cells


def smoke_tier(
    subject: Subject, named: Named, *, on_gpu: bool, others: Sequence[Subject] = ()
) -> list[Cell]:
    """Of the quick tier: each op once, a linear layer compiled, and each value that is named."""

    def key(cell: Cell) -> tuple[object, ...]:
        is_compiled = cell.op == LINEAR and MODES[cell.mode].inductor
        return cell.op, is_compiled, *(getattr(cell, axis) for axis in named)

    def rank(cell: Cell) -> tuple[bool, bool, int]:
        recipes = _implemented(subject, ops[cell.op])
        is_apt = MODES[cell.mode].inductor == bool(ops[cell.op].graph_pass or ops[cell.op].model)
        place = recipes.index(cell.recipe) if cell.recipe in recipes else len(recipes)
        return (cell.fallback, cell.variant) != _PLAIN, not is_apt, place

    ops, cells = ops_of(*others, subject), quick_tier(subject, named, on_gpu=on_gpu, others=others)
    chosen = {key(cell): cell for cell in sorted(cells, key=rank)[::-1]}
    return [cell for cell in cells if chosen[key(cell)] == cell]


def _changes(op: Op, named: Named) -> Iterator[tuple[str, str]]:
    """Pairs of a fallback and a variant. Each comes alone, unless both are named."""
    fallbacks = (NO_FALLBACK, *op.fallbacks)
    unasked = [name for name, variant in op.variants.items() if not variant.past_int32]
    for fallback, variant in itertools.product(
        named.get("fallback", fallbacks), named.get("variant", unasked)
    ):
        alone = fallback == NO_FALLBACK or variant == BASE
        exists = fallback in fallbacks and variant in op.variants
        if (alone or {"fallback", "variant"} <= named.keys()) and (exists or "op" in named):
            yield fallback, variant


def _base(
    subject: Subject, op: Op, named: Named, *, on_gpu: bool
) -> Iterator[tuple[str, str, str]]:
    recipes = named.get("recipe", op.recipes_among(recipes_of(subject)))
    shapes = named.get("shapes", tuple(SHAPES))
    tuned = next((r for r in _implemented(subject, op) if r in recipes), recipes[0]), shapes[0]
    for recipe, mode, shape in itertools.product(recipes, named.get("mode", MODES), shapes):
        # Autotuning is slow on a CPU, and tells little there.
        if on_gpu or "mode" in named or not MODES[mode].autotunes or (recipe, shape) == tuned:
            yield recipe, mode, shape


def _changed(
    subject: Subject, op: Op, change: tuple[str, str], named: Named
) -> Iterator[tuple[str, str, str]]:
    fallback, variant = change[0], op.variants.get(change[1], Variant(change[1]))
    asked_for = ("variant" in named and variant.name != BASE) or (
        "fallback" in named and fallback != NO_FALLBACK
    )

    def values(axis: str, usual: Sequence[str]) -> Sequence[str]:
        given = named.get(axis, usual)
        return given if asked_for else [value for value in usual if value in given]

    usual = _usual_recipes(subject, op, fallback, variant)
    modes = [name for name, mode in MODES.items() if mode.thorough]
    shapes = values("shapes", [variant.shapes])
    yield from itertools.product(values("recipe", usual), values("mode", modes), shapes)
    if variant.runs_in_every_recipe and not (asked_for and "recipe" in named):
        others = _declaring(subject, op, fallback, variant, _implemented(subject, op))
        recipes = values("recipe", [each for each in others if each not in usual])
        yield from itertools.product(recipes, values("mode", [EAGER.name]), shapes)


def _quick_base(subject: Subject, op: Op) -> Iterator[Cell]:
    def cell(recipe: str, mode: str, shapes: str) -> Cell:
        return Cell(subject.name, op.name, recipe, mode, shapes, *_PLAIN)

    recipes, every = _implemented(subject, op), op.recipes_among(recipes_of(subject))
    compiles = [pair for pair in _QUICK_COMPILES if pair[0] in op.modes]
    repeated = [pair for pair in compiles if not MODES[pair[0]].autotunes]
    if op.costly:  # each recipe once
        compiled = [cell(recipe, *pair) for recipe, pair in zip(recipes, repeated, strict=False)]
    else:
        pairs = itertools.chain(compiles, itertools.cycle(repeated))
        count = max(len(recipes), len(compiles)) if recipes else 0
        compiled = [cell(recipes[index % len(recipes)], *next(pairs)) for index in range(count)]
    yield from (cell(recipe, EAGER.name, STATIC.name) for recipe in every)
    yield from compiled


def _quick_changes(subject: Subject) -> Iterator[Cell]:
    """Each variant and fallback once, dealt out to the ops in which the subject has it."""
    candidates: dict[tuple[str, str], list[Cell]] = {}
    for op in ops_of(subject).values():
        for fallback, name in _changes(op, {}):
            variant = op.variants[name]
            usual = _usual_recipes(subject, op, fallback, variant)
            recipes = _declaring(subject, op, fallback, variant, usual)
            if recipes and variant.quick and (fallback, name) != _PLAIN:
                mode = EAGER if fallback == NO_FALLBACK else AOT_EAGER
                mode = MODES["default"] if op.needs_a_pass or _must_not_fuse(op, variant) else mode
                candidates.setdefault((fallback, name), []).append(
                    Cell(
                        subject.name,
                        op.name,
                        recipes[-1],
                        mode.name,
                        variant.shapes,
                        fallback,
                        name,
                    )
                )
    return (cells[turn % len(cells)] for turn, cells in enumerate(candidates.values()))


def _must_not_fuse(op: Op, variant: Variant) -> bool:
    return bool(op.graph_pass and not op.graph_pass.matches(op.defaults | dict(variant.options)))


def _implemented(subject: Subject, op: Op) -> list[str]:
    """Those that say most about a compiled mode come first."""
    known = recipes_of(subject).values()
    recipes = [r for r in known if find_implementation(subject, op.name, r.name)]
    recipes.sort(key=lambda recipe: not recipe.quantizes or recipe.eager_reason is not None)
    return [recipe.name for recipe in recipes]


def _usual_recipes(subject: Subject, op: Op, fallback: str, variant: Variant) -> list[str]:
    """The variant's and, if the subject has the cell in none of them, one in which it does."""
    if _declaring(subject, op, fallback, variant, variant.recipes):
        return list(variant.recipes)
    others = _declaring(subject, op, fallback, variant, _implemented(subject, op))
    return [*variant.recipes, *others[:1]]


def _declaring(
    subject: Subject, op: Op, fallback: str, variant: Variant, recipes: Sequence[str]
) -> list[str]:
    known = recipes_of(subject)
    return [
        recipe
        for recipe in recipes
        if (found := find_implementation(subject, op.name, recipe))
        and variant.declared_as in found.variants
        and fallback in found.fallbacks
        and variant.applies_to(known[recipe])
        and (fallback == NO_FALLBACK or op.has_fallback(fallback, variant))
        and FALLBACKS[fallback].applies_to(known[recipe], variant.name)
    ]
