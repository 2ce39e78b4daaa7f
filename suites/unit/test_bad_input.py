"""Bad input gives one clear message and exit status 2, and leaves earlier results alone."""

import pytest
from click.testing import CliRunner

from quantcheck.harness.cli.main import main
from suites.unit.helpers import ON_GPU, write
from suites.unit.nights import cli

SUBJECT = "import quantcheck\nsubject = quantcheck.Subject('mine')\n"
FILES = {
    "raises.py": "raise RuntimeError('no licence')",
    "exits.py": "raise SystemExit(0)",
    "syntax.py": "def f(:",
    "imports.py": "import no_such_library",
    "empty.py": "",
    "idle.py": SUBJECT,
    "name.py": "import quantcheck\nsubject = quantcheck.Subject('a/b')",
    "op.py": SUBJECT + "subject.implements('lineer', recipes=['mxfp8'])(print)",
    "recipe.py": SUBJECT + "subject.implements('linear', recipes=['fp8'])(print)",
    "variant.py": SUBJECT + "subject.implements('linear', recipes='bf16', variants=['x'])(print)",
    "twice.py": SUBJECT + "subject.implements('linear', recipes=['bf16'])(print)\n" * 2,
    "broken.toml": "[[xfail]\n",
}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--subject absent.py", "absent.py: no such file"),
        ("--subject raises.py", "RuntimeError: no licence"),
        ("--subject exits.py", "SystemExit"),
        ("--subject syntax.py", "SyntaxError"),
        ("--subject imports.py", "No module named 'no_such_library'"),
        ("--subject empty.py", "must set `subject = quantcheck.Subject(...)`"),
        ("--subject idle.py", "implements nothing"),
        ("--subject name.py", "may hold only letters"),
        ("--subject op.py", "unknown op 'lineer'. Did you mean 'linear'?"),
        ("--subject recipe.py", "unknown recipe 'fp8'"),
        ("--subject variant.py", "unknown variant 'x'"),
        ("--subject twice.py", "linear in bf16 twice"),
        ("--subject torchoa", "Did you mean 'torchao'?"),
        ("--subject no.such.module", "unknown module 'no.such.module'"),
        ("--recipe mxpf8", "Did you mean 'mxfp8'?"),
        ("--mode reduce_overhead", "Did you mean 'reduce-overhead'?"),
        ("--tier fast", "unknown --tier 'fast'"),
        ("--op quantize --mode eager --expect broken.toml", "broken.toml is not valid"),
        ("--expect absent.toml", "cannot read expectations file absent.toml"),
        ("--timeout 0", "--timeout must be"),
        ("--timeout nan", "--timeout must be"),
        ("--shard 0/4", "--shard must be I/N"),
        ("--shard 5/4", "--shard must be I/N"),
        ("--shard 2", "--shard must be I/N"),
        ("--cell torch/linear", "a cell's id is subject/op/"),
        ("--cell torch/linear/bf16/eger/static/none/base", "Did you mean 'eager'?"),
        ("--cell torch/linear/bf16/eager/static/none/base --op linear", "no other axis"),
        ("--subject idle.py:other", "must set `other = quantcheck.Subject(...)`"),
        ("--seed -1", "--seed must be"),
        ("-n 513", "not in the range"),
        ("-n 0", "not in the range"),
        ("--require-device gfx942", "--require-device gfx942"),
        ("--require-device tpu", "unknown GPU generation 'tpu'"),
        ("--require-device " + ("cpu" if ON_GPU else "cuda"), "finds"),
        ("--resume", "run.json is damaged"),
        ("--out empty.py", "cannot write to empty.py"),
    ],
)
def test_bad_input(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "restores_the_path")
    for name, text in FILES.items():
        write(tmp_path / name, text)
    (tmp_path / "out").mkdir()
    for name in ("run.json", "cells.jsonl"):
        write(tmp_path / "out" / name, "earlier")

    result = CliRunner().invoke(main, ["run", "--out", "out", *arguments.split()])

    assert result.exit_code == 2
    assert words in result.output
    assert sum(line.startswith("Error: ") for line in result.output.splitlines()) == 1
    assert "Traceback" not in result.output
    assert {p.name: p.read_text() for p in (tmp_path / "out").iterdir()} == dict.fromkeys(
        ("run.json", "cells.jsonl"), "earlier"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "say where each generation runs"),
        ("--partition h100", "must be GENERATION=NAME"),
        ("--constraint sm91=x", "unknown GPU generation"),
        ("--partition sm90=a --partition H100=b", "given twice for sm90"),
        ("--partition sm90=a --sbatch exclusive", "must be OPTION=VALUE"),
        ("--partition sm90=a --op lineer", "Did you mean 'linear'?"),
        ("--partition sm90=a", "sbatch was not found"),
    ],
)
def test_bad_input_submits_nothing(arguments, words, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", "")
    result = CliRunner().invoke(main, ["submit", "--out", tmp_path / "out", *arguments.split()])
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert words in result.output


@pytest.mark.parametrize(
    ("programs", "words"),
    [("sbatch squeue scancel", "srun was not found"), ("sbatch srun squeue scancel", "for sm100")],
)
def test_a_slurm_that_fails_leaves_one_line_and_no_job(programs, words, tmp_path, monkeypatch):
    """Its first reply is a job's number, and its second is none."""
    for name in programs.split():
        reply = '[ -e "$0.log" ] || echo Submitted batch job 7'
        write(tmp_path / name, f'#!/bin/sh\n{reply}\necho "$@" >> "$0.log"').chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    places = "--partition", "sm90=a", "--partition", "sm100=b"
    result = cli("submit", *places, "--out", tmp_path / "out")
    assert (result.exit_code, words in result.output) == (2, True), result.output
    assert (tmp_path / "scancel.log").exists() == ("srun" in programs)
