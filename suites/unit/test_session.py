"""The controlling process alone, given rows: its exit status, full disks and resuming."""

import _ctypes
import errno
import os
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from quantcheck.harness.cli.main import main
from quantcheck.harness.results.records import CheckRecord, Evidence, Outcome, Request, Row
from quantcheck.harness.results.store import FINGERPRINTS, load_run
from quantcheck.harness.runner.controller import Controller
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.plan.subjects import read_declarations
from quantcheck.harness.runner.session import Options, Session
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import CPU
from suites.unit.helpers import write

SUBJECT = """
import os, quantcheck
subject = quantcheck.Subject({name!r}, requires={requires!r})
subject.implements("quantize", recipes=["bf16"])(print)
SETTINGS, GAIN = os.path.exists("settings.json"), os.environ.get("MINE_GAIN")
"""
AXES = {"op": ["quantize"], "recipe": ["bf16"], "mode": ["eager"], "variant": ["base"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path / "cache"))
    for name, requires in {"mine": [], "absent": ["no_such_module"]}.items():
        path = write(tmp_path / f"{name}.py", SUBJECT.format(name=name, requires=requires))
        os.utime(path, (0, 0))
    return tmp_path


@pytest.fixture
def start(folder):
    def start(*subjects, resume=False):
        request = Request(axes={"subject": subjects, **AXES} if subjects else {})
        session = Session(Options(request=request, out=folder / "a b", resume=resume, command="q"))
        session.start()
        return session

    return start


def passed(cell):
    return Row(cell=Cell.from_id(cell), outcome=Outcome.PASSED)


def test_a_subject_of_which_nothing_was_judged_is_an_error_beside_a_sound_one(start, capsys):
    session = start("mine.py", "absent.py")
    for row in map(passed, session.pending):
        skip = session.planner.plan(row.cell, CPU).skip
        session.record(replace(row, outcome=Outcome.SKIPPED, reason=skip) if skip else row)
    assert session.finish(interrupted=False) == 2
    assert "nothing of absent was judged" in capsys.readouterr().out


def test_which_subjects_must_be_judged():
    def of(subjects=(), **request):
        return Planner(Request(**request), subjects).must_judge(CPU)

    assert sorted(of()) == ["reference", "torch", "torchao"]
    assert of(axes={"recipe": ["nvfp4"]}) == []
    assert of(axes={"subject": ["torch"], "recipe": ["nvfp4"]}) == ["torch"]
    shards = [of(shard=[index, 3]) for index in (1, 2, 3)]
    assert sorted(name for names in shards for name in names) == sorted(of())


@pytest.mark.parametrize(("name", "hint"), [("pytest-xdist", "'xdist'"), ("flash-attn", "is none")])
def test_requires_refuses_what_is_no_modules_name(name, hint, folder):
    write(folder / "mine.py", SUBJECT.format(name="mine", requires=[name]))
    with pytest.raises(UsageError, match=hint):
        Planner(Request(axes={"subject": ["mine.py"]}), imports=False)


def test_an_import_that_kills_its_process_is_bad_input(folder):
    write(folder / "mine.py", "import os; os._exit(3)")
    with pytest.raises(UsageError, match=r"failed to import: the process died \(exit status 3\)"):
        Planner(Request(axes={"subject": ["mine.py"]}), imports=False)


@pytest.mark.parametrize("change", [None, "edit", "lazy", "variable", "settings", "no record"])
def test_resuming_runs_a_changed_subjects_cells_again(change, start, folder, monkeypatch):
    session, lazy = start("mine.py"), write(folder / "lazy.py", "")
    first, *rest = session.pending
    session.record(passed(first), [str(lazy)])
    session.finish(interrupted=True)
    {
        None: lambda: os.utime(lazy),
        "edit": lambda: write(folder / "mine.py", (folder / "mine.py").read_text() + "\n"),
        "lazy": lambda: write(lazy, "GAIN = 2"),
        "variable": lambda: monkeypatch.setenv("MINE_GAIN", "2"),
        "settings": lambda: write(folder / "settings.json", "{}"),
        "no record": (session.folder / FINGERPRINTS).unlink,
    }[change]()

    resumed = start(resume=True)

    assert resumed.pending == ([first, *rest] if change else rest)
    resumed.finish(interrupted=True)
    assert load_run(session.folder).rows[0].outcome == ("missing" if change else "passed")


def test_a_shared_library_beside_a_subject_counts_as_its_code(folder):
    library = shutil.copy(_ctypes.__file__, folder / "libmine.so")
    with (folder / "mine.py").open("a") as file:
        file.write(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert str(library) in read_declarations(["mine.py"])[0].files


def test_an_edit_during_the_run_stops_it(start, folder):
    session = start("mine.py")
    write(folder / "mine.py", "")
    with pytest.raises(UsageError, match=r"mine\.py changed during the run"):
        session.record(passed(session.pending[0]))


@pytest.mark.parametrize("said", ["g++: No space left on device", "CppCompileError"])
def test_a_full_cache_is_no_failure_of_the_subject(said, start, monkeypatch):
    session = start("mine.py")
    if "space" not in said:
        full = shutil.disk_usage(".")._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(UsageError, match=r"No space left on device.*QUANTCHECK_CACHE_DIR"):
        session.record(replace(passed(session.pending[0]), outcome=Outcome.FAILED, reason=said))
    assert set(load_run(session.folder).counts) == {"missing"}


def test_a_full_run_folder_says_how_to_go_on(start, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    session = start("mine.py")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UsageError, match=r"cannot write to .* To finish: q --resume --out '.*a b'"):
        session.finish(interrupted=False)


def test_an_unwritable_cache_is_one_line(folder, monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):  # the command sets them
        monkeypatch.setenv(name, os.environ[name])
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(folder / "mine.py/cache"))
    result = CliRunner().invoke(main, ["run", "--subject", "mine.py"])
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert "QUANTCHECK_CACHE_DIR" in result.output


def test_a_skipped_check_of_a_passed_cell_is_stated(start, capsys):
    session = start("mine.py")
    check = CheckRecord(
        name="structure", outcome=Outcome.SKIPPED, evidence=Evidence.CPU, detail="in a kernel"
    )
    for cell in session.pending:
        session.record(replace(passed(cell), checks=[check]))
    assert session.finish(interrupted=False) == 0
    assert "3 skipped structure: in a kernel" in capsys.readouterr().out


def test_a_worker_that_cannot_start_says_why(start, capsys):
    controller = Controller(start("mine.py"))
    node = SimpleNamespace(gateway=SimpleNamespace(id="gw0"), workerinput={"mainargv": []})
    controller.pytest_configure_node(node)
    controller.pytest_testnodedown(node, "Traceback\nImportError: not this one\n\nin execnet")
    assert controller.finish() == 1
    assert "a worker could not start:\nTraceback\nImportError: not this" in capsys.readouterr().out


def test_the_next_command_can_be_pasted(folder):
    output = CliRunner().invoke(main, ["init", "--out", "my dir"]).output
    assert (folder / shlex.split(output.partition("Next: ")[2])[-1]).is_file()
