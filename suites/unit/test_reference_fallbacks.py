"""Each eager fallback: that it works, and that it leaves a compiled graph openly."""

import contextlib
import dataclasses
import warnings

import pytest
import torch
import torch.distributed as dist

from quantcheck import reference
from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.gemm import gemm
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.quantizers.mx import MXQuantizer
from quantcheck.reference_impl.recipes import NAMED_RECIPES
from quantcheck.suites.subjects.te_modules import gloo_group
from suites.unit.helpers import DEVICE
from suites.unit.reference_modules import (
    LINEAR,
    MLP,
    NORMED,
    assert_same,
    batch,
    build,
    compiled,
    every_module,
    gemm_weights,
    step,
    under,
)


class CustomMX(MXQuantizer):
    pass


def with_fallback(name, cls):
    """A module, and a call of it that needs the named fallback."""
    module = build(cls, delay_wgrad_compute=name == "delayed_wgrad")
    custom = reference.CustomRecipe(qfactory=lambda role: CustomMX())
    recipe = custom if name == "non_opaque_quantizer" else NAMED_RECIPES["mxfp8"]
    keywords = {"fp8_output": {name: True}, "weight_caching": {"is_first_microbatch": True}}
    contexts = {
        "debug": lambda: reference.inspect_operands(lambda name, tensor: None),
        "cpu_offload": reference.cpu_offload,
    }
    if name in ("checkpoint", "gemm_gelu_fusion", "fuse_wgrad_accumulation"):
        setattr(module, name, True)
    if name == "fsdp_group":
        module.fsdp_group = gloo_group(dist.HashStore(), 0, 1)
    if name == "distributed_weights":
        group = gloo_group(dist.HashStore(), 0, 1)
        module.weight = reference.DistributedWeight(module.weight, group)
    add_main_grads(module)

    def call(x):
        x = reference.quantize(x, recipe) if name == "quantized_input" else x
        with contexts.get(name, contextlib.nullcontext)(), reference.autocast(recipe=recipe):
            return module(x, **keywords.get(name, {}))

    return module, call


def add_main_grads(module):
    for weight in gemm_weights(module):
        weight.main_grad = torch.ones(weight.shape, device=DEVICE)


def assert_falls_back(make, name):
    with pytest.raises(torch._dynamo.exc.Unsupported) as caught:
        step(compiled((made := make())[1]), made[0])
    assert f"{name}: " in str(caught.value).split("from user code")[0]
    (module, call), (twin, eager) = make(), make()
    call = compiled(call, fullgraph=False)
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as seen:
            results = step(call, module)
        (message,) = [str(w.message) for w in seen if "Falling back" in str(w.message)]
        assert message.startswith(f"Falling back to eager execution under torch.compile: {name}: ")
        assert_same(results, step(eager, twin))
        assert_same(*([w.main_grad for w in gemm_weights(m)] for m in (module, twin)))
        assert_same(module.amax_histories(), twin.amax_histories())


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("debug", MLP),
        ("quantized_input", LINEAR),
        ("quantized_input", NORMED),
        ("fsdp_group", NORMED),
        ("distributed_weights", LINEAR),
        ("fp8_output", NORMED),
        ("cpu_offload", LINEAR),
        ("delayed_wgrad", MLP),
        ("weight_caching", NORMED),
        ("fuse_wgrad_accumulation", LINEAR),
        ("non_opaque_quantizer", MLP),
        ("checkpoint", MLP),
        ("gemm_gelu_fusion", MLP),
    ],
)
def test_a_fallback_is_an_error_or_one_warning_and_eagers_bits(name, cls):
    assert_falls_back(lambda: with_fallback(name, cls), name)


@pytest.mark.parametrize("name", ["non_opaque_quantizer", "delayed_wgrad"])
def test_a_fallback_inside_checkpoint_is_as_open(name):
    def make():
        module, _ = with_fallback(name, NORMED)
        recipe = "fp8_delayed" if name == "non_opaque_quantizer" else "mxfp8"
        return module, under(recipe, lambda x: reference.checkpoint(module, x))

    assert_falls_back(make, name)


@every_module
@pytest.mark.parametrize(
    "name", ["debug", "fsdp_group", "cpu_offload", "delayed_wgrad", "weight_caching"]
)
def test_a_fallback_that_only_moves_work_changes_no_bit(name, cls):
    module, call = with_fallback(name, cls)
    assert_same(step(call, module), step(under("mxfp8", twin := build(cls)), twin))


def test_the_gate_is_open_for_a_plain_call():
    with reference.autocast(recipe="nvfp4"):
        caching = {"is_first_microbatch": True}
        assert reference.compile_unsupported_reason(build(LINEAR), batch(), **caching) is None
        assert reference.compile_unsupported_reason(build(MLP), batch()) is None


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_hook_sees_each_operand_once_even_after_its_context(checkpoint):
    module, seen = build(MLP, bias=False, checkpoint=checkpoint), []
    with reference.inspect_operands(lambda *operand: seen.append(operand)):
        y = under("nvfp4", module)(batch())
    y.sum().backward()
    operands = dict(seen)
    assert len(seen) == len(operands) == 12
    for name, a, b, result in [
        ("fc2.fprop", "input", "weight", y),
        ("fc1.wgrad", "grad_output", "input", module.fc1_weight.grad),
    ]:
        product = operands[f"{name}.{a}"] @ operands[f"{name}.{b}"].t()
        torch.testing.assert_close(product.bfloat16(), result)


def test_linear_multiplies_a_quantised_inputs_own_copies():
    module = build(LINEAR)
    call = under("nvfp4", lambda x: module(reference.quantize(x.view(2, 32, -1), "nvfp4")))
    assert_same(
        step(call, module), step(under("nvfp4", lambda x: module(x.view(2, 32, -1))), module)
    )
    with pytest.raises(ValueError, match="input was quantised under another recipe"):
        under("mxfp8", module)(reference.quantize(batch(), "nvfp4"))


def test_a_norm_takes_a_quantised_inputs_values():
    module, quantized = build(NORMED), reference.quantize(batch(), "mxfp8")
    assert_same(module(quantized), module(quantized.dequantize()))
    assert not torch.equal(quantized.dequantize(), batch())


@pytest.mark.parametrize("cls", [LINEAR, NORMED])
def test_fp8_output_quantises_the_rounded_output_and_compiles_without_gradients(cls):
    module = build(cls)
    call = under("mxfp8", module)
    expected = step(call, module)
    expected["output0"] = reference.quantize(expected["output0"], "mxfp8").dequantize()
    assert_same(step(call, module, fp8_output=True), expected)
    with torch.no_grad():
        output = compiled(call)(batch(), fp8_output=True)
        values = compiled(lambda x: call(x, fp8_output=True).dequantize())(batch())
    assert isinstance(output, reference.QuantizedTensor)
    assert_same([output.dequantize(), values], [expected["output0"]] * 2)


def test_fp8_output_has_a_history_of_its_own_and_feeds_the_next_linear():
    first, second = build(LINEAR), LINEAR(32, 32, params_dtype=torch.bfloat16, device=DEVICE)
    amax = under("fp8_delayed", build(LINEAR))(batch()).abs().max()
    step(under("fp8_delayed", lambda x: second(first(x, fp8_output=True))), first)
    assert first.amax_histories()["output"][-1] == amax
    assert second.weight.grad.any()


def test_offloading_saves_copies_of_activations_and_not_of_weights():
    module, x = build(NORMED), batch()
    with reference.cpu_offload():
        y = module(x)
    saved = y.grad_fn.next_functions[0][0].saved_tensors
    assert module.weight.data_ptr() in [tensor.data_ptr() for tensor in saved]
    (copy,) = [t for t in saved if t.shape == x.shape and torch.equal(t.to(x), x)]
    assert copy.is_cpu
    assert copy.data_ptr() != x.data_ptr()


def test_a_delayed_weight_gradient_arrives_in_backward_dw_and_only_once():
    module, twin = build(MLP, delay_wgrad_compute=True), build(MLP)
    for each in (module, twin):
        for seed in (1, 2):
            under("fp8_delayed", each)(batch(seed=seed)).sum().backward()
    assert [weight.grad for weight in gemm_weights(module)] == [None, None]
    module.backward_dw()
    module.backward_dw()
    assert_same(*([p.grad for p in each.parameters()] for each in (module, twin)))


@pytest.mark.parametrize("delayed", [False, True])
def test_main_grad_accumulates_the_unrounded_gradient(delayed):
    module = build(LINEAR, fuse_wgrad_accumulation=True, delay_wgrad_compute=delayed)
    call, twin = under("mxfp8", module), build(LINEAR)
    with pytest.raises(ValueError, match=r"needs weight\.main_grad"):
        call(batch())
    add_main_grads(module)
    assert step(call, module, is_first_microbatch=True)["weight"] is None
    once = module.weight.main_grad.clone()
    assert_same(once.bfloat16(), step(under("mxfp8", twin), twin)["weight"])
    assert not torch.equal(once, once.bfloat16().float())
    step(call, module, is_first_microbatch=False)
    assert_same(module.weight.main_grad, 2 * once)
    module.weight.overwrite_main_grad = True
    step(call, module)
    assert_same(module.weight.main_grad, once)


def test_a_custom_recipe_compiles_only_if_its_quantisers_are_values():
    module = build(MLP)
    expected = step(under("mxfp8", module), module)
    known = reference.CustomRecipe(qfactory=lambda role: MXQuantizer())
    assert_same(step(compiled(under(known, module)), module), expected)
    custom = reference.CustomRecipe(qfactory=lambda role: CustomMX())
    assert_same(step(under(custom, module), module), expected)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="non_opaque_quantizer: a custom"):
        compiled(under(custom, module))(batch())


@dataclasses.dataclass(frozen=True)
class Negating(Float8Quantizer):
    def dequantize(self, matrix):
        return -super().dequantize(matrix)


@pytest.mark.parametrize("other", [Negating(), Float8Quantizer(block=(1, 128))])
def test_torchs_gemm_gets_only_operands_that_it_decodes_rightly(other):
    a, b = Float8Quantizer().rowwise(torch.ones(16, 128)), other.rowwise(torch.ones(16, 128))
    with hardware.targeting("sm90"):
        product = gemm(a, b, torch.float32)
    torch.testing.assert_close(product, a.dequantize() @ b.dequantize().t())


def test_a_delayed_weight_in_another_format_is_of_another_recipe():
    recipes = (reference.DelayedScaling(fnuz=fnuz) for fnuz in (False, False, True))
    first, same, other = (recipe.quantizers(DEVICE).weight for recipe in recipes)
    assert (first.stores_like(same), first.stores_like(other)) == (True, False)


def test_a_custom_quantiser_with_a_history_updates_like_delayed_scaling():
    def qfactory(role):
        made = getattr(NAMED_RECIPES["fp8_delayed"].quantizers(DEVICE), role)
        fields = {field.name: getattr(made, field.name) for field in dataclasses.fields(made)}
        return type("Custom", (type(made),), {})(**fields)

    module, twin, recipe = build(MLP), build(MLP), reference.CustomRecipe(qfactory=qfactory)
    for _ in range(2):
        assert_same(step(under(recipe, module), module), step(under("fp8_delayed", twin), twin))


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4", "fp8_delayed"])
def test_a_checkpointed_mlp_saves_no_intermediate_and_changes_no_bit(recipe):
    module, twin = build(MLP, checkpoint=True), build(MLP)
    for seed in range(3):
        x = batch(96, seed=seed)
        assert_same(step(under(recipe, module), module, x), step(under(recipe, twin), twin, x))
        assert_same(module.amax_histories(), twin.amax_histories())
    y = under(recipe, module)(x)
    saved = y.grad_fn.next_functions[0][0].saved_tensors
    assert [t.data_ptr() for t in saved if 96 in t.shape] == [x.data_ptr()]


def test_a_fused_gelu_sees_fc1s_unrounded_result():
    module, operands = build(MLP, gemm_gelu_fusion=True), {}
    with reference.inspect_operands(operands.__setitem__):
        module(batch())
    fc1 = operands["fc1.fprop.input"] @ operands["fc1.fprop.weight"].t() + module.fc1_bias

    def differing(preactivation):
        hidden = torch.nn.functional.gelu(preactivation, approximate="tanh").bfloat16()
        return (hidden != operands["fc2.fprop.input"]).float().mean()

    # float32 has 16 more bits, so two GELUs that are a few ulps apart rarely round differently.
    assert differing(fc1) < 0.01 < differing(fc1.bfloat16().float())
