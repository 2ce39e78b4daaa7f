"""What several commands share."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from quantcheck.harness.results import limits
from quantcheck.harness.results.records import MATRIX
from quantcheck.harness.results.store import Run, load_run
from quantcheck.harness.runner.options import Flag
from quantcheck.harness.spec.errors import UsageError

if TYPE_CHECKING:
    from quantcheck.harness.audit.questions import Exam

_F = TypeVar("_F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
WORKERS = click.option(
    "-n",
    "--workers",
    type=click.IntRange(min=1, max=limits.WORKERS),
    metavar="WORKERS",
    help="The default is one for each GPU or, without one, for each core.",
)
RULINGS = click.option(
    "--expect",
    multiple=True,
    type=PATH,
    metavar="FILE",
    help="An expectations file whose acceptances the runs do not carry yet. Repeatable.",
)


def with_flags(flags: Sequence[Flag]) -> Callable[[_F], _F]:
    def decorate(command: _F) -> _F:
        for flag in reversed(flags):
            how: dict[str, Any] = {"is_flag": True}
            if flag.metavar:
                how = {"metavar": flag.metavar, "multiple": flag.repeats, "type": flag.kind}
            command = click.option(f"--{flag.name}", help=flag.help, **how)(command)
        return command

    return decorate


def count(name: str, default: int, least: int, purpose: str) -> Callable[[_F], _F]:
    kind = click.IntRange(min=least)
    return click.option(name, default=default, type=kind, show_default=True, help=purpose)


def with_questions(command: _F) -> _F:
    """The flags that `exam_of` takes."""
    questions = 'JSON lines with a "question" and an "answer", for the accuracy before and after.'
    for flag in (
        count("--answer-tokens", 256, 1, "The most that an answer may have."),
        count("--shots", 0, 0, "How many of the first questions are shown with their answers."),
        click.option("--questions", type=PATH, metavar="FILE", help=questions),
    ):
        command = flag(command)
    return command


def exam_of(questions: Path | None, shots: int, answer_tokens: int) -> "Exam | None":
    from quantcheck.harness.audit.questions import Exam

    return Exam.read(questions, shots, answer_tokens) if questions else None


def check_writable(out: Path) -> None:
    """Before minutes of work whose result would be lost."""
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write under {nearest}: choose another --out")


def as_typed(*words: str | Path) -> str:
    """A command of ours as the user would type it, quoted for a shell."""
    installed = Path(sys.argv[0]).stem == "quantcheck"
    program = ["quantcheck"] if installed else ["python", "-m", "quantcheck"]
    return shlex.join([*program, *map(str, words)])


def load_matrix_run(folder: Path) -> Run:
    run = load_run(folder)
    if run.manifest.kind != MATRIX:
        raise UsageError(f"{folder} holds a {run.manifest.kind} run, and not one of the matrix")
    return run


def warn(notices: Sequence[str]) -> None:
    for notice in dict.fromkeys(notices):
        click.echo(f"Warning: {notice}", err=True)
