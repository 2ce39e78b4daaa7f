"""Recipes: how each GEMM operand is quantised."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, StrEnum
from types import MappingProxyType
from typing import Self

from quantcheck.harness.spec.formats import (
    BFLOAT16,
    E2M1,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E8M0,
    FLOAT32,
    INT4,
    INT8,
    Format,
)

WHOLE = 0  # as a block's extent: the entire axis


class ScaleRule(Enum):
    """Its spelling, the format of its scales, whether those are all powers of two, and whether a
    float32 scale for the whole tensor comes on top. The arithmetic is in `oracle/scales.py`.
    """

    stored_as: Format
    power_of_two: bool
    two_level: bool

    def __new__(cls, spelling: str, stored_as: Format, power_of_two: bool, two_level: bool) -> Self:
        rule = object.__new__(cls)
        rule._value_, rule.stored_as = spelling, stored_as
        rule.power_of_two, rule.two_level = power_of_two, two_level
        return rule

    NONE = "none", FLOAT32, True, False
    AMAX = "amax", FLOAT32, False, False  # format maximum / amax
    POWER_OF_TWO = "power_of_two", FLOAT32, True, False  # the same, rounded down
    DELAYED = "delayed", FLOAT32, False, False  # the same, from the largest amax of earlier steps
    STATIC = "static", FLOAT32, False, False
    MX_CEIL = "mx_ceil", E8M0, True, False
    MX_FLOOR = "mx_floor", E8M0, True, False
    MX_EVEN = "mx_even", E8M0, True, False  # the floor rule, on a rounded amax
    NVFP4 = "nvfp4", E4M3, False, True
    NVFP4_TORCHAO = "nvfp4_torchao", E4M3, False, True


MX_RULES = tuple(rule for rule in ScaleRule if rule.stored_as is E8M0)
GIVEN_RULES = (ScaleRule.DELAYED, ScaleRule.STATIC)  # not measured from the values at hand


class Gemm(StrEnum):
    """A hardware GEMM: its name, the format whose rate it has, that of its scales, and how many
    values along the sum share one.
    """

    operands: Format
    scales: Format
    block: int

    def __new__(cls, name: str, operands: Format, scales: Format, block: int) -> Self:
        gemm = str.__new__(cls, name)
        gemm._value_, gemm.operands, gemm.scales, gemm.block = name, operands, scales, block
        return gemm

    BF16 = "bf16", BFLOAT16, FLOAT32, WHOLE
    INT8 = "INT8", INT8, FLOAT32, WHOLE
    TENSOR = "per-tensor FP8", E4M3, FLOAT32, WHOLE
    ROW = "row-wise FP8", E4M3, FLOAT32, WHOLE
    BLOCK_128 = "128-block FP8", E4M3, FLOAT32, 128
    MX = "MXFP8", E4M3, E8M0, 32
    MXFP4 = "MXFP4", E2M1, E8M0, 32
    NVFP4 = "NVFP4", E2M1, E4M3, 16


class AmaxOver(StrEnum):
    """The ranks whose parts of an operand share an amax."""

    RANK = "rank"  # each measures what its own GEMM gets
    LAYER = "layer"  # those that split a layer's features, and not those with batches of their own
    WORLD = "world"


@dataclass(frozen=True)
class Cast:
    """How one operand is quantised. `block` is (across, along) the summed dimension."""

    format: Format
    rule: ScaleRule
    block: tuple[int, int] = (WHOLE, WHOLE)
    stochastic: bool = False
    hadamard: bool = False  # on the column-wise copy only
    static_scale: float | None = None  # a decode factor, which in NVFP4 is the tensor's
    limit: float | None = None  # where values saturate, if that is below the format's maximum
    # A library's own conventions, which docs/how-to/add-a-recipe.md defines.
    range: tuple[int, int] | None = None  # of an integer's codes
    amax_to: float | None = None
    zero_point: bool = False
    amax_bits: int | None = None
    ties_away: bool = False
    amax_floor: float = 0.0
    scale_floor: float = 0.0
    scale_dtype: Format = FLOAT32
    scales_like_input: bool = False  # a cell then has its activations' dtype as `scale_dtype`
    propagates_nan: bool = True
    amax_over: AmaxOver | None = None

    @property
    def amax_ranks(self) -> AmaxOver:
        """A history is saved once for all ranks, so it must be the same on them all."""
        usual = AmaxOver.WORLD if self.rule is ScaleRule.DELAYED else AmaxOver.LAYER
        return self.amax_over or usual

    @property
    def max(self) -> float:
        return self.range[1] if self.range else self.limit or self.format.max

    @property
    def min(self) -> float:
        return self.range[0] if self.range else -self.max

    @property
    def target(self) -> float:
        """What a scale takes amax to or, beside a zero point, the span of the values."""
        return self.amax_to or self.max - self.zero_point * self.min

    @property
    def floor(self) -> float:
        """The amax below which a declared floor sets the scale. NVFP4's blocks have their own."""
        return max(self.amax_floor, 0.0 if self.rule.two_level else self.scale_floor * self.target)

    @property
    def keeps_nan(self) -> bool:
        """In its code, or else in its block's scale. NVFP4's conversion is defined to saturate."""
        return self.format.has_nan or (self.propagates_nan and not self.rule.two_level)

    @property
    def scale_format(self) -> Format:
        return self.scale_dtype if self.rule.stored_as is FLOAT32 else self.rule.stored_as

    def unquantised(self) -> "Cast":
        """It keeps its rotation, which is no part of the quantiser."""
        return Cast(FLOAT32, ScaleRule.NONE, hadamard=self.hadamard)

    def beside(self, dtype: Format) -> "Cast":
        """For activations of that dtype."""
        if self.rule is ScaleRule.NONE:
            return replace(self, format=dtype)
        return replace(self, scale_dtype=dtype) if self.scales_like_input else self


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    gemm: Gemm
    input: Cast
    weight: Cast
    grad_output: Cast | None  # None where the recipe has no backward pass
    alignment: int = 16  # of every dimension
    # A subject may decline to compile this recipe, with a reason that contains these words.
    eager_reason: str | None = None
    # float16 and float32 products may pass through bfloat16.
    bfloat16_products: bool = False
    fnuz_max: float = E4M3_FNUZ.max  # where E4M3 saturates on a GPU that has only fnuz formats

    @property
    def casts(self) -> dict[str, Cast]:
        roles = {"input": self.input, "weight": self.weight, "grad_output": self.grad_output}
        return {role: cast for role, cast in roles.items() if cast is not None}

    @property
    def quantizes(self) -> bool:
        return any(cast.rule is not ScaleRule.NONE for cast in self.casts.values())

    @property
    def trainable(self) -> bool:
        return self.grad_output is not None

    @property
    def stateful(self) -> bool:
        return self.input.rule is ScaleRule.DELAYED

    @property
    def stochastic(self) -> bool:
        return any(cast.stochastic for cast in self.casts.values())

    def with_casts(self, change: Callable[[Cast], Cast]) -> "Recipe":
        return replace(
            self,
            input=change(self.input),
            weight=change(self.weight),
            grad_output=self.grad_output and change(self.grad_output),
        )


UNQUANTISED = Cast(BFLOAT16, ScaleRule.NONE)
_ROW = Cast(E4M3, ScaleRule.POWER_OF_TWO, (1, WHOLE))
_BLOCK = Cast(E4M3, ScaleRule.POWER_OF_TWO, (1, 128))
_MX = Cast(E4M3, ScaleRule.MX_CEIL, (1, 32))
_MX_FLOOR = Cast(E4M3, ScaleRule.MX_FLOOR, (1, 32))
_TORCHAO_FP4 = Cast(E2M1, ScaleRule.NVFP4_TORCHAO, (1, 16))
_AMAX_ROW = Cast(E4M3, ScaleRule.AMAX, (1, WHOLE))
_AMAX_BLOCK = replace(_AMAX_ROW, block=(1, 128))
_INT8_ROW = replace(_AMAX_ROW, format=INT8)
_MXFP4 = Cast(E2M1, ScaleRule.MX_EVEN, (1, 32))


def _serving(name: str, gemm: Gemm, input: Cast, weight: Cast) -> Recipe:
    return Recipe(
        name=name,
        gemm=gemm,
        input=input,
        weight=weight,
        grad_output=None,
        alignment=max(Recipe.alignment, *weight.block),
        bfloat16_products=gemm is Gemm.ROW,
    )


_DECLARED = (
    Recipe(
        name="bf16",
        gemm=Gemm.BF16,
        input=UNQUANTISED,
        weight=UNQUANTISED,
        grad_output=UNQUANTISED,
    ),
    Recipe(
        name="fp8_current",
        gemm=Gemm.TENSOR,
        input=Cast(E4M3, ScaleRule.AMAX),
        weight=Cast(E4M3, ScaleRule.AMAX),
        grad_output=Cast(E5M2, ScaleRule.AMAX),
    ),
    Recipe(
        name="fp8_delayed",
        gemm=Gemm.TENSOR,
        input=Cast(E4M3, ScaleRule.DELAYED),
        weight=Cast(E4M3, ScaleRule.DELAYED),
        grad_output=Cast(E5M2, ScaleRule.DELAYED),
        eager_reason="delayed",
    ),
    Recipe(
        name="fp8_rowwise",
        gemm=Gemm.ROW,
        input=_ROW,
        weight=_ROW,
        grad_output=_ROW,
        bfloat16_products=True,
    ),
    Recipe(
        name="fp8_block",
        gemm=Gemm.BLOCK_128,
        input=_BLOCK,
        weight=replace(_BLOCK, block=(128, 128)),
        grad_output=_BLOCK,
    ),
    # The scales clip the tails of the usual inputs, and are not powers of two.
    Recipe(
        name="fp8_static",
        gemm=Gemm.TENSOR,
        input=Cast(E4M3, ScaleRule.STATIC, static_scale=109 * 2.0**-13),
        weight=Cast(E4M3, ScaleRule.STATIC, static_scale=83 * 2.0**-18),
        grad_output=None,
        fnuz_max=224.0,  # as vLLM
    ),
    Recipe(name="mxfp8", gemm=Gemm.MX, input=_MX, weight=_MX, grad_output=_MX, alignment=32),
    Recipe(
        name="mxfp8_floor",
        gemm=Gemm.MX,
        input=_MX_FLOOR,
        weight=_MX_FLOOR,
        grad_output=_MX_FLOOR,
        alignment=32,
    ),
    Recipe(
        name="nvfp4",
        gemm=Gemm.NVFP4,
        input=Cast(E2M1, ScaleRule.NVFP4, (1, 16), hadamard=True),
        weight=Cast(E2M1, ScaleRule.NVFP4, (16, 16)),
        grad_output=Cast(E2M1, ScaleRule.NVFP4, (1, 16), stochastic=True, hadamard=True),
    ),
    # torchao's inference format: another order of operations, and block scales of 2^-6 or more.
    Recipe(
        name="nvfp4_torchao",
        gemm=Gemm.NVFP4,
        input=_TORCHAO_FP4,
        weight=_TORCHAO_FP4,
        grad_output=None,
    ),
    # What serving libraries ship, named by the bits of the weights and of the activations.
    _serving("w8a8_fp8", Gemm.ROW, _AMAX_ROW, _AMAX_ROW),
    _serving("w8a8_fp8_block", Gemm.BLOCK_128, _AMAX_BLOCK, replace(_AMAX_BLOCK, block=(128, 128))),
    _serving("w8a8_int8", Gemm.INT8, _INT8_ROW, _INT8_ROW),
    _serving("w8a8_mxfp8_square", Gemm.MX, _MX, replace(_MX, block=(32, 32))),
    _serving("w4a4_mxfp4", Gemm.MXFP4, _MXFP4, _MXFP4),
    _serving("w8a16_fp8", Gemm.BF16, UNQUANTISED, _AMAX_ROW),
    _serving("w4a16_int4", Gemm.BF16, UNQUANTISED, replace(_AMAX_BLOCK, format=INT4)),
    _serving("w4a16_mxfp4", Gemm.BF16, UNQUANTISED, _MXFP4),
    _serving("w4a16_nvfp4", Gemm.BF16, UNQUANTISED, Cast(E2M1, ScaleRule.NVFP4, (1, 16))),
)
RECIPES = MappingProxyType({recipe.name: recipe for recipe in _DECLARED})
