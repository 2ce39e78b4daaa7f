"""The recipe that a user says each layer has."""

import fnmatch
import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from quantcheck.harness.audit.casts import (
    FORWARD,
    KINDS,
    OWN_SCALE,
    PLAIN,
    Casts,
    Pair,
    pair_of,
    variants,
)
from quantcheck.harness.audit.layers import stack_of
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.formats import Format
from quantcheck.harness.spec.generations import Generation
from quantcheck.harness.spec.recipes import RECIPES, Cast, Gemm, Recipe, ScaleRule

_PLAIN_NAMES = (PLAIN, "unquantized", "bf16")


@dataclass(frozen=True)
class Wanted:
    name: str
    recipe: Recipe
    is_declared: bool = False  # so its conventions are stated, and no others will do

    def has(self, gemm: str) -> bool:
        return gemm == FORWARD or self.recipe.trainable

    def casts(self, gemm: str, dtype: Format, generation: Generation) -> Casts:
        if self.is_declared:
            a, b = pair_of(generation.localise(self.recipe), gemm)
            return [_as_declared(a, dtype)], [_as_declared(b, dtype)]
        a, b = pair_of(self.recipe, gemm)
        each = functools.partial(variants, dtype=dtype, fnuz=generation.is_amd)
        measured = each(Cast(b.format, ScaleRule.AMAX)) if b.rule is ScaleRule.STATIC else ()
        return [*each(a)], [*measured, *each(b)]


def _as_declared(cast: Cast, dtype: Format) -> Cast:
    if cast.rule is ScaleRule.DELAYED:
        cast = replace(cast, static_scale=OWN_SCALE)
    return cast if cast.rule is ScaleRule.NONE else cast.beside(dtype)


class Recipes:
    """By patterns of layer names. Of those that match, the one with most plain letters counts."""

    def __init__(self, given: object) -> None:
        by_pattern = given if isinstance(given, Mapping) else {} if given is None else {"*": given}
        if wrong := [pattern for pattern in by_pattern if not isinstance(pattern, str)]:
            raise UsageError(f"a pattern of layer names must be a string, not {wrong[0]!r}")
        patterns = sorted(by_pattern, key=lambda each: -len(re.sub(r"[*?]", "", each)))
        self._wanted = {pattern: _wanted(by_pattern[pattern]) for pattern in patterns}

    def of(self, layer: str) -> Wanted | None:
        return next((w for pattern, w in self._wanted.items() if _matches(pattern, layer)), None)

    def check(self, layers: Collection[str]) -> None:
        for pattern in self._wanted:
            if layers and not any(_matches(pattern, layer) for layer in layers):
                raise UsageError(
                    f"the recipe's pattern {pattern!r} matches no layer. It must match a whole "
                    f"name, such as {next(iter(layers))!r}, and * stands for any text"
                )


def _matches(pattern: str, layer: str) -> bool:
    """An expert also goes by the name of its stack."""
    pattern = re.sub(r"\[(\d+)\]$", r"[[]\1]", pattern)
    names = layer, layer.rpartition("[")[0] or layer, stack_of(layer)
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def _wanted(given: object) -> Wanted:
    if isinstance(given, Recipe):
        return Wanted(given.name, given, is_declared=RECIPES.get(given.name) != given)
    if not isinstance(given, str):
        raise UsageError(f"a recipe is a name or the result of declare_recipe, not {given!r}")
    if given in _PLAIN_NAMES:
        return Wanted(PLAIN, RECIPES["bf16"])
    if given in RECIPES:
        return Wanted(given, RECIPES[given])
    if given.count("+") != 1:
        raise unknown("recipe", given, [PLAIN, *RECIPES])
    for kind in given.split("+"):
        if kind not in KINDS:
            raise unknown("kind of cast", kind, KINDS)
    a, b = Pair(*map(KINDS.__getitem__, given.split("+")))
    return Wanted(given, Recipe(name=given, gemm=Gemm.BF16, input=a, weight=b, grad_output=None))
