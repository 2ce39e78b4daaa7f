"""What the pages share, and `report.html`: one page that needs no other file."""

import functools
from pathlib import Path

import jinja2

from quantcheck.harness.report import messages, states
from quantcheck.harness.report.causes import rows_by_cause
from quantcheck.harness.report.commands import rerun_command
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
