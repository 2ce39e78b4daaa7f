"""`quantcheck mutants`."""

import importlib
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from quantcheck.harness.cli.common import PATH, WORKERS, check_writable, count
from quantcheck.harness.runner.signals import terminate_like_ctrl_c
from quantcheck.harness.spec.errors import UsageError

# They need the reference, so they are only named here.
_WRITTEN = "quantcheck.suites.mutants.command"
_GENERATED = "quantcheck.suites.mutants.generated.command"
_OWN_FLAGS = {
    _WRITTEN: {"names": "NAME", "seeds": "--seeds", "only_list": "--list"},
    _GENERATED: {
        "count": "--generated",
        "seed": "--seed",
        "subjects": "--subject",
        "ops": "--op",
        "share": "--share",
    },
}
_MOST_FAULTS = 100_000


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@count("--seeds", 1, 1, "On how many seeds each correct implementation is tried.")
@click.option("--list", "only_list", is_flag=True, help="Show them, and run nothing.")
@click.option(
    "--generated",
    "count",
    type=click.IntRange(1, _MOST_FAULTS),
    metavar="N",
    help="Draw this many faults by rule, in place of the written ones.",
)
@count("--seed", 0, 0, "From which they are drawn.")
@click.option(
    "--subject",
    "subjects",
    multiple=True,
    metavar="SUBJECT",
    help="Draw them from this subject's source, and not from quantcheck's own. Repeatable.",
)
@click.option("--op", "ops", multiple=True, metavar="OP", help="Draw only for this op. Repeatable.")
@click.option(
    "--share", type=click.Choice(["working", "held-out"]), help="Draw only from this one."
)
@click.option(
    "--target",
    metavar="GPU",
    help="A simulated GPU, such as sm90. Written faults are then judged on it, and not on the CPU. "
    "Generated ones are drawn for both, by default with sm90, and with 'none' for the CPU alone.",
)
@click.option("--out", type=PATH, metavar="DIR", help="The default is a new folder.")
@WORKERS
@click.pass_context
def mutants(context: click.Context, /, **values: Any) -> None:
    """Run planted faults and correct implementations through the matrix, and score it.

    NAME is a mutant's or a control's, or a pattern such as 'amax_*'. The default is all. Exits with
    1 if a fault survived or got a wrong cause, or if a correct implementation failed.
    """
    module, other = (_GENERATED, _WRITTEN) if values["count"] else (_WRITTEN, _GENERATED)
    relation = "does not go with" if module == _GENERATED else "needs"
    for key, flag in _OWN_FLAGS[other].items():
        if context.get_parameter_source(key) is not ParameterSource.DEFAULT:
            raise UsageError(f"{flag} {relation} --generated")
        del values[key]
    check_writable(values["out"] or Path())
    with terminate_like_ctrl_c():
        sys.exit(importlib.import_module(module).run(**values))
