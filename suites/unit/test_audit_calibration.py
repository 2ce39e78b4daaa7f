"""Calibrated weights pass with their distance, and a wrong scale among them fails."""

import copy

import pytest
import torch
from torch import nn

import quantcheck
from suites.unit.audits import LAYERS, PLANTED, call, failed, mlp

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


@pytest.mark.parametrize(("gain", "causes"), [(1.0, {}), (1.02, {("3", "forward"): "gain"})])
def test_factors_that_were_moved_out_of_the_norms_do_not_hide_a_gain(gain, causes):
    torch.manual_seed(0)
    blocks = [(nn.RMSNorm(128), nn.Linear(128, 128)) for _ in range(3)]
    original = nn.Sequential(*(each for block in blocks for each in block))
    moved = copy.deepcopy(original)
    for norm, linear in zip(moved[::2], moved[1::2], strict=True):
        norm.weight /= (factors := 2 ** (torch.rand(128) - 0.5))
        linear.weight *= factors
    model = calibrated(moved)
    model[3].scales.mul_(gain)
    assert failed(audited(model, original)) == causes
