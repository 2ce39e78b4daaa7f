"""`quantcheck audit`."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from quantcheck.harness.audit.report import AuditReport
from quantcheck.harness.cli.common import PATH, check_writable, count, exam_of, with_questions
from quantcheck.harness.report.audit import model_of
from quantcheck.harness.spec.axes import DYNAMO_MODES, EAGER
from quantcheck.harness.spec.errors import UsageError

_LOG_UPDATES = 10


@click.command()
@click.argument("model")
@click.option("--original", metavar="MODEL", help="The model before it was quantised.")
@click.option(
    "--quantize",
    metavar="CONFIG",
    help="A torchao configuration to apply first, such as Int8WeightOnlyConfig or "
    "'Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())'. For training it is "
    "tensorwise, rowwise or rowwise_with_gw_hp.",
)
@click.option(
    "--recipe",
    multiple=True,
    metavar="[PATTERN=]NAME",
    help="What the layers must compute, or those whose names match. Repeatable.",
)
@click.option("--text", type=PATH, metavar="FILE", help="For the real inputs and the perplexity.")
@count("--window", 256, 4, "Tokens in each window of text. The layers are judged on the first.")
@count("--windows", 16, 1, "How many to take from the start of the text.")
@with_questions
@click.option("--mode", type=click.Choice(DYNAMO_MODES), default=EAGER.name, show_default=True)
@click.option("--target", metavar="GPU", help="Run on a simulated GPU, such as sm90.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="The default is the checkpoint's, or bfloat16 with --quantize.",
)
@click.option(
    "--out", type=PATH, metavar="DIR", help="The default is a new one in quantcheck-runs/."
)
@click.pass_context
def audit(
    context: click.Context, /, out: Path | None, recipe: Sequence[str], **values: Any
) -> None:
    """Judge a model or a quantised checkpoint, layer by layer.

    MODEL is a name on the Hugging Face hub, or a folder. A quantised checkpoint is read one tensor
    at a time, unless --text, --questions, --mode or --target asks for it to run. Exits with 1 if
    anything failed, and 2 for bad input or if no layer was judged.
    """
    from quantcheck.harness.audit.command import Request, audited
    from quantcheck.harness.audit.runs import with_model
    from quantcheck.harness.runner.session import fresh_folder

    out = out or fresh_folder(datetime.datetime.now(datetime.UTC))
    check_writable(out)
    exam = exam_of(*(values.pop(name) for name in ("questions", "shots", "answer_tokens")))
    request = Request(recipe=_by_pattern(recipe), exam=exam, **values)
    with _progress() as progress:
        run = audited(request, progress)
    run = with_model(run, replace(model_of(run), arguments=_arguments(context)))
    report = AuditReport(run)
    page = report.save(out)
    click.echo(f"{report}\n\nThe map of its layers: {page}")
    sys.exit(0 if report.ok else 1 if run.unexpected else 2)


def _by_pattern(given: Sequence[str]) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for pattern, _, name in (each.rpartition("=") for each in given):
        if found.setdefault(pattern.strip() or "*", name.strip()) != name.strip():
            raise UsageError(f"--recipe names two recipes for {pattern or 'all layers'}")
    return found or None


def _arguments(context: click.Context) -> list[str]:
    """Those that make the same audit again, from any folder."""

    def spelt(value: object) -> str:
        is_a_path = isinstance(value, Path) or (isinstance(value, str) and Path(value).is_dir())
        return str(Path(str(value)).absolute() if is_a_path else value)

    words = [spelt(context.params["model"])]
    for option in context.command.params[1:]:
        value = context.params[str(option.name)]
        if option.name != "out" and value not in (None, option.default):
            words += [
                w
                for v in (value if option.multiple else [value])
                for w in (option.opts[0], spelt(v))
            ]
    return words


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar in a terminal, and a few lines in a log."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    console, said = Console(stderr=True), set[tuple[str, int]]()
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def show(step: str, done: int, total: int) -> None:
            bar.update(task, description=step, completed=done, total=total or None)
            if (
                not console.is_terminal
                and (mark := (step, _LOG_UPDATES * done // (total or 1))) not in said
            ):
                said.add(mark)
                click.echo(f"{step}: {done} of {total}" if total else step, err=True)

        yield show
