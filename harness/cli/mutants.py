"""`quantcheck mutants`."""

import importlib
import sys
from typing import Any

import click

from quantcheck.harness.cli.common import PATH, WORKERS, count
from quantcheck.harness.runner.signals import terminate_like_ctrl_c

_MUTANTS = "quantcheck.suites.mutants.command"  # it needs the reference, so it is only named here


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@count("--seeds", 1, 1, "On how many seeds each correct implementation is tried.")
@click.option(
    "--target",
    metavar="GPU",
    help="Judge the numerical faults on this simulated GPU, such as sm90, and not on the CPU.",
)
@click.option("--list", "only_list", is_flag=True, help="Show them, and run nothing.")
@click.option("--out", type=PATH, metavar="DIR", help="The default is a new folder.")
@WORKERS
def mutants(**values: Any) -> None:
    """Run planted faults and correct implementations through the matrix, and score it.

    NAME is a mutant's or a control's, or a pattern such as 'amax_*'. The default is all. Exits with
    1 if a fault survived or got a wrong cause, or if a correct implementation failed.
    """
    with terminate_like_ctrl_c():
        sys.exit(importlib.import_module(_MUTANTS).run(**values))
