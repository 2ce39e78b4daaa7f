"""The manual's own commands, in order, and the code and output that it shows."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from suites.unit.helpers import ROOT


def blocks_of(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"))


BLOCKS = blocks_of("tutorial.md")
INSTALL = "sh", "pip install .\n"  # test_packaging.py covers what this installs


def without_figures(text):
    """Their last digits may change with torch's release."""
    return re.sub(r"\d+\.\d+|\d{8,}", "N", text)


def assert_shows(excerpt, text):
    """Each line of the excerpt is in the text, in order. `...` stands for anything."""
    rest = without_figures(text)
    for piece in re.split(r"\n|\.\.\.", without_figures(excerpt)):
        assert piece in rest, f"the tutorial shows {piece!r}, which is not in:\n{text}"
        rest = rest[rest.index(piece) + len(piece) :]


def shell(script, folder):
    command = f'quantcheck() {{ {shlex.quote(sys.executable)} -m quantcheck "$@"; }}'
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": "",  # the page shows a CPU's output
    }
    return subprocess.run(
        ["sh", "-ec", f"{command}\n{script}"],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=500,
    )


@pytest.mark.slow  # `nox -s docs` runs it
def test_the_tutorial(tmp_path):
    assert BLOCKS[0] == INSTALL
    subject, output = tmp_path / "mylib_subject.py", ""
    for language, block in BLOCKS[1:]:
        if language == "sh":
            done = shell(block, tmp_path)
            output = done.stdout
            assert done.returncode == ("# exits with 1" in block), output
        elif language == "text":
            assert_shows(block, output)
        elif language == "python":
            assert block in subject.read_text()
    assert "1 xfailed" in output
    before, after = (line[1:] for line in dict(BLOCKS)["diff"].splitlines())
    assert subject.with_suffix(".py.bak").read_text().replace(before, after) == subject.read_text()


@pytest.mark.slow
def test_an_op_of_ones_own_gets_a_verdict_in_under_25_lines(tmp_path):
    blocks = dict(blocks_of("how-to/add-an-op.md"))
    assert len((blocks["python"] + blocks["sh"]).splitlines()) < 25
    (tmp_path / "gated.py").write_text(blocks["python"])
    done = shell(blocks["sh"], tmp_path)
    assert done.returncode == 0, done.stdout
    assert_shows(blocks["text"], done.stdout)
