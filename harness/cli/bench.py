"""`quantcheck bench`."""

import sys
from dataclasses import replace
from typing import Any

import click

from quantcheck.harness.cli.common import PATH, as_typed, count, with_flags
from quantcheck.harness.results.cache import check_room
from quantcheck.harness.runner.options import EXECUTION, SELECTION
from quantcheck.harness.runner.signals import terminate_like_ctrl_c
from quantcheck.harness.spec.axes import TIERS
from quantcheck.harness.spec.models import MODELS
from quantcheck.harness.spec.workloads import PASSES, USUAL_OPS

_FLAGS = {flag.name: flag for flag in (*SELECTION, *EXECUTION)}


@click.command()
@with_flags(
    [
        _FLAGS["subject"],
        replace(_FLAGS["op"], help=f"Any op, or else {' and '.join(USUAL_OPS)}. Repeatable."),
        _FLAGS["recipe"],
        _FLAGS["mode"],
    ]
)
@click.option(
    "--model",
    multiple=True,
    metavar="NAME",
    help=f"{', '.join(MODELS)} or a config.json. Repeatable.",
)
@click.option("--tokens", multiple=True, type=click.IntRange(min=1), help="For those. Repeatable.")
@click.option("--shape", multiple=True, metavar="SIZES", help="Such as TOKENSxINxOUT. Repeatable.")
@click.option(
    "--pass",
    "passes",
    multiple=True,
    type=click.Choice(PASSES),
    help="Forward, also backward, or decoding.",
)
@click.option(
    "--variant", multiple=True, metavar="NAME", help="Such as fast_accumulation. Repeatable."
)
@click.option(
    "--tier",
    type=click.Choice(TIERS[1:]),
    default="quick",
    help="full takes every layer and recipe.",
)
@count("--rounds", 15, 1, "In each, every candidate takes one turn.")
@count("--threads", 1, 1, "On a CPU.")
@with_flags(
    [
        _FLAGS["expect"],
        replace(_FLAGS["timeout"], help="For each step of a cell."),
        _FLAGS["require-device"],
    ]
)
@click.option("--out", type=PATH, metavar="DIR", help=_FLAGS["out"].help)
def bench(**values: Any) -> None:
    """Time ops at real shapes, once they have passed at those shapes, and plot them.

    Its exit statuses are those of `run`.
    """
    check_room()
    from quantcheck.harness.runner.bench.command import run_bench
    from quantcheck.harness.runner.bench.plan import Options

    options = Options(**{name: value for name, value in values.items() if value is not None})
    with terminate_like_ctrl_c():
        sys.exit(run_bench(options, as_typed("bench")))
