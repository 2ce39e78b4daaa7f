"""`quantcheck mutants`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from quantcheck.harness.cli.common import PATH, WORKERS, check_writable, count
from quantcheck.harness.runner.signals import terminate_like_ctrl_c
from quantcheck.harness.spec.errors import UsageError

# They need the reference, so they are only named here. Each has the flags that it alone takes.
_GENERATED = "quantcheck.suites.mutants.generated.command"
_KINDS = {
    "count": (f"{_GENERATED}:faults", ("count", "seed", "subjects", "ops", "share", "resume")),
    "rewrites": (f"{_GENERATED}:rewrites", ("rewrites", "seed", "ops")),
    None: ("quantcheck.suites.mutants.command:run", ("names", "seeds", "only_list")),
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
@click.option(
    "--rewrites",
    type=click.IntRange(1, _MOST_FAULTS),
    metavar="N",
    help="Draw this many rewrites that keep the meaning, none of which may fail.",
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
@click.option(
    "--resume", is_flag=True, help="Go on with a stopped run in --out, given the same flags."
)
@WORKERS
@click.pass_context
def mutants(context: click.Context, /, **values: Any) -> None:
    """Run planted faults and correct implementations through the matrix, and score it.

    NAME is a mutant's or a control's, or a pattern such as 'amax_*'. The default is all. Exits with
    1 if a fault survived or got a wrong cause, or if a correct implementation failed.
    """
    kind = next((key for key in _KINDS if key and values[key]), None)
    function, taken = _KINDS[kind]
    flags = {each.name: each.opts[0] for each in context.command.params} | {"names": "NAME"}
    for key in dict.fromkeys(key for _, own in _KINDS.values() for key in own if key not in taken):
        if context.get_parameter_source(key) is not ParameterSource.DEFAULT:
            relation = f"does not go with {flags[kind]}" if kind else "needs --generated"
            raise UsageError(f"{flags[key]} {relation}")
        del values[key]
    check_writable(values["out"] or Path())
    with terminate_like_ctrl_c():
        sys.exit(pkgutil.resolve_name(function)(**values))
