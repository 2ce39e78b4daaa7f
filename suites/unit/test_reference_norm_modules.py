"""LayerNormLinear and LayerNormMLP, and the rules that they share with Linear."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from quantcheck.reference_impl.activations import ACTIVATIONS, ActivationFunction
from suites.unit.helpers import DEVICE
from suites.unit.reference_modules import (
    LINEAR,
    MLP,
    NORMED,
    WIDTH,
    assert_same,
    batch,
    build,
    compiled,
    every_module,
    step,
    under,
)

CURVES = {
    ("gelu", "geglu"): lambda u: F.gelu(u, approximate="tanh"),
    ("qgelu", "qgeglu"): lambda u: u * torch.sigmoid(1.702 * u),
    ("relu", "reglu"): F.relu,
    ("srelu", "sreglu"): lambda u: F.relu(u) ** 2,
    ("silu", "swiglu"): F.silu,
    (None, "glu"): torch.sigmoid,
}
CLAMP = {"limit": 0.125, "alpha": 1.5, "glu_linear_offset": 0.5}


def activate(name, h):
    u, v = h.chunk(2, dim=-1)
    for (plain, gated), curve in CURVES.items():
        if name in (plain, gated):
            return curve(h) if name == plain else curve(u) * v
    u = u.clamp(max=0.125)
    return u * torch.sigmoid(1.5 * u) * (v.clamp(-0.125, 0.125) + 0.5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_mlp_agrees_with_autograd(name):
    constants = CLAMP if name == "clamped_swiglu" else None
    m = build(MLP, torch.float32, activation=name, activation_params=constants)

    def expected(x):
        h = F.layer_norm(x, (WIDTH,), m.layer_norm_weight, m.layer_norm_bias)
        h = activate(name, F.linear(h, m.fc1_weight, m.fc1_bias))
        return F.linear(h, m.fc2_weight, m.fc2_bias)

    x = batch(dtype=torch.float32)
    torch.testing.assert_close(step(m, m, x), step(expected, m, x))


def test_clamped_swiglus_gradient_passes_at_exactly_the_limit():
    inp = torch.tensor([[7.0, 7.0], [7.5, -7.5]])
    gradient = ActivationFunction("clamped_swiglu").backward(inp, torch.ones(2, 1))
    assert gradient.bool().tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_the_returned_bias_and_norm_output_are_differentiable(normalization):
    options = {"return_bias": True, "return_layernorm_output": True, "zero_centered_gamma": True}
    m = build(NORMED, torch.float32, normalization=normalization, eps=0.01, **options)

    def expected(x):
        if normalization == "RMSNorm":
            h = F.rms_norm(x, (WIDTH,), 1 + m.layer_norm_weight, eps=0.01)
        else:
            h = F.layer_norm(x, (WIDTH,), 1 + m.layer_norm_weight, m.layer_norm_bias, eps=0.01)
        return F.linear(h, m.weight), m.bias, h

    x = batch(dtype=torch.float32).detach().view(4, 16, WIDTH).requires_grad_()
    torch.testing.assert_close(step(m, m, x), step(expected, m, x))


def test_the_gemm_after_a_norm_is_linears():
    normed, linear = build(NORMED, return_layernorm_output=True), build(LINEAR)
    linear.weight, linear.bias = normed.weight, normed.bias
    output, normalized = under("nvfp4", normed)(batch())
    assert_same(output, under("nvfp4", linear)(normalized))


@pytest.mark.parametrize(
    ("cls", "recipe", "options", "frozen"),
    [
        (NORMED, "bf16", {"return_layernorm_output": True, "return_bias": True}, ()),
        (NORMED, "fp8_rowwise", {"normalization": "RMSNorm", "bias": False}, ("weight",)),
        (NORMED, "mxfp8", {}, ("input", "layer_norm_weight", "layer_norm_bias")),
        (MLP, "fp8_current", {"activation": "swiglu", "return_bias": True}, ("input",)),
        (MLP, "bf16", {"bias": False, "normalization": "RMSNorm"}, ("fc2_weight",)),
    ],
)
def test_compiled_equals_eager_bit_for_bit(cls, recipe, options, frozen):
    module, x = build(cls, **options), batch()
    expected = step(under(recipe, module), module) | dict.fromkeys(frozen)
    for name in frozen:
        (x if name == "input" else getattr(module, name)).requires_grad_(False)
    assert_same(step(under(recipe, module), module, x), expected)
    assert_same(step(compiled(under(recipe, module)), module, x), expected)


def test_stochastic_rounding_under_inductor_draws_what_eager_draws():
    module = build(MLP, activation="geglu", return_layernorm_output=True)
    call = under("nvfp4", module)
    assert_same(step(compiled(call, backend="inductor"), module), step(call, module))


@pytest.mark.parametrize(
    ("cls", "recipe"), [(LINEAR, "nvfp4"), (NORMED, "mxfp8"), (MLP, "fp8_block")]
)
def test_a_dynamic_token_count_compiles_once(cls, recipe):
    module, counter = build(cls), CompileCounterWithBackend("aot_eager")
    call = compiled(under(recipe, module), backend=counter)
    for tokens in (96, 32, 288):
        x = batch(tokens)
        torch._dynamo.mark_dynamic(x, 0)
        assert_same(step(call, module, x), step(under(recipe, module), module, x))
    assert counter.frame_count == 1


def test_torch_autocast_casts_every_parameter_and_returns_gradients_in_its_dtype():
    module, x = build(MLP).float(), batch().detach().float().requires_grad_()

    def call(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return under("mxfp8", module)(x)

    narrow = build(MLP)
    expected = step(under("mxfp8", narrow), narrow)
    expected = {name: t if name == "output0" else t.float() for name, t in expected.items()}
    assert_same(step(call, module, x), expected)
    assert_same(step(compiled(call), module, x), expected)


@every_module
def test_a_module_built_on_meta_takes_the_parameters_that_it_is_given(cls):
    real, module = build(cls), build(cls, device="meta")
    for name, parameter in real.named_parameters():
        setattr(module, name, nn.Parameter(parameter.detach()))
    assert_same(step(under("fp8_delayed", module), module), step(under("fp8_delayed", real), real))


@every_module
def test_no_tokens_give_zero_gradients(cls):
    module = build(cls)
    results = step(under("mxfp8", module), module, batch(0))
    assert not any(tensor.any() for tensor in results.values())


def replaced(name, change):
    def spoil(module, x):
        setattr(module, name, nn.Parameter(change(getattr(module, name).detach())))
        return x

    return spoil


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda _, x: x[:, :32], ValueError, "last dimension must be hidden_size"),
        (lambda _, x: x[:48], ValueError, "token count divisible by"),
        (lambda _, x: x.float(), TypeError, "must have the parameters"),
        (replaced("fc2_bias", torch.Tensor.float), TypeError, "fc2_bias is torch.float32"),
        (replaced("layer_norm_bias", torch.Tensor.half), TypeError, "layer_norm_bias is torch"),
        (replaced("layer_norm_weight", lambda t: t[:1]), ValueError, "weight must have the shape"),
        (replaced("fc1_bias", lambda t: t[:1]), ValueError, "fc1_bias must have the shape"),
    ],
)
def test_bad_input_names_the_rule_in_eager_and_compiled(spoil, error, words):
    module = build(MLP)
    call, x = under("mxfp8", module), spoil(module, batch().detach())
    with pytest.raises(error, match=words):
        call(x)
    for dynamic in (False, True):
        with pytest.raises(torch._dynamo.exc.Unsupported) as caught:
            compiled(call, dynamic=dynamic)(x)
        # What follows is a traceback, whose source lines could hold the words by accident.
        assert words in str(caught.value).split("from user code")[0]


@pytest.mark.parametrize(
    ("act", "error", "words"),
    [
        (lambda: MLP(16, 16, activation="tanh"), ValueError, "one of gelu"),
        (lambda: MLP(16, 16, activation_params={"limit": 1}), ValueError, "for clamped_swiglu"),
        (lambda: MLP(16, 16, ub_overlap_ag=True), NotImplementedError, "ub_overlap_ag"),
        (lambda: NORMED(16, 16, parallel_mode="row"), NotImplementedError, "all of its features"),
        (lambda: NORMED(16, 16, normalization="BatchNorm"), ValueError, "LayerNorm or RMSNorm"),
        (lambda: build(NORMED)(batch(), fp8_grad=True), NotImplementedError, "fp8_grad"),
        (lambda: build(NORMED)(batch(), fp8_output=True), ValueError, "needs a recipe"),
    ],
)
def test_bad_arguments_name_the_rule(act, error, words):
    with pytest.raises(error, match=words):
        act()
