"""A gradient that somebody wrote is judged in any mode, and autograd's of a rounding is not."""

import pytest
import torch
import torch.nn.functional as F
from torchao import quantization as ao
from torchao.quantization import qat

import quantcheck
from suites.unit.audits import LAYERS, call, computing, failed, int8, mlp, recipes, trained


def with_a_gain_in_each_gradient(model):
    for layer in model[::2]:
        layer.weight.register_hook(lambda gradient: gradient * 1.02)
    return model.eval()


def straight_through(self, x):
    return F.linear(x, self.weight + (int8(self.weight) - self.weight).detach(), self.bias)


@pytest.mark.parametrize(
    "build",
    [
        lambda: computing(straight_through, mlp(torch.float32)),
        pytest.param(lambda: trained(original=mlp(torch.float32)), marks=pytest.mark.slow),
    ],
)
def test_gradients_that_are_wrong_in_every_layer_fail_in_evaluation_mode(build):
    assert quantcheck.audit(build().eval(), call(torch.float32)).ok
    report = quantcheck.audit(with_a_gain_in_each_gradient(build()), call(torch.float32))
    assert failed(report) == {(name, "grad_weight"): "gain" for name in LAYERS}


def fp8(values):
    scale = values.detach().abs().max() / 448
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("rounded", [int8, fp8])
def test_code_for_inference_has_no_gradient_to_judge(rounded):
    model = computing(lambda s, x: F.linear(x, rounded(s.weight), s.bias), mlp(torch.float32)[:1])
    report = quantcheck.audit(model.eval(), call(torch.float32))
    assert report.ok, report
    assert list(report.layers.outcome) == ["passed", "passed", "skipped"]


def test_a_layer_that_is_trained_and_gives_no_gradient():
    model = mlp(torch.float32).train()
    model[2].forward = lambda x: F.linear(x, model[2].weight.detach(), model[2].bias)
    report = quantcheck.audit(model, call(torch.float32))
    assert failed(report) == {("2", "grad_weight"): "no_gradient"}


def aware(dtype):
    model = mlp(dtype)[:1].train()
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model, qat.QATConfig(config, step="prepare"))
    return model


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_torchaos_straight_through_estimator(dtype):
    report = quantcheck.audit(aware(dtype), call(dtype))
    assert report.ok, report
    assert recipes(report, "grad_input") == {"0": "unquantised+int4-32x1"}
    assert recipes(report, "grad_weight") == {"0": "unquantised+int8-column-zero_point"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "fault"),
    [
        (torch.bfloat16, lambda gradient, weight: gradient * 1.02),
        (torch.float32, lambda gradient, weight: gradient * (weight.abs() > 0.01)),
        (torch.float32, lambda gradient, weight: gradient * 0),
    ],
    ids=["a gain", "zeros where nothing is clipped", "only zeros"],
)
def test_a_fault_behind_that_estimator(dtype, fault):
    model = aware(dtype)
    model[0].weight.register_hook(lambda gradient: fault(gradient, model[0].weight))
    assert list(failed(quantcheck.audit(model, call(dtype)))) == [("0", "grad_weight")]
