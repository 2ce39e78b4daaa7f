"""Each fault is planted in one layer, and must be found there and nowhere else."""

import dataclasses

import pytest
import torch
from torchao import quantization as ao
from torchao.float8 import CastConfig

import quantcheck
from suites.unit.audits import (
    PLANTED,
    call,
    failed,
    mlp,
    recipes,
    report_with_a_gain,
    served,
    static,
    trained,
)

FORWARD = PLANTED, "forward"
SERVED = [
    ao.Float8WeightOnlyConfig,
    pytest.param(ao.Int8DynamicActivationInt8WeightConfig, marks=pytest.mark.slow),
]


def test_a_layer_left_unquantised_is_named_and_fails_a_given_recipe():
    model = served(leaving=[PLANTED])
    report = quantcheck.audit(model, call())
    assert report.ok
    assert recipes(report) == {"0": "w8a16_fp8", PLANTED: "unquantised", "4": "w8a16_fp8"}
    assert report.flops == pytest.approx({"w8a16_fp8": 0.6, "unquantised": 0.4})
    assert failed(quantcheck.audit(model, call(), recipe="w8a16_fp8")) == {FORWARD: "unquantised"}
    assert quantcheck.audit(model, call(), recipe={"*": "w8a16_fp8", PLANTED: "bf16"}).ok


@pytest.mark.parametrize("config", SERVED)
def test_a_neighbours_scales(config):
    model = served(config)
    model[2].weight.scale.copy_(model[4].weight.scale)
    assert failed(quantcheck.audit(model, call(), original=mlp())) == {FORWARD: "scales"}


@pytest.mark.parametrize("config", SERVED)
def test_two_swapped_rows_are_found_though_the_sample_has_a_third_of_them(config):
    wrong = mlp()
    wrong[2].weight.data[[70, 71]] = wrong[2].weight.data[[71, 70]]
    report = quantcheck.audit(served(config, wrong), call(), original=mlp().state_dict())
    assert failed(report) == {FORWARD: "permuted"}
    assert "row 70 is the original's 71" in str(report) or "row 71 is the original's 70" in str(
        report
    )


def test_a_gain_of_two_percent():
    report = report_with_a_gain()
    assert failed(report) == {FORWARD: "gain"}
    assert not report.ok
    assert "a constant gain of 1.02" in str(report)
    row = report.layers.set_index("layer").loc[PLANTED]
    assert row.value > row.limit


@pytest.mark.parametrize("factor", [1 / 8, 2**15])
def test_a_stale_static_scale(factor):
    model = static()
    model[2].scales[0] *= factor
    report = quantcheck.audit(model, call(), original=mlp())
    assert failed(report) == {FORWARD: "stale_scale"}
    assert list(report.layers.staleness) == pytest.approx([1, 1 / factor, 1], rel=0.1)
    lost = report.layers.saturated if factor < 1 else report.layers.underflowed
    assert lost[1] > 0.02 > lost[0]


def test_a_wrong_gradient_format():
    model = trained()
    e4m3 = CastConfig(target_dtype=torch.float8_e4m3fn)
    names = "cast_config_grad_output", "cast_config_grad_output_for_grad_weight"
    model[2].config = dataclasses.replace(model[2].config, **dict.fromkeys(names, e4m3))
    report = quantcheck.audit(model, call(), recipe="fp8_current")
    assert failed(report) == {(PLANTED, "grad_input"): "format", (PLANTED, "grad_weight"): "format"}
    assert recipes(report, "grad_input")[PLANTED] == "e4m3-tensor+e4m3-tensor"


def test_a_gradient_with_a_gain_fits_no_recipe():
    model = trained()
    model[2].weight.register_hook(lambda gradient: gradient * 1.02)
    assert failed(quantcheck.audit(model, call())) == {(PLANTED, "grad_weight"): "gain"}


@pytest.mark.parametrize("mode", ["aot_eager", pytest.param("default", marks=pytest.mark.slow)])
def test_a_fault_that_only_compiling_brings(mode):
    model = served()
    model[2].register_forward_hook(
        lambda m, args, y: y * 1.02 if torch.compiler.is_compiling() else y
    )
    report = quantcheck.audit(model, call(), original=mlp(), mode=mode)
    assert failed(report) == {FORWARD: "gain"}
    assert report.first_wrong == PLANTED
    assert set(report.layers["mode"]) == {mode}


def test_power_of_two_scales_in_other_blocks_fail_though_real_values_are_the_same():
    report = quantcheck.audit(trained("rowwise").requires_grad_(False), call(), recipe="mxfp8")
    assert set(failed(report).values()) == {"granularity"}
    assert set(recipes(report).values()) == {"fp8_rowwise"}


def test_a_declared_recipe_is_held_to_its_conventions_and_a_name_is_not():
    row = {"format": "e4m3", "scale": "amax", "block": "row"}
    model, given = served()[:1], {"original": mlp()[:1]}

    def declared(**keys):
        return quantcheck.declare_recipe("mine", input="unquantised", weight=row | keys)

    assert quantcheck.audit(model, call(), recipe="w8a16_fp8", **given).ok
    assert quantcheck.audit(model, call(), recipe=declared(scale_dtype="input"), **given).ok
    report = quantcheck.audit(model, call(), recipe=declared(), **given)
    assert failed(report) == {("0", "forward"): "conventions"}
    assert report.layers.conventions[0] == "scale_dtype='input' for weight"


def compensated(original, layers):
    """As GPTQ does, it moves each weight a little before it is rounded."""
    for name in layers:
        weight = original.get_submodule(name).weight.data
        moved = weight + torch.randn_like(weight) * weight.std(dim=1, keepdim=True) / 50
        weight.copy_(
            moved.clamp(*(sign * weight.abs().amax(dim=1, keepdim=True) for sign in (-1, 1)))
        )
    return served(original=original)


@pytest.mark.slow
def test_weights_that_are_not_the_nearest_are_calibrated_only_if_most_layers_have_them():
    report = quantcheck.audit(compensated(mlp(), ["0", "2", "4"]), call(), original=mlp())
    assert report.ok
    assert report.layers.distance.between(1.1, 1.6).all()
    assert "calibrated" in str(report)
    alone = quantcheck.audit(compensated(mlp(), [PLANTED]), call(), original=mlp())
    assert failed(alone) == {FORWARD: "not_nearest"}
