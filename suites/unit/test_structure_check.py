"""Faulty graph passes, before the `structure` check and `assert_rewrites`."""

import dataclasses

import pytest
import torch

import quantcheck
from quantcheck import Hooked, Quantized, Rewrite
from quantcheck.harness.compat import compiler
from quantcheck.harness.execution import graph_pass
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks import structure
from quantcheck.reference_impl.kernels import attention
from quantcheck.reference_impl.passes import compat as passes_compat
from quantcheck.reference_impl.passes.inference import attention_fusion, schemes
from quantcheck.suites.subjects.reference_passes import attention_quant
from suites.unit.helpers import ON_CPU, config_of, findings_of, wrong_tensors

OP, aten = "attention_quant", torch.ops.aten


@pytest.fixture
def op_by_op(monkeypatch):
    compile_graph = compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda g, i, _, **k: compile_graph(g, i, None, **k)
    )


def problems(builder=attention_quant, variant="base", op=OP, recipe="fp8_static"):
    config = config_of(builder, op, recipe, variant, mode="default", shapes="dynamic", **ON_CPU)
    assert structure.applies(config, Instances(config))
    return "\n".join(
        problem for finding in findings_of(structure, config) for problem in finding.problems
    )


def with_rewrite(**changes):
    def builder(case):
        hooks = attention_quant(case)
        return dataclasses.replace(hooks, rewrite=dataclasses.replace(hooks.rewrite, **changes))

    return builder


@pytest.mark.parametrize(
    ("builder", "problem"),
    [
        (with_rewrite(run=lambda graph: 0), "expected 1 match(es), saw 0"),
        (with_rewrite(run=lambda graph: 0), "1 node(s) of quantizer before the pass and 0 after"),
        (with_rewrite(run=lambda graph: 1, nodes={}), "to change the graph, but it is as it was"),
        (with_rewrite(run=lambda graph: None), "to change the graph, but it is as it was"),
        (with_rewrite(run=lambda graph: graph), "to return its number of matches or None, saw"),
        (lambda case: attention_quant(case).call, "Hooked(..., rewrite=...)"),
    ],
)
def test_a_pass_that_does_not_do_its_job(builder, problem, op_by_op):
    assert problem in problems(builder)


def test_a_pass_may_return_nothing(op_by_op):
    def silent(case):
        hooks = attention_quant(case)
        rewrite = dataclasses.replace(hooks.rewrite, run=lambda g: hooks.rewrite.run(g) and None)
        return dataclasses.replace(hooks, rewrite=rewrite)

    assert not problems(silent)
    run = graph_pass.PassRun(None, changed=True, before={}, after={}, misses=())
    found = graph_pass.problems(Rewrite(print), [run], matches=0)
    assert list(found) == ["expected no match, but the pass changed the graph"]


def test_a_pass_that_misses_a_spelling_fails_with_its_reason(monkeypatch, op_by_op):
    monkeypatch.setattr(attention_fusion, "SCHEMES", schemes.SCHEMES[:1])
    assert not problems()
    assert "saw 0 (not matched: layer0: no known quantiser" in problems(variant="plain_operators")


def test_a_pass_that_trusts_traced_sizes(monkeypatch, op_by_op):
    def by_example(first, second):
        hints = (
            [s.node.hint if isinstance(s, torch.SymInt) else s for s in x] for x in (first, second)
        )
        return next(hints) == next(hints)

    monkeypatch.setattr(passes_compat, "always_equal", by_example)
    found = problems(variant="coinciding_sizes")
    assert "expected 0 match(es), saw 1" in found
    assert "pass on] output: expected shape (377, 384), saw (384, 384)" in found


def test_a_pass_that_fuses_a_near_miss(monkeypatch, op_by_op):
    monkeypatch.setattr(attention_fusion.AttnFusionPass, "_obstacle", lambda *args: None)
    assert "expected 0 match(es), saw 1" in problems(variant="second_user")


def test_a_fused_path_that_gives_other_results(monkeypatch, op_by_op):
    real = attention.static_nvfp4
    monkeypatch.setattr(attention, "static_nvfp4", lambda x, scale: real(x, scale * 1.1))
    found = problems(recipe="nvfp4")
    assert "expected equal results with the pass on and off" in found
    assert "pass off" not in found


def spoilt(change):
    def builder(case):
        call = attention_quant(case).call
        return lambda *args: change(call(*args))

    return builder


def bumped(tensor, by=1):
    raw = tensor.view(torch.uint8).clone()
    raw[5, 3] ^= by
    return raw.view(tensor.dtype)


@pytest.mark.parametrize(
    ("recipe", "variant", "change", "problem"),
    [
        ("fp8_static", "base", lambda q: bumped(q, 0x40), "too far"),
        ("fp8_static", "base", lambda q: q.bfloat16(), "saw torch.bfloat16"),
        ("fp8_static", "dynamic_scale", lambda q: Quantized(q.data, q.scales * 1.05), "scales"),
        ("nvfp4", "base", lambda q: Quantized(q.data, bumped(q.scales, 2)), "scales are wrong"),
        ("nvfp4", "base", lambda q: Quantized(q.data << 4 | q.data >> 4, q.scales), "noise"),
        ("nvfp4", "base", lambda q: q.data, "expected Quantized"),
    ],
)
def test_the_oracle_for_quantised_attention(recipe, variant, change, problem):
    assert problem in wrong_tensors(spoilt(change), OP, recipe, variant)["output"].problem


def cancel_negations(graph):
    pairs = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.neg.default)
        if node.args[0].target is aten.neg.default
    ]
    for node in pairs:
        node.replace_all_uses_with(node.args[0].args[0])
    return len(pairs)


def test_a_pass_may_come_with_any_op(op_by_op):
    def builder(matches):
        rewrite = Rewrite(cancel_negations, matches=matches, nodes={aten.neg: (2, 0)})
        return lambda case: Hooked(lambda x: x.neg().neg().float(), rewrite=rewrite)

    assert not problems(builder(1), op="quantize", recipe="bf16")
    assert problems(builder(2), op="quantize", recipe="bf16") == "expected 2 match(es), saw 1"
    assert "Rewrite(matches=...)" in problems(builder(None), op="quantize", recipe="bf16")


def product(x):
    return x.neg().neg() @ x.T


def test_assert_rewrites_runs_the_pass_whatever_the_cache_holds():
    runs, x = [], torch.randn(8, 8)

    def run(graph):
        runs.append(cancel_negations(graph))
        return runs[-1]

    rewrite = Rewrite(run, matches=1, nodes={aten.neg: (2, 0), aten.mm.default: (1, 1)})
    for _ in range(2):
        quantcheck.assert_rewrites(rewrite, product, (x,))
    assert runs == [1, 1]


def drop_slices(graph):
    slices = graph.find_nodes(op="call_function", target=aten.slice.Tensor)
    for node in slices:
        node.replace_all_uses_with(node.args[0])
    return len(slices)


def test_assert_rewrites_fails_a_wrong_pass_and_one_that_never_ran(op_by_op):
    x, rewrite = torch.randn(8, 8), Rewrite(drop_slices, matches=1)
    with pytest.raises(AssertionError, match="equal results with the pass on and off, in call 0"):
        quantcheck.assert_rewrites(rewrite, lambda x: x[0:-1].sum(), (x,))
    with pytest.raises(AssertionError, match="no graph reached it"):
        quantcheck.assert_rewrites(rewrite, torch.compiler.disable(lambda x: x[1:]), (x,))
    with pytest.raises(TypeError, match="tuples of arguments"):
        quantcheck.assert_rewrites(rewrite, torch.neg, x)
    with pytest.raises(TypeError, match="must be a Rewrite"):
        quantcheck.assert_rewrites(drop_slices, torch.neg, (x,))
    with pytest.raises(TypeError, match=r"operators such as torch\.ops\.aten\.mm"):
        quantcheck.assert_rewrites(
            dataclasses.replace(rewrite, nodes={"mm": (1, 1)}), product, (x,)
        )


class Stateful(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.seen = torch.nn.Buffer(torch.zeros(8))

    def forward(self, rows, name):
        self.seen += rows[0].detach().exp()
        return super().forward(torch.stack(rows) * torch.rand(8)).sin(), name


def swap(old, new):
    def run(graph):
        found = graph.find_nodes(op="call_function", target=old)
        for node in found:
            node.target = new
        return len(found)

    return Rewrite(run, matches=1)


def test_assert_rewrites_compares_gradients_and_state_and_seeds_both_sides(op_by_op):
    args = [torch.randn(8), torch.randn(8)], "any other argument"
    quantcheck.assert_rewrites(Rewrite(lambda graph: 0, matches=0), Stateful(), args, args)
    for old, named in ((aten.cos.default, "gradients"), (aten.exp.default, "state")):
        with pytest.raises(AssertionError, match=f"expected equal {named} with the pass"):
            quantcheck.assert_rewrites(swap(old, aten.tan.default), Stateful(), args)
