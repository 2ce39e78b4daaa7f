"""Faults that are drawn by rule, their witnesses, and the command."""

import ast
import json
import os
import runpy
import subprocess
import sys

import pytest
import torch

from quantcheck.suites.mutants.generated import forms, witness
from quantcheck.suites.mutants.generated.places import shown_name
from quantcheck.suites.mutants.generated.rewrites import FORMS, REWRITES
from quantcheck.suites.mutants.generated.rules import RULES
from quantcheck.suites.mutants.generated.source import applied, changes_in
from suites.unit.helpers import ROOT, command, write

EXAMPLES = {
    "dtype": ("y = x.float()", "y = x.bfloat16()"),
    "axis": ("y = x.sum(dim=0)", "y = x.sum(dim=1)"),
    "mask": ("y = tl.load(x, mask=m, other=0.0)", "y = tl.load(x)"),
    "stride": ("y = row_stride + column_stride", "y = row_stride + row_stride"),
    "rounding": ("y = tl.cdiv(x, 4) * 4", "y = (x // 4) * 4"),
    "missing_clamp": ("y = (x + 1).clamp(-1, 1)", "y = (x + 1)"),
    "missing_cast": ("y = x.to(m)", "y = x"),
    "reduction": ("y = torch.abs(x).amax()", "y = x.amax()"),
    "missing_update": ("x.copy_(m)", "pass"),
    "operator": ("y = x - m - 1", "y = (x + m) - 1"),
    "comparison": ("y = x < m", "y = (x <= m)"),
    "constant": ("y = x ** 0", "y = x ** (-1)"),
    "index": ("y = x[m, :4]", "y = x[m, :]"),
    "swapped_arguments": ("y = f(x, m)", "y = f(m, x)"),
    "dropped_statement": ("x = f(x)", "pass"),
    "dropped_term": ("y = x * m", "y = m"),
    "branch": ("if x: y = m", "if True: y = m"),
}


def changes(tmp_path, content):
    (path := tmp_path / "file.py").write_bytes(content)
    return changes_in(str(path), path.name)


@pytest.mark.parametrize("rule", RULES)
def test_each_rule(rule, tmp_path):
    before, after = (f"def f(x, m):\n    {each}\n".encode() for each in EXAMPLES[rule])
    assert after in [applied(each) for each in changes(tmp_path, before) if each.rule == rule]


@pytest.mark.parametrize("file", ["kernels/tiles_triton.py", "quantizers/delayed.py"])
def test_each_change_is_another_program(file):
    path = ROOT / "reference_impl" / file
    found = changes_in(str(path), file)[::5]
    trees = {ast.dump(ast.parse(applied(each))) for each in found}
    assert len(trees) > 10
    assert ast.dump(ast.parse(path.read_bytes())) not in trees


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("# first", "# coding: latin-1").encode("latin-1"),
    ],
    ids=["a byte order mark", "CRLF", "Latin-1"],
)
def test_a_file_as_it_may_be_saved(saved, tmp_path):
    found = changes(tmp_path, saved("# first\ndef f(x):\n    return 'é\f', x - 3\n"))
    change = next(each for each in found if each.rule == "operator")
    (tmp_path / "changed.py").write_bytes(applied(change))
    assert (change.line, runpy.run_path(tmp_path / "changed.py")["f"](1)) == (3, ("é\f", 4))


def test_messages_and_annotations_are_left_alone(tmp_path):
    content = b"A = 1\ndef f(x: list[1]) -> tuple[2]:\n    assert x > 3\n    raise E(f'{x - 4}')\n"
    assert not changes(tmp_path, content)


@pytest.mark.parametrize(
    ("change", "noise", "shows"),
    [
        (lambda y: y.bfloat16().float(), 0.0, None),
        (lambda y: y * 1.02, 0.0, "the whole"),
        (lambda y: y * 1.02, 0.03, "the gain"),
        (lambda y: y + torch.randn_like(y) * 0.03, 0.03, None),
        (lambda y: y.index_fill(0, torch.tensor(0), 0), 0.0, "a row"),
        (lambda y: y.index_fill(1, torch.tensor(3), torch.nan), 0.03, "not finite"),
    ],
)
def test_a_witness_lies_beyond_the_originals_own_forms(change, noise, shows):
    torch.manual_seed(0)
    y = torch.randn(128, 128)
    y[0] *= 2.0**-20 if not noise else 1
    forms = [{"y": y + torch.randn_like(y) * noise} for _ in range(2)]
    found = witness.difference({"y": change(y)}, witness.known({"y": y}, forms, witness.ROUNDED))
    assert shows in found if shows else found is None


ARITHMETIC = b"""
import torch
import torch.nn.functional as F

def f(x, w):
    y = F.layer_norm(x @ w, (48,), w[0], w[1], 1e-5) / (x.square().mean(dim=1, keepdim=True) + 1)
    y = torch.addmm(w[0], F.silu(y) * y.sigmoid(), w[:48]).sum(dim=0) * (w[0] * w[0] + 1).rsqrt()
    return y, torch.tensor([1e-40, 0, 3e38]) / torch.tensor([1e-40, 2, 3e38]), 3 * [0]
"""


def test_each_rewrite_keeps_the_meaning_and_most_move_a_bit(tmp_path):
    (path := tmp_path / "file.py").write_bytes(ARITHMETIC)
    torch.manual_seed(0)
    x, w = torch.randn(64, 96), torch.randn(96, 48)

    def results(source):
        exec(source, names := {FORMS: forms})
        return names["f"](x, w)

    usual, moved = results(ARITHMETIC), []
    for change in changes_in(str(path), path.name, REWRITES):
        found = results(applied(change))
        assert (found[0] - usual[0]).norm() < 1e-5 * usual[0].norm(), change
        torch.testing.assert_close(found[1:], usual[1:], rtol=3e-7, atol=0)
        moved.append(not torch.equal(found[0], usual[0]))
    assert sum(moved) > len(moved) / 2 > 10


@pytest.mark.slow
def test_no_rewrite_of_a_seeded_sample_fails(tmp_path):
    flags = "--rewrites=6", "--op=linear", "--target=none", "--out=out"
    status, output = command("mutants", *flags, cwd=tmp_path)
    assert (status, "False alarms: 0 in" in output) == (0, True), output


@pytest.mark.slow
def test_a_rewrite_that_loses_the_meaning_is_an_alarm(tmp_path):
    program = (
        "from quantcheck.suites.mutants.generated import forms\n"
        "from quantcheck.harness.cli.main import main\n"
        "forms.product = lambda a, b, order: a @ b * 1.02\n"
        "main()"
    )
    flags = "--rewrites=6", "--op=linear", "--target=none", "--out=out"
    done = subprocess.run(
        [sys.executable, "-c", program, "mutants", *flags],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "FALSE ALARM" in done.stdout) == (1, True), done.stdout + done.stderr


SUBJECT = """
import torch
import quantcheck
from its_library import cast

subject = quantcheck.Subject("mine", expectations=__file__.replace(".py", ".toml"))
subject.implements("quantize", recipes=["fp8_current"])(lambda case: cast)
"""
LIBRARY = """
import torch

def cast(x):
    scale = 448 / x.abs().max().float().clamp(min=1e-12)
    return (x * scale.view(1)).to(torch.float8_e4m3fn).float() / scale

def unused(x):
    return -x
"""
XFAIL = '[[xfail]]\nop = "quantize"\nreason = "any at all"\n'


def generated(folder, *flags, library=LIBRARY, expectations=""):
    write(folder / "mine.py", SUBJECT), write(folder / "mine.toml", expectations)
    write(folder / "its_library.py", library)
    flags = "--subject=mine.py", "--target=none", "--out=out", "-n2", *flags
    status, output = command("mutants", *flags, cwd=folder)
    assert (folder / "its_library.py").read_text() == library
    stored = folder / "out/faults.jsonl"
    return (
        status,
        output,
        list(map(json.loads, stored.read_text().splitlines())) if stored.exists() else [],
    )


def test_a_seeded_sample_of_a_users_source(tmp_path):
    status, output, faults = generated(tmp_path, "--generated=16", "--seed=1")
    assert status == 0, output
    assert {each["fate"] for each in faults} >= {"caught", "raises"}
    assert {each["file"] for each in faults} == {"its_library.py"}
    assert any(each["peers"] for each in faults)
    assert "ran these lines:\nits_library.py: 9\n" in output


@pytest.mark.slow
def test_a_stopped_run_goes_on(tmp_path):
    flags, stored = ("--generated=8", "--seed=1"), tmp_path / "out/faults.jsonl"
    _, output, whole = generated(tmp_path, *flags)
    stored.write_text("".join(stored.read_text().splitlines(keepends=True)[:5]))
    for other, library, words in (
        (["--seed=2"], LIBRARY, "was drawn with --seed 1"),
        ([], "\n" + LIBRARY, "faults.jsonl:1 is no fault that these flags draw"),
    ):
        status, refusal, kept = generated(tmp_path, *flags, "--resume", *other, library=library)
        assert (status, words in refusal, kept) == (2, True, whole[:5]), refusal
    assert generated(tmp_path, *flags, "--resume") == (0, output, whole)


@pytest.mark.slow
def test_a_users_triton_kernel_is_changed_too(tmp_path):
    source = ROOT / "examples/triton_subject.py"
    flags = "--generated=12", f"--subject={source}", "--target=none", "--out=out"
    status, output = command("mutants", *flags, cwd=tmp_path)
    assert status == 0, output
    faults = map(json.loads, (tmp_path / "out/faults.jsonl").read_text().splitlines())
    kernel = range(1, source.read_text().partition("def launch")[0].count("\n"))
    assert any(each["fate"] == "caught" and each["line"] in kernel for each in faults)


@pytest.mark.slow
def test_a_fault_that_an_xfail_hides_survives(tmp_path):
    wrong = LIBRARY.replace("448", "440")
    status, output, faults = generated(tmp_path, "--generated=8", library=wrong, expectations=XFAIL)
    assert status == 1, output
    survivor = next(each for each in faults if each["fate"] == "survived")
    assert f"its_library.py:{survivor['line']}: {survivor['rule']}" in output


@pytest.mark.slow
def test_a_subject_that_fails_on_later_inputs_gets_no_score(tmp_path):
    status, output, _ = generated(
        tmp_path, "--generated=40", library=LIBRARY.replace("1e-12", "1e-3")
    )
    assert (status, "fails as it is" in output) == (2, True), output


@pytest.mark.slow
def test_a_subject_that_fails_at_once_gets_no_score(tmp_path):
    status, output, faults = generated(
        tmp_path, "--generated=8", library=LIBRARY.replace("448", "440")
    )
    assert (status, faults) == (2, [])
    assert "the original fails there" in output


@pytest.mark.slow
def test_a_seed_gives_the_same_faults_in_the_references_kernels(tmp_path):
    flags = "--generated=10", "--op=gemm", "--share=working", "--target=none"
    for out in "ab":
        assert command("mutants", *flags, f"--out={out}", cwd=tmp_path)[0] == 0
    first, second = ((tmp_path / out / "faults.jsonl").read_text() for out in "ab")
    assert first == second
    assert "held-out" not in first


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--subject=torchao"], "--subject needs --generated"),
        (["--rewrites=5", "--subject=torchao"], "--subject does not go with --rewrites"),
        (["--rewrites=5", "--generated=5"], "--rewrites does not go with --generated"),
        (["--generated=5", "amax_*"], "NAME does not go with --generated"),
    ],
)
def test_flags_of_the_other_kind(flags, words, tmp_path):
    status, output = command("mutants", *flags, cwd=tmp_path)
    assert (status, words in output) == (2, True)


def test_code_that_a_compiler_has_generated_is_not_the_subjects(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path))
    write(kernel := tmp_path / "c123.py", "")
    assert shown_name(str(kernel), None, "mine") is None
