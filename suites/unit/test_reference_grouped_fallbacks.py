"""Each of GroupedLinear's eager fallbacks does its job, and says so under torch.compile."""

import contextlib
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from quantcheck import reference
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from suites.unit.helpers import DEVICE
from suites.unit.test_reference_grouped import (
    NEAREST_NVFP4,
    SPLITS,
    K,
    N,
    assert_like_dense_layers,
    assert_near,
    assert_same,
    both_paths,
    build,
    draw,
    given,
    step,
    under,
)

RECIPE = "fp8_rowwise"


class Halving(Float8Quantizer):
    """A rule that the fused path cannot know."""

    def rowwise(self, matrix):
        return super().rowwise(matrix / 2)


CUSTOM = reference.CustomRecipe(qfactory=lambda role: Halving())


@pytest.fixture(scope="module")
def one_rank():
    owned = not dist.is_initialized()
    if owned:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    if owned:
        dist.destroy_process_group()


def ordinary(fused, recipe=RECIPE):
    module = build(fused)
    return step(under(recipe, module), module)


def with_main_grads(module):
    weights = [p for name, p in module.named_parameters() if name.startswith("weight")]
    for weight in weights:
        weight.main_grad = torch.ones(weight.shape, device=DEVICE)
    return weights


def buffers():
    out, dgrad_out = (draw(SPLITS, width).fill_(torch.nan) for width in (N, K))
    return {"out": out, "dgrad_out": dgrad_out}


def distribute(module, group):
    for name, parameter in list(module.named_parameters()):
        if name.startswith("weight"):
            setattr(module, name, reference.DistributedWeight(parameter, group))


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("debug", {}),
        ("distributed_weights", {}),
        ("cpu_offload", {}),
        ("delayed_wgrad", {"delay_wgrad_compute": True}),
        ("fuse_wgrad_accumulation", {"fuse_wgrad_accumulation": True}),
        ("non_opaque_quantizer", {}),
        ("output_buffers", {}),
        ("single_grouped_parameter", {"single_grouped_weight": True}),
        ("single_grouped_parameter", {"single_grouped_bias": True}),
        ("save_original_input", {"save_original_input": True}),
    ],
)
def test_a_fallback_is_an_error_under_fullgraph_and_otherwise_a_warning(reason, options, one_rank):
    module = build(True, **options)
    with_main_grads(module)
    if reason == "distributed_weights":
        distribute(module, one_rank)
    call = under(CUSTOM if reason == "non_opaque_quantizer" else RECIPE, module)
    keywords = buffers() if reason == "output_buffers" else {}
    contexts = {"debug": reference.inspect_operands(slice), "cpu_offload": reference.cpu_offload()}
    with contexts.get(reason, contextlib.nullcontext()):
        expected = copied(step(call, module, **keywords))
        with pytest.raises(RuntimeError, match=f"{reason}: "):
            step(torch.compile(call, fullgraph=True, backend="eager"), module, **keywords)
        torch.compiler.reset()
        with pytest.warns(UserWarning, match=f"{reason}: ") as warned:
            got = step(torch.compile(call, backend="aot_eager"), module, **keywords)
    assert sum("Falling back" in str(warning.message) for warning in warned) == 1
    assert_same(got, expected)


def copied(results):
    return [None if tensor is None else tensor.clone() for tensor in results]


@both_paths
def test_the_debug_hook_sees_each_operand_of_each_expert_that_has_rows(fused):
    module, seen = build(fused), []
    with reference.inspect_operands(lambda *named: seen.append(named)):
        got = step(under(RECIPE, module), module)
    assert_near(got, ordinary(fused))
    assert Counter(name[0] for name in dict(seen)) == {"0": 6, "2": 6, "3": 6}
    assert len(seen) == 18
    operands = dict(seen)
    product = operands["2.wgrad.grad_output"] @ operands["2.wgrad.input"].t()
    # Less than one rounding of the result, which covers a GPU's short accumulator too.
    assert (module.weight2.grad - product).norm() < 2**-8 * product.norm()


@both_paths
def test_distributed_weights_and_offload_change_no_result(fused, one_rank):
    module = build(fused)
    distribute(module, one_rank)
    with reference.cpu_offload():
        assert_same(step(under(RECIPE, module), module), ordinary(fused))


@both_paths
def test_a_custom_quantiser_is_obeyed(fused):
    assert_like_dense_layers(CUSTOM, build(fused))


@both_paths
@pytest.mark.parametrize("single", [False, True])
def test_delayed_weight_gradients_arrive_with_backward_dw(single, fused):
    module = build(fused, delay_wgrad_compute=True, single_grouped_weight=single)
    weights = with_main_grads(module)
    step(under(RECIPE, module), module)
    assert [weight.grad for weight in weights] == [None] * len(weights)
    module.backward_dw()
    got = torch.stack([weight.grad for weight in weights]).view(4, N, K)
    assert_same(got, torch.stack(ordinary(fused)[2::2]))


@both_paths
@pytest.mark.parametrize("single", [False, True])
def test_main_grad_accumulates_in_float32_and_a_first_microbatch_overwrites_it(single, fused):
    module = build(fused, fuse_wgrad_accumulation=True, single_grouped_weight=single)
    weights, totals = with_main_grads(module), []
    for first in (None, True):
        step(under(RECIPE, module), module, is_first_microbatch=first)
        totals.append(torch.stack([weight.main_grad for weight in weights]).view(4, N, K))
    added, alone = totals
    assert_same(added, alone + 1)
    assert_same(alone.bfloat16(), torch.stack(ordinary(fused)[2::2]))
    assert not torch.equal(alone, alone.bfloat16().float())
    assert [weight.grad for weight in weights] == [None] * len(weights)


@both_paths
def test_the_results_are_written_to_the_output_buffers(fused):
    module, lent = build(fused), buffers()
    for _ in range(2):
        got = step(under(RECIPE, module), module, **lent)
        assert_same(got, ordinary(fused))
        assert_same(list(lent.values()), got[:2])
        assert got[0].data_ptr() == lent["out"].data_ptr()


@both_paths
def test_a_leaf_accumulates_gradients_that_pass_through_one_buffer(fused):
    module, x, buffer = build(fused), draw(SPLITS).requires_grad_(), buffers()["dgrad_out"]
    once = step(module, module, x=x, dgrad_out=buffer)[1].clone()
    module(x, given(module, SPLITS), dgrad_out=buffer).backward(-2 * draw(SPLITS, N, seed=2))
    assert_same([x.grad, buffer], [-once, -2 * once])


@both_paths
def test_a_delayed_wgrad_survives_the_reuse_of_its_operands(fused):
    module, x, gradient = (
        build(fused, delay_wgrad_compute=True),
        draw(SPLITS),
        draw(SPLITS, N, seed=2),
    )
    module(x, given(module, SPLITS)).backward(gradient)
    x.zero_()
    gradient.zero_()
    module.backward_dw()
    assert_same([parameter.grad for parameter in module.parameters()], ordinary(fused, "bf16")[2:])


def test_a_checkpoint_with_a_hook_recomputes_on_the_same_path():
    module, plain, checkpointed = build(True), Counter(), Counter()
    with reference.inspect_operands(lambda name, _: plain.update([name])):
        expected = copied(step(under(RECIPE, module), module))

    def call(*args):
        with reference.inspect_operands(lambda name, _: checkpointed.update([name])):
            return reference.checkpoint(module, *args)

    assert_same(step(under(RECIPE, call), module), expected)
    assert checkpointed == plain


@pytest.mark.parametrize("name", ["out", "dgrad_out"])
@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda buffer: buffer[1:], ValueError, "must be a contiguous"),
        (lambda buffer: buffer.t().contiguous().t(), ValueError, "must be a contiguous"),
        (torch.Tensor.requires_grad_, ValueError, "must .* requires no gradient"),
        (torch.Tensor.float, TypeError, "must have the activation dtype"),
    ],
)
def test_a_bad_output_buffer_names_the_rule(spoil, error, words, name):
    with pytest.raises(error, match=f"^{name} {words}"):
        build(False)(draw(SPLITS), SPLITS, **{name: spoil(buffers()[name])})


@both_paths
@pytest.mark.parametrize("distributed", [False, True])
def test_single_grouped_parameters_hold_the_experts_stacked(distributed, fused, one_rank):
    apart, module = build(fused), build(fused, single_grouped_weight=True, single_grouped_bias=True)
    parts = list(apart.parameters())
    module.load_state_dict({"weight": torch.stack(parts[::2]), "bias": torch.stack(parts[1::2])})
    if distributed:
        distribute(module, one_rank)
    y, grad_input, *gradients = ordinary(fused)
    expected = [y, grad_input, torch.stack(gradients[::2]), torch.stack(gradients[1::2])]
    assert_same(step(under(RECIPE, module), module), expected)


@both_paths
@pytest.mark.parametrize("recipe", ["fp8_current", "fp8_delayed", NEAREST_NVFP4], ids=str)
def test_save_original_input_keeps_the_input_itself_and_changes_no_result(recipe, fused):
    module, x, saved = build(fused, save_original_input=True), draw(SPLITS), []
    assert_same(step(under(recipe, module), module), ordinary(fused, recipe))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        under(recipe, module)(x, given(module, SPLITS))
    assert [tensor.data_ptr() for tensor in saved if tensor.dim() == 2] == [x.data_ptr()]


@both_paths
def test_offload_keeps_a_host_copy_in_place_of_the_saved_input(fused):
    module, x, saved = build(fused), draw(SPLITS), []
    with reference.cpu_offload(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        module(x, given(module, SPLITS))
    (kept,) = (tensor for tensor in saved if tensor.shape == x.shape)
    assert kept.is_cpu
    assert kept.data_ptr() != x.data_ptr()


def test_save_original_input_compiles_on_the_host_path():
    module = build(False, save_original_input=True)
    compiled = torch.compile(under(RECIPE, module), fullgraph=True, backend="aot_eager")
    assert_same(step(compiled, module), ordinary(False))
