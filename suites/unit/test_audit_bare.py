"""Layers that their owner spells out in several calls, from the input's cast to the scales."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import quantcheck
from suites.unit.audits import failed, int8, recipes
from suites.unit.helpers import slow

E4M3 = torch.float8_e4m3fn
FORWARD = "weight0", "forward"
WIDTH, EXPERTS = 128, 3


class Owner(nn.Module):
    """It holds two weights, so that it is no layer itself."""

    def __init__(self, use, shape=(64, WIDTH), dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.gain = use, 1.0
        self.weight0 = nn.Parameter(torch.randn(shape, dtype=dtype) / 11)
        self.other = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=dtype) / 11)
        self.register_buffer("input_scale", torch.tensor(0.02))

    def forward(self, x):
        return F.gelu(self.use(self, F.gelu(x @ self.other), self.weight0))


def tokens(dtype=torch.float32):
    return (torch.randn(2, 12, WIDTH, generator=torch.Generator().manual_seed(1)).to(dtype),)


def codes(values, dtype=torch.int8, dim=-1):
    top = 127 if dtype == torch.int8 else 448
    scale = values.float().abs().amax(dim, keepdim=True) / top
    scaled = values.float() / scale
    return (scaled.round() if dtype == torch.int8 else scaled.clamp(-top, top)).to(dtype), scale


def decoded_first(own, x, weight):
    return F.linear(int8(x), int8(weight) * own.gain)


def in_integers(own, x, weight):
    (a, a_scale), (b, b_scale) = codes(x.flatten(0, 1)), codes(weight)
    y = torch._int_mm(a, b.t()).float().mul_(a_scale).mul_(b_scale.t() * own.gain)
    return y.to(x.dtype).view(*x.shape[:2], -1)


def scaled_mm(own, x, weight):
    (a, a_scale), (b, b_scale) = (codes(t, E4M3, (0, 1)) for t in (x.flatten(0, 1), weight))
    return torch._scaled_mm(a, b.t(), a_scale, b_scale * own.gain, out_dtype=x.dtype)


def in_blocks(own, x, weight):
    def cast(values):
        blocks, scales = codes(values.view(*values.shape[:-1], WIDTH // 32, 32))
        return (blocks * scales).view(values.shape).to(values.dtype)

    return cast(x) @ (cast(weight) * own.gain).t()


def static(own, x, weight):
    a, (b, b_scale) = (x / own.input_scale).round().clamp(-128, 127), codes(weight)
    return (F.linear(a, b.float()) * (b_scale.t() * own.gain) * own.input_scale).to(x.dtype)


def with_numbers_last(own, x, weight):
    amaxes = [each.abs().amax(-1, keepdim=True) for each in (x, weight)]
    a, b = ((t * (127 / amax)).round() for t, amax in zip((x, weight), amaxes, strict=True))
    return a @ b.t() * amaxes[0] * (amaxes[1].t() * own.gain) / 127**2


def with_a_zero_point(own, x, weight):
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale, (b, b_scale) = (high - low) / 255, codes(weight)
    point = (-128 - low / scale).round()
    a = ((x / scale).round() + point).clamp(-128, 127)
    return F.linear(a, b.float()) * scale * (b_scale.t() * own.gain) - point * (
        scale * (b.float().sum(dim=1) * b_scale.flatten() * own.gain)
    )


def through_python(own, x, weight):
    scale = x.abs().max().item() / 127
    return F.linear((x / scale).round() * scale, int8(weight) * own.gain)


def weight_first(own, x, weight):
    (a, a_scale), (b, b_scale) = codes(x), codes(weight)
    return (b.float() @ a.float().mT * (b_scale * own.gain)).mT * a_scale


@torch.library.custom_op("test_audit_bare::gemm", mutates_args=())
def kernel(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return F.linear(int8(x), weight * scales)


def in_an_operator(own, x, weight):
    b, b_scale = codes(weight)
    return kernel(x, b, b_scale * own.gain)


def through_their_bits(own, x, weight):
    def cast(values):
        scales, packed = to_mx(values, torch.float4_e2m1fn_x2, 32)
        return to_dtype(packed, scales, torch.float4_e2m1fn_x2, 32, values.dtype)

    return F.linear(cast(x), cast(weight) * own.gain)


USES = {
    through_their_bits: "e2m1-32-mx_floor+e2m1-32-mx_floor",
    decoded_first: "w8a8_int8",
    in_integers: "w8a8_int8",
    scaled_mm: "fp8_current",
    in_blocks: "int8-32+int8-32",
    static: "int8-static+int8-row",
    with_numbers_last: "w8a8_int8",
    with_a_zero_point: "int8-row-zero_point+int8-row",
    through_python: "int8-tensor+int8-row",
    weight_first: "w8a8_int8",
    in_an_operator: "w8a8_int8",
}


@torch.no_grad()
def assert_is_judged(model, call, found, original=None):
    report = quantcheck.audit(model, call, original=original)
    assert report.ok, report
    assert recipes(report) == {"other": "unquantised", **found}
    model.gain = 1.02
    causes = failed(quantcheck.audit(model, call, original=original))
    assert causes == {(name, "forward"): "gain" for name in found}


@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
def test_an_owner_that_quantises_both_operands(use):
    assert_is_judged(Owner(use), tokens(), {"weight0": USES[use]})


@torch.no_grad()
def test_a_square_weight_in_bfloat16():
    model = Owner(in_integers, (WIDTH, WIDTH), torch.bfloat16)
    report = quantcheck.audit(model, tokens(torch.bfloat16))
    assert (report.ok, recipes(report)["weight0"]) == (True, "w8a8_int8")


@pytest.mark.parametrize("has_original", [True, False])
@torch.no_grad()
def test_stored_codes_whose_scales_come_after_the_product(has_original):
    def use(own, x, weight):
        a, a_scale = codes(x)
        return F.linear(a.float(), weight.float()) * own.scale * a_scale

    model = Owner(use)
    original = copy.deepcopy(model.state_dict())
    b, b_scale = codes(model.weight0)
    model.weight0, model.scale = nn.Parameter(b, requires_grad=False), b_scale.t()
    report = quantcheck.audit(model, tokens(), original=original if has_original else None)
    assert (report.ok, recipes(report)["weight0"]) == (True, "w8a8_int8")
    model.scale *= 1.02
    assert failed(quantcheck.audit(model, tokens(), original=original)) == {FORWARD: "gain"}


def truncated(own, x, weight):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return F.linear((x / scale).to(torch.int8) * scale, weight)


def without_its_scale(own, x, weight):
    return F.linear(codes(x)[0].float(), int8(weight))


def stale(own, x, weight):
    own.input_scale.fill_(0.004)
    return static(own, x, weight)


@pytest.mark.parametrize(
    ("use", "cause"),
    [(truncated, "unknown"), (without_its_scale, "unjudged"), (stale, "stale_scale")],
)
@torch.no_grad()
def test_a_wrong_cast_of_the_input_fails(use, cause):
    assert failed(quantcheck.audit(Owner(use), tokens())) == {FORWARD: cause}


@torch.no_grad()
def test_what_follows_the_scales_is_no_part_of_the_layer():
    def use(own, x, weight):
        return in_integers(own, x, weight) * 0.7 * x[..., :1]

    assert_is_judged(Owner(use), tokens(), {"weight0": "w8a8_int8"})


@pytest.mark.parametrize("use", [weight_first, in_an_operator])
def test_one_product_straight_after_another(use):
    class Chain(Owner):
        def forward(self, x):
            return use(self, use(self, x, self.weight0), self.weight1)

    model = Chain(use, (2 * WIDTH, WIDTH))
    model.weight1, model.other = nn.Parameter(model.weight0.t().clone()), None
    with torch.no_grad():
        report = quantcheck.audit(model, tokens())
    assert (report.ok, recipes(report)) == (True, {"weight0": "w8a8_int8", "weight1": "w8a8_int8"})


def by_bmm(own, x, weight):
    (a, a_scale), (b, b_scale) = codes(x.reshape(EXPERTS, -1, WIDTH)), codes(weight)
    return torch.bmm(a.float(), b.float().mT) * a_scale * (b_scale.mT * own.gain)


def grouped(own, x, weight):
    ends = torch.tensor([2, 16, 24], dtype=torch.int32)
    return torch._grouped_mm(int8(x.flatten(0, 1)), int8(weight).mT * own.gain, offs=ends)


def in_a_loop(own, x, weight, dim=-1):
    """Its input and its weights are quantised once, for all experts."""
    a, b = int8(x.flatten(0, 1), dim), int8(weight) * own.gain
    chosen = x.flatten(0, 1)[:, :EXPERTS].argmax(dim=1)
    return torch.cat([F.linear(a[(chosen == e).nonzero()[:, 0]], b[e]) for e in range(EXPERTS)])


def with_one_scale_for_all(own, x, weight):
    return in_a_loop(own, x, weight, (0, 1))


def gathered(own, x, weight):
    chosen = torch.arange(24) % EXPERTS
    return torch.bmm(int8(weight[chosen]) * own.gain, int8(x.flatten(0, 1)).unsqueeze(-1))


@pytest.mark.parametrize(
    "use", [slow(by_bmm), grouped, slow(in_a_loop), slow(with_one_scale_for_all), slow(gathered)]
)
def test_experts(use):
    recipe = "int8-tensor+int8-row" if use is with_one_scale_for_all else "w8a8_int8"
    found = {f"weight0[{expert}]": recipe for expert in range(EXPERTS)}
    assert_is_judged(Owner(use, (EXPERTS, 64, WIDTH)), tokens(), found)


SUMS = {
    "into heads": ("bsk,hkd->bshd", (4, WIDTH, 16), 1),
    "from heads": ("bshd,hdn->bsn", (4, 32, 64), (0, 1)),
    "tensordot": (None, (4, 32, 64), (0, 1)),
}


@pytest.mark.parametrize(("equation", "shape", "dim"), SUMS.values(), ids=SUMS)
def test_a_weight_with_more_axes(equation, shape, dim):
    def use(own, x, weight):
        x, weight = x if dim == 1 else x.unflatten(-1, (4, 32)), int8(weight, dim) * own.gain
        return torch.einsum(equation, x, weight) if equation else torch.tensordot(x, weight)

    model = Owner(use, shape)
    original = copy.deepcopy(model.state_dict())
    assert_is_judged(model, tokens(), {"weight0": "unquantised+int8-row"}, original)


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, gain):
        ctx.gain = gain
        return int8(values)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


class Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, gain):
        ctx.save_for_backward(x, weight)
        ctx.gain = gain
        return F.linear(int8(x), int8(weight))

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight * ctx.gain, gradient.flatten(0, -2).t() @ x.flatten(0, -2), None


straight = Straight.apply  # bound before any audit


@pytest.mark.parametrize(
    "use",
    [
        lambda own, x, weight: F.linear(straight(x, own.gain), straight(weight, 1.0)),
        lambda own, x, weight: Whole.apply(x, weight, own.gain),
        lambda own, x, weight, apply=Whole.apply: apply(x, weight, own.gain),
    ],
)
def test_the_gradients_are_those_of_its_own_backward_functions(use):
    model = Owner(use)
    report = quantcheck.audit(model, tokens())
    assert (report.ok, len(report.layers)) == (True, 6), report
    assert recipes(report)["weight0"] == "w8a8_int8"
    model.gain = 1.02
    assert set(failed(quantcheck.audit(model, tokens()))) == {("weight0", "grad_input")}


def test_the_gradients_of_a_layer_that_takes_no_other_input():
    def use(own, x, weight):
        scale = x.abs().max().item() / 127
        rounded = x + ((x / scale).round() * scale - x).detach()
        return F.linear(rounded, straight(weight, own.gain))

    model = Owner(use)
    report = quantcheck.audit(model, tokens())
    assert set(report.layers.outcome) == {"passed"}, report
    assert len(report.layers) == 6
    model.gain = 1.02
    assert set(failed(quantcheck.audit(model, tokens()))) == {("weight0", "grad_weight")}
