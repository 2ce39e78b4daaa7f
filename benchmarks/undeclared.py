"""Five built-in subjects as a newcomer would first write them, with no convention declared.

    ./nox -s libraries -- --mode eager --tier quick --subject benchmarks/undeclared.py:vllm

Each recipe keeps its name, formats and blocks, and no failure is expected.
"""

import importlib

import quantcheck
from quantcheck.harness.runner.plan.subjects import BUILT_IN
from quantcheck.harness.spec.operand_keys import keys_of
from quantcheck.harness.spec.recipes import MX_RULES, RECIPES, Cast, Recipe
from quantcheck.harness.spec.subject import implementations, recipes_of
from quantcheck.harness.spec.user_recipes import Operand, redeclared


def _plain_operand(cast: Cast) -> Operand:
    keys = keys_of(cast)
    if not isinstance(keys, dict):
        return keys
    plain = {key: value for key, value in keys.items() if key in ("format", "scale", "block")}
    if cast.rule in MX_RULES:
        nearest = RECIPES["mxfp8" if cast.format.bits == 8 else "w4a4_mxfp4"]
        plain["scale"] = nearest.input.rule.value
    return plain


def _plain(recipe: Recipe) -> Recipe:
    if recipe.name in RECIPES:
        return recipe
    return redeclared(recipe, {role: _plain_operand(cast) for role, cast in recipe.casts.items()})


def _undeclared(name: str) -> quantcheck.Subject:
    declared = importlib.import_module(BUILT_IN[name]).subject
    subject = quantcheck.Subject(f"undeclared_{name}", requires=declared.requires)
    for each in implementations(declared):
        subject.implements(
            each.op,
            recipes=[_plain(recipes_of(declared)[recipe]) for recipe in each.recipes],
            variants=each.variants[1:],
            emulates=each.emulates,
            weights="fixed" if each.fixed_weights else "updated",
        )(each.build)
    return subject


vllm, sglang, compressed_tensors, modelopt, quanto = map(
    _undeclared, ("vllm", "sglang", "compressed_tensors", "modelopt", "quanto")
)
