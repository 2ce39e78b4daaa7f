"""`collect`, `assert_conforms` and `replay` give a cell what the caller meant, and nothing else."""

import functools
import importlib
import os
import threading
import types
from unittest import mock

import pytest
import torch

import quantcheck
from quantcheck.harness.runner import processes
from suites.unit.helpers import command, only, slow, write

CELL = {"mode": "eager", "shapes": "static", "target": "none"}
GAIN, CONFIG, TABLE = 1, types.SimpleNamespace(gain=1), {"gain": 1}
_calls, _seen = 0, []


def subject_of(call, recipe="bf16"):
    subject = quantcheck.Subject("mine")
    subject.implements("quantize", recipes=[recipe])(lambda case: call)
    return subject


def conforms(call):
    try:
        with only("numerics"):
            quantcheck.assert_conforms(subject_of(call), **CELL)
    except AssertionError as error:
        if not str(error).startswith("failed: ") or "expected a result" in str(error):
            raise
        return False
    return True


def scaled(x):
    return x.float() * GAIN * CONFIG.gain * TABLE["gain"]


def warm_up():
    global _calls
    _calls += 1
    _seen.append(1)


def test_what_earlier_calls_have_left_in_a_module_stays_behind():
    warm_up()
    torch.ones(1, requires_grad=True).backward()
    with torch.autograd.set_detect_anomaly(True):
        assert conforms(
            lambda x: x.float() * (1 + _calls + len(_seen) + torch.is_anomaly_enabled())
        )


def test_a_closure_is_copied_with_the_variables_that_it_shares():
    gain = 2

    def mend():
        nonlocal gain
        gain = 1

    assert conforms(lambda x: mend() or x.float() * gain)
    assert not conforms(lambda x: x.float() * gain)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, module: patch.setattr(module, "GAIN", torch.tensor(2)),
        lambda patch, module: patch.setattr(CONFIG, "gain", torch.tensor(2)),
        lambda patch, module: patch.setitem(TABLE, "gain", torch.tensor(2)),
        lambda patch, module: patch.setattr(
            module, "scaled", functools.wraps(scaled)(lambda x, old=scaled: 2 * old(x))
        ),
    ],
)
def test_a_patch_reaches_the_cell(change, monkeypatch, request):
    change(monkeypatch, request.module)
    assert not conforms(lambda x: scaled(x))


def test_so_does_an_assigned_setting():
    try:
        CONFIG.gain = 2
        assert not conforms(scaled)
    finally:
        CONFIG.gain = 1
    with mock.patch.dict(TABLE, gain=torch.tensor(2)):
        assert not conforms(scaled)
    assert conforms(scaled)


@pytest.mark.parametrize(
    ("work", "stays_behind"),
    [
        ("config.gain = len(x) + 1", True),
        ("own = config; own.gain = len(x) + 1", True),
        ("config.note(x)", True),
        ("(own := [config][0]).gain += len(x)", True),
        ("x.gain = len(x) + 1", False),
        ("Layer().note(x)", False),
        ("global gain; gain = len(x) + 1", False),
    ],
)
def test_a_setting_is_told_from_others_of_its_name(work, stays_behind, tmp_path, monkeypatch):
    source = f"""
        class Config:
            gain = 1
            def __init__(self):
                self.gain = 1
            {"def note(self, x): self.gain = len(x) + 1" * ("config.note" in work)}

        class Layer:
            def note(self, x):
                self.gain = len(x) + 1

        config = Config()

        def work(x):
            {work}

        def quantize(x):
            return x.float() * config.gain
        """
    write(tmp_path / f"{tmp_path.name}.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module(tmp_path.name)
    library.work(torch.ones(1))
    if not stays_behind:
        library.config.gain = 2
    assert library.config.gain == 2
    assert conforms(library.quantize) is stays_behind


def test_so_does_a_setters_choice_but_not_what_the_library_notes_as_it_works(tmp_path, monkeypatch):
    source = """
        _backend, _warned = "plain", False

        def set_backend(name):
            global _backend
            _backend = name.lower()

        def _warn_once():
            global _warned
            _warned = True

        def quantize(x):
            if len(x) == 1:
                _warn_once()
            return x.float() * (1 + (_backend == "fast") + _warned)
        """
    write(tmp_path / "library_with_a_setter.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module("library_with_a_setter")
    library.quantize(torch.ones(1))
    assert conforms(library.quantize)
    library.set_backend("FAST")
    assert not conforms(library.quantize)


def test_a_compiler_option_reaches_the_cell_only_by_a_patch():
    def call(x):
        return x.float() * (1 + torch._dynamo.config.capture_scalar_outputs)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert not conforms(call)
    torch._dynamo.config.capture_scalar_outputs = True  # as another subject's import might
    try:
        assert conforms(call)
    finally:
        torch._dynamo.config.capture_scalar_outputs = False


def test_a_custom_op_of_a_test_is_defined_again(monkeypatch):
    @torch.library.custom_op("test_in_pytest::widen", mutates_args=())
    def widen(x: torch.Tensor) -> torch.Tensor:
        return x.float()

    monkeypatch.setattr(processes, "can_fork", lambda: False)
    assert conforms(lambda x: widen(x))


def test_so_is_its_kernel(monkeypatch):
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit
    def widen(x, y, count, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(y + at, tl.load(x + at, at < count).to(tl.float32), at < count)

    def call(x):
        y = x.new_empty(x.shape, dtype=torch.float32)
        widen[(triton.cdiv(x.numel(), 4096),)](x.contiguous(), y, x.numel(), 4096)
        return y

    monkeypatch.setattr(processes, "can_fork", lambda: False)
    assert conforms(call)


def test_what_cannot_leave_this_process_is_judged_in_its_forks_or_refused(monkeypatch):
    lock, library = threading.Lock(), torch.library.Library("test_in_pytest", "FRAGMENT")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: 2 * x.float(), "CompositeExplicitAutograd")
    calls = {
        lambda x: lock and x.float(): True,
        lambda x: torch.ops.test_in_pytest.double(x): False,
    }
    for call, is_right in calls.items() if processes.can_fork() else ():
        with pytest.warns(UserWarning, match="Its cells run in forks of this one"):
            assert conforms(call) == is_right
    monkeypatch.setattr(processes, "can_fork", lambda: False)
    for call, words in zip(calls, ["cannot pickle", "test_in_pytest::double"], strict=True):
        with pytest.raises(quantcheck.UsageError, match=f"(?s){words}.*this one cannot fork"):
            conforms(call)


@only("numerics")
def test_a_crash_costs_one_cell_and_its_words_are_shown(capsys):
    subject = subject_of(lambda x: print("last words", flush=True) or os.abort())
    with pytest.raises(AssertionError, match=r"(?s)crashed: .*Aborted"):
        quantcheck.assert_conforms(subject, **CELL)
    assert "last words" in capsys.readouterr().out
    assert conforms(scaled)


@only("numerics")
def test_a_replay_in_a_test_leaves_nothing_for_the_next():
    def wrong_at_first(x):
        _seen.append(os.getpid())
        return x.float() * (2 if os.getppid() not in _seen else 1)

    before, cell = _seen[:], "mine/quantize/bf16/eager/static/none/base"
    _, problems = quantcheck.replay(subject_of(wrong_at_first), cell, target=["none"])
    assert (list(problems), _seen) == (["numerics (output)"], before)


LIBRARY = """
    import torch

    spaces = {}

    @torch.library.custom_op("mylib::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        if len(spaces.get(x.device, ())) < x.numel():
            spaces[x.device] = torch.empty(x.numel(), device=x.device)
        return spaces[x.device][: x.numel()].view(x.shape).copy_(x).clone()

    copy.register_fake(lambda x: x.new_empty(x.shape, dtype=torch.float32))
"""
SUBJECT = """
    import os, torch, quantcheck, mylib

    {}
    subject = quantcheck.Subject("mine")
    subject.implements("quantize", recipes=["bf16"])(lambda case: lambda x: {})
"""
PRINTING = 'print("") or x.float()'
MEDDLING = 'os.chdir(".."); torch._dynamo.config.reorderable_logging_functions.add(print)'
SUITE = """
    import pytest, torch, quantcheck, mylib

    GRAPHS = {"mode": "reduce-overhead", "shapes": "static", "target": "none"}
    TRACED = GRAPHS | {"mode": "aot_eager"}
    subject = quantcheck.Subject("mine")
    subject.implements("quantize", recipes=["bf16"])(lambda case: lambda x: mylib.copy(x))

    test_passes_meddling = quantcheck.collect("meddling.py", **TRACED)
    test_fails_printing = quantcheck.collect("printing.py", **TRACED)
    test_fails_by_path = quantcheck.collect("growing.py", **GRAPHS)
    test_fails_as_an_object = quantcheck.collect(subject, **GRAPHS)

    def test_passes_on_its_own():
        torch.set_num_threads(2)
        mylib.copy(torch.ones(2**22))
        torch.compile(torch.sin)(torch.ones(2**16, requires_grad=True)).sum().backward()

    def test_fails_in_a_closure():
        copy, own = mylib.copy, quantcheck.Subject("mine")
        own.implements("quantize", recipes=["bf16"])(lambda case: lambda x: copy(x))
        quantcheck.assert_conforms(own, **GRAPHS)

    def test_passes_in_its_own_recipe():
        row = {"format": "e4m3", "scale": "amax", "block": "row"}
        recipe = quantcheck.declare_recipe("own", input=row, weight=row)
        own = quantcheck.Subject("mine")

        @own.implements("quantize", recipes=[recipe])
        def build(case):
            def call(x):
                decode = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
                return (x / decode).clamp(-448, 448).to(torch.float8_e4m3fn).float() * decode

            return call

        quantcheck.assert_conforms(own, mode="eager", shapes="static")
"""
SHUFFLING = """
    import random

    def pytest_collection_modifyitems(items):
        random.Random({}).shuffle(items)
"""


@pytest.mark.parametrize(
    ("order", "flags"), [slow(0, ""), slow(1, "--import-mode=importlib"), slow(2, "-n 2")]
)
def test_a_librarys_suite_has_the_same_verdicts_in_any_order(order, flags, tmp_path):
    write(tmp_path / "mylib.py", LIBRARY)
    write(tmp_path / "growing.py", SUBJECT.format("", "mylib.copy(x)"))
    write(tmp_path / "printing.py", SUBJECT.format("", PRINTING))
    write(tmp_path / "meddling.py", SUBJECT.format(MEDDLING, PRINTING))
    write(tmp_path / "conftest.py", SHUFFLING.format(order))
    (tmp_path / "tests").mkdir()
    write(tmp_path / "tests/test_mine.py", SUITE)
    _, output = command("-rA", *flags.split(), cwd=tmp_path, module="pytest")
    assert output.count("PASSED tests/test_mine.py::test_passes") == 3, output
    assert output.count("FAILED tests/test_mine.py::test_fails") == 4, output
    assert "cannot be taken to a new process" not in output
    assert output.count("more tokens freed it") >= 3, output


SCRIPT = """
    import multiprocessing, os, torch, quantcheck

    print("started")
    state, processes = {"gain": 1}, []

    @torch.library.custom_op("script::widen", mutates_args=())
    def widen(x: torch.Tensor) -> torch.Tensor:
        processes.append(os.getpid())
        return x.float() * state["gain"]

    widen.register_fake(lambda x: x.float())
    subject = quantcheck.Subject("mine")
    subject.implements("quantize", recipes=["bf16"])(
        lambda case: lambda x: print("") or widen(x)
    )
    torch._dynamo.config.reorderable_logging_functions.add(print)
    torch.ones(1, requires_grad=True).backward()
    quantcheck.assert_conforms(subject, mode="aot_eager", shapes="static")
    assert not processes
    del os.environ["PYTEST_CURRENT_TEST"]
    cell, state["gain"] = "mine/quantize/bf16/eager/static/none/base", 2
    for is_first in (True, False):
        assert quantcheck.replay(subject, cell, target=["none"])[1]
        assert bool(processes) == is_first
        processes.clear()
    multiprocessing.set_start_method("spawn")
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_first_replay_runs_in_its_own_process(tmp_path):
    write(tmp_path / "script.py", SCRIPT)
    status, output = command(cwd=tmp_path, module="script")
    assert (status, output.count("started")) == (0, 1), output
