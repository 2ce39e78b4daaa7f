"""A norm that is fused with its layers, as in TransformerEngine, is judged as a whole."""

import copy
import functools

import pytest
import torch
from torch import nn

import quantcheck
from quantcheck import reference
from suites.unit.audits import call, failed, recipes

LINEAR, MLP = reference.LayerNormLinear, reference.LayerNormMLP
GEMMS = ["forward", "grad_input", "grad_weight"]
slow = pytest.mark.slow


def fused(kind, features=128, **options):
    torch.manual_seed(0)
    module = kind(128, features, device="cpu", params_dtype=torch.bfloat16, **options)
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 20 * (parameter.dim() == 1)
    return nn.Sequential(module)


def audited(model, computed, **given):
    with reference.autocast(recipe=computed):
        return quantcheck.audit(model, call(), **given)


@pytest.mark.parametrize(
    ("kind", "recipe", "options"),
    [
        (MLP, "fp8_current", {"features": 512, "activation": "swiglu", "normalization": "RMSNorm"}),
        (LINEAR, "mxfp8", {"features": 512, "zero_centered_gamma": True}),
        (LINEAR, "fp8_rowwise", {"return_bias": True, "return_layernorm_output": True}),
        (MLP, "fp8_delayed", {}),
        pytest.param(reference.Linear, "fp8_delayed", {}, marks=slow),
        pytest.param(MLP, "nvfp4", {}, marks=slow),
    ],
)
def test_its_recipe_is_found_and_it_is_left_as_it_was(kind, recipe, options):
    model = fused(kind, **options)
    if recipe == "fp8_delayed":
        with reference.autocast(recipe=recipe):
            y = model(*call())
        y.square().mean().backward()
    before = copy.deepcopy(model.state_dict())
    report = audited(model, recipe)
    assert report.ok, report
    assert [recipes(report, gemm) for gemm in GEMMS] == [{"0": recipe}] * 3
    assert 0.01 < report.layers.error[0] < 0.3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "recipe"), [(LINEAR, "fp8_current"), (MLP, "nvfp4")])
@torch.no_grad()
def test_a_gain(kind, recipe):
    model = fused(kind)
    model[0].register_forward_hook(lambda module, args, y: y * 1.02)
    assert failed(audited(model, recipe)) == {("0", "forward"): "gain"}


@pytest.mark.parametrize("option", ["fuse_wgrad_accumulation", "delay_wgrad_compute"])
@pytest.mark.parametrize("kind", [LINEAR, pytest.param(reference.Linear, marks=slow)])
def test_a_weights_gradient_that_bypasses_autograd(kind, option):
    model = fused(kind, **{option: True})
    weight = model[0].weight
    weight.main_grad, weight.grad = torch.ones(weight.shape), torch.ones_like(weight)
    report = audited(model, "fp8_current")
    assert list(report.layers.outcome) == ["passed"] * 3, report
    model[0].backward_dw()
    assert (weight.main_grad.unique().tolist(), weight.grad.unique().tolist()) == ([1], [1])


def test_a_gradient_in_the_other_format_fails_only_if_a_recipe_is_given():
    computed = reference.Float8CurrentScaling(fp8_format=reference.Format.E4M3)
    report = audited(fused(LINEAR), computed)
    assert (report.ok, recipes(report, "grad_input")) == (True, {"0": "e4m3-tensor+e4m3-tensor"})
    report = audited(fused(LINEAR), computed, recipe="fp8_current")
    assert failed(report) == {("0", gemm): "format" for gemm in GEMMS[1:]}


@slow
def test_a_gain_in_the_output_alone_beside_gradients_that_round_at_random():
    model = fused(MLP)
    model[0].register_forward_hook(lambda module, args, y: y + y.detach() * 0.02)
    assert failed(audited(model, "nvfp4", recipe="nvfp4")) == {("0", "forward"): "gain"}


def test_a_gain_in_a_gradient():
    model = fused(LINEAR)
    model[0].weight.register_hook(lambda gradient: gradient * 1.02)
    assert failed(audited(model, "fp8_current")) == {("0", "grad_weight"): "gain"}


@torch.no_grad()
def test_blocks_that_differ_only_in_what_underflows():
    report = audited(fused(LINEAR), "fp8_rowwise", recipe="mxfp8")
    assert failed(report) == {("0", "forward"): "granularity"}


def test_rows_that_are_not_the_originals():
    original, model = fused(MLP), fused(MLP)
    model[0].fc2_weight.data = original[0].fc2_weight.data.roll(1, dims=0)
    assert failed(audited(model, "mxfp8", original=original)) == {("0", "forward"): "changed"}


def test_one_that_refuses_the_probes_is_not_passed():
    def refuse(module, args):
        assert args[0].dim() == 3, "a batch of sequences"

    model = fused(LINEAR)
    model[0].register_forward_pre_hook(refuse)
    assert failed(audited(model, "mxfp8")) == {("0", "forward"): "unjudged"}


def keyed(change):
    """A hook that changes only the model's own call, which alone has a keyword."""
    return lambda module, args, kwargs, y: change(y, module, *args) if kwargs else None


class Keyed(nn.Sequential):
    def forward(self, x):
        return self[0](x, is_first_microbatch=None)


def unquantised(y, module, x):
    with reference.autocast(enabled=False), torch._C.DisableTorchFunction():
        return module.forward(x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda y, *_: y, None),
        (lambda y, *_: y * 1.02, "gain"),
        (lambda y, *_: y.index_fill(1, torch.tensor(5), 0), "changed"),
        (lambda y, *_: y.index_fill(2, torch.tensor(5), torch.nan), "nan"),
        (unquantised, "unquantised"),
    ],
)
@torch.no_grad()
def test_a_fault_in_the_real_call_alone(change, cause):
    model = Keyed(*fused(LINEAR))
    model[0].register_forward_hook(keyed(change), with_kwargs=True)
    assert failed(audited(model, "fp8_current")).get(("0", "forward")) == cause


@pytest.mark.parametrize("tokens", [slice(-16, None), slice(128, 256)])
@pytest.mark.parametrize("gain", [1.0, 1.03])
@torch.no_grad()
def test_some_tokens_of_a_long_call(tokens, gain):
    def change(module, args, y):
        if y.numel() > 128 * 128:
            y.view(-1, 128)[tokens] *= gain

    model = fused(LINEAR)
    model[0].register_forward_hook(change)
    with reference.autocast(recipe="fp8_current"):
        assert quantcheck.audit(model, call(tokens=328)).ok == (gain == 1)


@pytest.mark.parametrize(("kind", "name"), [(LINEAR, "weight"), (MLP, "fc1_weight")])
@pytest.mark.parametrize("run", [2, 5])
@torch.no_grad()
def test_one_run_of_many_features(kind, name, run):
    def scale(gain, module, *_):
        weight = getattr(module, name)
        weight.data = weight.data.clone()
        weight.data[128 * run : 128 * (run + 1)] *= gain

    model, kept = fused(kind, 1024), []
    model[0].register_forward_pre_hook(lambda module, _: kept.append(getattr(module, name).data))
    model[0].register_forward_pre_hook(functools.partial(scale, 1.04))
    model[0].register_forward_hook(lambda m, *_: setattr(getattr(m, name), "data", kept.pop()))
    assert failed(audited(model, "mxfp8", recipe="mxfp8")).keys() == {("0", "forward")}


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (LINEAR, "fp8_current"),
        pytest.param(MLP, "mxfp8", marks=slow),
        pytest.param(reference.Linear, "mxfp8", marks=slow),
    ],
)
def test_weights_that_are_stored_quantised(kind, recipe):
    original = fused(kind, 512)
    with reference.quantized_model_init(recipe=recipe):
        model = fused(kind, 512)
    model.load_state_dict(original.state_dict())
    for given in (None, original):
        report = audited(model, recipe, original=given)
        passed = report.layers[report.layers.outcome == "passed"]
        assert list(passed.recipe) == [recipe] * (
            2 if kind is reference.Linear and not given else 3
        )
        assert report.ok, report
    weight = next(each for each in model.parameters() if each.dim() == 2)
    with torch.no_grad():
        weight.copy_(weight.dequantize().roll(1, dims=0))
    assert failed(audited(model, recipe, original=original)).keys() >= {("0", "forward")}


@slow
def test_a_gain_in_a_gradient_that_rounds_at_random():
    model = fused(MLP)
    model[0].fc1_weight.register_hook(lambda gradient: gradient * 1.02)
    assert failed(audited(model, "nvfp4", recipe="nvfp4")) == {("0", "grad_weight"): "gain"}
