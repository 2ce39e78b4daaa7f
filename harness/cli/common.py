"""What several commands' options share."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from harness import sizes
from harness.runner.options import Flag

_F = TypeVar("_F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
WORKERS = click.option(
    "-n",
    "--workers",
    type=click.IntRange(min=1, max=sizes.WORKERS),
    metavar="WORKERS",
    help="The default is one for each GPU or, without one, for each core.",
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


def as_typed(command: str) -> str:
    """How the user would run it again."""
    installed = Path(sys.argv[0]).stem == "quantcheck"
    return f"quantcheck {command}" if installed else f"python -m quantcheck {command}"
