"""The default subjects, for cells that also note where their time goes.

Loading one starts the stopwatch. Each second counts for the innermost timed function alone.
"""

import functools
import importlib
import json
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantcheck import Subject
from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.instance import Instance
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.simulation import stand_ins
from quantcheck.harness.judge import cell, verdicts
from quantcheck.harness.runner import cells

_ORACLE, _SUBJECT = "the oracle", "the subject's compiling and running"
_BUILDS, _WATCHED = "the subject's builds for a target", "calls under a watcher or a tape"
_SIMULATED = "the subject's calls on a simulated GPU"
_REST = "inputs, copies and bookkeeping"
_spent: dict[str, float] = defaultdict(float, dict.fromkeys((_ORACLE, _SUBJECT, _BUILDS), 0.0))
_inner = [0.0]


def _time(owner: Any, name: str, account: Callable[[], str]) -> None:
    function = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        started, charged = time.perf_counter(), account()
        _inner.append(0.0)
        try:
            return function(*args, **kwargs)
        finally:
            seconds = time.perf_counter() - started
            _spent[charged] += seconds - _inner.pop()
            _inner[-1] += seconds
            if len(_inner) == 1:
                with Path("stopwatch.jsonl").open("a") as file:
                    print(json.dumps(_spent), file=file)
                _spent.update(dict.fromkeys(_spent, 0.0))

    setattr(owner, name, timed)


def _of_a_call() -> str:
    """Most of a watched call's time is the watcher's, so all of it counts against the harness."""
    if stand_ins.thread.target:
        return _SIMULATED
    return _WATCHED if dispatch.current_dispatch_mode() else _SUBJECT


@functools.cache
def _start() -> None:
    _time(cells, "run_cell", lambda: _REST)
    _time(verdicts, "_look_up", lambda: _ORACLE)
    _time(Instances, "build", lambda: _SUBJECT)
    for step in ("forward", "differentiate"):
        _time(Instance, step, _of_a_call)
    _time(cell, "run_for_targets", lambda: _BUILDS)


def __getattr__(name: str) -> Subject:
    if name.startswith("_"):
        raise AttributeError(name)
    _start()
    subject: Subject = importlib.import_module(f"quantcheck.suites.subjects.{name}").subject
    return subject
