"""`--resume` goes by what a subject really reads, and by nothing else."""

import os

import pytest
import torch

from quantcheck.harness.results.records import Outcome, Request, Row
from quantcheck.harness.results.store import FINGERPRINTS
from quantcheck.harness.runner.session import Options, Session
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from suites.unit.helpers import command, rows_in, write

HEAD = """
import os, pathlib, subprocess, sys, tempfile, time, torch, quantcheck
subject = quantcheck.Subject("mine")
HERE, NAME = pathlib.Path(__file__).parent, "mine"
"""
AT_IMPORT = """
subject.implements("quantize", recipes=["bf16"])(print)
os.environ.get(f"{NAME.upper()}X_GAIN")
PICKED = {k: v for k, v in os.environ.items() if k.startswith(NAME.upper() + "_")}
(HERE / "conf" / f"{NAME}.params").read_text(), torch.load(HERE / f"{NAME}.pt")
(HERE / f"{NAME}.local").exists(), list((HERE / "conf").glob("*.extra"))
SOURCE = 'const char* gain = getenv("NATIVE_GAIN");'
FOR_NATIVE_CODE = "native.json"

# None of these is a change.
os.getenv("SLURM_JOB_ID"), os.getenv("TERM"), dict(os.environ), os.listdir(HERE)
pathlib.Path("/proc/uptime").exists() and pathlib.Path("/proc/uptime").read_text()
if (cache := HERE / "tuned.json").exists():
    cache.read_text()
cache.write_text(str(time.time()))
if (saved := HERE / "tuned.pt").exists():
    torch.load(saved)
torch.save(time.time(), saved)
subprocess.run(f"echo $$ > {HERE}/stamp", shell=True), (HERE / "stamp").read_text()
sys.path.append(made := tempfile.mkdtemp(dir=HERE))
pathlib.Path(made, "generated.py").write_text(f"AT = {time.time()}")
import generated
"""
AXES = {"op": ["quantize"], "recipe": ["bf16"], "mode": ["eager"], "variant": ["base"]}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINE_TOKEN", "a-secret")
    (tmp_path / "conf").mkdir()
    torch.save(1, "mine.pt")
    write(tmp_path / "conf/mine.params", "1")
    write(tmp_path / "mine.py", HEAD + AT_IMPORT)
    write(tmp_path / "native.json", "1")
    for name in ("mine.pt", "native.json", "conf/mine.params", "mine.py"):
        os.utime(name, (0, 0))

    def start(resume=False):
        request = Request(axes={} if resume else {"subject": ["mine.py"], **AXES})
        session = Session(
            Options(request=request, out=tmp_path / "out", resume=resume, command="q")
        )
        session.start()
        return session

    return start


def pass_one(session):
    session.record(Row(cell=Cell.from_id(session.pending[0]), outcome=Outcome.PASSED))
    session.finish(interrupted=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("MINEX_GAIN", "the variable MINEX_GAIN has changed"),
        ("MINE_ADDED", "mine.py may pick from the environment"),
        ("NATIVE_GAIN", "a variable that it names for compiled code"),
        ("conf/mine.params", "mine.params has changed"),
        ("native.json", "native.json has changed"),
        ("mine.pt", "mine.pt has changed"),
        ("mine.local", "mine.local has come or gone"),
        ("conf/more.extra", "conf has other files"),
    ],
)
def test_a_change_under_a_computed_name(change, words, start, tmp_path, monkeypatch, capsys):
    pass_one(first := start())
    if change.isupper():
        monkeypatch.setenv(change, "2")
    elif change.endswith(".pt"):
        torch.save(2, change)
    else:
        write(tmp_path / change, "2")
    (resumed := start(resume=True)).close()
    assert resumed.pending == first.pending
    assert words in "".join(capsys.readouterr())


def test_a_new_shell_and_its_own_files_are_no_change(start, monkeypatch):
    pass_one(first := start())
    for name in ("SLURM_JOB_ID", "TERM", "SSH_TTY", "UNRELATED_ID", "TORCHINDUCTOR_UNUSED"):
        monkeypatch.setenv(name, "2")
    for done in (1, 2):
        pass_one(resumed := start(resume=True))
        assert resumed.pending == first.pending[done:]
    assert "a-secret" not in (first.folder / FINGERPRINTS).read_text()


def test_editing_settings_during_the_run_stops_it(start, tmp_path):
    session = start()
    write(tmp_path / "conf/mine.params", "2")
    os.utime("conf/mine.params", (9, 9))  # as a copy that keeps its date
    with pytest.raises(UsageError, match=r"mine\.params changed during the run"):
        pass_one(session)
    session.close()


IN_CELLS = """
@subject.implements("quantize", recipes=["bf16", "mxfp8"])
def build(case):
    if case.recipe.name == "mxfp8":
        os.getenv(f"{NAME.upper()}_CRASH") or os._exit(1)

    def call(x):
        if torch.compiler.is_compiling():
            x = x * float(os.environ.get(f"{NAME.upper()}_TRACED", "1"))
        return x.float()

    return call
"""


@pytest.mark.slow
def test_what_only_traced_code_or_a_crashed_cell_reads(tmp_path, monkeypatch):
    write(tmp_path / "mine.py", HEAD + IN_CELLS)
    cells = [f"--cell=mine/quantize/{r}/aot_eager/dynamic/none/base" for r in ("bf16", "mxfp8")]

    def run(*flags):
        return command("run", *flags, "--out", "out", "-n", 1, cwd=tmp_path)[1]

    run("--subject", "mine.py", *cells, "--target", "none", "--no-bench")
    assert [row["outcome"] for row in rows_in(tmp_path / "out").values()] == ["passed", "crashed"]
    recorded = (tmp_path / "out" / FINGERPRINTS).read_text()
    assert ("MINE_CRASH" in recorded, "TORCH" in recorded) == (True, False)
    assert "runs again" not in run("--resume")
    monkeypatch.setenv("MINE_TRACED", "2")
    assert "the variable MINE_TRACED has changed" in run("--resume")
