"""What the pages share, and `report.html`: one page that needs no other file."""

import functools
from pathlib import Path

import jinja2

from quantcheck.harness.report import audit, messages, states
from quantcheck.harness.report.causes import rows_by_cause
from quantcheck.harness.report.commands import audit_command, rerun_command
from quantcheck.harness.report.public import Homes
from quantcheck.harness.results.records import Outcome
from quantcheck.harness.results.store import Run

PAGES = Path(__file__).with_name("pages")


def render(page: str, homes: Homes, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=homes.hidden,
    )
    templates.globals |= {"messages": messages, "states": states, "counted": messages.counted}
    return templates.get_template(f"{page}.html.jinja").render(Outcome=Outcome, **values)


def render_report(run: Run, command: str, folder: Path = Path()) -> str:
    # pandas and matplotlib take a second to import.
    from quantcheck.harness.report.plots import plots

    homes, (modes, lines) = Homes([run.manifest]), messages.grid(run)
    program = command.removesuffix(" run") if command.endswith(" run") else "quantcheck"
    return render(
        "report",
        homes,
        run=run,
        causes=rows_by_cause(row for row in run.unexpected if row.outcome is not Outcome.MISSING),
        modes=modes,
        lines=lines,
        plots=list(plots(run.rows)),
        command=command,
        program=program,
        folder=homes.quoted(str(folder)),
        quoted=homes.quoted,
        rerun=functools.partial(
            rerun_command, manifest=run.manifest, command=command, quote=homes.quoted
        ),
    )


def render_audit(run: Run) -> str:
    homes, rows = Homes([run.manifest]), audit.layer_rows(run)
    errors = (audit.audited(row).error or 0.0 for row in rows if row.outcome is Outcome.PASSED)
    return render(
        "audit",
        homes,
        run=run,
        audit=audit,
        looks=audit.looks(run),
        worst=max(errors, default=0.0) or None,
        anchors={row.cell.id: f"gemm-{index}" for index, row in enumerate(rows)},
        command=audit.model_of(run).arguments and audit_command(run.manifest, homes.quoted),
    )
