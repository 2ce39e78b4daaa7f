"""`collectives`: what the ranks send each other in one step, and in which dtypes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.compat import collectives, dispatch
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.dispatch_modes import Watcher
from quantcheck.harness.execution.instance import raw_bytes
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks.base import Check, CheckResult, Finding

_SUMS = ("all-reduce", "reduce-scatter")
_VALUES_FOR_A_SCALE = 8  # at the least. What is smaller than an operand by that much is its scales


class _Sent(NamedTuple):
    kind: str
    values: Tensor

    def __str__(self) -> str:
        return f"{self.kind} of {self.values.dtype}".replace("torch.", "")


class _Log(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.sent: list[_Sent] = []

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        if kind := collectives.kind_of(operator):
            self.sent += (_Sent(kind, t.clone()) for t in collectives.sent(operator, args, kwargs))
        return run()


def run(config: CellConfig, instances: Instances) -> CheckResult:
    instance = instances.traced if config.mode.compiled else instances.eager()
    instance.run(config.inputs)  # a first call may set things up
    staged = instance.stage(config.inputs)
    with _Log(config.device) as log:
        results = instance.step(staged)
    instance.observe(config.inputs, results)
    problems = [
        f"expected sums across ranks in 16 bits or more, saw one {each}"
        for each in log.sent
        if each.kind in _SUMS and each.values.itemsize == 1 and each.values.is_floating_point()
    ]
    if instance.hooks.quantized_gathers:
        given, weights = config.inputs.given, config.inputs.signature.weights
        operands = [given.args[0], *given.grads.values()]
        operands += (param for name, param in given.params.items() if name in weights)
        problems += _unquantised([each for each in log.sent if each.kind not in _SUMS], operands)
    counts = Counter(map(str, log.sent))
    note = ", ".join(f"{count} {what}" for what, count in counts.items()) or "none"
    return CheckResult(
        [Finding(problems=[*dict.fromkeys(problems)], value=len(log.sent), note=note)]
    )


def _unquantised(moved: Sequence[_Sent], operands: Sequence[Tensor]) -> Iterator[str]:
    """FSDP packs tensors of several dtypes as bytes, so those are searched for each operand."""
    smallest, wanted = min(each.numel() for each in operands), "expected quantised gathers"
    rows = [raw_bytes(each[-1]).numpy().tobytes() for each in operands]
    for each in moved:
        if each.values.itemsize > 1 and each.values.numel() > smallest // _VALUES_FOR_A_SCALE:
            yield f"{wanted}, as it promises, saw one {each}, with {each.values.numel()} values"
        elif any(map(raw_bytes(each.values).cpu().numpy().tobytes().__contains__, rows)):
            yield f"{wanted}, as it promises, saw an unquantised operand in one {each}"


COLLECTIVES = Check("collectives", run, lambda config, instances: config.ranks.mesh is not None)
