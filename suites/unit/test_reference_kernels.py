"""The reference's kernels and twins before the oracle, along each generation's path."""

import dataclasses
import functools

import pytest
import torch

from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.spec.subject import find_implementation
from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.kernels import tuning
from quantcheck.reference_impl.kernels.attention import attention_op
from quantcheck.reference_impl.kernels.gemm import gemm
from quantcheck.reference_impl.kernels.grouped_gemm import grouped_gemm, grouped_weight_gemm
from quantcheck.reference_impl.kernels.quantize import quantize
from quantcheck.reference_impl.recipes import NAMED_RECIPES, NVFP4BlockScaling
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul
from quantcheck.suites.subjects.reference import subject
from suites.unit.helpers import (
    DEVICE,
    ON_CPU,
    ON_GPU,
    assert_passes,
    check,
    judge,
    only,
    slow,
    wrong_tensors,
)

pytest.importorskip("triton")

CPU = torch.device("cpu")
GEMMS = ["bf16", "fp8_current", "fp8_rowwise", "fp8_block", "mxfp8", "nvfp4"]


def builder_of(op, recipe):
    return find_implementation(subject, op, recipe).build


def assert_right(op, recipe, variant, path, families=("unlike_blocks",), launches=True):
    """On the CPU. `path` is the generation whose kernels are interpreted."""

    def builder(case):
        context = functools.partial(hardware.targeting, path)
        return dataclasses.replace(builder_of(op, recipe)(case), context=context)

    seen, options = [], ON_CPU | ({"generation": path} if path == "gfx942" else {})
    with running_kernels(CPU, lambda launch, _: seen.append(launch.name)):
        for family in families:
            assert not wrong_tensors(builder, op, recipe, variant, family=family, **options)
    assert bool(seen) == launches
    return seen


@pytest.fixture
def smallest_tiles(monkeypatch):
    """The interpreter takes the first configuration, so this reverses each list."""
    reversed_lists = {
        name: dataclasses.replace(
            known, **{k: v[::-1] for k, v in vars(known).items() if isinstance(v, tuple)}
        )
        for name, known in tuning.TUNINGS.items()
    }
    monkeypatch.setattr(tuning, "TUNINGS", reversed_lists)


@pytest.mark.parametrize(
    ("op", "recipe", "mode", "shapes", "variant"),
    [
        ("gemm", "fp8_rowwise", "reduce-overhead", "dynamic", "ragged"),
        ("grouped_gemm", "fp8_current", "reduce-overhead", "dynamic", "weight_gradient"),
        ("attention", "fp8_static", "reduce-overhead", "auto", "output_scale"),
        ("quantize", "mxfp8", "eager", "static", "columnwise"),
    ],
)
@pytest.mark.slow
def test_a_whole_cell(op, recipe, mode, shapes, variant):
    row = judge(builder_of(op, recipe), op, recipe, mode, shapes, variant, targets=["sm90"])
    assert_passes(row)
    if not ON_GPU:
        target = "sm90" if op == "quantize" else None
        assert check(row, "numerics", "output", target).evidence == "offline"


@pytest.mark.parametrize("path", ["cpu", "sm90", "sm100"])
@pytest.mark.parametrize("recipe", GEMMS)
def test_the_gemms(recipe, path):
    launches = path != "cpu"
    assert_right("gemm", recipe, "ragged", path, ("unlike_blocks", "nan"), launches)
    for variant in ("ragged", "weight_gradient"):
        seen = assert_right("grouped_gemm", recipe, variant, path, ("odd_experts_empty",), launches)
        assert len(set(seen)) <= 1


@pytest.mark.parametrize("recipe", GEMMS)
def test_the_gemms_in_their_smallest_tiles(recipe, smallest_tiles):
    assert_right("gemm", recipe, "long_sum", "sm100")
    assert_right("grouped_gemm", recipe, "padded", "sm100")


@pytest.mark.parametrize("path", ["cpu", "sm89", "sm90", "gfx942"])
@pytest.mark.parametrize("variant", ["output_scale", "decode"])
def test_attention(variant, path, smallest_tiles):
    families = ("empty_caches", "rising_scores") if variant == "decode" else ("empty_caches",)
    assert_right("attention", "fp8_static", variant, path, families, launches=path != "cpu")


def test_attention_with_a_head_size_that_is_no_power_of_two():
    assert_right("attention", "bf16", "head_size_80", "sm90", ("sequences_without_queries",))


@pytest.mark.parametrize("path", ["sm89", "gfx942"])
@pytest.mark.parametrize("recipe", ["fp8_current", "fp8_static"])
def test_the_quantiser_kernels_own_rounding_and_the_fnuz_formats(recipe, path):
    assert_right("quantize", recipe, "base", path, ("ties", "subnormals", "infinity"))


def test_stochastic_rounding_in_the_kernel():
    assert_right("quantize", "nvfp4", "grad_output", "sm100", ("ties", "subnormals"))


_NEAREST = {**NAMED_RECIPES, "nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True)}


@pytest.mark.parametrize("name", _NEAREST)
def test_the_quantiser_kernels_give_their_twins_bytes_for_both_copies_in_one_read(name):
    torch.manual_seed(0)
    gains = 2.0 ** torch.randint(-9, 9, (160, 1)) * (torch.arange(96) >= 32)
    matrix = (torch.randn(96, 160).t() * gains).bfloat16().to(DEVICE)
    target = hardware.architecture(DEVICE) if ON_GPU else "sm90"
    for ours, theirs in zip(*(_NEAREST[name].quantizers(DEVICE) for _ in range(2)), strict=True):
        seen = []
        with hardware.targeting(target), running_kernels(DEVICE, lambda k, _: seen.append(k.name)):  # noqa: B023
            copies = quantize(ours, matrix, columnwise=True)
        measures = name in ("fp8_current", "fp8_rowwise", "nvfp4")
        assert seen == ["amax_kernel"] * measures + ["quantize_kernel"]
        for got, expected in zip(copies, theirs.copies(matrix), strict=True):
            assert torch.equal(got.dequantize(), expected.dequantize())
            assert torch.equal(got.scales.view(torch.uint8), expected.scales.view(torch.uint8))
        if name == "fp8_delayed":
            assert torch.equal(ours.amax_history, theirs.amax_history)


@pytest.mark.parametrize(
    ("op", "recipe", "variant", "kernels"),
    [
        ("linear", "mxfp8", "ragged", {"quantize", "gemm"}),
        ("grouped_linear", "fp8_rowwise", "ragged", {"grouped_gemm", "grouped_weight_gemm"}),
        ("grouped_linear", "bf16", "ragged", {"grouped_gemm", "grouped_weight_gemm"}),
        ("grouped_linear", "nvfp4", "nearest_rounding", {"grouped_gemm", "grouped_weight_gemm"}),
    ],
)
def test_the_modules_on_the_kernels(op, recipe, variant, kernels):
    seen = assert_right(op, recipe, variant, "sm90", ("gaussian",))
    assert {f"{name}_kernel" for name in kernels} <= set(seen)


@pytest.mark.parametrize("fast", [False, True])
def test_the_gemm_leaves_hoppers_short_accumulator_unless_it_may_be_fast(fast, monkeypatch):
    from quantcheck.harness.compat.triton import arithmetic

    def short_dot(builder, a, b, total, *precision):
        """The running sum enters the instruction as one more product."""
        x, w = (torch.from_numpy(arithmetic.widen(h).data.copy()) for h in (a, b))
        fp8 = torch.float8_e4m3fn
        start = torch.from_numpy(total.data.copy())
        return type(total)(
            truncating_matmul(x.to(fp8), w.t().to(fp8), start=start).numpy(), total.dtype
        )

    monkeypatch.setattr(arithmetic.CorrectedBuilder, "create_dot", short_dot)
    quantizer = NAMED_RECIPES["fp8_current"].quantizers(CPU).input
    a, b = (quantizer.rowwise(torch.rand(8, 2048)) for _ in range(2))
    with hardware.targeting("sm90"), running_kernels(CPU):
        got = gemm(a, b, torch.float32, fast_accumulation=fast)
    error = (got / gemm(a, b, torch.float32) - 1).abs().max()
    assert (error > 1e-2) if fast else (error < 1e-3)


@pytest.mark.parametrize("ends", [[70, 20, 90], [-5, 10, 10**9], [0, 0, 0]])
def test_bad_offsets_stay_within_bounds(ends):
    """The interpreter raises on any access outside an argument."""
    x, weights, ends = (
        torch.ones(90, 32).bfloat16(),
        torch.ones(3, 16, 32).bfloat16(),
        torch.tensor(ends),
    )
    query, cache = x.view(90, 2, 16), torch.ones(2, 8, 1, 16).bfloat16()
    output = torch.zeros_like(query)
    with hardware.targeting("sm90"), running_kernels(CPU):
        assert grouped_gemm(x, weights, ends, torch.float32)[-1].max() == 32 * (ends[-1] > 0)
        assert grouped_weight_gemm(x.t(), x.t(), ends, torch.float32).max() <= 90
        attention_op(query, cache, cache, ends, ends[1:], output, False, *[None] * 5)
    assert set(output.unique().tolist()) <= {0, 1}


def test_offsets_beyond_32_bits():
    """Pages that are never touched take no memory."""
    rows = torch.empty(3, 1 << 30, dtype=torch.float16)[:, :32].copy_(torch.randn(3, 32))
    quantizer = NAMED_RECIPES["mxfp8"].quantizers(CPU).input
    with hardware.targeting("sm90"), running_kernels(CPU):
        product, (copy,) = gemm(rows, rows, torch.float32), quantize(quantizer, rows)
    torch.testing.assert_close(product, rows.float() @ rows.float().t())
    assert torch.equal(copy.dequantize(), quantizer.rowwise(rows).dequantize())


def test_bad_arguments_name_the_cause():
    matrix = NAMED_RECIPES["fp8_block"].quantizers(CPU).input.rowwise(torch.ones(32, 256))
    turned = dataclasses.replace(matrix, scales=matrix.scales.t())
    query, cache, counts = torch.ones(4, 3, 16), torch.ones(1, 8, 2, 16), torch.tensor([0, 4])
    fp8 = cache[:, :, :1].to(torch.float8_e4m3fn)
    rest = counts, counts[1:], query, True, *[None] * 5
    for call, message in (
        (lambda: gemm(matrix, turned, torch.float32), r"b needs scales of shape \(32, 2\)"),
        (lambda: gemm(query[0], cache[0, 0, :, :8], torch.float32), "sum 16 columns against 8"),
        (lambda: grouped_gemm(query[0], query, counts, torch.float32), "2 offsets cannot serve 4"),
        (lambda: attention_op(query, cache, cache, *rest), "2 key-value heads cannot serve 3"),
        (lambda: attention_op(query, fp8, fp8, *rest), "needs key_scale"),
    ):
        with hardware.targeting("sm90"), pytest.raises(ValueError, match=message):
            call()


def test_without_triton_the_cells_skip_and_the_modules_take_the_twins(monkeypatch):
    monkeypatch.setattr("quantcheck.suites.subjects.reference_kernels.has_triton", lambda: False)
    monkeypatch.setattr(tuning, "has_triton", lambda: False)
    row = judge(builder_of("gemm", "mxfp8"), "gemm", "mxfp8", targets=["sm90"])
    assert (row.outcome, row.reason) == ("skipped", "triton is not installed")
    assert_right("linear", "mxfp8", "base", "sm90", launches=False)


@pytest.mark.parametrize("path", ["cpu", "sm89", "sm100", "gfx942"])
@pytest.mark.parametrize(
    ("op", "recipe", "variant"),
    [
        ("norm_quant", "w8a8_fp8", "layernorm_residual"),
        ("norm_quant", "w8a8_int8", "one_block"),
        ("activation_quant", "fp8_static", "geglu"),
        ("activation_quant", "w8a8_fp8", "clamped_swiglu"),
        ("paged_attention", "w8a8_fp8", "base"),
        ("paged_attention", "fp8_static", "sliding_window"),
        ("paged_attention", "bf16", "sinks"),
        ("moe", "w8a8_fp8", "one_token"),
    ],
)
def test_the_serving_kernels(op, recipe, variant, path):
    assert_right(op, recipe, variant, path, launches=path != "cpu")


def test_a_sink_that_outweighs_every_key_leaves_their_weights():
    assert_right("paged_attention", "fp8_static", "sinks", "sm90", families=("huge_scores",))


@pytest.mark.parametrize("recipe", ["w4a16_mxfp4", "w4a16_nvfp4", "w4a16_int4"])
def test_a_mixture_of_experts_with_four_bit_weights(recipe):
    assert_right("moe", recipe, "base", "cpu", launches=False)


@pytest.mark.parametrize("variant", ["mixed", "padded", "soft_cap", "fp8_queries"])
def test_the_twin_of_paged_attention(variant):
    assert_right("paged_attention", "fp8_static", variant, "cpu", launches=False)


@pytest.mark.parametrize("path", ["cpu", "sm100"])
def test_an_nvfp4_cache(path):
    assert_right("paged_attention", "nvfp4", "base", path, launches=path != "cpu")


@pytest.mark.parametrize(
    ("op", "recipe", "variant"),
    [
        slow("norm_quant", "w8a8_fp8_block", "residual"),
        slow("norm_quant", "fp8_static", "second_user"),
        ("activation_quant", "w8a8_fp8", "base"),
        slow("activation_quant", "fp8_static", "gain_between"),
    ],
)
def test_a_quantiser_is_fused_except_in_a_near_miss(op, recipe, variant):
    with only("numerics", "structure"):
        row = judge(builder_of(op, recipe), op, recipe, "default", "static", variant)
    assert_passes(row)
    assert check(row, "structure").outcome == "passed"
