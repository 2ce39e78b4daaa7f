"""Calibrated weights pass with their distance, and a wrong scale among them fails."""

import copy

import pytest
import torch
from torch import nn

import quantcheck
from suites.unit.audits import LAYERS, PLANTED, call, failed, mlp
from suites.unit.helpers import slow

FORWARD = PLANTED, "forward"
GROUP = 64


@pytest.fixture(autouse=True)
def _for_inference():
    with torch.no_grad():
        yield


class Coded(nn.Module):
    """INT4. As GPTQ does, it hands each column's error on to the next, and it clips a little."""

    def __init__(self, linear, is_fitted=False):
        super().__init__()
        groups = linear.weight.detach().unflatten(1, (-1, GROUP))
        scales, codes, error = groups.abs().amax(dim=2) * 0.9 / 7, [], 0.0
        for column in groups.unbind(dim=2):
            wanted = column / scales + error / 2
            codes.append(wanted.round().clamp(-7, 7))
            error = wanted - codes[-1]
        codes = torch.stack(codes, dim=2)
        scales = (codes * groups).sum(dim=2) / codes.square().sum(dim=2) if is_fitted else scales
        self.register_buffer("codes", codes.flatten(1).to(torch.int8))
        self.register_buffer("scales", scales)
        self.bias = linear.bias

    def forward(self, x):
        return nn.functional.linear(
            x, self.codes * self.scales.repeat_interleave(GROUP, 1), self.bias
        )


def calibrated(original, **given):
    layers = (Coded(each, **given) if isinstance(each, nn.Linear) else each for each in original)
    return copy.deepcopy(nn.Sequential(*layers))


def audited(model, original):
    return quantcheck.audit(model, call(torch.float32), original=original)


@pytest.mark.parametrize("is_fitted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_they_pass_with_their_distance(is_fitted):
    original = mlp(torch.float32)
    report = audited(calibrated(original, is_fitted=is_fitted), original)
    assert report.ok, report
    assert report.layers.distance.between(1.0, 1.3).sum() == len(LAYERS)


FAULTS = {
    "2% more": (lambda scales: scales.mul_(1.02), "gain"),
    "2% less": (lambda scales: scales.mul_(0.98), "gain"),
    "each scale a little off": (lambda s: s.mul_(1 + torch.randn_like(s) / 20), "scales"),
    "one row lost": (lambda scales: scales[5].zero_(), "scales"),
    "one row's scales": (lambda scales: scales[5].mul_(1.3), "scales"),
}


@pytest.mark.parametrize(("plant", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_scale_in_one_layer(plant, cause):
    model = calibrated(original := mlp(torch.float32))
    plant(model[2].scales)
    assert failed(audited(model, original)) == {FORWARD: cause}


@pytest.mark.slow
def test_a_gain_in_every_layer():
    model = calibrated(original := mlp(torch.float32))
    for layer in model[::2]:
        layer.scales.mul_(1.02)
    assert failed(audited(model, original)) == {(name, "forward"): "gain" for name in LAYERS}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(128), nn.Linear(128, 256), nn.Linear(256, 128)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def as_awq(block):
    """Factors move from the norm into `up`, and from `up` into `down`."""
    first, second = (2 ** (torch.rand(size) - 0.5) for size in (128, 256))
    block.norm.weight /= first
    block.up.weight *= first / second[:, None]
    block.up.bias /= second
    block.down.weight *= second
    block.up, block.down = Coded(block.up), Coded(block.down)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        slow(lambda block: None, None),
        slow(lambda block: block.down.scales.mul_(1.02), "gain"),
        pytest.param(lambda block: block.up.scales.mul_(0.98), "gain", marks=pytest.mark.slow),
        (lambda block: block.up.scales.mul_(1 + torch.rand(256, 1) / 2), "gain"),
        pytest.param(
            lambda block: block.down.scales.mul_(1 + torch.rand(128, 1) / 2),
            "scales",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["no fault", "a gain", "a gain in the giver", "the giver's scales", "the taker's scales"],
)
def test_factors_that_were_moved_hide_no_wrong_scale(plant, cause):
    torch.manual_seed(0)
    original = nn.Sequential(Block(), Block(), Block())
    model = copy.deepcopy(original)
    for block in model:
        as_awq(block)
    plant(model[1])
    assert failed(audited(model, original)) == ({("1.down", "forward"): cause} if cause else {})


def passed_on(layer, linear):
    """As where neighbouring input features are nearly equal, so that their errors cancel."""
    step = layer.scales[:, :1]
    moved = 2.5 * torch.randn(len(step), 1).sign()
    wanted = linear.weight[:, :GROUP] / step + moved * torch.tensor([1.0, -1.0]).repeat(GROUP // 2)
    layer.codes[:, :GROUP] = wanted.round().clamp(-7, 7)


@pytest.mark.parametrize(
    ("change", "is_ok"),
    [
        (passed_on, True),
        (lambda layer, _: layer.codes[:, :GROUP].copy_(layer.codes[:, :GROUP].roll(1, 1)), False),
        (
            lambda layer, _: layer.codes.add_(torch.randint_like(layer.codes, -2, 3)).clamp_(-7, 7),
            False,
        ),
    ],
    ids=["errors that are passed on", "misplaced columns", "noise"],
)
def test_a_weight_that_is_far_from_its_original(change, is_ok):
    original = mlp(torch.float32)
    original[2].weight[:, GROUP - 1] *= 3  # so that the others have room to move
    model = calibrated(original)
    change(model[2], original[2])
    report = audited(model, original)
    assert report.layers.distance[1] > 3, report
    assert list(failed(report)) == [FORWARD] * (not is_ok)


@pytest.mark.parametrize(("gain", "is_ok"), [(1.0, True), (0.0, False)])
def test_a_row_that_its_outliers_turn_into_zeros(gain, is_ok):
    original = mlp(torch.float32)
    original[2].weight[5, ::GROUP] = 2.5
    model = calibrated(original)
    model[2].scales[5] *= gain
    assert audited(model, original).ok == is_ok
