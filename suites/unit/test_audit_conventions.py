"""Correct layers of rarer kinds pass under the right name, and a fault among them still fails."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

import quantcheck
from suites.unit.audits import call, computing, failed, int8, mlp, recipes, served

FORWARD = "0", "forward"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _for_inference():
    with torch.no_grad():
        yield


def layer(dtype=torch.float32):
    return mlp(dtype)[:1]


def audited(model, dtype=torch.float32, **given):
    return quantcheck.audit(model, call(dtype), **{"original": layer(dtype)} | given)


def assert_is(report, recipe, words=""):
    assert report.ok, report
    assert recipes(report) == {"0": recipe}
    assert words in report.layers.conventions[0]
    assert report.layers.distance.isna().all()


def amplified(model):
    model[0].register_forward_hook(lambda module, args, y: y * 1.02)
    return model


def with_a_zero_point(point=100, scale=0.04, rounding=torch.round):
    def forward(self, x):
        codes = (rounding(x / self.input_scale) + point).clamp(0, 255)
        return F.linear((codes - self.zero_point) * self.input_scale, int8(self.weight), self.bias)

    model = computing(forward, layer())
    model[0].input_scale, model[0].zero_point = torch.tensor(scale), torch.tensor(100)
    return model


def test_a_static_zero_point():
    name = "int8-static-zero_point+int8-row"
    report = audited(with_a_zero_point())
    assert_is(report, name, "the zero point -28")
    (x,) = call(torch.float32)
    assert report.layers.staleness[0] == pytest.approx((x.max() - x.min()) / (255 * 0.04))
    assert audited(with_a_zero_point(), recipe=name).ok


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"point": 101}, "bias"),
        ({"scale": 0.004}, "stale_scale"),
        pytest.param({"rounding": torch.trunc}, "unknown", marks=slow),
    ],
)
def test_a_fault_beside_a_static_zero_point(fault, cause):
    assert failed(audited(with_a_zero_point(**fault))) == {FORWARD: cause}


@slow
@pytest.mark.parametrize("has_original", [True, False])
def test_torchaos_asymmetric_int8_in_bfloat16(has_original):
    config = functools.partial(
        ao.Int8DynamicActivationInt8WeightConfig, act_mapping_type=ao.MappingType.ASYMMETRIC
    )
    dtype = torch.bfloat16
    model, original = served(config, layer(dtype)), layer(dtype) if has_original else None
    assert_is(audited(model, dtype, original=original), "int8-row-zero_point+int8-row")
    assert list(failed(audited(amplified(model), dtype, original=original))) == [FORWARD]


def adding(constant):
    rounded = functools.partial(int8, added=constant)
    return computing(lambda s, x: F.linear(rounded(x), rounded(s.weight), s.bias), layer())


@pytest.mark.parametrize("constant", [1e-8, pytest.param(1e-5, marks=slow)])
def test_a_constant_that_is_added_to_a_scale(constant):
    assert_is(audited(adding(constant)), "w8a8_int8", f"{constant} added to the scale")


def test_a_constant_as_large_as_the_scale_fails():
    assert list(failed(audited(adding(3e-3)))) == [FORWARD]


def test_a_declared_recipe_takes_no_constant():
    row = {"format": "int8", "scale": "amax", "block": "row"}
    declared = quantcheck.declare_recipe("mine", input=row, weight=row)
    assert failed(audited(adding(1e-6), recipe=declared)) == {FORWARD: "conventions"}


def test_a_weight_with_a_scale_for_each_input_feature():
    model = computing(lambda s, x: F.linear(x, int8(s.weight, dim=0), s.bias), layer())
    assert_is(audited(model), "unquantised+int8-column")
    assert failed(audited(model, recipe="unquantised+int8-row")) == {FORWARD: "granularity"}
    decoded = layer()
    decoded[0].weight.copy_(int8(decoded[0].weight, dim=0))
    assert_is(audited(decoded, original=None), "unquantised+int8-column")


def smoothed(is_folded):
    def forward(self, x):
        weight = self.weight if is_folded else self.weight * self.smoothing
        return F.linear(int8(x / self.smoothing), int8(weight), self.bias)

    model = computing(forward, layer())
    model[0].smoothing = 2 ** torch.randn(128)
    model[0].weight.mul_(model[0].smoothing if is_folded else 1)
    return model


@pytest.mark.parametrize("is_folded", [True, pytest.param(False, marks=slow)])
def test_factors_that_are_moved_from_the_input_to_the_weight(is_folded):
    for original in (layer(), None):
        report = audited(smoothed(is_folded), original=original)
        assert_is(report, "w8a8_int8", "a factor for each input feature")


@slow
def test_factors_that_are_not_those_in_the_weight():
    model = smoothed(is_folded=True)
    model[0].smoothing[:8] *= 1.25
    assert list(failed(audited(model))) == [FORWARD]
    assert list(failed(audited(amplified(smoothed(is_folded=True))))) == [FORWARD]


NARROW = {
    "bfloat16": lambda s, x: F.linear(x.bfloat16(), s.weight.bfloat16(), s.bias.bfloat16()).float(),
    "float16": lambda s, x: F.linear(x.half(), s.weight.half()).float() + s.bias,
}


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_layer_in_a_float32_model(dtype):
    model = computing(NARROW[dtype], layer())
    assert_is(audited(model), "unquantised", f"works in {dtype}")


@slow
@pytest.mark.parametrize("dtype", NARROW)
def test_a_gain_in_such_a_layer(dtype):
    model = computing(NARROW[dtype], layer())
    model[0].weight.mul_(1.02)
    assert list(failed(audited(model))) == [FORWARD]


def switching(few=1.0, many=1.0):
    """It quantises its input only where there are many tokens."""

    def forward(self, x):
        x = x * few if x.shape[1] <= 32 else int8(x) * many
        return F.linear(x, int8(self.weight), self.bias)

    return computing(forward, layer())


def test_a_recipe_that_changes_with_the_number_of_tokens():
    report = audited(switching())
    assert_is(report, "unquantised+int8-row")
    assert report.layers.detail[0] == "with 128 tokens it computes w8a8_int8"
    assert failed(audited(switching(), recipe="unquantised+int8-row")) == {FORWARD: "quantised"}


@pytest.mark.parametrize("where", ["few", "many"])
def test_a_fault_at_one_number_of_tokens(where):
    assert failed(audited(switching(**{where: 1.02}))) == {FORWARD: "gain"}


@slow
@pytest.mark.filterwarnings("ignore")
def test_torchs_own_training_which_quantises_each_output():
    model = layer().train()
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    torch.ao.quantization.prepare_qat(model, inplace=True)(*call(torch.float32))
    assert_is(audited(model), "unquantised+int8-row", "the least scale that clips nothing")
    assert list(failed(audited(amplified(copy.deepcopy(model))))) == [FORWARD]
    model.apply(torch.ao.quantization.disable_observer)
    observer = model[0].activation_post_process.activation_post_process
    observer.min_val /= 8
    observer.max_val /= 8
    report = audited(model)
    assert failed(report) == {FORWARD: "stale_scale"}
    assert "its output's static scale is stale" in str(report)


def test_a_later_call_of_a_layer_whose_weight_is_read_out():
    def forward(self, x):
        return F.linear(x, int8(self.weight, top=31), self.bias)

    model, (x,) = computing(forward, layer()), call(torch.float32)
    report = quantcheck.audit(nn.Sequential(*model), (x,), (-x,), original=layer())
    assert_is(report, "unquantised+int6-row")
