"""A benchmark from start to end, in the controlling process."""

import contextlib
import itertools
import pickle

from quantcheck.harness.report.bench_plots import save_plots
from quantcheck.harness.results.store import load_run
from quantcheck.harness.runner import session
from quantcheck.harness.runner.bench.plan import Options, plan
from quantcheck.harness.runner.bench.worker import Settings, measured


def run_bench(options: Options, command: str) -> int:
    """Returns the exit status."""
    manifest, planner, skips, jobs = plan(options)
    where = session.Options(
        request=manifest.request,
        out=options.out,
        workers=1,
        require_device=options.require_device,
        command=command,
    )
    recording = session.Session(where, planned=(manifest, planner))
    recording.start(alone=True)
    with contextlib.closing(recording):
        recording.show_progress()
        settings = Settings(manifest, pickle.dumps(planner), options.rounds, options.threads)
        for row in itertools.chain(skips, measured(settings, jobs)):
            recording.record(row)
    run = load_run(recording.folder)
    plots = save_plots(run.rows, manifest.environment, recording.folder / "plots")
    recording.console.closing_bench(run, plots)
    return session.exit_status(run)
