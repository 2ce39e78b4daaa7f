"""Planted faults for `contract` and `state`, and what a cell's row says."""

import dataclasses
import os
from unittest import mock

import pytest
import torch

import quantcheck
from quantcheck.suites.mutants.plain.linears import after, fused, per_tensor
from quantcheck.suites.subjects import reference
from suites.unit.helpers import (
    ON_CPU,
    ON_GPU,
    assert_passes,
    check,
    failed_checks,
    failures,
    judge,
    only,
    slow,
)

LIBRARY = torch.library.Library("quantcheck_contract", "DEF")


def operator(name, body, fake=torch.empty_like):
    """Registered the low-level way, which checks nothing that the schema promises."""
    LIBRARY.define(f"{name}(Tensor value) -> Tensor")
    LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantcheck_contract::{name}", lambda value: fake(value))
    return getattr(torch.ops.quantcheck_contract, name)


def dense(value):
    return value.clone(memory_format=torch.contiguous_format)


def frees(value):
    result, value.data = value.clone(), value.new_empty(0)
    return result


OPERATORS = {
    "emptied its argument": operator("frees", frees),
    "declares read-only": operator("mutates", lambda value: value.neg_().clone()),
    "returned memory of its argument": operator("aliases", lambda value: value.view(value.shape)),
    "returns dtype torch.bfloat16": operator("dtype", torch.clone, lambda value: value.float()),
    "returns shape": operator("shape", torch.clone, lambda value: value[1:].clone()),
    "returns strides": operator("strides", dense),
    "has a fake that raises": operator("raises", torch.clone, lambda value: value.nonexistent),
}


@pytest.mark.parametrize("words", OPERATORS)
@only("contract")
def test_a_custom_op_that_breaks_its_schema_or_fake(words):
    def calls(y, x, case):
        OPERATORS[words](x.detach().clone())
        return y

    row = judge(after(calls))
    assert failed_checks(row) == {"contract"}
    assert words in failures(row)["contract"]
    assert "quantcheck_contract::" in failures(row)["contract"]


@only("contract")
def test_a_custom_op_in_backward_is_audited():
    def hooked(y, x, case):
        if y.requires_grad:
            y.register_hook(lambda dy: OPERATORS["returns shape"](dy))
        return y

    assert "returns shape" in failures(judge(after(hooked)))["contract"]


@only("contract")
def test_a_collective_is_not_held_to_its_schema():
    def gathers(y, x, case):
        gathered = torch.empty_like(y)
        torch.distributed.all_gather_into_tensor(gathered, y.detach())
        return y

    store = torch.distributed.HashStore()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert check(judge(after(gathers), **ON_CPU), "contract").outcome == "passed"
    finally:
        torch.distributed.destroy_process_group()


@torch.library.custom_op("quantcheck_tests::fill", mutates_args=["out"])
def fill(out: torch.Tensor, value: torch.Tensor) -> None:
    out.copy_(value)


@only("capture", "numerics", "contract")
def test_a_declared_mutation_is_fine_and_can_be_captured():
    def call(x):
        out = torch.empty(x.shape, device=x.device)
        fill(out, x)
        return out

    row = judge(lambda case: call, "quantize", "bf16", "reduce-overhead", "static")
    assert_passes(row)
    assert "quantcheck_tests::fill" in check(row, "contract").detail


def test_writing_to_the_input():
    def call(x):
        codes, decode = per_tensor(x, "x")
        x[-1, -1] = 0
        return codes.float() * decode

    assert failures(judge(lambda case: call, "quantize")) == {
        "contract": "expected the input to be left unchanged, but the call wrote to it"
    }


def test_tidying_an_infinity_in_place():
    def call(x):
        codes, decode = per_tensor(x, "x")
        x.nan_to_num_()
        return codes.float() * decode

    assert failed_checks(judge(lambda case: call, "quantize")) == {"contract"}


@only("numerics")
def test_an_error_while_timing_fails_the_cell(monkeypatch):
    monkeypatch.setattr("quantcheck.harness.judge.cell.measure", lambda *_: 1 / 0)
    row = judge(fused(), bench=True)
    assert (failed_checks(row), row.timing) == ({"state"}, None)


@only("numerics")
def test_a_quantiser_is_called_with_gradients_enabled():
    """Delayed scaling updates only then."""
    assert_passes(
        judge(lambda case: lambda x: x.float() * torch.is_grad_enabled(), "quantize", "bf16")
    )


@only("contract")
def test_an_output_that_aliases_the_input():
    def call(x):
        codes, decode = per_tensor(x, "x")
        return x.copy_(codes.float() * decode)

    assert (
        "aliases the input"
        in failures(judge(lambda case: call, "quantize", variant="float32"))["contract"]
    )


@only("contract")
def test_only_the_returned_bias_may_pass_through():
    def builder(case):
        hooks, bias = reference.module(case), case.params["layer_norm_bias"]
        buffer = torch.empty_like(bias)

        def hand_over():
            hooks.after_backward and hooks.after_backward()
            bias.grad = buffer.copy_(bias.grad)

        return dataclasses.replace(hooks, after_backward=hand_over)

    row = judge(builder, "layernorm_linear", "bf16", shapes="static", variant="return_bias")
    assert "grad_layer_norm_bias to outlast the next call" in failures(row)["contract"]


@only("contract")
def test_an_output_buffer_that_is_reused():
    def builder(case):
        buffers = {}

        def call(x):
            codes, decode = per_tensor(x, "x")
            buffer = buffers.setdefault(x.shape, torch.zeros(x.shape, device=x.device))
            return buffer.copy_(codes.float() * decode)

        return call

    row = judge(builder, "quantize")
    assert failed_checks(row) == {"contract"}
    assert "overwrote" in failures(row)["contract"]


@only("contract")
def test_the_wrong_output_dtype():
    row = judge(after(lambda y, x, case: y.float()))
    assert failed_checks(row) == {"contract"}
    assert "saw torch.float32" in failures(row)["contract"]


@only("contract", "numerics")
def test_the_wrong_output_shape():
    row = judge(after(lambda y, x, case: y[None]))
    assert "saw torch.bfloat16 (1, 192, 256)" in failures(row)["contract"]
    assert "expected shape (192, 256)" in failures(row)["numerics (output)"]


@only("contract")
def test_uninitialised_memory_times_zero():
    row = judge(after(lambda y, x, case: y + 0 * torch.empty_like(y)))
    assert "expected output not to depend on uninitialised memory" in failures(row)["contract"]


def test_a_weight_cached_in_evaluation_and_kept_for_the_next():
    class CachesInEval(torch.nn.Module):
        def __init__(self, case):
            super().__init__()
            self.case, self.layer, self.frozen = case, fused()(case), None

        def forward(self, x):
            if self.training:
                return self.layer(x)
            if self.frozen is None:
                params = {name: value.clone() for name, value in self.case.params.items()}
                self.frozen = fused()(dataclasses.replace(self.case, params=params))
            return self.frozen(x)

    row = judge(CachesInEval)
    assert failed_checks(row) == {"state"}
    assert failures(row)["state"].startswith("[step_3, eval] output")


def test_unsupported_skips_with_its_reason():
    def builder(case):
        raise quantcheck.Unsupported("needs a newer driver")

    row = judge(builder)
    assert (row.outcome, row.reason, row.evidence) == ("skipped", "needs a newer driver", None)


@pytest.mark.parametrize(
    ("builder", "words"),
    [
        (lambda case: 1 / 0, "ZeroDivisionError"),
        (lambda case: None, "must return a callable"),
        (lambda case: lambda x: exit(3), "SystemExit"),
        (lambda case: lambda x: None, "saw None"),
        (lambda case: lambda x: (x, x), "saw tuple"),
    ],
)
@only("numerics")
def test_a_broken_builder_fails_with_the_cause(builder, words):
    row = judge(builder, bench=True)
    assert row.outcome == "failed"
    assert words in row.reason
    assert row.timing is None


def test_a_cell_leaves_no_settings_behind():
    def builder(case):
        torch.set_default_dtype(torch.float16)
        torch.set_float32_matmul_precision("medium")
        torch._dynamo.config.suppress_errors = True
        torch.set_grad_enabled(False)
        raise quantcheck.Unsupported("enough")

    judge(builder)
    assert torch.get_default_dtype() == torch.float32
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch._dynamo.config.suppress_errors
    assert torch.is_grad_enabled()


@only("numerics")
def test_a_passing_cell_is_timed_and_records_its_path():
    row = judge(fused(), mode="aot_eager", bench=True)
    assert row.path == "emulated"
    assert row.timing.forward_us > 0 < row.timing.backward_us
    assert (row.timing.forward_flops, row.timing.sizes) == (2 * 192 * 128 * 256, [192, 128, 256])


@only("numerics")
def test_a_scaled_gemm_is_native_only_on_a_gpu():
    assert judge(reference.module).path == ("native" if ON_GPU else "emulated")


@pytest.mark.parametrize("op", ["quantize", slow("linear")])
@only("numerics")
def test_the_fnuz_formats_of_gfx942(op):
    cpu = {"generation": "gfx942", "device": torch.device("cpu")}
    builder = reference.module if op == "linear" else reference.quantize
    assert_passes(
        judge(lambda case: builder(dataclasses.replace(case, generation="cpu")), op, **cpu)
    )
    ocp = (
        fused()
        if op == "linear"
        else lambda case: lambda x: quantcheck.Quantized(*per_tensor(x, "x"))
    )
    assert "numerics" in failed_checks(judge(ocp, op, **cpu))
