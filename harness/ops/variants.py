"""Variants: the changes to an op's base case, each judged alone."""

from dataclasses import dataclass, replace

from quantcheck.harness.ops.inputs.families import Family
from quantcheck.harness.spec.axes import BASE
from quantcheck.harness.spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from quantcheck.harness.spec.parallelism import Parallelism, Tokens
from quantcheck.harness.spec.recipes import Recipe, ScaleRule


@dataclass(frozen=True)
class Variant:
    name: str
    options: tuple[tuple[str, object], ...] = ()
    dtype: Format = BFLOAT16  # of the activations
    # Where the tiers run it: one per-tensor and one block recipe, unless others say more.
    recipes: tuple[str, ...] = ("fp8_current", "mxfp8")
    shapes: str = "static"
    quick: bool = True  # whether it is in the quick tier's sample
    needs_backward: bool = False
    needs_quantization: bool = False
    needs_static_scale: bool = False
    needs_fixed_weights: bool = False
    excludes: tuple[str, ...] = ()  # fallbacks whose condition cannot hold in it
    families: tuple[Family, ...] = ()  # beside the op's
    nearest_rounding: bool = False
    ragged: bool = False
    one_block: bool = False
    saved_memory: bool = False  # judges what the compiler saves for the backward pass
    autocast: bool = False  # the input and the parameters are float32
    inference: bool = False
    frozen_weight: bool = False
    input_grad: bool = True
    real_sizes: bool = False  # it takes other paths than `base`, so it is judged at those too
    keeps_its_sizes: bool = False  # so it is not judged at a user's
    parallelism: Parallelism | None = None  # it runs on several ranks
    needs_no_history: bool = False
    resumes: bool = False  # `state` saves it, and loads it into fresh instances
    past_int32: bool = False  # runs only where it is named, on a GPU, with the builder of `base`

    @property
    def declared_as(self) -> str:
        """The name by which a subject knows it."""
        return BASE if self.past_int32 else self.name

    @property
    def reaches_real_sizes(self) -> bool:
        return self.declared_as == BASE or self.ragged or self.real_sizes

    @property
    def runs_in_every_recipe(self) -> bool:
        """Eagerly, since each recipe's kernels have edges of their own."""
        return self.ragged

    @property
    def is_for_training(self) -> bool:
        return self.needs_backward or self == WEIGHT_CACHING

    def applies_to(self, recipe: Recipe) -> bool:
        return (
            (recipe.trainable or not self.needs_backward)
            and (recipe.quantizes or not self.needs_quantization)
            and (recipe.input.rule is ScaleRule.STATIC or not self.needs_static_scale)
            and not (recipe.stateful and self.needs_no_history)
            and (recipe.stochastic or not self.nearest_rounding)
            and (self.dtype is BFLOAT16 or recipe.quantizes)
            and (self.dtype is BFLOAT16 or not recipe.input.hadamard)
        )


def by_name(*variants: Variant) -> dict[str, Variant]:
    return {variant.name: variant for variant in variants}


def switch(option: str) -> Variant:
    """The variant that turns on the option of its name."""
    return Variant(option, ((option, True),))


PAST_INT32 = Variant("past_int32", quick=False, past_int32=True)
COMMON = by_name(
    Variant(BASE),
    Variant("float16", dtype=FLOAT16, recipes=("fp8_current", "fp8_rowwise", "fp8_block")),
    Variant("float32", dtype=FLOAT32, recipes=("fp8_current", "fp8_rowwise", "mxfp8")),
    Variant("ragged", ragged=True, recipes=("fp8_current", "fp8_block", "mxfp8")),
    Variant("one_block", one_block=True, shapes="dynamic"),
    PAST_INT32,
)
FOR_MODULES = COMMON | by_name(
    Variant("no_bias", (("bias", False),)),
    Variant("nearest_rounding", recipes=("nvfp4",), nearest_rounding=True),
    switch("return_bias"),
    Variant(
        "frozen_weight",
        recipes=("bf16", "fp8_current", "mxfp8"),  # unquantised, a GEMM may sum the bias's gradient
        frozen_weight=True,
        needs_backward=True,
    ),
    Variant("no_input_grad", input_grad=False, needs_backward=True),
    Variant("fp8_weights", (("fp8_weights", True),), needs_quantization=True),
    Variant("inference", inference=True, real_sizes=True),
    Variant("autocast", autocast=True),
    Variant(
        "activation_checkpoint",
        (("activation_checkpoint", True),),
        recipes=("fp8_current", "mxfp8", "fp8_delayed"),
        needs_backward=True,
    ),
)
WEIGHT_CACHING = Variant(
    "weight_caching", (("weight_caching", True),), recipes=("fp8_current", "mxfp8", "fp8_delayed")
)
OVERRIDES = tuple(
    Variant(
        f"backward_{override}",
        (("backward_override", override),),
        recipes=("nvfp4", "mxfp8"),
        needs_backward=True,
        needs_quantization=True,
        needs_no_history=True,
    )
    for override in ("high_precision", "dequantized")
)
SAVED_MEMORY = Variant(
    "saved_memory", shapes="dynamic", quick=False, needs_backward=True, saved_memory=True
)


def _on_ranks(name: str, parallelism: Parallelism, *, quick: bool = False) -> Variant:
    recipes = ("fp8_delayed", "mxfp8", "fp8_current")
    return Variant(
        name, recipes=recipes, quick=quick, keeps_its_sizes=True, parallelism=parallelism
    )


FSDP = replace(_on_ranks("fsdp", Parallelism(tokens=Tokens.BATCH)), needs_backward=True)
ON_RANKS = (
    _on_ranks("column_parallel", Parallelism("outer")),
    _on_ranks("sequence_parallel", Parallelism("outer", Tokens.SEQUENCE), quick=True),
    FSDP,
    replace(FSDP, name="resumed", resumes=True, quick=True),
)
ROW_PARALLEL = _on_ranks("row_parallel", Parallelism("inner"), quick=True)
EXPERT_PARALLEL = replace(
    _on_ranks("expert_parallel", Parallelism(tokens=Tokens.ROUTED)), options=(("num_gemms", 8),)
)
