"""Layers whose input comes quantised out of a kernel that does more."""

import copy

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torchao.prototype.mx_formats.utils import to_blocked

import quantcheck
from quantcheck.harness.audit.scale_layouts import scalings
from suites.unit.audits import failed, recipes
from suites.unit.helpers import slow
from suites.unit.test_audit_bare import E4M3, EXPERTS, FORWARD, WIDTH, Owner, codes, tokens
from suites.unit.test_audit_kernels import STACK, K, experts, gemm

FUSIONS = {
    "rms_norm": lambda x, other, gain: F.rms_norm(x, (WIDTH,), gain, 1e-6),
    "residual": lambda x, other, gain: F.rms_norm(x + other, (WIDTH,), 1 + gain, 1e-5),
    "no gain": lambda x, other, gain: F.layer_norm(x, (WIDTH,)),
    "gelu": lambda x, other, gain: F.gelu(x),
    "swiglu": lambda x, other, gain: F.silu(x[..., :WIDTH]) * x[..., WIDTH:],
    "geglu": lambda x, other, gain: x * F.gelu(other, approximate="tanh"),
    "clamped": lambda x, other, gain: F.silu(x.clamp(max=7)) * other.clamp(-7, 7),
    "smoothed": lambda x, other, gain: x * gain,
    "nothing": lambda x, other, gain: x,
    "attention": lambda x, other, gain: F.scaled_dot_product_attention(x, other, gain),
}


@torch.library.custom_op("test_audit_fused_casts::fused", mutates_args=())
def fused(
    x: torch.Tensor,
    other: torch.Tensor | None,
    gain: torch.Tensor | None,
    static: torch.Tensor | None,
    name: str,
    cast: str,
    fault: str,
) -> list[torch.Tensor]:
    wide = FUSIONS[name](x, other, gain).float()
    if static is not None:
        return [(wide / static).clamp(-448, 448).to(E4M3)]
    blocks = wide.unflatten(-1, (-1, 32 if cast in ("blocks", "mx") else WIDTH))
    values, scales = codes(blocks, torch.int8 if cast in ("int8", "blocks") else E4M3)
    if cast == "mx":
        scales = scales.log2().ceil().exp2()
        values, scales = (blocks / scales).to(E4M3), scales.to(torch.float8_e8m0fnu)
    values = (blocks / scales).to(torch.int8) if fault == "truncation" else values
    values = values.index_fill(-1, torch.arange(96, WIDTH), 0) if fault == "tail" else values
    values = values.roll(1, -1) if fault == "scrambled" else values
    scales = (
        scales * 1.02 if fault == "gain" else scales.roll(1, 1) if fault == "scales" else scales
    )
    return [values.flatten(-2), scales.squeeze(-1)]


def model_with(name, cast, fault="", dtype=torch.float32):
    def use(own, x, weight):
        other = 3 * x.flip(1) if name in ("residual", "geglu", "clamped", "attention") else None
        gain = own.norm_gain if name in ("rms_norm", "residual", "smoothed") else None
        gain = -x if name == "attention" else gain
        static = own.input_scale if cast == "static" else None
        x = torch.cat([x, x.flip(1)], dim=-1) if name == "swiglu" else x
        a, *scales = fused(x, other, gain, static, name, cast, fault)
        scale = scales[0].float()[..., None] if scales else static
        decoded = (a.float().view(2, 12, -1, 32) * scale).view(2, 12, WIDTH)
        return F.linear(decoded, weight.float() * own.scale * own.gain).to(dtype)

    model = Owner(use, dtype=dtype)
    model.norm_gain = nn.Parameter(torch.rand(WIDTH, dtype=dtype) + 0.5)
    original = copy.deepcopy(model.state_dict())
    b, model.scale = codes(model.weight0)
    model.weight0 = nn.Parameter(b, requires_grad=False)
    return model, original


@pytest.mark.parametrize(
    ("name", "cast", "dtype", "recipe"),
    [
        ("rms_norm", "int8", torch.bfloat16, "w8a8_int8"),
        ("residual", "static", torch.float32, "e4m3-static+int8-row"),
        ("swiglu", "blocks", torch.float32, "int8-32+int8-row"),
        ("attention", "fp8", torch.float32, "e4m3-row+int8-row"),
        ("nothing", "int8", torch.float32, "w8a8_int8"),
        slow("no gain", "mx", torch.bfloat16, "e4m3-"),  # no probe shows its blocks
        slow("gelu", "fp8", torch.bfloat16, "e4m3-row+int8-row"),
        slow("clamped", "fp8", torch.bfloat16, "e4m3-row+int8-row"),
        slow("smoothed", "int8", torch.bfloat16, "w8a8_int8"),
        slow("geglu", "int8", torch.float32, "w8a8_int8"),
    ],
)
@torch.no_grad()
def test_the_product_is_judged(name, cast, dtype, recipe):
    model, original = model_with(name, cast, dtype=dtype)
    for given in (None, original):
        report = quantcheck.audit(model, tokens(dtype), original=given)
        assert (report.ok, recipes(report)["weight0"][: len(recipe)]) == (True, recipe), report
        assert ("cast is not judged" in "".join(report.layers.detail)) == (name == "attention")
    model.gain = 1.02
    assert failed(quantcheck.audit(model, tokens(dtype), original=original)) == {FORWARD: "gain"}


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("rms_norm", "truncation"),
        ("swiglu", "gain"),
        slow("residual", "scales"),
        slow("nothing", "scales"),
        ("nothing", "scrambled"),
        ("residual", "scrambled"),
        ("smoothed", "truncation"),
        slow("rms_norm", "tail"),
    ],
)
@torch.no_grad()
def test_so_is_the_cast(name, fault):
    model, original = model_with(name, "int8", fault)
    assert list(failed(quantcheck.audit(model, tokens(), original=original))) == [FORWARD]


@pytest.mark.parametrize("scale", [0.001, 400.0])
@torch.no_grad()
def test_a_stale_scale_in_a_fused_norm(scale):
    model, _ = model_with("rms_norm", "static")
    model.input_scale.fill_(scale)
    assert failed(quantcheck.audit(model, tokens())) == {FORWARD: "stale_scale"}


@pytest.mark.parametrize(
    "stored",
    [
        lambda scales: F.pad(scales, (0, 0, 0, 2)),
        lambda scales: F.pad(scales.t(), (0, 2)),
        lambda scales: 1 / scales,
        to_blocked,
    ],
)
def test_the_layouts_of_scales(stored):
    scales = torch.rand(130, 6) + 1
    ways = scalings(130, 6 * 32, [stored(scales)], [])
    assert any(w.factors().shape == (130, 6) and torch.allclose(w.factors(), scales) for w in ways)


@torch.library.custom_op("test_audit_fused_casts::into", mutates_args=["out", "scales"])
def into(out: torch.Tensor, scales: torch.Tensor, x: torch.Tensor, misses: bool) -> None:
    scales.copy_(x.view(len(x), -1, 32)[..., : 32 - misses].abs().amax(dim=2) / 448)
    out.copy_((x / scales.repeat_interleave(32, 1)).nan_to_num().clamp(-448, 448))


def plainly(own, x, weight):
    x = F.rms_norm(x.flatten(0, 1)[: own.tokens], (WIDTH,))
    x[:, 31::32] = 0
    a, scales = torch.empty_like(x, dtype=E4M3), torch.empty(len(x), WIDTH // 32)
    into(a, scales, x, own.misses)
    return F.linear((a.float().view(len(x), -1, 32) * scales[..., None]).flatten(1), weight)


@torch.no_grad()
def test_a_plain_cast_of_normed_values_is_still_probed():
    model = Owner(plainly)
    model.tokens, model.misses = 24, True
    fp8 = {"format": "e4m3", "scale": "amax", "block": (1, 32)}
    recipe = {"weight0": quantcheck.declare_recipe("probed", input=fp8, weight="unquantised")}
    assert list(failed(quantcheck.audit(model, tokens(), recipe=recipe))) == [FORWARD]
    model.misses = False
    assert quantcheck.audit(model, tokens(), recipe=recipe).ok


@torch.no_grad()
def test_one_token_is_enough_to_tell_a_quantised_input():
    def use(own, x, weight):
        out, (a, scale) = x.new_empty(1, 64), codes(x[0, :1], E4M3)
        product(out, a, scale, weight, own.scale)
        return out

    model = Owner(use, dtype=torch.bfloat16)
    b, model.scale = codes(model.weight0, E4M3)
    model.weight0 = nn.Parameter(b, requires_grad=False)
    report = quantcheck.audit(model, tokens(torch.bfloat16), recipe={"weight0": "w8a16_fp8"})
    assert list(failed(report)) == [FORWARD]
    assert quantcheck.audit(model, tokens(torch.bfloat16), recipe={"weight0": "w8a8_fp8"}).ok


@torch.library.custom_op("test_audit_fused_casts::product", mutates_args=["out"])
def product(
    out: torch.Tensor, a: torch.Tensor, s: torch.Tensor, b: torch.Tensor, t: torch.Tensor
) -> None:
    out.copy_(F.linear(a.float() * s, b.float() * t))


@triton.jit
def norm_kernel(x, residual, gain, out, scales):
    row, columns = tl.program_id(0), tl.arange(0, K)
    total = tl.load(x + row * K + columns) + tl.load(residual + row * K + columns)
    tl.store(residual + row * K + columns, total)
    wide = total / tl.sqrt(tl.sum(total * total) / K + 1e-6) * tl.load(gain + columns)
    scale = tl.max(tl.abs(wide)) / 127
    tl.store(out + row * K + columns, tl.floor(wide / scale + 0.5))
    tl.store(scales + row, scale)


class Served(nn.Linear):
    def forward(self, a, scales):
        return gemm((a, scales), codes(self.weight), self.gain)


@pytest.mark.parametrize("has_experts", [False, True])
@torch.no_grad()
def test_triton_kernels_for_the_norm_and_the_product(has_experts):
    def use(own, x, weight):
        a = torch.empty_like(x, dtype=torch.int8), x.new_empty(2, 12, 1)
        norm_kernel[(24,)](x, x.flip(1), own.norm_gain, *a)
        return experts(a, codes(weight), own.gain) if has_experts else own.layer(*a)

    model = owner = Owner(use, STACK)
    model.norm_gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
    names = [f"weight0[{expert}]" for expert in range(EXPERTS)]
    if not has_experts:
        model.layer, model.weight0 = Served(WIDTH, 64, bias=False), None
        names, owner, model.layer.gain = ["layer"], model.layer, 1.0
    report = quantcheck.audit(model, tokens())
    assert report.ok, report
    assert recipes(report) == {"other": "unquantised", **dict.fromkeys(names, "w8a8_int8")}
    owner.gain = 1.02
    assert failed(quantcheck.audit(model, tokens())) == {(n, "forward"): "gain" for n in names}
