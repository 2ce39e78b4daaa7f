"""`quantcheck bench` as a whole: bad input, and candidates that could disturb each other."""

import pytest

from suites.unit.helpers import command, rows_in, write
from suites.unit.nights import cli


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape 64x64", "a shape of linear is tokens x input features x output features"),
        ("--shape 0x64x64", "a shape is sizes from 1 on"),
        ("--shape 999999x999999x64", "more than 2^31"),
        ("--shape 30x64x64", "tokens in multiples of 16"),
        ("--shape 64x64x64 --tokens 32", "--tokens is for a --model"),
        ("--op gemm --variant padded", "unknown variant to time"),
        ("--op gem", "unknown --op"),
        ("--op gemm --pass train", "nothing can be timed"),
        ("--op moe --model llama3_8b", "no layer has moe"),
        ("--model llama", "is neither a config.json nor one of llama3_8b"),
        ("--mode regional", "these ops have no mode regional"),
        ("--recipe fp8", "unknown --recipe"),
        ("--require-device gfx950", "--require-device gfx950"),
    ],
)
def test_bad_input(flags, message, tmp_path):
    result = cli("bench", *flags.split(), "--out", tmp_path / "out")
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert message in result.output


SUBJECT = """
    import os, quantcheck
    from quantcheck.suites.subjects.reference import module

    subject = quantcheck.Subject("mine")

    @subject.implements("linear", recipes=["fp8_current", "fp8_rowwise"])
    def linear(case):
        if case.recipe.name == "fp8_rowwise" and len(case.params["weight"]) == 96:
            os.abort()
        return module(case)
"""


NEIGHBOURS = """
    import os, torch, quantcheck

    subject = quantcheck.Subject("mine")

    @subject.implements("linear", recipes=["bf16"])
    def linear(case):
        return lambda x: print("") or torch.nn.functional.linear(x, **case.params)
"""
MEDDLING = (
    NEIGHBOURS.replace("mine", "meddling")
    + """
    torch._dynamo.config.reorderable_logging_functions.add(print)
    os.chdir("..")
"""
)


@pytest.mark.slow
@pytest.mark.parametrize("files", [("mine", "meddling"), ("meddling", "mine")])
def test_no_subjects_import_reaches_another(files, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path / "mine.py", NEIGHBOURS)
    write(tmp_path / "meddling.py", MEDDLING)
    flags = ["--shape=32x32x32.infer", "--mode=aot_eager", "--rounds=2", "--out=out"]
    _, output = command("bench", *(f"--subject={name}.py" for name in files), *flags, cwd=tmp_path)
    outcomes = {row["subject"]: row["outcome"] for row in rows_in(tmp_path / "out").values()}
    passed = dict.fromkeys(["reference", "torch", "meddling"], "passed")
    assert outcomes == passed | {"mine": "failed"}, output


CROWD = """
    import os, pathlib, threading, time, types, torch, quantcheck

    subjects = types.SimpleNamespace()

    def subject(build):
        setattr(subjects, build.__name__, made := quantcheck.Subject(build.__name__))
        return made.implements("linear", recipes=["bf16"])(build)

    def alive(name):
        pid = pathlib.Path(name).read_text()
        return pathlib.Path(f"/proc/{pid}").exists()

    @subject
    def careless(case):
        torch.set_default_device("meta")
        raise RuntimeError("it leaves that set")

    @subject
    def busy(case):
        def tick():
            while True:
                pathlib.Path("tick").touch()

        pathlib.Path("busy").write_text(str(os.getpid()))
        threading.Thread(target=tick, daemon=True).start()
        return lambda x: torch.nn.functional.linear(x, **case.params)

    @subject
    def sound(case):
        pathlib.Path("tick").unlink(missing_ok=True)
        time.sleep(0.05)
        assert not pathlib.Path("tick").exists()
        return lambda x: torch.nn.functional.linear(x, **case.params) + torch.zeros(()).item()

    @subject
    def large(case):
        if alive("busy"):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return sound(case)

    @subject
    def aborting(case):
        os.abort()
"""


def test_a_candidate_changes_no_others_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path / "crowd.py", CROWD)
    expected = {"careless": "failed", "aborting": "crashed"}
    expected |= dict.fromkeys(["busy", "sound", "large"], "passed")
    flags = [f"--subject=crowd.py:subjects.{name}" for name in expected]
    flags += ["--shape=32x32x32.infer", "--mode=eager", "--rounds=2", "--out=out"]
    _, output = command("bench", *flags, cwd=tmp_path)
    outcomes = {row["subject"]: row["outcome"] for row in rows_in(tmp_path / "out").values()}
    assert outcomes == expected | {"reference": "passed", "torch": "passed"}, output


@pytest.mark.slow
def test_a_whole_benchmark_in_which_a_crash_costs_one_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path / "mine.py", SUBJECT)
    flags = "--subject mine.py --shape 32x64x96.train --mode aot_eager --rounds 6 --out out"
    status, output = command("bench", *flags.split(), cwd=tmp_path)
    rows = {(row["subject"], row["recipe"]): row for row in rows_in(tmp_path / "out").values()}
    assert (status, {key: row["outcome"] for key, row in rows.items()}) == (
        1,
        {
            ("reference", "bf16"): "passed",
            ("torch", "bf16"): "passed",
            ("mine", "fp8_current"): "passed",
            ("mine", "fp8_rowwise"): "crashed",
        },
    ), output
    assert "--recipe fp8_rowwise --mode aot_eager --shape custom@32x64x96.train" in output
    figures = rows["mine", "fp8_current"]["bench"]
    assert figures["low_us"] <= figures["median_us"] <= figures["high_us"]
    assert min(figures["cold_compile_seconds"], figures["warm_compile_seconds"]) > 0
    assert len([*tmp_path.glob("out/plots/*.png"), *tmp_path.glob("out/plots/*.svg")]) == 10
    assert cli("compare", tmp_path / "out", tmp_path / "out").exit_code == 0
