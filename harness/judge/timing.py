"""Timing a cell that passed, at the sizes that were judged."""

import statistics
import time

import torch

from quantcheck.harness.execution.compiled import Logged
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.results.records import Timing

WARM_UP_CALLS = 3  # a CUDA graph is warmed up, then recorded, then replayed
_MIN_SAMPLES, _MAX_SAMPLES = 5, 50
_BUDGET_SECONDS = 0.15


def measure(config: CellConfig, instances: Instances) -> Timing | None:
    """Wall-clock medians at the sizes that were judged. None if a timed call compiled."""
    if config.ranks.mesh:
        return None  # its ranks wait for each other through the harness
    instance = instances.main
    staged = instance.stage(config.inputs)

    def now() -> float:
        if config.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for _ in range(WARM_UP_CALLS):
        instance.step(staged)
    forward: list[float] = []
    backward: list[float] = []
    deadline = now() + _BUDGET_SECONDS
    while len(forward) < _MIN_SAMPLES or (len(forward) < _MAX_SAMPLES and now() < deadline):
        start = now()
        output = instance.forward(staged)
        middle = now()
        instance.backward(staged, output)
        forward.append(middle - start)
        backward.append(now() - middle)
        del output

    call = instance.call
    if isinstance(call, Logged) and any(log.graphs_built for log in call.calls[-len(forward) :]):
        return None
    trained = bool(staged.grads)
    work = config.op.work(config.setting, config.inputs.sizes, config.inputs.sample)
    if config.op.model:  # a traced step has no moment between its two passes
        forward, trained = [a + b for a, b in zip(forward, backward, strict=True)], False
        work = work._replace(forward_flops=work.forward_flops + work.backward_flops)
    return Timing(
        forward_us=round(statistics.median(forward) * 1e6, 1),
        backward_us=round(statistics.median(backward) * 1e6, 1) if trained else None,
        samples=len(forward),
        sizes=list(config.inputs.sizes.values())[: 3 if config.op.has_gemm else 2],
        forward_flops=work.forward_flops,
        backward_flops=work.backward_flops * trained,
        forward_bytes=work.forward_bytes,
    )
