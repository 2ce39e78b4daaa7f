"""Known values, by hand. The matrix compares the same quantisers with the oracle."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.reference_impl import formats
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.quantizers.mx import MXQuantizer
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer, hadamard_transform
from quantcheck.reference_impl.recipes import NAMED_RECIPES, DelayedScaling

CPU = torch.device("cpu")


def block(amax, width=32):
    return torch.tensor([[amax] + [0.0] * (width - 1)])


def test_fp4_encodes_every_bfloat16_as_ml_dtypes_does():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().nan_to_num(0.0)
    codes = values.numpy().clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    packed = formats.to_e2m1(values)
    nibbles = codes.view(np.uint8)
    np.testing.assert_array_equal(packed.numpy(), nibbles[0::2] | nibbles[1::2] << 4)
    np.testing.assert_array_equal(formats.from_e2m1(packed).numpy(), codes.astype(np.float32))


@pytest.mark.parametrize("name", formats.FP8_FORMATS)
def test_fp8_saturates_and_keeps_nan(name):
    element = formats.FP8_FORMATS[name]
    cast = formats.to_fp8(torch.tensor([1e9, -math.inf, math.nan]), element).float()
    assert cast[:2].tolist() == [element.max, -element.max]
    assert cast[2].isnan()


@pytest.mark.parametrize("name", formats.FP8_FORMATS)
def test_every_fp8_byte_decodes_as_torch_decodes_it(name):
    codes = torch.arange(256).byte().view(formats.FP8_FORMATS[name].dtype).view(16, 16).t()
    got, expected = formats.to_float32(codes), codes.float()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("name", NAMED_RECIPES)
def test_quantising_leaves_a_float32_argument_as_it_was(name):
    matrix = torch.randn(128, 128)
    before = matrix.clone()
    NAMED_RECIPES[name].quantizers(CPU).weight.rowwise(matrix)
    assert torch.equal(matrix, before)


@pytest.mark.parametrize(
    ("amax", "ceil", "floor"),
    [
        (448.0, 127, 127),
        (480.0, 128, 127),
        (512.0, 128, 128),
        (0.0, 0, 0),
        (448 * 2.0**-127, 0, 0),
        (480 * 2.0**-127, 1, 0),
        (math.inf, 254, 254),
        (math.nan, 255, 255),
    ],
)
def test_mx_scale_bytes(amax, ceil, floor):
    for rounding, byte in (("ceil", ceil), ("floor", floor)):
        scales = MXQuantizer(scale_rounding=rounding).rowwise(block(amax)).scales
        assert scales.dtype == torch.float8_e8m0fnu
        assert scales.view(torch.uint8).item() == byte


@pytest.mark.parametrize(
    ("amax", "encode"),
    [(3.5, 128.0), (0.0, 1.0), (math.inf, 1.0), (1e-40, formats.FLOAT32_MAX)],
)
def test_per_tensor_scales(amax, encode):
    assert Float8Quantizer().rowwise(block(amax)).scales.item() == 1 / torch.tensor(encode)


@pytest.mark.parametrize("recipe", ["fp8_rowwise", "fp8_block"])
def test_a_power_of_two_never_rounds_up(recipe):
    just_below_1024 = block(448 / 1023.99994)
    quantizer = NAMED_RECIPES[recipe].quantizers(CPU).input
    assert quantizer.rowwise(just_below_1024).scales == 1 / 512


def test_partial_edge_blocks_have_their_own_scales():
    matrix = torch.ones(144, 272)
    matrix[128:, 256:] = 448
    quantized = NAMED_RECIPES["fp8_block"].quantizers(CPU).weight.rowwise(matrix)
    assert quantized.scales.tolist() == [[2**-8] * 3, [2**-8, 2**-8, 1]]
    assert torch.equal(quantized.dequantize(), matrix)


def test_nvfp4_by_hand():
    matrix = torch.zeros(16, 32)
    matrix[0, 0], matrix[0, 16:20] = 2688, torch.tensor([12.0, -1.0, 5.0, 7.0])
    quantized = NVFP4Quantizer().rowwise(matrix)
    assert (quantized.tensor_scale, quantized.scales[0].float().tolist()) == (1, [448, 2])
    assert quantized.data[0, 8:10].tolist() == [0x97, 0x64]
    square = NVFP4Quantizer(block=(16, 16))
    assert square.rowwise(matrix).scales.float().tolist() == [[448, 2]] * 16
    assert torch.equal(
        square.columnwise(matrix).dequantize().t(), square.rowwise(matrix).dequantize()
    )


def test_the_hadamard_matrix():
    signs = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]
    expected = [[signs[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
    assert hadamard_transform(torch.eye(16, dtype=torch.bfloat16)).tolist() == expected
    with pytest.raises(TypeError, match="takes bfloat16"):
        hadamard_transform(torch.eye(16))


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [112, 112, 112, 112, 448, 448]),
        ({"amax_compute_algo": "most_recent"}, [112, 448, 448, 448, 448, 448]),
        ({"margin": 1}, [56, 56, 56, 56, 224, 224]),
    ],
)
def test_delayed_scales_follow_a_window_of_three(options, scales):
    quantizer = DelayedScaling(amax_history_len=3, **options).quantizers(CPU).input
    seen, used = [], []
    for amax in (4.0, 1.0, 0.0, 1.0, 1.0, math.inf):  # the zero does not count as a step
        used.append(1 / quantizer.rowwise(block(amax)).scales.item())
        quantizer.update()
        seen.append(quantizer.scale.item())
    assert seen == scales
    assert used == pytest.approx([1, *scales[:-1]])
    assert quantizer.amax_history.tolist() == [0, 1, math.inf]


@pytest.mark.parametrize("name", ["fp8_current", "fp8_block", "mxfp8", "mxfp8_floor", "nvfp4"])
@pytest.mark.parametrize("exponent", [-135, -120, -100, 0, 100, 124])
def test_bit_equality_with_the_oracle_at_the_ends_of_float32(name, exponent):
    torch.manual_seed(exponent + 200)
    matrix = (torch.randn(128, 256, dtype=torch.float64) * 2.0**exponent).float()
    for role in ("input", "weight"):
        got = getattr(NAMED_RECIPES[name].quantizers(CPU), role).rowwise(matrix)
        expected = next(Operand(matrix, RECIPES[name].casts[role]).legal())
        codes = formats.from_e2m1(got.data) if name == "nvfp4" else got.data
        assert torch.equal(codes.double(), expected.codes)
        assert torch.equal(
            got.scales.double()[:: len(got.scales) // len(expected.scales)], expected.scales
        )
