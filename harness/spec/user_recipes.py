"""A user's own recipe, from plain data, and the call that declares a recipe."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from quantcheck.harness.spec.axes import check_name
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.formats import E2M1
from quantcheck.harness.spec.operand_keys import cast_from, keys_of
from quantcheck.harness.spec.recipes import (
    MX_RULES,
    RECIPES,
    UNQUANTISED,
    WHOLE,
    Cast,
    Gemm,
    Recipe,
    ScaleRule,
)

_LEAST_ALIGNMENT = 16

Operand = Mapping[str, object] | Literal["unquantised"]


def declare_recipe(
    name: str,
    *,
    input: Operand,
    weight: Operand,
    grad_output: Operand | None = None,
    hadamard: bool = False,
) -> Recipe:
    """Declare a recipe of your own, to give to `Subject.implements`.

    Each operand is `"unquantised"`, or a mapping with `format`, `scale` and the optional keys that
    [Add a recipe](../how-to/add-a-recipe.md#describe-an-operand) lists.

    Args:
        name: Its name in cells' ids, which no built-in recipe may have.
        input: How the input is quantised.
        weight: How the weight is quantised.
        grad_output: How the output's gradient is quantised. Without it, there is no backward pass.
        hadamard: Whether the weight gradient's operands are rotated by a Hadamard transform.

    Examples:
        ```python
        row = {"format": "e4m3", "scale": "amax", "block": "row"}
        mine = quantcheck.declare_recipe("fp8_mine", input=row, weight=row)
        ```
    """
    check_name("recipe", name)
    if name in RECIPES:
        raise UsageError(f"recipe {name!r} is built in: choose another name")
    given = {"input": input, "weight": weight, "grad_output": grad_output}
    casts = {}
    for role, data in given.items():
        try:
            if data is not None or role != "grad_output":
                casts[role] = cast_from(data, role)
        except UsageError as error:
            raise UsageError(f"recipe {name}, {role}: {error}") from None
    delayed = [cast.rule is ScaleRule.DELAYED for cast in casts.values()]
    if any(delayed) and (not all(delayed) or grad_output is None):
        raise UsageError(f"recipe {name}: delayed scaling must be for all three operands")
    if hadamard:
        if casts.get("grad_output", UNQUANTISED) == UNQUANTISED or casts["input"] == UNQUANTISED:
            raise UsageError(f"recipe {name}: hadamard needs a quantised input and grad_output")
        casts |= {role: replace(casts[role], hadamard=True) for role in ("input", "grad_output")}
    gemms = itertools.starmap(nearest_gemm, itertools.combinations(casts.values(), 2))
    gemm = next((each for each in gemms if each is not Gemm.BF16), Gemm.BF16)
    return Recipe(
        name=name,
        gemm=gemm,
        input=casts["input"],
        weight=casts["weight"],
        grad_output=casts.get("grad_output"),
        alignment=max(_LEAST_ALIGNMENT, *(n for cast in casts.values() for n in cast.block)),
        eager_reason="delayed" if any(delayed) else None,
        bfloat16_products=gemm is Gemm.ROW,
    )


def declaration_of(recipe: Recipe) -> str:
    """As Python. A built-in recipe's name is taken, so it gets another."""

    def written(value: object) -> str:
        if isinstance(value, Mapping):
            return "{" + ", ".join(f'"{k}": {written(v)}' for k, v in value.items()) + "}"
        return json.dumps(value) if isinstance(value, str) else repr(value)

    name = f"{recipe.name}_mine" if recipe.name in RECIPES else recipe.name
    arguments = [f"{role}={written(keys_of(cast))}" for role, cast in recipe.casts.items()]
    arguments += ["hadamard=True"] * recipe.input.hadamard
    lines = (f"    {each},\n" for each in (written(name), *arguments))
    return f"quantcheck.declare_recipe(\n{''.join(lines)})"


def redeclared(recipe: Recipe, operands: Mapping[str, Operand]) -> Recipe:
    """What its declaration gives with these operands in place of its own, under its own name."""
    own = {role: keys_of(cast) for role, cast in recipe.casts.items()}
    declared = declare_recipe("redeclared", hadamard=recipe.input.hadamard, **{**own, **operands})
    return replace(declared, name=recipe.name)


def nearest_gemm(a: Cast, b: Cast) -> Gemm:
    """The nearest hardware GEMM, which sets the GPUs that can run it and their accumulator."""
    if UNQUANTISED in (a, b):
        return Gemm.BF16
    if a.format.is_integer and b.format.is_integer:
        return Gemm.INT8
    if a.rule in MX_RULES and b.rule in MX_RULES:
        return Gemm.MXFP4 if a.format is b.format is E2M1 else Gemm.MX
    if E2M1 in (a.format, b.format):
        return Gemm.NVFP4
    if a.block[1] == b.block[1] == 128:
        return Gemm.BLOCK_128
    return Gemm.ROW if (1, WHOLE) in (a.block, b.block) else Gemm.TENSOR
