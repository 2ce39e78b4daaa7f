"""Unusual weights and layers, on which an audit could give a wrong verdict."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao import quantization as ao

import quantcheck
from suites.unit.audits import LAYERS, PLANTED, call, failed, mlp, recipes, served, static, trained

FORWARD = PLANTED, "forward"


@pytest.mark.parametrize(("scale", "cause"), [(torch.nan, "nan"), (0.0, "unwritten")])
def test_a_scale_that_was_never_loaded_fails_without_an_original(scale, cause):
    model = served()[:3]
    model[2].weight.scale.fill_(scale)
    assert failed(quantcheck.audit(model, call())) == {FORWARD: cause}


def test_a_master_weight_that_is_not_finite_fails():
    model = mlp()[:3]
    model[2].weight.data[3, 5] = torch.nan
    assert failed(quantcheck.audit(model, call()))[FORWARD] == "nan"


def test_a_weight_that_starts_at_zero_has_the_right_gradients():
    original = mlp()
    nn.init.zeros_(original[2].weight)
    report = quantcheck.audit(trained(original=original), call(), recipe="fp8_current")
    assert list(report.layers.outcome) == ["passed"] * len(report.layers)
    assert PLANTED in recipes(report, "grad_input")


def test_a_bias_that_quantising_dropped():
    model = served()
    model[2].bias = None
    assert list(failed(quantcheck.audit(model, call(), original=mlp()))) == [FORWARD]


class Wrapper(nn.Module):
    def __init__(self, linear, gain=1.0):
        super().__init__()
        self.linear, self.gain = linear, gain

    def forward(self, x):
        weight = self.linear.weight.float()
        scale = weight.abs().amax(dim=1, keepdim=True) / 127
        decoded = (weight / scale).round() * scale * self.gain
        return functional.linear(x, decoded, self.linear.bias)


def test_a_wrapper_that_only_uses_its_layers_weight_is_the_layer():
    model = mlp(torch.float32)
    for name in LAYERS:
        model[int(name)] = Wrapper(model[int(name)], 1.02 if name == PLANTED else 1.0)
    with torch.no_grad():
        report = quantcheck.audit(model, call(torch.float32))
    assert failed(report) == {FORWARD: "gain"}
    assert list(recipes(report)) == LAYERS


def test_a_quiet_call_beside_a_loud_one_does_not_make_a_scale_stale():
    model, quiet = static()[:1], (call()[0] * 2.0**-15,)
    assert failed(quantcheck.audit(model, quiet)) == {("0", "forward"): "stale_scale"}
    assert quantcheck.audit(model, quiet, call()).ok


def test_a_gain_is_found_though_the_bias_drowns_the_real_product():
    model, quiet = served()[:1], (call()[0] * 2.0**-12,)
    assert quantcheck.audit(model, quiet, original=mlp()[:1]).ok
    model[0].weight.scale.mul_(1.02)
    assert list(failed(quantcheck.audit(model, quiet, original=mlp()[:1]))) == [("0", "forward")]


def test_codes_that_were_truncated_in_every_layer_are_no_calibration():
    model = mlp(torch.float32)
    for name in LAYERS:
        weight = model[int(name)].weight.data
        scale = weight.abs().amax(dim=1, keepdim=True) / 127
        weight.copy_((weight / scale).trunc() * scale)
    with torch.no_grad():
        report = quantcheck.audit(model, call(torch.float32), original=mlp(torch.float32))
    assert [layer for layer, _ in failed(report)] == LAYERS


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantised_tensors_do_not_end_the_process():
    original = mlp(torch.float32)[:1]
    model = torch.ao.quantization.quantize_dynamic(copy.deepcopy(original))
    report = quantcheck.audit(model, call(torch.float32), original=original)
    assert list(recipes(report)) == ["0"]


@pytest.mark.slow
def test_a_scale_for_each_row_is_told_from_one_for_a_tile_without_an_original():
    config = functools.partial(ao.Float8WeightOnlyConfig, weight_dtype=torch.float8_e5m2)
    original = nn.Sequential(nn.Linear(128, 128)).bfloat16()
    report = quantcheck.audit(served(config, original), call())
    assert recipes(report) == {"0": "unquantised+e5m2-row"}


def test_two_rows_of_one_size_have_a_scale_each_without_an_original():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(768, 2)).bfloat16()
    original[0].weight.data[:, 0] = torch.tensor([0.0400, 0.0403])
    report = quantcheck.audit(served(ao.Int8WeightOnlyConfig, original), call(width=768))
    assert recipes(report) == {"0": "unquantised+int8-row"}


def test_a_gain_in_every_layer_does_not_hide_the_recipe():
    original = mlp(torch.float32)[:1]
    model = served(ao.Int8WeightOnlyConfig, original)
    model[0].weight.scale.mul_(1.1)
    report = quantcheck.audit(model, call(torch.float32), original=original)
    assert failed(report) == {("0", "forward"): "gain"}
    assert recipes(report) == {"0": "unquantised+int8-row"}
