"""Starting a run, for both fronts. torch is imported only from here on, once the cache is set."""

import importlib.util
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantcheck.harness.results.cache import check_room, use_own_caches
from quantcheck.harness.runner.options import request_from
from quantcheck.harness.spec.generations import NO_TARGET

if TYPE_CHECKING:
    from quantcheck.harness.runner.session import Session

_SUITE = "quantcheck.suites.conformance"
_PLUGIN = "quantcheck.harness.runner.plugin"


def suite_folder() -> Path:
    spec = importlib.util.find_spec(_SUITE)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).resolve().parent


def open_session(values: Mapping[str, Any], workers: int | None, command: str) -> "Session":
    began = time.monotonic()
    use_own_caches()
    check_room()
    from quantcheck.harness.execution.simulation import tensor_cores
    from quantcheck.harness.runner.session import Options, Session

    session = Session(
        Options(
            request=request_from(values),
            out=Path(values["out"]) if values.get("out") else None,
            workers=workers,
            resume=bool(values.get("resume")),
            require_device=values.get("require_device"),
            command=os.environ.get("QUANTCHECK_COMMAND", command),
            began=began,
        )
    )
    if set(session.manifest.request.targets) - {NO_TARGET}:
        tensor_cores.library()  # an error in building it would look like a subject's
    return session


def run_under_pytest(session: "Session") -> int:
    """With no settings, plugins or conftest files but our own, wherever the user stands."""
    import pytest

    from quantcheck.harness.runner.controller import Controller

    controller, suite = Controller(session), suite_folder()
    session.start()
    try:
        if session.pending:
            os.environ.pop("PYTEST_ADDOPTS", None)
            os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            session.show_progress()
            arguments = [str(suite), "-c", os.devnull, f"--rootdir={suite}", "--noconftest"]
            for plugin in ("xdist.plugin", _PLUGIN, "no:terminal", "no:cacheprovider", "no:tmpdir"):
                arguments += ["-p", plugin]
            with session.deadline.armed():
                status = pytest.main([*arguments, "--assert=plain"], plugins=[controller])
            controller.interrupted |= status == pytest.ExitCode.INTERRUPTED
    except KeyboardInterrupt:
        controller.pytest_keyboard_interrupt()
    return controller.finish()
