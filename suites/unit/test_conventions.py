"""A library's own formats and conventions: declared, judged, and written by a diagnosis."""

import itertools
import math

import pytest
import torch

import quantcheck
from quantcheck import declare_recipe
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.prequantized import GivenOperand, store
from quantcheck.harness.report.messages import explain
from quantcheck.harness.spec.operand_keys import cast_from
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.harness.spec.user_recipes import declaration_of
from quantcheck.suites.mutants.plain import kernels, linears, modules, schemes, serving
from suites.unit.helpers import assert_passes, config_of, judge, only, slow, wrong_tensors

ROW = {"format": "e4m3", "scale": "amax", "block": "row"}
INT8, INT4 = ROW | {"format": "int8"}, ROW | {"format": "int4"}
MX = {"format": "e2m1", "scale": "mx_even", "block": (1, 4)}


def both(operand):
    return declare_recipe("mine", input=operand, weight=operand)


@pytest.mark.parametrize(
    ("operand", "given", "values"),
    [
        (INT8, [127, -127, 2.5, 3.5], [127, -127, 2, 4]),
        (INT8 | {"ties": "away"}, [127, -2.5, 2.5, 3.5], [127, -3, 3, 4]),
        (INT4, [14, -3, 5, 0.9], [14, -4, 4, 0]),
        (INT4 | {"range": (-8, 7), "amax_to": 7.5}, [15, -15, 3, 0], [14, -16, 4, 0]),
        (INT4 | {"zero_point": True}, [12, -3, 0.4, 6.6], [12, -3, 0, 7]),
        (INT4 | {"zero_point": True}, [30, 4.9, 2, 10], [30, 4, 2, 10]),  # its span holds zero
        (INT8 | {"amax_floor": 254}, [3, 5, 0.9, -7], [4, 4, 0, -8]),
        (INT8 | {"scale_floor": 2}, [3, 5, 0.9, -7], [4, 4, 0, -8]),
        (INT8 | {"scale_dtype": "bfloat16"}, [1, 0, 0, 0], [127 * 129 / 2**14, 0, 0, 0]),
        (ROW | {"format": "e2m3"}, [7.5, 0.06, 0.07, 4.3], [7.5, 0, 0.125, 4.5]),
        (ROW | {"format": "e3m2"}, [28, 0.03, 0.04, 17], [28, 0, 0.0625, 16]),
        (MX, [6.9, 0.5, 0, 0], [6, 0.5, 0, 0]),
        (MX, [7, 0.5, 1, 0], [8, 0, 1, 0]),
        (MX | {"format": "e4m3"}, [480, 0, 0, 0], [448, 0, 0, 0]),
        (MX | {"format": "e4m3", "amax_bits": 1}, [480, 0, 0, 0], [480, 0, 0, 0]),
    ],
)
def test_values_worked_out_by_hand(operand, given, values):
    matrix, cast = torch.tensor([given], dtype=torch.float64), cast_from(operand, "input")
    assert next(Operand(matrix, cast).legal()).values.tolist() == [values]
    assert GivenOperand(store(matrix, cast), cast).unquantised.tolist() == [values]


def test_fp6_is_stored_as_torchao_stores_it():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    for name in ("e2m3", "e3m2"):
        ours = store(x, cast_from(MX | {"format": name, "block": (1, 32)}, "input"))
        scales, data = mx.to_mx(x, f"fp6_{name}", 32, mx.ScaleCalculationMode.EVEN)
        assert torch.equal(ours.data, data)
        assert torch.equal(ours.scales.view(torch.uint8), scales.view(torch.uint8))


def in_the_inputs_dtype(lowest, highest, *, shifted=False, floor=0.0):
    """As compressed-tensors works."""

    def quantize(x):
        low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
        span = high - low if shifted else 2 * torch.maximum(high, -low).clamp(min=floor)
        scale = span / (highest - lowest)
        scale = torch.where(scale == 0, 1.0, scale)
        point = (lowest - low / scale).round().clamp(lowest, highest) * shifted
        return (((x / scale + point).round().clamp(lowest, highest) - point) * scale).float()

    return quantize


@pytest.mark.parametrize("variant", ["base", "float16", "float32"])
def test_zero_points_in_the_inputs_dtype(variant):
    recipe = both(INT4 | {"zero_point": True, "scale_dtype": "input"})
    with only("numerics"):
        right = in_the_inputs_dtype(-8, 7, shifted=True)
        assert_passes(judge(lambda case: right, "quantize", recipe, variant=variant))
    assert wrong_tensors(lambda case: in_the_inputs_dtype(-8, 7), "quantize", recipe, variant)


def test_zero_points_cannot_come_as_quantized():
    found = wrong_tensors(serving.rows(), "quantize", both(INT8 | {"zero_point": True}))
    assert "return the dequantised values" in found["output"].problem


@pytest.mark.parametrize("op", ["linear", "layernorm_linear"])
def test_a_layer_with_16_bit_scales_needs_them_declared(op):
    def quantize(matrix, operand):
        return in_the_inputs_dtype(-8, 7)(matrix), matrix.new_ones((), dtype=torch.float32)

    builder = linears.fused(quantize)
    builder = builder if op == "linear" else modules.norm_linear(builder)
    whole = INT4 | {"range": (-8, 7), "amax_to": 7.5}
    assert not wrong_tensors(builder, op, both(whole | {"scale_dtype": "input"}))
    assert wrong_tensors(builder, op, both(whole), family="positive_peak_last")


@pytest.mark.parametrize("variant", ["float16", "float32"])
def test_a_weight_only_recipe_has_every_dtype(variant):
    recipe = declare_recipe("mine", input="unquantised", weight=ROW)
    config = config_of(schemes.linear(), "linear", recipe, variant)
    assert config.setting.variant.applies_to(recipe)
    assert not wrong_tensors(schemes.linear(), "linear", recipe, variant)
    assert wrong_tensors(schemes.linear("weight", quantizes=False), "linear", recipe, variant)


@pytest.mark.parametrize("block", [4, slow(256)])
def test_other_blocks(block):
    recipe = both(ROW | {"block": (1, block)})
    assert_passes(judge(schemes.quantizer(), "quantize", recipe, shapes="static"))
    assert wrong_tensors(schemes.quantizer(block=(1, 2 * block)), "quantize", recipe)


@pytest.mark.parametrize("weight", [INT4 | {"block": (1, 32), "zero_point": True}, INT8])
def test_a_grouped_gemm_with_quantised_weights_alone(weight):
    def builder(case, turn=0):
        def call(a, b, offsets):
            spread = [t.repeat_interleave(256 // t.shape[-1], -1) for t in b if t is not None]
            weights = (spread[0].float() - sum(spread[2:])) * spread[1].roll(turn, 0)
            rows = torch.arange(len(a.data), device=case.device)
            experts = torch.bucketize(rows, offsets, right=True).clamp(max=len(offsets) - 1)
            return (weights[experts] @ a.data.float()[..., None])[..., 0].to(case.dtype)

        return call

    recipe = declare_recipe("mine", input="unquantised", weight=weight)
    assert not wrong_tensors(builder, "grouped_gemm", recipe)
    assert wrong_tensors(lambda case: builder(case, turn=1), "grouped_gemm", recipe)


@pytest.mark.parametrize("op", ["quantize", "linear", "layernorm_linear"])
@pytest.mark.parametrize("block", ["tensor", "row"])
def test_a_declared_floor_is_held_to_its_value(op, block):
    def builder(floor):
        def decode(amax, top):
            return amax.clamp(min=floor) / top

        layer = schemes.linear("x", "weight", decode=decode)
        others = {"quantize": schemes.quantizer(decode=decode), "linear": layer}
        return others.get(op, modules.norm_linear(layer))

    recipe = both(ROW | {"block": block, "amax_floor": 1e-5})
    assert not wrong_tensors(builder(1e-5), op, recipe, family="floors")
    assert wrong_tensors(builder(1e-6), op, recipe, family="floors")
    assert wrong_tensors(builder(1e-4), op, recipe, family="floors")


def test_an_unspecified_nan_excuses_only_its_own_operand():
    def families(op, variant="base"):
        recipe = declare_recipe("mine", input=ROW, weight=ROW | {"nan": "unspecified"})
        return {f.name for f in config_of(None, op, recipe, variant).inputs.families if f.nonfinite}

    assert families("linear") == {"nan", "nan_gradient"}
    assert families("quantize") == {"nan", "infinity"}
    assert not families("quantize", "weight")
    assert families("gemm") == {"nan", "nan_weight"}


@pytest.mark.parametrize("recipe", [*RECIPES.values(), serving.SHIFTED], ids=lambda r: r.name)
def test_a_declaration_gives_back_its_casts(recipe):
    assert eval(declaration_of(recipe), {"quantcheck": quantcheck}).casts == recipe.casts


def diagnosis_of(builder, op, recipe):
    with only("numerics", "state"):
        row = run_cell(config_of(builder, op, recipe), timeout=math.inf).row
    assert row.outcome == "failed"
    return next(check.diagnosis for check in row.checks if check.diagnosis), "\n".join(explain(row))


def pasted(text):
    call = text[text.index("quantcheck.declare_recipe(") :].partition("\nstate")[0]
    return eval(call, {"quantcheck": quantcheck})


def test_the_printed_declaration_of_several_conventions_makes_the_cell_pass():
    def builder(case):
        return lambda x: in_the_inputs_dtype(-8, 7, floor=1e-5)(x.nan_to_num(0.0, 0.0, 0.0))

    found, text = diagnosis_of(builder, "quantize", both(INT4))
    assert (found.cause, found.unmet) == ("conventions", [])
    own = {"range": (-8, 7), "amax_to": 7.5, "scale_dtype": "input", "amax_floor": 1e-5}
    assert pasted(text).input == cast_from(INT4 | own | {"nan": "unspecified"}, "input")
    assert "amax_to=7.5 for input: 0.9" in text
    assert_passes(judge(builder, "quantize", pasted(text), shapes="static"))


def test_a_16_bit_scale_may_reach_the_lowest_code():
    def as_quanto(x):
        decode = x.abs().amax(dim=1, keepdim=True) / 127
        return (
            (x / torch.where(decode == 0, 1.0, decode)).round().clamp(-128, 127) * decode
        ).float()

    _, text = diagnosis_of(lambda case: as_quanto, "quantize", both(INT8))
    own = {"range": (-128, 127), "scale_dtype": "input"}
    assert pasted(text).input == cast_from(INT8 | own, "input")


def test_a_16_bit_scale_may_be_held_as_its_encode_factor():
    def as_modelopt(x):
        encode = 7 / x.abs().amax(dim=1, keepdim=True)
        return ((x * encode).round().clamp(-7, 7) / encode).float()

    assert not wrong_tensors(
        lambda case: as_modelopt, "quantize", both(INT4 | {"scale_dtype": "input"})
    )
    assert wrong_tensors(lambda case: as_modelopt, "quantize", both(INT4))


def test_a_declaration_names_only_the_operand_that_departs():
    def floored(amax, top):
        return linears.covering_power_of_two(amax.clamp(min=1e-4), top)

    recipe = both(ROW | {"scale": "power_of_two"})
    found, text = diagnosis_of(schemes.linear("x", decode=floored), "linear", recipe)
    assert pasted(text).input.amax_floor == 1e-4
    assert pasted(text).weight == recipe.weight
    assert found.costs[0].startswith("amax_floor=0.0001 for input: 1.00 times the error on [gau")


def test_a_nan_from_finite_inputs_is_never_a_convention():
    def unguarded(x):
        decode = x.abs().amax(dim=1, keepdim=True) / 448
        return (linears.to_fp8(x / decode, linears.E4M3).to(x.dtype) * decode).float()

    found, text = diagnosis_of(lambda case: unguarded, "quantize", both(ROW))
    assert found.unmet == ["holes", "zero_input"]
    assert "It satisfies this recipe, except on [holes], [zero_input]:" in text
    assert pasted(text).input == cast_from(ROW | {"scale_dtype": "input"}, "input")


def test_a_fault_gets_no_declaration():
    found, _ = diagnosis_of(schemes.quantizer(quantizes=False), "quantize", both(ROW))
    assert (found.cause, found.declaration) == ("unquantised", "")


def test_a_built_in_recipe_is_declared_under_another_name():
    _, text = diagnosis_of(schemes.quantizer(decode=schemes.floor_rule), "quantize", "mxfp8")
    casts = RECIPES["mxfp8"].casts | {"input": RECIPES["mxfp8_floor"].input}
    assert (pasted(text).name, pasted(text).casts) == ("mxfp8_mine", casts)


@pytest.mark.parametrize("floor", [2**-23, 1 / (448 * 512)])
def test_a_floor_on_the_scale_is_told_from_one_on_amax(floor):
    floored = schemes.quantizer(decode=lambda amax, top: (amax / top).clamp(min=floor))
    found, text = diagnosis_of(floored, "quantize", both(ROW))
    assert found.cause == "amax"
    assert pasted(text).input.floor == pytest.approx(448 * floor)


def test_a_float16_scale_and_then_a_quotient_may_both_lie_on_a_tie():
    def quantize(x):
        decode = (x.float().abs().amax(dim=1, keepdim=True) / 448).half().float()
        return linears.to_fp8(x.float() / decode, linears.E4M3).float() * decode

    recipe = both(ROW | {"scale_dtype": "float16"})
    assert not wrong_tensors(
        lambda case: quantize, "quantize", recipe, "float16", family="vanishing"
    )


def test_zero_points_for_whole_rows_may_be_taken_off_after_the_sum_at_any_size():
    def call(a, b, bias):
        x = a.data.float()
        sums = x @ b.data.float().t() - x.sum(dim=1, keepdim=True) * b.zero_points.t()
        return (sums * b.scales.t() + bias).bfloat16()

    recipe = declare_recipe("mine", input="unquantised", weight=INT8 | {"zero_point": True})
    assert_passes(judge(lambda case: call, "gemm", recipe, shapes="static"))


def test_a_grouped_gemm_may_have_square_nvfp4_blocks_in_its_rows():
    def call(a, b, offsets):
        ends = [0, *offsets.tolist()]
        groups = (
            kernels.decoded(quantcheck.Scaled(a.data[i:j], a.scales[i:j], a.tensor_scale[g]), ())
            @ kernels.decoded(quantcheck.Scaled(*(field[g] for field in b)), ()).t()
            for g, (i, j) in enumerate(itertools.pairwise(ends))
            if j > i
        )
        return torch.cat(list(groups)).bfloat16()

    recipe = both({"format": "e2m1", "scale": "nvfp4", "block": (16, 16)})
    assert not wrong_tensors(lambda case: call, "grouped_gemm", recipe)


def test_views_are_of_a_tensor_that_is_quantised_and_not_all_may_be_refused():
    def refusing(case):
        return lambda x: [serving.viewing()(case)(x)[0], *[None] * len(case.options["views"])]

    def unquantised(case):
        return lambda x: [x.float(), *(view(x.float()) for view in case.options["views"])]

    row = judge(refusing, "quantize", "fp8_rowwise", variant="views")
    assert (row.outcome, row.reason) == ("skipped", "it refuses every view")
    assert wrong_tensors(unquantised, "quantize", "w4a16_int4", "views")


def test_a_view_that_the_library_refuses_is_left_out():
    def refusing(case):
        return lambda x: [*serving.viewing()(case)(x)[:-1], None]

    def unsliced(case):
        return lambda x: [*(views := serving.viewing()(case)(x))[:-1], views[1][:64]]

    assert not wrong_tensors(refusing, "quantize", "fp8_rowwise", "views")
    wrong = wrong_tensors(unsliced, "quantize", "fp8_rowwise", "views")
    assert list(wrong) == ["transposed_later_rows"]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_integer_quantiser_that_loses_a_nan_must_say_so(as_bytes):
    def build(case):
        def call(x):
            x = x.float().nan_to_num(0.0, 0.0, 0.0)
            decode = schemes.fitting(x.abs().amax(dim=1, keepdim=True), 127)
            codes = (x / decode).round().to(torch.int8)
            return quantcheck.Quantized(codes, decode) if as_bytes else codes * decode

        return call

    assert not wrong_tensors(build, "quantize", both(INT8))
    assert (
        "expected nan"
        in wrong_tensors(build, "quantize", both(INT8), family="nan")["output"].problem
    )
    declared = config_of(build, "quantize", both(INT8 | {"nan": "unspecified"}))
    assert not any(family.nonfinite for family in declared.inputs.families)


def test_nvfp4_may_have_a_static_tensor_scale():
    cast = cast_from({"format": "e2m1", "scale": "nvfp4", "block": (1, 16), "decode": 0.5}, "input")
    stored = store(torch.tensor([[12.0] * 16 + [3000.0] * 16]), cast)
    assert (stored.scales.float().tolist(), float(stored.tensor_scale)) == ([[4, 448]], 0.5)


def test_nan_codes_beside_a_scale_of_zero_are_put_down_to_that_amax():
    def unguarded(x):
        decode = x.float().abs().amax(dim=1, keepdim=True) / 448
        return quantcheck.Quantized((x / decode).clamp(-448, 448).to(linears.E4M3), decode)

    found, _ = diagnosis_of(lambda case: unguarded, "quantize", both(ROW))
    assert (found.cause, found.detail) == ("amax", "input is divided by an amax of zero")


def test_ties_toward_zero_are_found_beside_another_mx_rule():
    def as_modelopt(x):
        blocks = x.double().unflatten(1, (-1, 32))
        decode = (blocks.abs().amax(dim=2, keepdim=True) / 6).log2().ceil().clamp(min=-127).exp2()
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        index = torch.bucketize(
            (blocks / decode).abs().contiguous(), (values[1:] + values[:-1]) / 2
        )
        return (values[index].copysign(blocks) * decode).flatten(1).float()

    found, _ = diagnosis_of(lambda case: as_modelopt, "quantize", "w4a4_mxfp4")
    assert found.detail == "input has its E8M0 scales rounded up, and rounds ties toward zero"


def test_an_mx_scale_from_an_amax_of_one_bit_is_not_taken_for_the_ceiling():
    def coarse(amax, top):
        return (amax.double() * 8 / 7).log2().floor().sub(8).clamp(min=-127).exp2().float()

    found, text = diagnosis_of(schemes.quantizer(decode=coarse), "quantize", "mxfp8")
    assert found.detail == "input has its E8M0 scales from an amax rounded to one bit"
    assert pasted(text).input.amax_bits == 1


def test_a_compiler_may_keep_a_16_bit_scale_wide_and_still_round_the_quotients():
    def as_inductor(x):
        decode = x.float().abs().amax(dim=1, keepdim=True) / 448
        return linears.to_fp8((x / decode).bfloat16(), linears.E4M3).float() * decode

    declared = both(ROW | {"scale_dtype": "input"})
    assert not wrong_tensors(lambda case: as_inductor, "quantize", declared)
    assert wrong_tensors(lambda case: as_inductor, "quantize", both(ROW))
