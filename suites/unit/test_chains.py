"""The verdict on the norm modules: correct ones pass, and each planted fault fails."""

import dataclasses
import functools
import gc
import re

import pytest
import torch
import torch.nn.functional as F

import quantcheck
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge import verdicts
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.judge.checks import numerics
from quantcheck.harness.oracle.chain.activations import ACTIVATIONS
from quantcheck.harness.oracle.chain.graph import Step
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer
from quantcheck.reference_impl.recipes import NVFP4BlockScaling
from quantcheck.suites.mutants.plain import linears, modules, schemes
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul
from quantcheck.suites.subjects import reference, torchao
from suites.unit import planting
from suites.unit.helpers import (
    ON_CPU,
    assert_passes,
    check,
    config_of,
    entry,
    failed_checks,
    judge,
    only,
    slow,
    wrong_tensors,
)

MLP, NORM_LINEAR = "layernorm_mlp", "layernorm_linear"
HOPPER = {"generation": "sm90", "device": torch.device("cpu")}


@pytest.mark.slow
def test_a_correct_mlp_passes_under_inductor_with_one_graph():
    row = judge(modules.mlp(), MLP, mode="default", shapes="dynamic")
    assert_passes(row)
    assert check(row, "recompiles").value == 1


@pytest.mark.slow
def test_a_correct_mlp_passes_through_hoppers_accumulator():
    builder = modules.mlp(linears.fused(matmul=truncating_matmul))
    assert_passes(judge(builder, MLP, shapes="auto", **HOPPER))
    # It needs that generation's limits, so they are what this test is about.
    assert wrong_tensors(builder, MLP, variant="float32", generation="cpu", only=["output"])


def test_codes_that_a_short_accumulator_flips_do_not_look_like_an_unquantised_operand():
    """Beside tiny inputs the bias is all, so the first GEMM's operands only flip later codes."""
    builder = modules.mlp(linears.fused(matmul=truncating_matmul))
    assert not wrong_tensors(builder, MLP, variant="float32", family="tiny", **HOPPER)


def test_a_float32_bias_may_pass_through_bfloat16_where_quantising_costs_nothing():
    options = {"variant": "float32", "family": "zero_weight_and_gradient", **HOPPER}
    with quantcheck.simulate("sm90"):
        assert not wrong_tensors(reference.module, MLP, **options)


def rounding_the_amax_for(factor, rule):
    """As Inductor does on a GPU: of the two factors, one has the amax from memory."""

    def build(case):
        def call(x):
            params = {name: value.float() for name, value in case.params.items()}
            exact = modules.normed(dataclasses.replace(case, params=params), modules.torch_norm)(
                x.float()
            )
            decode = {True: rule(exact.bfloat16().float()), False: rule(exact)}
            codes = linears.to_fp8(exact.bfloat16() / decode[factor == "encode"], linears.E4M3)
            weight = params["weight"], rule(params["weight"])
            weight = linears.to_fp8(weight[0] / weight[1], linears.E4M3), weight[1]
            y = linears.product((codes, decode[factor == "decode"]), weight)
            return (y + params["bias"]).bfloat16()

        return call

    return build


def outputs_with(builder, recipe, seeds):
    config = config_of(builder, NORM_LINEAR, recipe, "inference", **ON_CPU)
    run = Instances(config).main.run
    inputs = (dataclasses.replace(config.inputs, seed=seed) for seed in range(seeds))
    return [verdicts.judge([run(each)])["output"] for each in inputs]


@pytest.mark.parametrize("factor", ["encode", "decode"])
def test_an_amax_may_be_rounded_for_one_factor_alone(factor):
    def rule(matrix):
        return matrix.abs().max().view(1, 1) / 448

    found = outputs_with(rounding_the_amax_for(factor, rule), "fp8_current", 6)
    assert [verdict.problem for verdict in found] == [None] * 6


def test_the_search_finds_that_in_both_layers_of_an_mlp_under_hoppers_noise():
    def layer(values, unrounded, weight):
        amax = unrounded.abs().max()
        codes = linears.to_fp8(values * (448 / amax.bfloat16().float()), linears.E4M3)
        given = (codes, amax / 448), linears.per_tensor(weight, "weight")
        return linears.product(*given, truncating_matmul).bfloat16().float()

    def builder(case):
        def call(x):
            params = {name: value.float() for name, value in case.params.items()}
            norm = modules.normed(dataclasses.replace(case, params=params), modules.torch_norm)
            exact = norm(x.float())
            hidden = layer(exact.bfloat16().float(), exact, params["fc1_weight"])
            hidden = modules.gelu(hidden + params["fc1_bias"])
            return (layer(hidden, hidden, params["fc2_weight"]) + params["fc2_bias"]).bfloat16()

        return call

    config = config_of(builder, MLP, "fp8_current", "inference", **HOPPER)
    found = verdicts.judge([Instances(config).main.run(config.inputs)])["output"]
    assert found.share < 1 / 2, found


def test_but_not_where_that_halves_a_row():
    def rule(matrix):
        return linears.covering_power_of_two(matrix.abs().amax(dim=1, keepdim=True))

    found = outputs_with(rounding_the_amax_for("decode", rule), "fp8_rowwise", 6)
    assert any(verdict.problem for verdict in found)


def test_hoppers_noise_does_not_lead_the_search_astray():
    """On these seeds the first change that helps is a wrong one."""
    config = config_of(torchao.layernorm_mlp, MLP, **HOPPER)
    with quantcheck.simulate("sm90"):
        instance = Instances(dataclasses.replace(config, simulated=True)).main
        seen = [instance.run(dataclasses.replace(config.inputs, seed=seed)) for seed in (0, 3, 7)]
    for observation in seen:
        verdict = verdicts.judge([observation], observation.results.keys() - {"output"})["output"]
        assert verdict.share < 1 / 2, verdict


@pytest.mark.parametrize(
    "operand", [o if o in ("x", "dy_t") else slow(o) for o in planting.SHOWN_BY]
)
@pytest.mark.parametrize("layer", [slow("fc1"), "fc2"])
def test_any_one_unquantised_operand_fails_even_under_hoppers_limits(layer, operand):
    layers = dict.fromkeys(("fc1", "fc2"), linears.fused(matmul=truncating_matmul))
    layers[layer] = planting.leaving_unquantised(operand, matmul=truncating_matmul)
    shown = planting.SHOWN_BY[operand].format(f"{layer}_weight")
    wrong = wrong_tensors(modules.mlp(**layers), MLP, only={"output", shown}, **HOPPER)
    assert list(wrong) == [shown]
    assert wrong[shown].value > 0.25
    role = {"x": "input", "weight": "weight", "dy": "grad_output"}[operand.removesuffix("_t")]
    copy = "the column-wise " * operand.endswith("_t") + f"{layer}_{role}"
    assert wrong[shown].problem.endswith(f"fits best with {copy} left unquantised")


@pytest.mark.parametrize(
    "linear", [linears.rounding_thrice, linears.double_precision, linears.fake_quantised]
)
@pytest.mark.slow
def test_mlps_that_round_elsewhere_pass(linear):
    for family in ("gaussian", "unlike_blocks"):
        assert not wrong_tensors(modules.mlp(linear()), MLP, family=family)


@pytest.mark.parametrize(
    ("norm", "variant"),
    [
        (modules.torch_norm, "rmsnorm"),
        (planting.llama_norm, "rmsnorm"),
        (planting.unfused_norm, "base"),
    ],
)
@pytest.mark.slow
def test_norms_that_round_elsewhere_pass(norm, variant):
    assert_passes(judge(modules.norm_linear(norm=norm), NORM_LINEAR, variant=variant))


@pytest.mark.parametrize("variant", ["zero_centered_gamma", "return_layernorm_output", "float32"])
@only("numerics")
def test_a_correct_norm_and_linear_passes(variant):
    assert_passes(judge(modules.norm_linear(), NORM_LINEAR, shapes="static", variant=variant))


def test_layernorm_may_sum_its_gradients_in_float16s_subnormals():
    assert not wrong_tensors(modules.mlp(), MLP, variant="float16", family="tiny")


def test_a_legal_rounding_that_overflows_float16_excuses_nothing():
    judged = functools.partial(wrong_tensors, op=NORM_LINEAR, only=["output"])
    assert not judged(modules.norm_linear(linears.rounding_thrice()))  # the next search starts here
    assert not judged(modules.norm_linear(), variant="float16")
    too_large = linears.after(lambda y, x, case: y * 1.02, modules.norm_linear())
    assert judged(too_large, variant="float16")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_and_its_derivative_match_autograd(name):
    variant = "base" if name == "gelu" else name
    assert not wrong_tensors(modules.mlp(), MLP, variant=variant, family="saturating")


@pytest.mark.parametrize(
    ("variant", "activation"),
    [
        slow("base", modules.ACTIVATIONS["qgelu"]),
        ("swiglu", modules.gated(lambda u, v: F.silu(v) * u)),
        ("clamped_swiglu", modules.gated(lambda u, v: modules.quick_gelu(u) * (v + 1))),
    ],
    ids=["another_gelu", "swapped_halves", "no_clamp"],
)
def test_a_wrong_activation(variant, activation):
    family = "saturating" if variant == "clamped_swiglu" else "gaussian"
    builder = modules.mlp(activation=activation)
    assert wrong_tensors(builder, MLP, variant=variant, family=family, only=["output"])


@pytest.mark.slow
def test_the_exact_gelu_is_not_the_tanh_form_even_under_hoppers_limits():
    judged = functools.partial(wrong_tensors, op=MLP, family="negative_tail", **HOPPER)
    assert not judged(modules.mlp(linears.fused(matmul=truncating_matmul)))
    assert judged(modules.mlp(activation=F.gelu), only=["output"])


def without_centring(x, gamma, beta, eps):
    return modules.torch_norm(x, gamma, None, eps) + beta


def with_another_eps(x, gamma, beta, eps):
    return modules.torch_norm(x, gamma, beta, eps / 10)


def with_constant_statistics(x, gamma, beta, eps):
    variance, mean = torch.var_mean(x.detach().float(), dim=-1, keepdim=True, correction=0)
    return ((x - mean) * (variance + eps).rsqrt() * gamma + beta).to(x.dtype)


def with_half_of_gammas_gradient(x, gamma, beta, eps):
    return modules.torch_norm(x, (gamma + gamma.detach()) / 2, beta, eps)


@pytest.mark.parametrize(
    ("norm", "family", "tensor"),
    [
        (without_centring, "gaussian", "output"),
        (with_another_eps, "variance_near_eps", "output"),
        (with_constant_statistics, "gaussian", "grad_input"),
        (with_half_of_gammas_gradient, "gaussian", "grad_layer_norm_weight"),
    ],
)
def test_a_wrong_norm(norm, family, tensor):
    wrong = wrong_tensors(modules.norm_linear(norm=norm), NORM_LINEAR, family=family)
    assert next(iter(wrong)) == tensor


def test_a_returned_norm_output_must_carry_its_gradient():
    def builder(case):
        call = modules.norm_linear()(case)
        return lambda x: (lambda y, n: (y, n.detach()))(*call(x))

    wrong = wrong_tensors(builder, NORM_LINEAR, variant="return_layernorm_output")
    assert "grad_input" in wrong
    assert "layernorm_output" not in wrong


@pytest.mark.parametrize(
    ("operand", "family", "tensor"),
    [("x", "faint_blocks", "output"), ("x_t", "identity_gradient", "grad_fc2_weight")],
)
def test_a_coarser_block_inside_the_chain_shows_in_the_faint_lines(operand, family, tensor):
    def quantize(matrix, name):
        return linears.microscaled(matrix, name, block=64 if name == operand else 32)

    right = linears.fused(linears.microscaled)
    judged = functools.partial(wrong_tensors, op=MLP, recipe="mxfp8", family=family)
    assert not judged(modules.mlp(right))
    wrong = judged(modules.mlp(right, linears.fused(quantize)), only=["output", tensor])
    assert wrong[tensor].suspects


@pytest.mark.parametrize("layer", [0, slow(1)])
@pytest.mark.parametrize(
    ("operand", "family"),
    [
        ("weight", "faint_weight_columns"),
        ("dy_t", "faint_weight_columns"),
        ("weight_t", "faint_weight_rows"),
        ("x_t", "faint_weight_rows"),
    ],
)
def test_a_coarser_block_along_a_sum_shows_in_each_layer(operand, family, layer):
    layers = [schemes.linear(), schemes.linear()]
    layers[layer] = schemes.linear(operand, block=(1, 64))
    shown = planting.SHOWN_BY[operand].format(f"fc{layer + 1}_weight")
    assert wrong_tensors(modules.mlp(*layers), MLP, "mxfp8", family=family, only=[shown])


def disturbing(row_of):
    """Makes one row of the output wrong by about the recipe's noise."""

    def change(y, x, case):
        return y * torch.where(torch.arange(len(y), device=y.device) == row_of(x), 1.03, 1)[:, None]

    return linears.after(lambda y, x, case: change(y, x, case).to(y.dtype), modules.norm_linear())


def test_a_row_fails_if_it_is_the_same_on_fresh_seeds_or_on_nearby_inputs():
    judged = functools.partial(wrong_tensors, op=NORM_LINEAR, only=["output"])
    assert judged(disturbing(lambda x: len(x) - 1))["output"].suspects == {"row 191"}
    assert "on the data" in judged(disturbing(lambda x: x[:, 0].argmax()))["output"].problem


def test_a_row_that_moves_with_the_last_bits_of_the_inputs_is_bad_luck():
    by_luck = disturbing(lambda x: x.view(torch.int16).sum() % len(x))
    assert not wrong_tensors(by_luck, NORM_LINEAR, only=["output"])


@pytest.mark.parametrize("excusable", [False, True])
def test_retries_end_at_a_slight_failure_unless_an_xfail_may_excuse_it(excusable, monkeypatch):
    def faulty(case):
        case.params["bias"].register_hook(lambda grad: grad * 2 if seen[-1] == "tiny" else grad)
        return linears.after(with_a_wrong_row, modules.norm_linear())(case)

    def with_a_wrong_row(y, x, case):
        seen.append("tiny" if case.params["weight"].abs().max() < 0.05 else "usual")
        return torch.cat([y[:-1], y[-1:] + 0.03 * y[-1:].detach() * bool(x.abs().max() > 20)])

    seen, config = [], config_of(faulty, NORM_LINEAR, shapes="static")
    known = {family.name: family for family in config.op.families}
    again = dataclasses.replace(known["negative_peak_first"], name="again")
    families = known["gaussian"], known["negative_peak_first"], again, known["tiny"]
    calls = [dataclasses.replace(config.inputs, family=family) for family in families]
    monkeypatch.setattr(numerics, "_all_inputs", lambda config: calls)
    xfail = entry("xfail", "numerics", match=re.compile("negative_peak_first"))
    with only("numerics"):
        row = run_cell(config, [xfail] * excusable).row
    slight = check(row, "numerics", "output")
    assert slight.outcome == "failed"
    assert ("[again]" in slight.detail) == excusable
    assert check(row, "numerics", "grad_bias").detail.startswith("[tiny]")
    assert ("rows are ignored after" in check(row, "numerics", "grad_weight").detail) != excusable


def test_a_problem_with_the_whole_tensor_stands_only_if_it_comes_back():
    whole = Verdict(0.5, 0.1, "too far", tentative=True)
    assert whole.retried(Verdict(0.01, 0.1)).problem is None
    assert whole.retried(dataclasses.replace(whole, value=0.4)) == whole
    assert whole.retried(Verdict(None, None, "NaN")).problem == "NaN"


def test_a_search_frees_its_tensors_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        wrong_tensors(modules.mlp(), MLP, "fp8_current", "ragged", family="holes")
        assert not [found for found in gc.get_objects() if type(found) in (Step, Operand)]
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_failing_mlp_fails_its_cell_and_its_forward_pass_does_not():
    builder = modules.mlp(linears.fused(), planting.leaving_unquantised("x_t"))
    row = judge(builder, MLP, shapes="auto")
    assert failed_checks(row) == {"numerics", "state"}
    assert [c.tensor for c in row.checks if c.outcome == "failed" and c.tensor] == [
        "grad_fc2_weight"
    ]


@pytest.mark.slow
def test_stochastic_rounding_in_a_chain_is_told_from_rounding_to_nearest(monkeypatch):
    judged = functools.partial(wrong_tensors, reference.module, MLP, "nvfp4")
    assert not judged()
    nearest = NVFP4BlockScaling(disable_stochastic_rounding=True)
    monkeypatch.setattr(reference, "_recipe", lambda case: nearest)
    wrong = judged(only=["output", "grad_fc2_weight"])
    assert "24 calls" in wrong["grad_fc2_weight"].problem


@pytest.mark.slow
def test_nvfp4s_ties_may_break_any_way_and_still_hide_no_unquantised_operand(monkeypatch):
    monkeypatch.setattr(NVFP4Quantizer, "rowwise", planting.nvfp4_in_another_order)
    judged = functools.partial(wrong_tensors, op=MLP, recipe="nvfp4", variant="nearest_rounding")
    assert not judged(reference.module)

    def quantize(matrix, operand):
        quantizer = NVFP4Quantizer(block=(16, 16) if operand == "weight" else (1, 16))
        return quantizer.rowwise(matrix).dequantize(), matrix.new_ones(())

    faulty = linears.only_in("x", linears.unquantised, quantize)
    builder = modules.mlp(linears.fused(quantize), linears.fused(faulty))
    assert "fc2_input left unquantised" in judged(builder, only=["output"])["output"].problem


@only("state")
def test_delayed_scaling_is_followed_through_a_chain(monkeypatch):
    judged = functools.partial(judge, reference.module, NORM_LINEAR, "fp8_delayed", shapes="auto")
    assert check(judged(), "state").outcome == "passed"
    recipe = reference.reference.DelayedScaling(amax_compute_algo="most_recent")
    monkeypatch.setattr(reference, "_recipe", lambda case: recipe)
    assert check(judged(), "state").detail.startswith("[step_4] output")
