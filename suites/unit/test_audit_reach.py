"""Layers that are reached in unusual ways. One that ran is judged or fails, and no other does."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantcheck
from suites.unit.audits import LAYERS, PLANTED, call, computing, failed, int8, mlp, recipes, served

FORWARD = PLANTED, "forward"
INT8 = "unquantised+int8-row"


@pytest.fixture(autouse=True)
def _for_inference():
    with torch.no_grad():
        yield


def using(use, model):
    """The model, with another way to get the planted layer's result."""

    class Owner(nn.Sequential):
        def forward(self, x):
            return self[4](self[3](use(self[2], self[1](self[0](x)))))

    return Owner(*model)


def outcomes(report):
    return dict(zip(report.layers.layer, report.layers.outcome, strict=True))


def assert_is_judged(model):
    original, x = mlp(torch.float32), call(torch.float32)
    report = quantcheck.audit(model, x, original=original)
    assert report.ok, report
    assert recipes(report) == dict.fromkeys(LAYERS, "w8a16_fp8")
    assert all("forward" not in vars(each) for each in model)
    model[2].weight.scale.mul_(1.02)
    assert failed(quantcheck.audit(model, x, original=original)) == {FORWARD: "gain"}


def test_a_layer_that_is_called_through_its_forward():
    assert_is_judged(using(lambda layer, x: layer.forward(x), served(original=mlp(torch.float32))))


PRODUCTS = {
    "linear": F.linear,
    "einsum": lambda x, weight: torch.einsum("...k,nk->...n", x, weight),
    "weight first": lambda x, weight: (weight @ x.mT).mT,
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize(("gain", "causes"), [(1.0, {}), (1.02, {FORWARD: "gain"})])
def test_a_weight_that_its_owner_quantises(product, gain, causes):
    model = using(lambda layer, x: product(x, int8(layer.weight) * gain), mlp(torch.float32))
    report = quantcheck.audit(model, call(torch.float32), recipe={PLANTED: INT8})
    assert failed(report) == causes
    assert recipes(report)[PLANTED] == INT8


def unseen(x):
    with torch._C.DisableTorchFunction():
        return int8(x)


def in_an_extension(layer, x):
    """NumPy stands for code that torch cannot see into."""
    with torch._C.DisableTorchFunction():
        return torch.from_numpy(x.numpy() @ layer.weight.numpy().T)


@pytest.mark.parametrize(
    "use",
    [
        in_an_extension,
        lambda layer, x: F.linear(unseen(x), int8(layer.weight)),
        lambda layer, x: (x[..., None, :] * layer.weight).sum(dim=-1),
    ],
)
def test_a_layer_that_ran_and_cannot_be_judged_fails_and_an_unused_one_does_not(use):
    model = using(use, [*mlp(torch.float32), nn.Linear(8, 8), nn.Linear(8, 8)])
    before = copy.deepcopy(model.state_dict())
    report = quantcheck.audit(model, call(torch.float32))
    assert failed(report) == {FORWARD: "unjudged"}
    assert not report.ok
    assert [outcomes(report)[name] for name in "56"] == ["skipped"] * 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def into_a_buffer(x, copy):
    y = x.new_empty(*x.shape[:-1], len(copy))
    np.matmul(x.numpy(), copy.T, out=y.numpy())
    return y


def in_numpy(function):
    return lambda x, copy: torch.from_numpy(function(x.numpy(), copy))


def attending(x, copy):
    scores = np.exp(x @ x.swapaxes(1, 2) / 128)
    return scores / scores.sum(-1, keepdims=True) @ x


@pytest.mark.parametrize(
    ("extension", "outcome"),
    [
        (into_a_buffer, "failed"),
        (in_numpy(lambda x, copy: x @ copy.T), "failed"),
        (in_numpy(lambda x, copy: x + np.maximum(x @ copy.T, 0) @ copy / 100), "failed"),
        (in_numpy(lambda x, copy: (x - x.mean(-1, keepdims=True)) / x.std()), "skipped"),
        (in_numpy(lambda x, copy: np.tanh(x[:, ::-1])), "skipped"),
        (in_numpy(attending), "skipped"),
    ],
)
def test_an_extension_with_its_own_copy_of_a_weight(extension, outcome):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(128, 128)
            self.experts = nn.ModuleList(nn.Linear(128, 128) for _ in range(2))
            self.copy = self.layer.weight.numpy().copy()

        def forward(self, x):
            return self.experts[0](extension(x, self.copy) + x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = Block(), nn.Linear(128, 128)

        def forward(self, batch):
            filled = torch.empty_like(batch.x)
            filled[:] = batch.x
            return self.block(filled)

    report = quantcheck.audit(Model(), (SimpleNamespace(x=call(torch.float32)[0]),))
    assert failed(report) == (
        {("block.layer", "forward"): "unjudged"} if outcome == "failed" else {}
    )
    assert outcomes(report)["block.layer"] == outcome
    assert [outcomes(report)[name] for name in ("head", "block.experts.1")] == ["skipped"] * 2


class Packed(nn.Module):
    """Two codes of four bits in each byte."""

    def __init__(self, linear):
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.scale, self.bias = linear.weight.abs().amax(1, keepdim=True) / 7, linear.bias
        codes = ((linear.weight / self.scale).round() + 8).byte()
        self.register_buffer("codes", codes[:, ::2] + 16 * codes[:, 1::2])

    def unpacked(self):
        return torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1).float() - 8


@pytest.mark.parametrize("has_original", [True, False])
def test_codes_that_their_owner_decodes(has_original):
    original, x = mlp(torch.float32), call(torch.float32)
    model = using(lambda own, x: F.linear(x, own.unpacked() * own.scale, own.bias), original)
    model[2] = Packed(original[2])
    report = quantcheck.audit(model, x, original=original if has_original else None)
    assert (report.ok, recipes(report)[PLANTED]) == (True, "unquantised+int4-row")
    model[2].scale *= 1.02
    assert failed(quantcheck.audit(model, x, original=original)) == {FORWARD: "gain"}


def static(y, scale):
    return (y / scale).round().clamp(-128, 127) * scale


@pytest.mark.parametrize(
    ("cast", "causes"),
    [
        (static, {}),
        (lambda y, scale: int8(y), {}),
        (lambda y, scale: static(y * 1.02, scale), {FORWARD: "gain"}),
        (lambda y, scale: (y / scale).floor() * scale, {FORWARD: "unknown"}),
    ],
)
def test_a_layer_whose_forward_quantises_its_output(cast, causes):
    def forward(self, x):
        y = F.linear(x, int8(self.weight), self.bias)
        return cast(y, self.output_scale) if self is model[2] else y

    model = computing(forward, mlp(torch.float32))
    model[2].register_buffer("output_scale", torch.tensor(0.03))
    assert failed(quantcheck.audit(model, call(torch.float32))) == causes


@pytest.mark.parametrize("activation", [F.gelu, nn.ReLU(inplace=True), torch.Tensor.sigmoid_])
@pytest.mark.parametrize(("gain", "causes"), [(1.0, {}), (1.02, {FORWARD: "gain"})])
def test_a_layer_that_ends_with_an_activation(activation, gain, causes):
    def forward(self, x):
        return activation(
            F.linear(x, int8(self.weight), self.bias) * (gain if self is model[2] else 1)
        )

    model = computing(forward, mlp(torch.float32))
    report = quantcheck.audit(model, call(torch.float32))
    assert (failed(report), recipes(report)) == (causes, dict.fromkeys(LAYERS, INT8))


@pytest.mark.parametrize(("gain", "causes"), [(1.0, set()), (1.02, {(PLANTED, "grad_weight")})])
def test_float64_is_held_to_the_limits_of_float32(gain, causes):
    with torch.enable_grad():
        model = mlp(torch.float64)
        model[2].weight.register_hook(lambda gradient: gradient * gain)
        report = quantcheck.audit(model, call(torch.float64))
    assert (failed(report).keys(), len(report.layers)) == (causes, 9)


def test_a_parameter_that_is_only_named_like_a_norm():
    model = served(original=mlp(torch.float32))
    model[2].weight_norm = nn.Parameter(torch.ones(1))
    assert_is_judged(model)


class Idle(nn.Module):
    """Only its first expert gets a token, and its head shares the embedding's weight."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.head.weight, self.norm = self.embedding.weight, nn.LayerNorm((8, 16))
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        self.w1 = nn.Parameter(torch.randn(2, 16, 16))
        self.register_buffer("position_weights", torch.randn(32, 16))

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens) + self.position_weights[tokens])
        return self.experts[0](x) @ self.w1[0], self.experts[1](x[:0])


def test_what_did_not_run_or_is_no_layer_does_not_fail():
    report = quantcheck.audit(Idle(), (torch.arange(8),))
    assert report.ok, report
    passed = [name for name, outcome in outcomes(report).items() if outcome == "passed"]
    assert passed == ["experts.0", "w1[0]"]


def test_the_parts_of_one_parameter_are_layers():
    original, (x,) = nn.MultiheadAttention(128, 2).eval(), call(torch.float32, tokens=4)
    model = copy.deepcopy(original)
    assert quantcheck.audit(model, (x, -x, 2 * x), original=original).ok
    model.in_proj_weight[128:256] *= 1.02
    report = quantcheck.audit(model, (x, -x, 2 * x), original=original)
    assert failed(report) == {("in_proj_weight[128:256,0:128]", "forward"): "gain"}
    assert len(report.layers) == 4


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_an_unused_weight_that_is_mapped_from_a_file_is_never_written(mode, tmp_path):
    np.save(path := tmp_path / "weight.npy", np.ones((32, 32), "float32"))
    saved, seen = path.read_bytes(), set()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(32, 32), nn.Linear(32, 32)
            self.unused.weight.data = torch.from_numpy(np.load(path, mmap_mode=mode))

        def forward(self, x):
            seen.add(path.read_bytes())
            return self.used(x)

    model = Model()
    address = model.unused.weight.data_ptr()
    assert quantcheck.audit(model, (torch.randn(8, 32),)).ok
    assert (seen, model.unused.weight.data_ptr()) == ({saved}, address)
