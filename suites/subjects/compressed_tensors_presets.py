"""compressed-tensors' preset schemes, unmodified: its quantiser and its fake-quantised layer."""

from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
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

_NVFP4 = {"format": "e2m1", "scale": "nvfp4", "block": (1, 16)}
FP8, FP8_BLOCK, INT8, INT4, MXFP8, MXFP4, NVFP4_WEIGHTS = "w8a8_fp8 w8a8_fp8_block w8a8_int8 w4a16_int4 mxfp8 w4a4_mxfp4 w4a16_nvfp4".split()
NVFP4 = declare_recipe("w4a4_nvfp4", input=_NVFP4, weight=_NVFP4)

_PRESETS = MappingProxyType(
    {
        "w8a8_fp8": "FP8_DYNAMIC",
        "w8a8_fp8_block": "FP8_BLOCK",
        "w8a8_int8": "W8A8",
        "w4a16_int4": "W4A16",
        "mxfp8": "MXFP8",
        "w4a4_mxfp4": "MXFP4",
        "w4a4_nvfp4": "NVFP4",
        "w4a16_nvfp4": "NVFP4A16",
    }
)


def _scheme(case: Case) -> Any:
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(_PRESETS[case.recipe.name.removesuffix("_ct")], ["Linear"])


def _calibrator(args: Any) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor | None]]:
    """Gives scales, zero points and the tensor's scale. Its observers are in another package."""
    from compressed_tensors.quantization import utils

    def calibrate(x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        whole = utils.generate_gparam(x.min(), x.max()) if args.strategy == "tensor_group" else None
        if args.strategy == "block":
            x = utils.maybe_pad_tensor_for_block_quant(x, args.block_structure)
        rows, columns = args.block_structure or (1, args.group_size or x.shape[1])
        blocks = x.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales, zero_points = utils.calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole
        )
        return scales, zero_points, whole

    return calibrate


@subject.implements("quantize", recipes=[FP8, INT8, MXFP8, MXFP4, NVFP4], variants=["float16"])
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
    calibrate = _calibrator(args)

    def call(x: Tensor) -> Any:
        scales, zero_points, whole = calibrate(x)
        codes = quantize(x, scales, zero_points, args, global_scale=whole)
        return dequantize(codes, scales, zero_points, args, torch.float32, whole).float()

    return call


@subject.implements(
    "linear", recipes=[FP8, INT8, INT4, MXFP4, NVFP4_WEIGHTS], weights="fixed", emulates=True
)
def linear(case: Case) -> torch.nn.Linear:
    from compressed_tensors.quantization import QuantizationStatus, initialize_module_for_quantization

    layer: Any = plain_linear(case)
    scheme = _scheme(case)
    initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    scales, _, whole = _calibrator(scheme.weights)(layer.weight.detach())
    layer.weight_scale.data = scales
    if whole is not None:
        layer.weight_global_scale.data = whole
    layer.quantization_status = QuantizationStatus.FROZEN
    return layer
