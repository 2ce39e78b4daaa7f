"""The correct implementations. None may ever fail."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from quantcheck import Case, Quantized
from quantcheck.suites.mutants.mutant import Control
from quantcheck.suites.mutants.plain import (
    careless,
    experts,
    fused_quantizers,
    fusion,
    hidden,
    kernels,
    linears,
    modules,
    native,
    opaque,
    paged,
    parallel,
    schemes,
    serving,
    stateful,
)
from quantcheck.suites.mutants.plain.linears import Builder
from quantcheck.suites.subjects import reference, reference_passes

_CURRENT, _STATIC, _MLP = "fp8_current", "fp8_static", "layernorm_mlp"


def launching(tag: Callable[[Tensor], int] = lambda x: 0) -> Builder:
    def build(case: Case) -> Any:
        from quantcheck.suites.mutants.plain.decode_triton import quantize

        return lambda x: quantize(x, tag)

    return build


def _as_bytes(case: Case) -> Any:
    return lambda x: Quantized(*linears.per_row(x, "x"))


def _with_any_scale_for_zeros(case: Case) -> Any:
    def call(x: Tensor) -> Quantized:
        codes, decode = linears.per_row(x, "x")
        return Quantized(codes, decode.masked_fill((x == 0).all(dim=1, keepdim=True), 1 / 448))

    return call


# Quantisers
TENSOR_CAST = Control("tensor_cast", schemes.quantizer(), "quantize", _CURRENT)
MX_CAST = Control("mx_cast", schemes.quantizer(), "quantize", "mxfp8")
MX_FLOOR_CAST = Control("mx_floor_cast", schemes.quantizer(), "quantize", "mxfp8_floor")
NVFP4_CAST = Control("nvfp4_cast", schemes.quantizer(), "quantize", "nvfp4")
STOCHASTIC_CAST = Control(
    "stochastic_cast", schemes.quantizer(), "quantize", "nvfp4", variant="grad_output"
)
BOTH_COPIES = Control(
    "both_copies", schemes.both_copies(), "quantize", "mxfp8", variant="both_copies"
)
ROW_BYTES = Control("row_bytes", _as_bytes, "quantize", "fp8_rowwise")
ZERO_SCALES = Control("any_scale_for_zeros", _with_any_scale_for_zeros, "quantize", "fp8_rowwise")
FILLING = Control("filling_op", opaque.filling(), "quantize", _CURRENT, mode="aot_eager")
TRITON_CAST = Control(
    "triton_cast", launching(), "quantize", _CURRENT, shapes="dynamic", requires=("triton",)
)

# Linear layers
FUSED = Control(
    "fused_linear", linears.fused(), "linear", _CURRENT, mode="default", shapes="dynamic"
)
THRICE = Control("rounding_thrice", linears.rounding_thrice(), "linear", _CURRENT)
DOUBLE = Control("double_precision", linears.double_precision(), "linear", _CURRENT)
FAKE = Control("fake_quantised", linears.fake_quantised(), "linear", _CURRENT)
SAVING = Control("saving_codes", linears.saving_codes(), "linear", _CURRENT)
DIVIDING = Control("dividing_linear", schemes.linear(), "linear", _CURRENT)
ROWWISE = Control("rowwise_linear", schemes.linear(), "linear", "fp8_rowwise")
MX = Control("mx_linear", schemes.linear(), "linear", "mxfp8")
BLOCK = Control("block_linear", schemes.linear(), "linear", "fp8_block", shapes="auto")
NVFP4 = Control("nvfp4_linear", schemes.linear(), "linear", "nvfp4", variant="nearest_rounding")
OPAQUE = Control("custom_op_linear", opaque.linear(), "linear", _CURRENT, mode="reduce-overhead")
HOST_SCALAR = Control(
    "host_scalar_linear",
    opaque.linear("host_scalar", opaque.with_a_host_scalar),
    "linear",
    _CURRENT,
    mode="reduce-overhead",
)
DELAYED = Control("delayed_linear", stateful.delayed(), "linear", "fp8_delayed")
WINDOWED = Control("windowed_linear", stateful.windowed(), "linear", "fp8_delayed")
CACHING = Control(
    "caching_linear", stateful.caching(), "linear", _CURRENT, variant="weight_caching"
)
ACCUMULATING = Control(
    "reference_main_grad", reference.module, "linear", _CURRENT, fallback="fuse_wgrad_accumulation"
)

# These run before their mutants, and must not hide them.
DEFERRING = Control(
    "deferred_print", careless.deferring_print, "linear", _CURRENT, mode="aot_eager"
)
RESERVING = Control(
    "reserved_workspace",
    opaque.linear("reserving", careless.with_a_reserved_workspace),
    "linear",
    _CURRENT,
)
SETTING = Control("backward_by_setting", careless.with_a_setting(gain=1.0), "linear", _CURRENT)

# Larger modules
NORMED = Control("norm_linear", modules.norm_linear(), "layernorm_linear", _CURRENT)
MLP = Control("plain_mlp", modules.mlp(), _MLP, _CURRENT)
QUICK_GELU = Control(
    "written_out_mlp", modules.mlp(activation=modules.quick_gelu), _MLP, _CURRENT, variant="qgelu"
)
BY_HAND = Control(
    "own_gradient_mlp",
    modules.mlp(activation=modules.swiglu_by_hand),
    _MLP,
    _CURRENT,
    variant="swiglu",
)
GROUPED = Control("expert_loop", modules.grouped(), "grouped_linear", _CURRENT)

# On several ranks
ROW_PARALLEL = Control(
    "plain_row_parallel", parallel.tensor_parallel(), "linear", _CURRENT, variant="row_parallel"
)
SEQUENCE_PARALLEL = Control(
    "plain_sequence_parallel",
    parallel.tensor_parallel(),
    "linear",
    _CURRENT,
    variant="sequence_parallel",
)
OWN_AMAXES = Control(
    "declared_own_amaxes",
    parallel.tensor_parallel(own_amaxes=("x", "weight", "dy"), reduce=parallel.summed_in_float32),
    "linear",
    parallel.OWN_AMAXES,
    variant="row_parallel",
)
SHARDED_DELAYED = Control(
    "sharded_delayed", parallel.delayed(), "linear", "fp8_delayed", variant="resumed"
)
MASTER_WEIGHTS = Control(
    "master_weights", parallel.master_weights(), "linear", "mxfp8", variant="resumed"
)

# Inference
ROWS = Control("rows_as_bytes", serving.rows(), "quantize", serving.ROWS)
FLOORED = Control("declared_floor", serving.rows(1e-4), "quantize", serving.FLOORED)
NARROW = Control("declared_scale_dtype", serving.rows(narrow=True), "quantize", serving.NARROW)
MX_EVEN_CAST = Control(
    "mx_even_cast", schemes.quantizer(decode=serving.rounded_exponent), "quantize", serving.MX_EVEN
)
VIEWS = Control("viewed_rows", serving.viewing(), "quantize", "fp8_rowwise", variant="views")
INT8 = Control("int8_linear", serving.integer_rows(), "linear", serving.INT8)
INT4_GEMM = Control("int4_gemm", serving.grouped_weights(), "gemm", serving.INT4)
SHIFTED_GEMM = Control("zero_point_gemm", serving.grouped_weights(), "gemm", serving.SHIFTED)
LOADED = Control(
    "loaded_linear",
    serving.loading(),
    "linear",
    _CURRENT,
    mode="aot_eager",
    shapes="dynamic",
    weights="fixed",
)
MERGED = Control(
    "merged_linear",
    serving.loading(serving.requantised),
    "linear",
    _CURRENT,
    variant="merged",
    weights="fixed",
)

NORM_QUANT = Control(
    "plain_norm_quant", fused_quantizers.norm(), "norm_quant", "w8a8_fp8", variant="residual"
)
ACTIVATION_QUANT = Control(
    "plain_activation_quant", fused_quantizers.gated(), "activation_quant", "w8a8_fp8_block"
)
CLAMPED_QUANT = Control(
    "plain_clamped_quant",
    fused_quantizers.gated(experts.clamped_swiglu()),
    "activation_quant",
    "w8a8_fp8",
    variant="clamped_swiglu",
)
NORM_FUSION = Control(
    "reference_norm_fusion",
    fused_quantizers.fusing(),
    "norm_quant",
    _STATIC,
    mode="default",
    variant="second_user",
    requires=("triton",),
)
PAGED = Control("paged_loop", paged.paged(), "paged_attention", _STATIC, variant="mixed")
MOE = Control("mixture_loop", experts.mixture(), "moe", _STATIC, variant="unrouted")
GEGLU_MOE = Control(
    "geglu_mixture", experts.mixture(activation=experts.geglu()), "moe", "bf16", variant="geglu"
)
MOE_IN_TURN = Control(
    "mixture_added_in_turn",
    experts.mixture(combine=experts.added_in_turn),
    "moe",
    "w8a8_fp8",
    variant="many_experts",
)

# Kernels and passes
TENSOR_GEMM = Control("tensor_gemm", kernels.gemm(), "gemm", _CURRENT, variant="long_sum")
BLOCK_GEMM = Control("block_gemm", kernels.gemm(), "gemm", "fp8_block", variant="square_grid")
MX_GEMM = Control("mx_gemm", kernels.gemm(), "gemm", "mxfp8", variant="padded")
NVFP4_GEMM = Control("nvfp4_gemm", kernels.gemm(), "gemm", "nvfp4")
TRITON_GEMM = Control(
    "triton_gemm",
    native.in_triton(),
    "gemm",
    _CURRENT,
    variant="long_sum",
    requires=("triton",),
    target="sm90",
)
NATIVE_MX_GEMM = Control("native_mx_gemm", native.microscaled(), "gemm", "mxfp8", target="sm100")
GROUPED_GEMM = Control(
    "grouped_gemm_loop",
    kernels.grouped_gemm(),
    "grouped_gemm",
    _CURRENT,
    variant="weight_gradient",
    shapes="dynamic",
)
ATTENTION = Control("attention_loop", kernels.attention(), "attention", _STATIC)
FUSION = Control(
    "small_fusion", fusion.fusing(), "attention_quant", _STATIC, mode="default", shapes="dynamic"
)
STEP = Control(
    "reference_step", reference_passes.train_step, "train_step", _CURRENT, requires=("torchao",)
)
HIDDEN_STEP = Control(
    "hidden_gemms", hidden.step(), "train_step", _CURRENT, variant="unprobed", requires=("torchao",)
)
HIDDEN_EXPERTS = Control(
    "hidden_experts", hidden.step(), "train_step", "mxfp8", variant="experts", requires=("torchao",)
)

CONTROLS = tuple(value for value in globals().values() if isinstance(value, Control))
