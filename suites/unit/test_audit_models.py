"""Correct models of many kinds: each layer is found, identified and passed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchao import quantization as ao

import quantcheck
from quantcheck import reference
from suites.unit.audits import LAYERS, call, failed, mlp, recipes, served, static, trained

transformers = pytest.importorskip("transformers")
slow = pytest.mark.slow


def assert_is(report, recipe, layers=LAYERS):
    assert report.ok, report
    assert recipes(report) == dict.fromkeys(layers, recipe)
    assert report.layers.distance.isna().all()  # none passed as calibrated


@pytest.mark.parametrize("has_original", [True, False])
@pytest.mark.parametrize(
    ("config", "recipe"),
    [
        (ao.Float8WeightOnlyConfig, "w8a16_fp8"),
        pytest.param(ao.Int8WeightOnlyConfig, "unquantised+int8-row", marks=slow),
        pytest.param(ao.Int8DynamicActivationInt8WeightConfig, "w8a8_int8", marks=slow),
    ],
)
def test_torchaos_inference(config, recipe, has_original):
    report = quantcheck.audit(served(config), call(), original=mlp() if has_original else None)
    assert_is(report, recipe)
    assert ("was read out" in str(report)) != has_original
    assert report.layers.error.notna().all() == has_original
    assert set(report.layers.evidence) == {"cpu"}
    assert quantcheck.audit(served(config), call(), recipe=recipe).ok


def test_the_costs_and_the_divergence_are_what_a_direct_computation_gives():
    model, original, (x,) = served(), mlp(), call()
    error = ((model(x).float() - original(x).float()).norm() / original(x).float().norm()).item()
    first = ((model[0](x) - original[0](x)).float().norm() / original[0](x).float().norm()).item()
    for given in (original, original.state_dict()):
        report = quantcheck.audit(model, (x,), original=given)
        assert report.figures == {"output_error": pytest.approx(error, rel=0.01)}
        assert report.layers.error[0] == pytest.approx(first, rel=0.01)
    assert list(report.layers.flops) == [2 * 64 * 128 * n for n in (256, 256, 128)]


def test_a_layer_of_an_unknown_class_with_static_scales():
    assert_is(quantcheck.audit(static(), call()), "fp8_static")


class Scaled(nn.Module):
    """Its layers are quantised only inside its own context."""

    def __init__(self, recipe, layer):
        super().__init__()
        self.recipe, self.layer = recipe, layer

    def forward(self, *args):
        with reference.autocast(recipe=self.recipe):
            return self.layer(*args)


@pytest.mark.parametrize(
    "recipe",
    ["fp8_delayed", *(pytest.param(r, marks=slow) for r in ("fp8_block", "mxfp8", "nvfp4"))],
)
def test_the_references_recipes_in_all_three_gemms(recipe):
    torch.manual_seed(0)
    model = Scaled(recipe, reference.Linear(256, 256, params_dtype=torch.bfloat16, device="cpu"))
    (x,) = call(width=256, tokens=64)
    model(x).sum().backward()
    before = copy.deepcopy(model.state_dict())
    report = quantcheck.audit(model, (x,))
    assert report.ok, report
    assert list(report.layers.recipe) == [recipe] * 3
    assert quantcheck.audit(model, (x,), recipe=recipe).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_experts_of_a_grouped_linear_also_one_that_gets_no_token():
    experts = reference.GroupedLinear(3, 64, 64, params_dtype=torch.bfloat16, device="cpu")
    with torch.no_grad():
        report = quantcheck.audit(
            Scaled("fp8_current", experts), (call(width=64)[0][0], [16, 0, 16])
        )
    assert_is(report, "fp8_current", [f"layer.weight{index}" for index in range(3)])
    assert "layer.weight1: it got no token" in str(report)


def mixtral(implementation):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_local_experts": 3}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, **counts, experts_implementation=implementation)
    return transformers.MixtralForCausalLM(config).bfloat16().eval()


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@torch.no_grad()
def test_each_expert_in_a_stack_is_a_layer(implementation):
    model, original = mixtral(implementation), mixtral(implementation)
    model.model.layers[0].mlp.experts.down_proj[1] *= 1.02
    report = quantcheck.audit(model, {"input_ids": torch.arange(32)[None]}, original=original)
    assert failed(report) == {("model.layers.0.mlp.experts.down_proj[1]", "forward"): "gain"}
    assert len(report.layers) == 4 + 1 + 2 * 3 + 1  # attention, the router, the experts, the head
    assert "skipped" not in set(report.layers.outcome)


def test_gpt_2s_transposed_layers_with_their_gradients():
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=64)
    model = transformers.GPT2LMHeadModel(config).eval()
    tokens = torch.arange(16)[None]
    report = quantcheck.audit(model, {"input_ids": tokens, "labels": tokens}, original=model)
    assert report.ok, report
    assert report.layers.groupby("gemm").size().tolist() == [5] * 3
    assert report.figures == {"output_error": 0, "kl_divergence": 0, "same_top_choice": 1}


def test_the_projections_inside_torchs_attention():
    report = quantcheck.audit(nn.TransformerEncoderLayer(128, 2, 64).eval(), call(torch.float32))
    names = ["self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"]
    assert_is(report, "unquantised", names)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.randn(8, 128)), nn.Linear(4, 4)
        self.fused = reference.LayerNormLinear(128, 128, device="cpu")

    def forward(self, x):
        return F.linear(self.fused(x), self.weight).softmax(dim=-1)


@torch.no_grad()
def test_a_router_is_judged_by_its_product_and_what_no_call_shows_is_listed():
    rows = quantcheck.audit(Routed(), call(torch.float32)).layers.set_index("layer")
    assert dict(rows.outcome) == {"model": "passed", "unused": "skipped", "fused": "passed"}


class Recomputing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(self.inner, x, use_reentrant=False).relu_()


def test_training_under_autocast_and_a_checkpoint():
    model = Recomputing(trained(original=mlp(torch.float32)))
    report = quantcheck.audit(model, call(torch.float32))
    assert report.ok, report
    assert list(report.layers.recipe) == ["fp8_current"] * 9


@slow
def test_float16():
    model = served(original=mlp(torch.float16))
    assert_is(
        quantcheck.audit(model, call(torch.float16), original=mlp(torch.float16)), "w8a16_fp8"
    )


def test_on_a_simulated_gpu_it_is_native_and_offline():
    with quantcheck.simulate("sm90"):
        model = served(ao.Float8DynamicActivationFloat8WeightConfig, mlp().cuda()[:1])
        report = quantcheck.audit(model, call(), original=mlp())
    assert_is(report, "fp8_current", ["0"])
    assert (report.layers.path[0], report.layers.evidence[0]) == ("native", "offline")


def test_it_leaves_the_model_the_arguments_and_the_random_state_as_they_were():
    model = nn.Sequential(nn.Linear(128, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 16))
    model.register_forward_pre_hook(lambda module, args: args[0].add_(1))
    once = model[0].register_forward_pre_hook(lambda module, args: once.remove())
    (x,), before = call(torch.float32), copy.deepcopy(model.state_dict())
    state = torch.get_rng_state()
    assert quantcheck.audit(model, (x,), (x[:1],), original=before).ok
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(x, call(torch.float32)[0])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())
    assert [len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model] == [1, 0, 0, 0]


def test_compiled_gradients_are_judged_too():
    model = mlp()

    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    model[2].register_forward_hook(
        lambda m, x, y: Doubling.apply(y) if torch.compiler.is_compiling() else y
    )
    report = quantcheck.audit(model, call(), mode="aot_eager")
    assert failed(report) == {("2", "grad_input"): "gain", ("2", "grad_weight"): "gain"}
    assert set(report.checks.outcome) == {"passed"}


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(128, 16), 0

    def forward(self, x):
        self.calls += 1
        y = self.layer(x) * (1.5 if torch.compiler.is_compiling() else 1) * self.calls
        return y if y.sum().item() else -y


@torch.no_grad()
def test_the_whole_models_checks_fail_without_blaming_a_layer():
    report = quantcheck.audit(Breaking(), call(torch.float32), mode="aot_eager")
    outcomes = dict(zip(report.checks.check, report.checks.outcome, strict=True))
    wrong = dict.fromkeys(("numerics", "graph_breaks", "recompiles"), "failed")
    assert outcomes == wrong | {"capture": "skipped"}
    assert "exchange with the host" in report.checks.detail.iloc[-1]
    assert (report.ok, failed(report), report.first_wrong) == (False, {}, None)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"recipe": "w8a16_fp9"}, "Did you mean 'w8a16_fp8'"),
        ({"recipe": "unquantised+int9-row"}, "unknown kind of cast"),
        ({"recipe": {"layer_*": "bf16"}}, "matches no layer"),
        ({"recipe": 8}, "a name or the result of declare_recipe"),
        ({"mode": "fast"}, "unknown mode"),
        ({"original": "model.pt"}, "a module or its state dict"),
        ({"original": {"net.0.weight": torch.ones(2, 2)}}, "it has net.0.weight, and no 0"),
        ({"original": mlp(width=64)}, r"0.weight is \[128, 64\]"),
        ({"original": served()}, "quantised already"),
    ],
)
def test_bad_input_names_its_cause(given, words):
    with pytest.raises(quantcheck.UsageError, match=words):
        quantcheck.audit(served(), call(), **given)


def test_an_original_with_other_values_is_bad_input_and_no_fault():
    original = mixtral("eager")
    nn.init.normal_(original.model.embed_tokens.weight)
    with pytest.raises(quantcheck.UsageError, match=r"embed_tokens\.weight has other values"):
        quantcheck.audit(mixtral("eager"), (torch.arange(8)[None],), original=original)
