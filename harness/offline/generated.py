"""Building the code that Inductor would emit for a target, in a forked process."""

import multiprocessing
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from harness import compat
from harness.errors import describe
from harness.execution.launches import has_triton
from harness.execution.trial import Trial
from harness.offline.binaries import Build, judge_binary
from harness.offline.stand_in import device_properties, posing_as

_R = TypeVar("_R")
_SECONDS = 300
# The modes and shapes of one case share its builds, which are of the first token count.
_built: dict[object, list[Build] | str] = {}


def build_generated_code(trial: Trial) -> list[Build] | str:
    """A build for each kernel, or the reason why there are none."""
    if not has_triton():
        return "triton is not installed"
    if trial.generation.is_amd != bool(torch.version.hip):
        return f"this build of torch emits no code for {trial.generation.name}"
    key = trial.builder, trial.op, trial.setting, trial.cell.fallback, trial.generation
    if key not in _built:
        _built[key] = _in_a_fork(lambda: _build(trial))
    return _built[key]


def _build(trial: Trial) -> list[Build]:
    from harness.compat import inductor, kernels

    target, graphs = trial.generation, list[torch.fx.GraphModule]()
    compat.reset_compiler()
    with posing_as(target), inductor.absent_gpu(target, device_properties(target)):
        instance = trial.eager()
        backend = inductor.recording_backend(graphs)
        instance.call = torch.compile(instance.call, backend=backend, dynamic=False)
        with kernels.intercepted(lambda alternatives: None, autotune=False):
            instance.step(instance.stage(trial.inputs))
        emitted = [item for graph in graphs for item in inductor.emitted_kernels(graph).items()]
        return [
            judge_binary(name, lambda k=kernel: inductor.compile_kernel(k, target), target)  # type: ignore[misc]
            for name, kernel in emitted
        ]


def _in_a_fork(work: Callable[[], _R]) -> _R | str:
    cannot = f"torch {torch.__version__} cannot emit it here"

    def child(pipe: Connection) -> None:
        try:
            pipe.send(work())
        except (Exception, SystemExit) as error:
            pipe.send(f"{cannot}: {describe(error)}")

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(sender,))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), sender:
        process.start()
    try:
        result: _R | str = receiver.recv() if receiver.poll(_SECONDS) else f"{cannot} in time"
    except EOFError:
        result = f"{cannot}: the attempt aborted"
    finally:
        process.kill()
        process.join()
        receiver.close()
    return result
