"""The assertions on a user's own functions and subjects."""

import dataclasses
import sys

import pytest
import torch
from torch import nn

import quantcheck
from quantcheck import assert_capturable, assert_compiles_like_eager, assert_no_recompiles
from quantcheck.harness.api import eager_parity
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.suites.mutants.plain import linears
from suites.unit.helpers import DEVICE, command, only, write

AOT = {"mode": "aot_eager"}


def rows(count=8, width=32):
    return (torch.randn(count, width, device=DEVICE, dtype=torch.bfloat16, requires_grad=True),)


class Fp8Mlp(nn.Module):
    def __init__(self, quantize=linears.per_tensor):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.quantize = quantize
        self.to(DEVICE, torch.bfloat16)

    def linear(self, x, layer):
        def fake(matrix):
            codes, decode = self.quantize(matrix.detach(), "x")
            return matrix.float() + (codes.float() * decode - matrix.detach().float())

        return (fake(x) @ fake(layer.weight).t() + layer.bias).to(x.dtype)

    def forward(self, x):
        return self.linear(nn.functional.gelu(self.linear(self.norm(x), self.up)), self.down)


def test_a_correct_fp8_model_passes_all_three_and_is_left_as_it_was():
    model, calls = Fp8Mlp(), (rows(64), rows(96))
    before, random = [p.clone() for p in model.parameters()], torch.get_rng_state()
    assert_no_recompiles(model, *calls, **AOT)
    assert_capturable(model, *calls)
    assert_compiles_like_eager(model, calls[0])
    assert all(map(torch.equal, before, model.parameters()))
    assert {p.grad for p in (*model.parameters(), calls[0][0])} == {None}
    assert torch.equal(random, torch.get_rng_state())


def test_a_model_that_specialises_names_its_guard():
    def by_tiles(x):
        return torch.cat([x[start : start + 4] * 2 for start in range(0, len(x), 4)])

    with pytest.raises(AssertionError, match=r"saw 1, the first in call 1; guards .*args\[0\]"):
        assert_no_recompiles(by_tiles, rows(8), rows(12), **AOT)
    assert_no_recompiles(by_tiles, rows(8), rows(12), allowed=1, **AOT)


def test_one_call_shows_a_counter_and_an_eager_function_is_no_pass():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    with pytest.raises(AssertionError, match=r"\.calls == "):
        assert_no_recompiles(Counting(), rows(), **AOT)
    with pytest.raises(AssertionError, match="ran none"):
        assert_no_recompiles(torch.compiler.disable(lambda x: x * 2), rows(), **AOT)


KEPT = {}


@torch.library.custom_op("quantcheck_tests::keeping", mutates_args=())
def keeping(x: torch.Tensor, fault: str) -> torch.Tensor:
    if fault == "memo":
        return KEPT.setdefault((x.data_ptr(), x._version), (x, x * 2))[1].clone()
    if len(KEPT.get(fault, ())) < len(x):
        KEPT[fault] = torch.empty_like(x)
    return KEPT[fault][: len(x)].copy_(x).clone()


keeping.register_fake(lambda x, fault: torch.empty_like(x))


class CachingItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, device=DEVICE), requires_grad=False)

    def forward(self, x):
        return x * keeping(self.weight, "memo")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x / x.abs().max().item(), r"exchange with the host.*max\(\).item\(\)"),
        (lambda x: x[x > 0], "exchange with the host"),
        (CachingItsWeight(), "a replay on new inputs .* result 0 is off"),
        (lambda x: keeping(x.detach(), "grows"), "to stay at its address, but call 1 freed it"),
    ],
)
def test_what_cannot_be_captured(function, words):
    KEPT.clear()
    with pytest.raises(AssertionError, match=words):
        assert_capturable(function, rows(8), rows(16))


def test_filling_under_a_mask_can_be_captured():
    def fill(x):
        y = x * 2
        y[y < 0] = 0
        return y

    assert_capturable(fill, (rows()[0].detach(),))


def test_state_and_randomness_can_be_captured():
    model = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout())
    assert_capturable(model.to(DEVICE, torch.bfloat16), rows(), rows())


def test_a_silent_fallback_under_the_compiler_is_named_with_its_layer():
    def quantize(matrix, operand):
        return (linears.unquantised if torch.compiler.is_compiling() else linears.per_tensor)(
            matrix, operand
        )

    with pytest.raises(AssertionError, match="under Dynamo, in call 0 result 0 is off"):
        assert_compiles_like_eager(Fp8Mlp(quantize), rows())


def test_a_wrong_gradient_of_a_closures_parameter_and_a_dataclass_result():
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor

    weight = rows()[0]

    def call(x):
        return Output(x * (weight.detach() if torch.compiler.is_compiling() else weight))

    with pytest.raises(AssertionError, match=r"gradient of weight is missing"):
        assert_compiles_like_eager(call, rows(), **AOT)


def test_an_inductor_fault_and_explicit_tolerances(monkeypatch):
    def spoilt(graph, inputs, mode, **options):
        return lambda *args: [y * (1.1 if mode else 1) for y in graph(*args)]

    monkeypatch.setattr("quantcheck.harness.compat.compiler.compile_graph", spoilt)
    with pytest.raises(
        AssertionError, match=r"under Inductor, in call 0 result 0 is off by 0\.(1|09)"
    ):
        assert_compiles_like_eager(lambda x: x.sin() * 3, rows())
    assert_compiles_like_eager(lambda x: x.sin() * 3, rows(), rtol=0.2, atol=0.02)


def test_swapped_gradients_and_an_infinity_for_a_nan():
    def swapping(x, y):
        if torch.compiler.is_compiling():
            return x.detach() + (y - y.detach()), y.detach() + (x - x.detach())
        return x + 0, y + 0

    with pytest.raises(AssertionError, match="the gradient of argument 0 is off"):
        assert_compiles_like_eager(swapping, (*rows(), *rows()), **AOT)
    with pytest.raises(AssertionError, match=r"256 value.* NaN or infinite"):
        assert_compiles_like_eager(
            lambda x: x + (torch.inf if torch.compiler.is_compiling() else torch.nan), rows(), **AOT
        )


def test_a_scales_exponent_does_not_widen_the_limit():
    def fake_mx(x):
        exponent = (x.float().abs().amax(1, keepdim=True).log2().floor() + 119).to(torch.int32)
        scale = (exponent << 23).view(torch.float32)
        return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    call = quantcheck.Call(rows(64)[0].detach())
    with eager_parity.afresh(fake_mx, [call]) as device:
        shaken = eager_parity._shaken(fake_mx, [call], device)
    exact = fake_mx(*call.args)
    assert all(
        (run[0]["results"]["result 0"] - exact).norm() < (call.args[0] - exact).norm() / 4
        for run in shaken
    )


def test_a_list_of_sizes_that_changes_is_a_recompile():
    def first_part(x, sizes):
        return x.split(sizes)[0] * 2

    with pytest.raises(AssertionError, match="saw 1"):
        assert_no_recompiles(first_part, (*rows(), [3, 5]), (*rows(), [4, 4]), **AOT)


def test_a_graph_break_and_bad_arguments():
    with pytest.raises(AssertionError, match="it runs eagerly, but under Dynamo"):
        assert_compiles_like_eager(lambda x: print(end="") or x + 1, rows())
    with pytest.raises(TypeError, match="tuples of arguments"):
        assert_capturable(torch.neg, *rows())
    with pytest.raises(TypeError, match="must return tensors, not a object"):
        assert_compiles_like_eager(lambda x: object(), rows())
    with pytest.raises(quantcheck.UsageError, match="Did you mean 'reduce-overhead'"):
        assert_no_recompiles(torch.neg, rows(), mode="reduce_overhead")


def subject_of(quantize):
    def build(case):
        def call(x):
            codes, decode = quantize(x, "x")
            return codes.float() * decode

        return call

    subject = quantcheck.Subject("mine")
    subject.implements("quantize", recipes=["fp8_current"])(build)
    return subject


@only("numerics")
def test_assert_conforms():
    cell = {"mode": "eager", "shapes": ["static"]}
    quantcheck.assert_conforms(subject_of(linears.per_tensor), **cell)
    with pytest.raises(AssertionError, match=r"(?s)failed: mine/quantize.*input is not quantised"):
        quantcheck.assert_conforms(subject_of(linears.unquantised), **cell)
    with pytest.raises(quantcheck.UsageError, match="mine does not implement linear"):
        quantcheck.assert_conforms(subject_of(linears.per_tensor), op="linear")
    with pytest.raises(quantcheck.UsageError, match="Did you mean 'recipe'"):
        quantcheck.assert_conforms("reference", recipes="mxfp8")


@only("numerics")
def test_the_callers_settings_stay_as_they_are():
    triton = pytest.importorskip("triton")
    subject, cell = subject_of(linears.per_tensor), {"mode": "eager", "shapes": "static"}
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        quantcheck.assert_conforms(subject, **cell)
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        with pytest.raises(quantcheck.UsageError, match="TRITON_INTERPRET"):
            quantcheck.assert_conforms(subject, **cell)
        assert triton.knobs.runtime.interpret


def test_nothing_but_skips_does_not_conform():
    def refuse(matrix, operand):
        raise quantcheck.Unsupported("needs a newer driver")

    with pytest.raises(AssertionError, match="nothing was checked: needs a newer driver"):
        quantcheck.assert_conforms(subject_of(refuse), mode="eager", shapes="static")


@pytest.mark.slow
def test_a_librarys_suite_collects_the_matrix_beside_its_own_tests(tmp_path):
    write(tmp_path / "known.toml", '[[xfail]]\nrecipe = "mxfp8"\nreason = "does not quantise"')
    text = """
        import quantcheck
        subject = quantcheck.Subject("mine", expectations="known.toml")
        recipes = ["bf16", "mxfp8", "nvfp4"]
        subject.implements("quantize", recipes=recipes)(lambda case: lambda x: x.float())
        test_matrix = quantcheck.collect(subject, mode="eager", shapes="static")

        def test_of_its_own():
            pass
    """
    write(tmp_path / "test_mine.py", text)
    status, output = command("-q", cwd=tmp_path, module="pytest")
    assert status == 1
    assert "1 failed, 2 passed, 1 xfailed" in output
    assert "test_matrix[mine/quantize/nvfp4/eager/static/none/base]" in output
    assert not (tmp_path / "quantcheck-runs").exists()


def test_an_installed_package_registers_a_subject(tmp_path, monkeypatch):
    (info := tmp_path / "mylib-1.0.dist-info").mkdir()
    write(info / "METADATA", "Metadata-Version: 2.1\nName: mylib\nVersion: 1.0\n")
    write(info / "entry_points.txt", "[quantcheck.subjects]\nmylib = mylib_qc:judged\n")
    text = "import quantcheck\njudged = quantcheck.Subject('mylib')\n"
    write(tmp_path / "mylib_qc.py", text + "judged.implements('linear', recipes='bf16')(print)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mylib_qc", raising=False)
    assert Planner(Request(axes={"subject": ["mylib"]})).subjects["mylib"].source == "mylib"
    with pytest.raises(quantcheck.UsageError, match="Did you mean 'mylib'"):
        Planner(Request(axes={"subject": ["mylbi"]}))
