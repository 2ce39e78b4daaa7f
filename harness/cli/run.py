"""`quantcheck run`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from quantcheck.harness.cli.common import WORKERS, as_typed, with_flags
from quantcheck.harness.cli.report import build_site
from quantcheck.harness.runner.launch import open_session, run_under_pytest
from quantcheck.harness.runner.options import BUDGETING, EXECUTION, SELECTION
from quantcheck.harness.runner.signals import terminate_like_ctrl_c
from quantcheck.harness.spec.workloads import USUAL_OPS

if TYPE_CHECKING:
    from quantcheck.harness.runner.session import Session


@click.command()
@with_flags((*SELECTION, *EXECUTION, *BUDGETING))
@WORKERS
@click.option(
    "--dashboard", is_flag=True, help="Then run a quick bench, and build the site of both."
)
def run(workers: int | None, dashboard: bool, **values: Any) -> None:
    """Run the matrix, and write its results and report.

    Exits with 0 if every cell was as expected, 1 if one was not, 2 for bad input or nothing but
    skips, and 130 if interrupted.
    """
    with terminate_like_ctrl_c():
        session = open_session(values, workers, as_typed("run"))
        status = run_under_pytest(session)
        sys.exit(_with_dashboard(session, status) if dashboard and status < 2 else status)


def _with_dashboard(session: "Session", status: int) -> int:
    from quantcheck.harness.report.messages import NO_GPU
    from quantcheck.harness.runner.bench.command import run_bench
    from quantcheck.harness.runner.bench.plan import NothingToTimeError, Options

    request = session.manifest.request
    ops = [op for op in USUAL_OPS if op in request.axes.get("op", [op])]
    if (
        request.bench
        and not request.budget
        and ops
        and (request.shard is None or request.shard[0] == 1)
    ):
        options = Options(
            subject=request.axes["subject"],
            op=ops,
            recipe=request.axes.get("recipe", ()),
            expect=request.expect,
            timeout=request.timeout,
            out=session.folder / "bench",
        )
        click.echo("\nThe benchmark:")
        try:
            status |= int(run_bench(options, as_typed("bench")) == 1)
        except NothingToTimeError as reason:
            click.echo(f"Skipped, since {reason}")
    build_site([session.folder], session.folder / "dashboard")
    if not session.manifest.environment.gpus:
        click.echo(NO_GPU)
    return status
