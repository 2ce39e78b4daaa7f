"""`python -m docs.catalogue` writes reference/catalogue.md from the harness's declarations.

The page is committed, so that it can be read on GitHub. A test keeps it up to date.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from quantcheck.harness.ops import OPS
from quantcheck.harness.spec.axes import NO_FALLBACK
from quantcheck.harness.spec.fallbacks import FALLBACKS
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.recipes import RECIPES, UNQUANTISED, WHOLE, Cast

PAGE = Path(__file__).parent / "reference" / "catalogue.md"
_WIDTH = 120
_BLOCKS = {(WHOLE, WHOLE): "tensor", (1, WHOLE): "row"}

_OPENING = """\
<!-- Written by `python -m docs.catalogue`. Edit docs/catalogue.py, and not this file. -->

# Catalogue

This page lists the recipes, ops, fallbacks and GPU generations that quantcheck has. It is generated
from their declarations.
"""
_RECIPES = """\
## Recipes

A recipe says how each operand of a layer is quantised. For each operand, the table gives the format
and the *block*, which is the set of values that share one scale. A block's second number runs along
the dimension that the matrix multiplication sums over.
[Add a recipe](../how-to/add-a-recipe.md#scale-rules) explains the scale rules.

A *rotated* operand goes through a Hadamard transform before it is quantised for the weight's
gradient. A *stochastic* one is rounded stochastically. On gfx942, the FP8 recipes use
[the fnuz formats](gpus.md#the-fnuz-formats).
"""
_OPS = """\
## Ops

[Ops](ops.md) gives each op's signature, and [Variants and fallbacks](variants.md) says what each of
those names changes.
"""
_FALLBACKS = """\
## Fallbacks

When a module leaves the compiled graph, its error and its warning must contain the fallback's
regular expression, in upper or lower case.
"""
_GPUS = """\
## GPUs

The recipes in this table are those for which torch has a hardware matrix multiplication on that
generation. The cards are those whose peak rates quantcheck knows. [GPUs](gpus.md) has the
accumulators, and the rules for any other GPU.
"""


def page() -> str:
    return "\n".join(
        [
            *(_OPENING, _RECIPES, _recipes(), _OPS, *_ops()),
            *(_FALLBACKS, _fallbacks(), _GPUS, _gpus()),
        ]
    )


def _recipes() -> str:
    rows = [
        [
            _code([name]),
            *map(_operand, (recipe.input, recipe.weight, recipe.grad_output)),
            _code([recipe.weight.rule.value] * recipe.quantizes),
        ]
        for name, recipe in RECIPES.items()
    ]
    return _table(["Recipe", "Input", "Weight", "Output's gradient", "Scale rule"], rows)


def _operand(cast: Cast | None) -> str:
    if cast is None:
        return "Forward only"
    if cast == UNQUANTISED:
        return "Not quantised"
    block = _BLOCKS.get(cast.block, "×".join(map(str, cast.block)))
    extras = ["rotated"] * cast.hadamard + ["stochastic"] * cast.stochastic
    return ", ".join([cast.format.name.upper(), block, *extras])


def _ops() -> Iterator[str]:
    for name, op in OPS.items():
        lists: dict[str, Iterable[str]] = {
            "Recipes": op.recipes_among(RECIPES),
            "Modes": op.modes,
            "Variants": op.variants,
            "Fallbacks": op.fallbacks,
        }
        items = [
            textwrap.fill(f"- **{title}:** {_code(names)}", _WIDTH, subsequent_indent="  ")
            for title, names in lists.items()
            if names
        ]
        yield "\n".join([f"### {name}", "", *items, ""])


def _fallbacks() -> str:
    # A list, since GitHub and MkDocs disagree on how a table's cell holds a `|`.
    named = (each for each in FALLBACKS.values() if each.name != NO_FALLBACK)
    return "".join(f"- **{each.name}:** `{each.reason}`\n" for each in named)


def _gpus() -> str:
    rows = [
        [_code([name]), _code(gpu.aliases), _code(gpu.recipes), cards]
        for name, gpu in GENERATIONS.items()
        if (cards := ", ".join(peak.card for peak in gpu.peaks))
    ]
    return _table(["Generation", "Other names", "Recipes", "Cards"], rows)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
