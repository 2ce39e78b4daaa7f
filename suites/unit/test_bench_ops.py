"""`quantcheck bench` for the ops that are no plain layer, and for a model's `config.json`."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.bias import CausalBias, causal_lower_right

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.dispatch_modes import GemmWatcher
from quantcheck.harness.ops import OPS
from quantcheck.harness.report.speedups import comparisons, crossovers
from quantcheck.harness.runner.bench.clock import Clock, Roof
from quantcheck.harness.runner.bench.plan import Options, plan
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.models import MODELS, find_model
from quantcheck.harness.spec.subject import find_implementation
from quantcheck.harness.spec.workloads import parse
from quantcheck.suites.mutants.plain import linears, modules
from quantcheck.suites.subjects import pytorch_plain, reference
from suites.unit.benchmarks import measured
from suites.unit.helpers import DEVICE, command, rows_in, slow, write


@pytest.fixture
def timed(tmp_path, monkeypatch):
    monkeypatch.setattr(Clock, "measured_roof", Roof(1e-9, 1.0, is_a_bound=False))

    def run(op, recipe, shape, change=lambda call, *args: call(*args)):
        def builder(case):
            hooks = find_implementation(reference.subject, op, recipe).build(case)
            return replace(hooks, call=lambda *args: change(hooks.call, *args))

        return measured(builder, recipe, shape, op, cache=tmp_path)

    return run


@pytest.mark.parametrize(
    ("op", "recipe", "shape", "flops", "moved"),
    [
        ("quantize", "fp8_current", "1024x64.infer", 0, 3 * 1024 * 64),
        ("norm_quant", "w8a8_fp8", "32x64.infer", 0, 3 * 32 * 64 + 2 * 64),
        ("activation_quant", "mxfp8", "32x64.infer", 0, 5 * 32 * 64),
        ("gemm", "fp8_current", "32x1024x64.infer", 2 * 32 * 1024 * 64, None),
        ("grouped_gemm", "fp8_current", "128x768x64.infer", 2 * 128 * 768 * 64, None),
        ("layernorm_linear", "mxfp8", "32x64x96.train", 6 * 32 * 64 * 96, None),
        ("layernorm_mlp", "fp8_current", "32x64x96.infer", 4 * 32 * 64 * 96, None),
        ("moe", "w8a8_fp8", "32x64x96x8.infer", 2 * 6 * 32 * 64 * 96, None),
        ("attention", "fp8_static", "3x40x4x1x32.decode", 4 * 3 * 40 * 128, 3 * 512 + 240 * 32),
        ("attention_quant", "fp8_static", "8x40x4x1x32.infer", None, None),
        ("paged_attention", "fp8_static", "3x200x4x1x32.decode", 4 * 3 * 200 * 128, None),
        ("paged_attention", "bf16", "32x32x2x1x32.infer", 4 * (32 * 33 // 2) * 64, None),
        slow("train_step", "fp8_current", "704x64x64x704x2x1x32.train", None, None),
    ],
)
def test_the_reference_is_timed_in_every_op(op, recipe, shape, flops, moved, timed):
    row = timed(op, recipe, shape)
    assert (row.outcome, row.reason) == ("passed", "")
    assert flops in (None, row.bench.flops)
    assert moved in (None, row.bench.bytes_moved)


def test_the_twin_of_paged_attention_has_the_strides_of_its_fake(timed):
    def checked(call, *args):
        output = call(*args)
        assert output.is_contiguous()
        return output

    assert timed("paged_attention", "bf16", "8x32x2x1x32.infer", checked).outcome == "passed"


def test_a_mixture_that_leaves_out_a_stretch_of_its_second_sum_has_no_timing(timed):
    def skipping(call, x, gate_up, down, *routing):
        data = down.data.clone()
        data.view(torch.uint8)[:, :, 256:384] *= data.shape[2] < 1024
        return call(x, gate_up, down._replace(data=data), *routing)

    assert timed("moe", "w8a8_fp8", "32x64x1024x4.infer").outcome == "passed"
    row = timed("moe", "w8a8_fp8", "32x64x1024x4.infer", skipping)
    assert "stretch 5 of 16 reversed in down.data" in row.reason


@pytest.mark.parametrize(
    ("shape", "operand", "words"),
    [
        ("32x64x2048.infer", "x", "output): expected each stretch of the hidden features"),
        ("32x2048x64.train", "dy", "expected each stretch of the features"),
        ("2048x64x64.train", "dy_t", "weight): expected each stretch of the tokens"),
    ],
)
def test_nor_has_an_mlp(shape, operand, words, timed, tmp_path):
    def quantize(matrix, name):
        codes, decode = linears.per_tensor(matrix, name)
        if name == operand and matrix.shape[1] == 2048:
            codes.view(torch.uint8)[:, 256:384] = 0
        return codes, decode

    def row(fc2):
        builder = modules.mlp(linears.fused(), fc2)
        return measured(builder, "fp8_current", shape, "layernorm_mlp", cache=tmp_path)

    assert row(linears.fused()).outcome == "passed"
    assert words in row(linears.fused(quantize)).reason


@pytest.mark.parametrize(
    ("recipe", "seeds_itself"), [("fp8_delayed", False), slow("nvfp4", False), slow("nvfp4", True)]
)
def test_nor_has_one_whose_calls_differ_by_their_history_or_by_chance(
    recipe, seeds_itself, tmp_path
):
    def row(is_faulty):
        def builder(case):
            hooks, seeds = reference.module(case), itertools.count()
            skipped = torch.arange(256, 384) if is_faulty else torch.arange(0)

            def around(call, x):
                if seeds_itself:
                    torch.manual_seed(next(seeds))
                y = hooks.around(call, x)
                if len(x) == 2048:
                    y.register_hook(
                        lambda g: g.index_fill(0, skipped.to(g.device), 0) if g.all() else g
                    )
                return y

            return replace(hooks, around=around)

        return measured(builder, recipe, "2048x64x64.train", "layernorm_linear", cache=tmp_path)

    assert row(False).reason == ""
    assert "expected each stretch of the tokens" in row(True).reason


@pytest.mark.parametrize(
    ("op", "recipe", "shape"),
    [
        ("layernorm_mlp", "bf16", "32x64x96.train"),
        ("grouped_linear", "bf16", "256x64x96.train"),
        ("moe", "bf16", "32x64x96x8.infer"),
        ("attention", "bf16", "32x40x4x1x32.infer"),
        ("paged_attention", "bf16", "3x200x4x1x32.decode"),
        ("norm_quant", "mxfp8", "32x64.infer"),
        slow("train_step", "bf16", "128x64x64x96x2x1x32.train"),
        ("activation_quant", "w8a8_fp8", "32x64.infer"),
    ],
)
def test_torchs_plain_forms_are_timed(op, recipe, shape, timed, tmp_path):
    builder = find_implementation(pytorch_plain.subject, op, recipe).build
    row = measured(builder, recipe, shape, op, cache=tmp_path)
    assert (row.outcome, row.reason) == ("passed", "")


def test_torchs_causal_mask_can_be_made_while_a_call_is_watched():
    compiler.import_compiler()
    with GemmWatcher(DEVICE):
        assert causal_lower_right(2, 3).seq_len_kv == 3
    assert "__new__" not in vars(CausalBias)


def test_a_variant_is_timed_under_its_own_name():
    options = Options(op=["gemm"], shape=["64x64x64"], variant=["base", "fast_accumulation"])
    names = [each.name for each in plan(options).jobs]
    assert names == ["custom@64x64x64.infer", "custom@64x64x64.infer+fast_accumulation"]
    assert [parse(name, "gemm")[0].name for name in names] == names


def test_a_fusion_takes_turns_with_its_unfused_form():
    options = Options(op=["norm_quant"], shape=["32x64"], subject=["reference"], recipe=["mxfp8"])
    (cells,) = plan(options).jobs.values()
    assert [(c.subject, c.mode, c.variant.partition("+")[2]) for c in cells] == [
        ("reference", "eager", ""),
        ("reference", "default", ""),
        ("reference", "default", "unfused"),
        ("torch_plain", "eager", ""),
        ("torch_plain", "default", ""),
    ]


def test_each_candidate_stands_beside_the_fastest_baseline_that_is_like_it():
    times = {
        ("mine", "mxfp8", "default", ""): 1,
        ("mine", "mxfp8", "default", "+unfused"): 2,
        ("mine", "mxfp8", "eager", ""): 3,
        ("torch", "mxfp8", "default", ""): 5,
        ("torch_plain", "mxfp8", "default", ""): 4,
        ("torch", "bf16", "default", ""): 6,
    }
    rows = [
        SimpleNamespace(
            cell=Cell(subject, "gemm", recipe, mode, "static", "none", f"m@8x8x8.infer{end}"),
            bench=SimpleNamespace(median_us=time),
        )
        for (subject, recipe, mode, end), time in times.items()
    ]
    found = {each.over: ratios[rows[0].cell] for each, ratios in comparisons(rows).items()}
    assert found == {"bfloat16": 6, "torch": 4, "eager": 3, "unfused": 2}


def test_a_gemm_that_leaves_out_a_stretch_of_its_sum_has_no_timing(timed):
    def skipping(call, a, b, bias):
        data = a.data.clone()
        data.view(torch.uint8)[:, 256:320] *= data.shape[1] < 2048
        return call(a._replace(data=data), b, bias)

    row = timed("gemm", "fp8_current", "32x2048x64.infer", skipping)
    assert (row.outcome, row.bench) == ("failed", None)


def test_attention_that_reads_only_the_start_of_a_long_cache_has_no_timing(timed):
    def short(call, query, keys, values, starts, lengths):
        return call(query, keys, values, starts, lengths.clamp(max=256))

    row = timed("attention", "bf16", "2x320x2x1x32.decode", short)
    assert (row.outcome, row.bench) == ("failed", None)


def test_a_dense_call_that_the_oracle_cannot_judge_must_be_finite(timed):
    def overflowing(call, x, gate_up, *rest):
        is_dense = x.shape[1] > 640 and (gate_up.data.float() != 0).float().mean() > 0.9
        return call(x, gate_up, *rest) * (torch.inf if is_dense else 1.0)

    row = timed("moe", "bf16", "8x768x64x4.infer", overflowing)
    assert (row.bench, "expected finite results of the timed call" in row.reason) == (None, True)


def test_a_step_whose_layers_are_not_quantised_has_no_timing(tmp_path):
    def builder(case):
        model = reference.reference_passes.llama(case)
        layer = model.get_submodule("layers.0.mlp.down")
        layer.forward = lambda x: torch.nn.functional.linear(x, layer.weight)
        return reference.reference_passes.train_step(case, model)

    shape = "64x64x64x96x2x1x32.train"
    row = measured(builder, "fp8_current", shape, "train_step", cache=tmp_path)
    assert (row.outcome, row.bench, "mlp.down" in row.reason) == ("failed", None, True)


def test_every_op_has_a_workload_with_a_quantised_candidate():
    jobs = plan(Options(op=list(OPS), subject=["reference"])).jobs
    cells = [cell for each in jobs.values() for cell in each if cell.recipe != "bf16"]
    assert {cell.op for cell in cells} == set(OPS)


_DEEPSEEK = {
    **{"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048},
    **{"n_routed_experts": 256, "first_k_dense_replace": 3},
    **{"num_attention_heads": 128, "kv_lora_rank": 512, "head_dim": 128},
}
_LLAMA = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": None},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "config"),
    [("deepseek_v3", _DEEPSEEK), ("llama3_8b", _LLAMA), ("llama3_8b", {"text_config": _LLAMA})],
)
def test_a_config_gives_its_models_sizes(name, config, encoding, tmp_path):
    (folder := tmp_path / name.replace("_", "-")).mkdir()
    (folder / "config.json").write_text(json.dumps(config), encoding=encoding)
    assert find_model(str(folder)) == find_model(str(folder / "config.json")) == MODELS[name]


@pytest.mark.parametrize(
    ("text", "words"),
    [("{", "cannot read"), ("[]", "has no hidden_size"), ('{"hidden_size": "8"}', "whole number")],
)
def test_a_bad_config(text, words, tmp_path):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        find_model(str(path))


def test_a_recipe_beats_bfloat16_from_the_size_after_which_it_never_loses():
    def row(recipe, tokens, time):
        cell = Cell("s", "gemm", recipe, "eager", "static", "none", f"m@{tokens}x8x8.infer")
        return SimpleNamespace(
            cell=cell, bench=SimpleNamespace(low_us=time * 0.9, high_us=time * 1.1)
        )

    times = {"bf16": (2, 2, 2, 2), "mxfp8": (1, 3, 1, 1), "nvfp4": (1, 1, 1, 1.9)}
    rows = [row(n, 2**i, time) for n, each in times.items() for i, time in enumerate(each)]
    assert list(crossovers(rows)) == [
        "gemm m (8, 8, infer): s mxfp8, eager, beats bfloat16 from 4 tokens"
    ]


OWN_OP = """
    import quantcheck

    op = quantcheck.declare_op(
        "doubled", lambda casts, x: 2 * x, dims="tokens width",
        args={"x": "tokens width"}, results={"output": "tokens width"},
    )
    subject = quantcheck.Subject("mine")
    subject.implements(op, recipes=["bf16"])(lambda case: lambda x: x + x)
"""


@pytest.mark.slow
def test_a_users_own_op_gets_a_models_width(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path / "mine.py", OWN_OP)
    flags = "--subject mine.py --op doubled --model llama3_8b --tokens 32 --rounds 2 --out out"
    status, output = command("bench", *flags.split(), cwd=tmp_path)
    (row,) = rows_in(tmp_path / "out").values()
    assert (status, row["outcome"]) == (0, "passed"), output
    assert row["variant"].startswith("llama3_8b.stream")
    assert sorted(path.stem for path in tmp_path.glob("out/plots/*.png")) == [
        "latency",
        "throughput",
    ]
