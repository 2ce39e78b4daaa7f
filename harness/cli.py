"""The command line. It imports torch only once a command runs, so that `--help` is quick."""

import importlib
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from harness import __version__
from harness.errors import UsageError
from harness.runner.launch import open_session, run_under_pytest
from harness.runner.options import EXECUTION, SELECTION, Flag, request_from
from harness.runner.signals import terminate_like_ctrl_c
from harness.spec.generations import GENERATIONS, find_generation

_LLAMA = "suites.serving.command"  # which needs the reference, so the harness only names it
_F = TypeVar("_F", bound=Callable[..., Any])


def _with_flags(flags: Sequence[Flag]) -> Callable[[_F], _F]:
    def decorate(command: _F) -> _F:
        for flag in reversed(flags):
            how: dict[str, Any] = {"is_flag": True}
            if flag.metavar:
                how = {"metavar": flag.metavar, "multiple": flag.repeats, "type": flag.kind}
            command = click.option(f"--{flag.name}", help=flag.help, **how)(command)
        return command

    return decorate


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="quantcheck")
def main() -> None:
    """Conformance and benchmarks for FP8, MXFP8 and NVFP4 code under torch.compile."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reason may outgrow the locale


@main.command()
@_with_flags((*SELECTION, *EXECUTION))
@click.option(
    "-n",
    "--workers",
    type=click.IntRange(min=1),
    metavar="WORKERS",
    help="The default is one for each GPU or, without one, for each core.",
)
def run(workers: int | None, **values: Any) -> None:
    """Run the matrix, and write its results and report.

    Exits with 0 if every cell was as expected, 1 if one was not, 2 for bad input or nothing but
    skips, and 130 if interrupted.
    """
    installed = Path(sys.argv[0]).stem == "quantcheck"
    command = "quantcheck run" if installed else "python -m quantcheck run"
    with terminate_like_ctrl_c():
        sys.exit(run_under_pytest(open_session(values, workers, command)))


@main.command("list")
@_with_flags(SELECTION)
@click.option(
    "--generation", metavar="NAME", help=f"{', '.join(GENERATIONS)}. The default is this machine's."
)
def list_cells(generation: str | None, **values: Any) -> None:
    """Show what would run, skip and xfail on a GPU generation. Works on any machine."""
    target = find_generation(generation) if generation else None

    from harness.environment import detect
    from harness.plan import Planner
    from harness.report.listing import listing

    planner = Planner(request_from(values))
    for line in listing(planner, target or GENERATIONS[detect().generation]):
        click.echo(line)


def _text(name: str, purpose: str) -> Callable[[_F], _F]:
    kind = click.Path(path_type=Path)
    return click.option(name, required=True, type=kind, metavar="FILE", help=purpose)


def _count(name: str, default: int, least: int, purpose: str) -> Callable[[_F], _F]:
    kind = click.IntRange(min=least)
    return click.option(name, default=default, type=kind, show_default=True, help=purpose)


@main.command()
@click.argument("model")
@_text("--calibrate", "The text that sets the static scales.")
@_text("--evaluate", "Another text, for the perplexity and the prompts.")
@_count("--window", 256, 4, "Tokens in each window of text. A prompt is half a window.")
@_count("--windows", 16, 1, "How many to take from the start of each text.")
@_count("--new-tokens", 32, 2, "How many to decode after each prompt.")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="The default is a new folder."
)
def llama(**values: Any) -> None:
    """Compare a Llama checkpoint in bfloat16, in FP8, and in FP8 with fused attention.

    MODEL is a name on the Hugging Face hub, or a folder. Exits with 1 if a layer was not fused or
    decoding recompiled, and 2 for bad input.
    """
    sys.exit(importlib.import_module(_LLAMA).run(**values))
