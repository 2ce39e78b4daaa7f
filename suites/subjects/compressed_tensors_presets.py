"""compressed-tensors' preset schemes, unmodified: its quantiser and its fake-quantised layer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import Case, declare_recipe
from quantcheck.suites.subjects.torchao import plain_linear

subject = quantcheck.Subject(
    "compressed_tensors",
    requires=["compressed_tensors"],
    expectations=Path(__file__).with_suffix(".toml"),
)

_FP8 = {"format": "e4m3", "scale": "amax", "block": "row", "scale_dtype": "input"}
_GROUP = _FP8 | {"block": (1, 128)}
# A scale takes amax to half of the codes' span.
_INT8 = _FP8 | {"format": "int8", "range": (-128, 127), "amax_to": 127.5}
_INT4 = _GROUP | {"format": "int4", "range": (-8, 7), "amax_to": 7.5}
# MXFP8's amax is rounded as MXFP4's is, and a NaN's bits are taken for a number's.
_MXFP4 = {"format": "e2m1", "scale": "mx_even", "block": (1, 32), "nan": "unspecified"}
_MXFP8 = _MXFP4 | {"format": "e4m3", "amax_bits": 1}
_NVFP4 = {"format": "e2m1", "scale": "nvfp4", "block": (1, 16), "scale_dtype": "input"}

# Each is named after its preset.
FP8 = declare_recipe("ct_fp8_dynamic", input=_FP8, weight=_FP8)
FP8_BLOCK = declare_recipe("ct_fp8_block", input=_GROUP, weight=_FP8 | {"block": (128, 128)})
INT8 = declare_recipe("ct_w8a8", input=_INT8, weight=_INT8)
INT4 = declare_recipe("ct_w4a16", input="unquantised", weight=_INT4)
MXFP8 = declare_recipe("ct_mxfp8", input=_MXFP8, weight=_MXFP8)
MXFP4 = declare_recipe("ct_mxfp4", input=_MXFP4, weight=_MXFP4)
NVFP4 = declare_recipe("ct_nvfp4", input=_NVFP4, weight=_NVFP4)
NVFP4_WEIGHTS = declare_recipe("ct_nvfp4a16", input="unquantised", weight=_NVFP4)


def _scheme(case: Case) -> Any:
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(case.recipe.name.removeprefix("ct_").upper(), ["Linear"])


def calibrator(args: Any) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor | None]]:
    """Gives scales, zero points and the tensor's scale. Its observers are in another package."""
    from compressed_tensors.quantization import utils

    def calibrate(x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        whole = utils.generate_gparam(x.min(), x.max()) if args.strategy == "tensor_group" else None
        if args.strategy == "tensor":
            scale, zero_point = utils.calculate_qparams(x.min()[None], x.max()[None], args)
            return scale, zero_point, None
        if args.strategy == "block":
            x = utils.maybe_pad_tensor_for_block_quant(x, args.block_structure)
        rows, columns = args.block_structure or (1, args.group_size or x.shape[1])
        blocks = x.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales, zero_points = utils.calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole
        )
        return scales, zero_points, whole

    return calibrate


@subject.implements("quantize", recipes=[NVFP4, FP8, INT8, MXFP8, MXFP4], variants=["float16"])
@subject.implements("quantize", recipes=[FP8_BLOCK, INT4], variants=["weight"])
def quantizer(case: Case) -> Callable[[Tensor], Any]:
    """What writes a checkpoint's weights. On a GPU, `quantize` is a Triton kernel."""
    from compressed_tensors.quantization import dequantize, quantize

    scheme = _scheme(case)
    if scheme.input_activations is None and case.options["role"] == "input":
        raise quantcheck.Unsupported("this scheme quantises only weights")
    args = scheme.weights
    if args.strategy == "block" and case.options["role"] == "input":
        args = scheme.input_activations
    calibrate = calibrator(args)

    def call(x: Tensor) -> Any:
        scales, zero_points, whole = calibrate(x)
        codes = quantize(x, scales, zero_points, args, global_scale=whole)
        return dequantize(codes, scales, zero_points, args, torch.float32, whole).float()

    return call


@subject.implements(
    "linear", recipes=[FP8, INT8, INT4, MXFP4, NVFP4_WEIGHTS], weights="fixed", emulates=True
)
def linear(case: Case) -> Any:
    from compressed_tensors import quantization

    layer: Any = plain_linear(case)
    scheme = _scheme(case)
    quantization.initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    scales, _, whole = calibrator(scheme.weights)(layer.weight.detach())
    layer.weight_scale.data = scales
    if whole is not None:
        layer.weight_global_scale.data = whole
    layer.quantization_status = quantization.QuantizationStatus.FROZEN
    return layer
