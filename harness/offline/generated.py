"""Building the code that Inductor would emit for a target, in a forked process."""

import functools

import torch

from harness import compat
from harness.errors import describe
from harness.execution.launches import has_triton
from harness.execution.trial import Trial
from harness.offline.binaries import Build, judge_binary
from harness.offline.forking import NoAnswerError, in_a_fork
from harness.offline.stand_in import device_properties, posing_as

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
        try:
            _built[key] = in_a_fork(lambda: _attempt(trial))
        except NoAnswerError as error:
            _built[key] = _cannot(str(error))
    return _built[key]


def _attempt(trial: Trial) -> list[Build] | str:
    try:
        return _build(trial)
    except (Exception, SystemExit) as error:
        return _cannot(describe(error))


def _cannot(cause: str) -> str:
    return f"torch {torch.__version__} cannot emit it here: {cause}"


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
        compile_kernel = functools.partial(inductor.compile_kernel, target=target)
        return [
            judge_binary(name, functools.partial(compile_kernel, kernel), target)
            for name, kernel in emitted
        ]
