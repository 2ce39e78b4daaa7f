"""The pytest plugin: `--qc-` options, and one item for each cell."""

import json
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from quantcheck.harness.results.records import Outcome, Row
from quantcheck.harness.runner.job import JOB, RESULT
from quantcheck.harness.runner.launch import open_session, suite_folder
from quantcheck.harness.runner.options import EXECUTION, SELECTION
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError

_FLAGS = (*SELECTION, *EXECUTION)
_WORKER = pytest.StashKey[Any]()
_OWNED_CONTROLLER = pytest.StashKey[Any]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("quantcheck")
    for flag in _FLAGS:
        how: dict[str, Any] = {"action": "store_true"}
        if flag.metavar:
            action = "append" if flag.repeats else "store"
            how = {"action": action, "metavar": flag.metavar, "type": flag.kind}
        group.addoption(f"--qc-{flag.name}", help=flag.help, default=None, **how)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """Settles the worker count before xdist reads it."""
    if hasattr(config, "workerinput") or config.option.__dict__.get("help"):
        return (yield)
    controller = _find_controller(config)
    if controller is not None and not config.option.collectonly:
        config.option.numprocesses = controller.session.workers
        # Every cell may crash its worker, and the run must still end.
        config.option.maxworkerrestart = str(len(controller.session.pending) + 8)
        config.option.maxschedchunk = 1
    status = yield
    if _OWNED_CONTROLLER not in config.stash or config.option.collectonly:
        return status
    try:
        return int(config.stash[_OWNED_CONTROLLER].finish()) or status
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    job = getattr(config, "workerinput", {}).get(JOB)
    if job is not None:
        from quantcheck.harness.runner.job import Job, prepare

        prepare(job := Job(**job))
        from quantcheck.harness.runner.worker import Worker, stop_on_sigterm

        stop_on_sigterm(job.scratch)
        config.stash[_WORKER] = Worker(job)
        _collect_the_suite(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "cell" not in metafunc.fixturenames or "judge_cell" not in metafunc.fixturenames:
        return
    stash = metafunc.config.stash
    ids = []
    if _WORKER in stash:
        ids = stash[_WORKER].job.cells
    elif _OWNED_CONTROLLER in stash:
        ids = stash[_OWNED_CONTROLLER].session.pending
    metafunc.parametrize("cell", [pytest.param(Cell.from_id(name), id=name) for name in ids])


@pytest.fixture
def judge_cell(request: pytest.FixtureRequest) -> Callable[[Cell], None]:
    """Runs a cell, sends its row to the controller, and gives pytest the matching outcome."""

    def judge(cell: Cell) -> None:
        result = request.config.stash[_WORKER].judge(cell)
        request.node.user_properties.append((RESULT, json.dumps([result.text, result.files])))
        tell_pytest(result.row)

    return judge


def tell_pytest(row: Row) -> None:
    from quantcheck.harness.report.messages import explain

    if row.outcome is Outcome.SKIPPED:
        pytest.skip(row.reason)
    if row.outcome is Outcome.XFAILED:
        pytest.xfail(row.reason)
    if row.outcome is not Outcome.PASSED:
        pytest.fail("\n".join(explain(row)), pytrace=False)


def _find_controller(config: pytest.Config) -> Any:
    """The command line brings its own. Plain pytest gets one if it asks for the matrix."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__module__ == "quantcheck.harness.runner.controller":
            return plugin
    values = {flag.key: config.getoption(f"qc_{flag.key}") for flag in _FLAGS}
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    named = any(path.is_relative_to(suite_folder()) for path in paths)
    if not named and all(value is None for value in values.values()):
        return None
    workers = config.option.numprocesses
    try:
        session = open_session(
            values, workers if isinstance(workers, int) else None, "python -m quantcheck run"
        )
        if not config.option.collectonly:
            session.start()
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None

    from quantcheck.harness.runner.controller import Controller

    controller = config.stash[_OWNED_CONTROLLER] = Controller(session)
    config.pluginmanager.register(controller)
    _collect_the_suite(config)
    return controller


def _collect_the_suite(config: pytest.Config) -> None:
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = [str(suite_folder())]
