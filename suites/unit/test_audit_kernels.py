"""Bare weights that meet kernels which write into their arguments."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

import quantcheck
from quantcheck.harness.compat.triton.kernels import intercepted
from suites.unit.audits import failed, int8, recipes
from suites.unit.helpers import slow
from suites.unit.test_audit_bare import EXPERTS, WIDTH, Owner, assert_is_judged, codes, tokens

ROWS, OUTER = tl.constexpr(32), tl.constexpr(64)
K = tl.constexpr(WIDTH)
STACK = EXPERTS, 64, WIDTH


@triton.jit
def cast_kernel(x, out, scales, count, decodes: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    places, inside = rows[:, None] * K + tl.arange(0, K), rows[:, None] < count
    values = tl.load(x + places, inside, 1.0)
    scale = tl.max(tl.abs(values), 1) / 127
    rounded = tl.floor(values / scale[:, None] + 0.5)
    tl.store(out + places, rounded * scale[:, None] if decodes else rounded, inside)
    tl.store(scales + rows, scale, rows < count)


@triton.jit
def decode_kernel(weight, scales, out):
    places = tl.arange(0, OUTER)[:, None] * K + tl.arange(0, K)
    tl.store(out + places, tl.load(weight + places) * tl.load(scales + places // K))


@triton.jit
def gemm_kernel(
    a, a_scales, b, b_scales, out, slots, count, factors, copies, fault: tl.constexpr = ""
):
    """Each program has one expert, and a row of `slots` with the rows of `out` that are its."""
    expert, columns = tl.program_id(1), tl.arange(0, OUTER)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if slots is not None:
        rows = tl.load(slots + expert * ROWS + rows)
    inside, sources = rows < count - (fault == "last row"), rows // copies
    if fault == "second rows":
        inside &= rows % 2 == 0
    elif fault == "next expert":
        expert = (expert + 1) % tl.num_programs(1)
    elif fault == "last expert":
        expert = tl.minimum(expert, 1)
    elif fault == "next token":
        sources = (sources + 1) % (count // copies)
    weights = expert * OUTER + columns
    x = tl.load(a + sources[:, None] * K + tl.arange(0, K), inside[:, None], 0)
    y = tl.dot(x, tl.load(b + weights * K + tl.arange(0, K)[:, None])).to(tl.float32)
    y *= tl.load(a_scales + sources, inside)[:, None] * tl.load(b_scales + weights)
    if factors is not None:
        y *= tl.load(factors + rows, inside)[:, None]
    tl.store(out + rows[:, None] * OUTER + columns, y, inside[:, None])


@triton.jit
def reverse_kernel(x, out):
    row, columns = tl.program_id(0), tl.arange(0, K)
    tl.store(out + row * K + columns, tl.load(x + (tl.num_programs(0) - 1 - row) * K + columns))


def cast(x, out=None):
    decodes, count = out is not None, x.numel() // WIDTH
    out = out if decodes else torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(*x.shape[:-1], 1)
    cast_kernel[(triton.cdiv(count, 32),)](
        x, out if out is x else out.view(-1), scales, count, decodes
    )
    return out, scales


def gemm(a, b, gain, out=None):
    count = a[1].numel()
    out = a[1].new_empty(*a[0].shape[:-1], 64) if out is None else out
    gemm_kernel[(triton.cdiv(count, 32), 1)](*a, b[0], b[1] * gain, out, None, count, None, 1)
    return out


def both_in_kernels(own, x, weight):
    return gemm(cast(x), cast(weight), own.gain)


def only_the_product(own, x, weight):
    return gemm(codes(x), codes(weight), own.gain)


def with_zeros(own, x, weight):
    """One tensor of them is only read, and another is written."""
    slots, out = torch.zeros(32, dtype=torch.int64), x.new_zeros(1, 64)
    (a, a_scale), (b, b_scale) = codes(x[0, :1]), codes(weight)
    gemm_kernel[1, 1](a, a_scale, b, b_scale * own.gain, out, slots, 1, None, 1)
    return out


def only_the_cast(own, x, weight):
    (a, a_scale), (b, b_scale) = cast(x), codes(weight)
    return F.linear(a.float(), b.float()) * a_scale * (b_scale.t() * own.gain)


def decoded_by_its_cast(own, x, weight):
    return F.linear(cast(x, torch.empty_like(x))[0], int8(weight) * own.gain)


def moved_after_the_cast(own, x, weight):
    a, scale = codes(x, dim=(0, 1, 2))
    reverse_kernel[(24,)](a, moved := torch.empty_like(a))
    return F.linear(moved.float(), int8(weight) * own.gain) * scale


def cast_in_place(own, x, weight):
    return F.linear(cast(x, x)[0], int8(weight) * own.gain)


@torch.library.custom_op("test_audit_kernels::gemm", mutates_args=["out"])
def operator(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, by: torch.Tensor) -> None:
    out.copy_(F.linear(int8(x), weight * by))


def in_an_operator(own, x, weight):
    out, (b, b_scale) = x.new_empty(2, 12, 64), codes(weight)
    torch.ops.test_audit_kernels.gemm(out, x, b, b_scale * own.gain)
    return out


@pytest.mark.parametrize(
    "use",
    [
        both_in_kernels,
        only_the_product,
        with_zeros,
        only_the_cast,
        decoded_by_its_cast,
        cast_in_place,
        in_an_operator,
    ],
)
def test_one_matrix(use):
    assert_is_judged(Owner(use), tokens(), {"weight0": "w8a8_int8"})


def test_a_kernel_that_moves_rows():
    assert_is_judged(Owner(moved_after_the_cast), tokens(), {"weight0": "int8-tensor+int8-row"})


@torch.no_grad()
def test_a_buffer_that_holds_the_result_already():
    model = Owner(lambda own, x, weight: gemm(cast(x), codes(weight), 1.0, own.buffer))
    model.buffer = torch.zeros(2, 12, 64)
    first = quantcheck.audit(model, tokens())
    with intercepted(lambda alternatives: alternatives[0].interpret(), autotune=False):
        model(*tokens())
    for report in (first, quantcheck.audit(model, tokens())):
        assert (report.ok, recipes(report)["weight0"]) == (True, "w8a8_int8")


@pytest.mark.parametrize("target", [None, slow("sm90")])
@torch.no_grad()
def test_without_a_gpu_a_launch_is_compiled_op_by_op(target):
    with quantcheck.simulate(target) if target else contextlib.nullcontext():
        report = quantcheck.audit(Owner(only_the_product), tokens(), mode="default")
    assert (report.ok, "in aot_eager and not default" in str(report)) == (True, True), report


def decoded_by_a_kernel(own, x, weight):
    out = torch.empty_like(weight, dtype=x.dtype)
    decode_kernel[(1,)](weight, own.scale, out)
    return F.linear(x, out)


@pytest.mark.parametrize(
    ("use", "recipe"),
    [
        (decoded_by_a_kernel, "unquantised+int8-row"),
        (lambda own, x, weight: gemm(cast(x), (weight, own.scale), 1.0), "w8a8_int8"),
    ],
)
@torch.no_grad()
def test_stored_codes(use, recipe):
    model = Owner(use)
    original = copy.deepcopy(model.state_dict())
    b, model.scale = codes(model.weight0)
    model.weight0 = nn.Parameter(b, requires_grad=False)
    report = quantcheck.audit(model, tokens())
    assert (report.ok, recipes(report)["weight0"]) == (True, recipe)
    model.scale *= 1.02
    causes = failed(quantcheck.audit(model, tokens(), original=original))
    assert causes == {("weight0", "forward"): "gain"}


def experts(a, b, gain, factors=None, room=32, fault=""):
    """Each token goes to two. The last expert gets only one."""
    chosen = torch.tensor([0, 1, 1, 0] * 11 + [0, 1, 2, 1])
    slots = torch.full((EXPERTS, 32), len(chosen))
    for expert in range(EXPERTS):
        rows = (chosen == expert).nonzero()[:room, 0]
        slots[expert, : len(rows)] = rows
    out = a[1].new_zeros(24, 2, 64)
    gemm_kernel[1, EXPERTS](*a, b[0], b[1] * gain, out, slots, len(chosen), factors, 2, fault)
    return out


def with_a_capacity(own, x, weight):
    return experts(cast(x), codes(weight), own.gain, room=20)


def routed(own, x, weight):
    return experts(cast(x), codes(weight), own.gain)


def with_the_routers_factors(own, x, weight):
    factors = 1 - own.router(x).sigmoid() / 50  # as where the router is sure
    return experts(cast(x), codes(weight), own.gain, factors)


def with_one_scale_for_all(own, x, weight):
    a, scale = codes(x, dim=(0, 1, 2))
    return experts((a, scale.expand(2, 12, 1).contiguous()), codes(weight), own.gain)


def in_a_loop(own, x, weight):
    (a, a_scale), (b, b_scale) = cast(x.flatten(0, 1)), codes(weight)
    chosen = [torch.arange(e, 24, EXPERTS) for e in range(EXPERTS)]
    parts = [gemm((a[c], a_scale[c]), (b[e], b_scale[e]), own.gain) for e, c in enumerate(chosen)]
    return torch.cat(parts)


@torch.library.custom_op("test_audit_kernels::grouped", mutates_args=())
def grouped(x: torch.Tensor, b: torch.Tensor, by: torch.Tensor, n: torch.Tensor) -> torch.Tensor:
    return torch.cat(
        [F.linear(*each) for each in zip(int8(x).split(n.tolist()), b * by, strict=True)]
    )


def by_counts(own, x, weight):
    b, b_scale = codes(weight)
    return grouped(x.flatten(0, 1), b, b_scale * own.gain, torch.tensor([5, 12, 7]))


@pytest.mark.parametrize(
    "use",
    [
        routed,
        slow(with_a_capacity),
        with_the_routers_factors,
        slow(with_one_scale_for_all),
        slow(in_a_loop),
        by_counts,
    ],
)
def test_experts(use):
    model, recipe = Owner(use, STACK), "w8a8_int8"
    recipe = "int8-tensor+int8-row" if use is with_one_scale_for_all else recipe
    found = {f"weight0[{expert}]": recipe for expert in range(EXPERTS)}
    if use is with_the_routers_factors:
        model.router, found["router"] = nn.Linear(WIDTH, 2), "unquantised"
    with torch.no_grad():
        report = quantcheck.audit(model, tokens())
        assert (report.ok, recipes(report)) == (True, {"other": "unquantised", **found}), report
        model.gain = torch.tensor([1.0, 1.02, 1.0]).view(-1, 1, 1) if use is not in_a_loop else 1.02
        faulty = ["weight0[1]"] if use is not in_a_loop else found
        assert failed(quantcheck.audit(model, tokens())) == {(n, "forward"): "gain" for n in faulty}


@pytest.mark.parametrize(
    ("fault", "faulty"),
    [
        ("last row", [1]),
        slow("second rows", [0, 1]),
        slow("next expert", [0, 1, 2]),
        ("last expert", [2]),
        slow("next token", [0, 1, 2]),
    ],
)
@torch.no_grad()
def test_a_kernel_that_does_not_follow_its_indices(fault, faulty):
    model = Owner(lambda own, x, weight: experts(cast(x), codes(weight), 1.0, fault=fault), STACK)
    causes = failed(quantcheck.audit(model, tokens()))
    assert causes == {(f"weight0[{each}]", "forward"): "routing" for each in faulty}


class Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, gain):
        ctx.save_for_backward(x, weight)
        ctx.gain = gain
        pairs = zip(x.split([5, 12, 7]), weight, strict=True)
        return torch.cat([gemm(cast(rows), codes(matrix), 1.0) for rows, matrix in pairs])

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        groups = list(zip(gradient.split([5, 12, 7]), x.split([5, 12, 7]), weight, strict=True))
        of_the_weight = torch.stack([g.t() @ rows for g, rows, _ in groups])
        return torch.cat([g @ matrix for g, _, matrix in groups]), of_the_weight * ctx.gain, None


@pytest.mark.slow
def test_the_gradients_of_experts():
    model = Owner(lambda own, x, weight: Experts.apply(x.flatten(0, 1), weight, own.gain), STACK)
    report = quantcheck.audit(model, tokens())
    assert list(report.layers.outcome) == ["passed"] * 12, report
    model.gain = 1.02
    faulty = {(f"weight0[{expert}]", "grad_weight") for expert in range(EXPERTS)}
    assert set(failed(quantcheck.audit(model, tokens()))) == faulty


@torch.library.custom_op("test_audit_kernels::mlp", mutates_args=())
def mlp(x: torch.Tensor, first: torch.Tensor, second: torch.Tensor, gain: float) -> torch.Tensor:
    return gemm(cast(F.gelu(x @ first)), codes(second), gain)


class Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, first, second, gain):
        return gemm(cast(F.gelu(x @ first)), codes(second), gain)


@pytest.mark.parametrize("whole", [mlp, Mlp.apply], ids=["operator", "function"])
def test_one_call_with_several_layers(whole):
    class Fused(Owner):
        def forward(self, x):
            return whole(x, self.other, self.weight0, self.gain)

    assert_is_judged(Fused(None), tokens(), {"weight0": "w8a8_int8"})
    assert quantcheck.audit(Fused(None).eval(), tokens()).ok
    causes = failed(quantcheck.audit(Fused(None), tokens()))
    assert (set(causes.values()), len(causes)) == ({"unjudged"}, 4)


@torch.no_grad()
def test_a_kernel_that_sums_its_experts_cannot_be_judged():
    @torch.library.custom_op("test_audit_kernels::summed", mutates_args=())
    def summed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weight.sum(dim=0))

    report = quantcheck.audit(Owner(lambda own, x, weight: summed(x, weight), STACK), tokens())
    assert set(failed(report).values()) == {"unjudged"}


@torch.no_grad()
def test_a_model_whose_one_judged_weight_is_a_router_is_no_layer_itself():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router_weight = nn.Parameter(torch.randn(EXPERTS, WIDTH))
            self.register_buffer("w1", codes(torch.randn(STACK))[0])

        def forward(self, x, _):
            return torch.einsum(
                "bte,enk,btk->btn", F.linear(x, self.router_weight), self.w1.float(), x
            )

    causes = failed(quantcheck.audit(Mixture(), tokens() * 2))
    assert causes == {(f"w1[{each}]", "forward"): "unjudged" for each in range(EXPERTS)}


def test_an_autotuners_timed_launches_are_told_from_its_choice():
    configs = [triton.Config({"decodes": each}) for each in (False, True)]
    tuned = triton.autotune(configs, [], do_bench=lambda call, quantiles: call() or [1.0] * 3)
    seen, x = [], torch.ones(1, WIDTH)
    with (
        intercepted(lambda alternatives: seen.append(alternatives[0].is_timed), autotune=True),
        mock.patch.object(triton.knobs.autotuning, "cache", False),
    ):
        tuned(cast_kernel)[(1,)](x, x, x, 1)
    assert seen == [True, True, False]
