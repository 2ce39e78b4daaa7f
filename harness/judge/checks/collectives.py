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
from quantcheck.harness.spec.parallelism import Tokens

_SUMS = ("all-reduce", "reduce-scatter", "reduce")
_GATHERS = ("all-gather", "gather", "broadcast")  # the other kinds may carry partial sums
_VALUES_FOR_A_SCALE = 8  # at the least. What is smaller than an operand by that much is its scales
_SEARCHED = 64  # of an operand's last values


class _Sent(NamedTuple):
    kind: str
    values: Tensor
    on_the_default_group: bool

    def __str__(self) -> str:
        return f"{self.kind} of {self.values.dtype}".replace("torch.", "")


class _Log(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.sent: list[_Sent] = []
        self.calls: list[str] = []  # one may send a list of tensors
        self.as_bytes: list[Tensor] = []  # wide tensors that were viewed so

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if operator is torch.ops.aten.view.dtype and args[0].itemsize > result.itemsize == 1:
            self.as_bytes.append(args[0].clone())
        return result

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        if kind := collectives.kind_of(operator):
            sent = collectives.sent(operator, args, kwargs)
            by_default = collectives.is_on_the_default_group([*args, *kwargs.values()])
            self.sent += (_Sent(kind, each.clone(), by_default) for each in sent)
            self.calls += [str(self.sent[-1])] if sent else []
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
    given, weights = config.inputs.given, config.inputs.signature.weights
    operands = [given.args[0], *given.grads.values()]
    operands += (param for name, param in given.params.items() if name in weights)
    most_scales = min(each.numel() for each in operands) // _VALUES_FOR_A_SCALE
    large = [each for each in log.sent if each.values.numel() > most_scales]
    parallelism = config.setting.variant.parallelism
    if parallelism and parallelism.tokens is not Tokens.BATCH:
        problems += (
            f"expected the group of case.mesh, saw one {each} on the default group"
            for each in large
            if each.on_the_default_group
        )
    if instance.hooks.quantized_gathers:
        operands += (each for each in log.as_bytes if each.numel() > most_scales)
        # A sum may gather its parts, each of which is as large as the whole input or output.
        whole = config.inputs.sample.args[0], *config.inputs.sample.grads.values()
        moved = [each for each in large if each.kind not in _SUMS]
        problems += _unquantised(moved, operands, {each.numel() for each in whole})
    counts = Counter(log.calls)
    note = ", ".join(f"{count} {what}" for what, count in counts.items()) or "none"
    return CheckResult(
        [Finding(problems=[*dict.fromkeys(problems)], value=len(log.calls), note=note)]
    )


def _unquantised(
    moved: Sequence[_Sent], operands: Sequence[Tensor], sums: set[int]
) -> Iterator[str]:
    """FSDP packs tensors of several dtypes as bytes, so those are searched for each operand."""
    wanted = "expected quantised gathers, as it promises"
    # Memory that is viewed before it is filled may hold one byte throughout.
    lasts = (raw_bytes(each.flatten()[-_SEARCHED:]).cpu().numpy().tobytes() for each in operands)
    ends = [each for each in lasts if len(set(each)) > _SEARCHED // 4]
    for each in moved:
        if each.values.itemsize > 1 and each.kind in _GATHERS and each.values.numel() not in sums:
            yield f"{wanted}, saw one {each}, with {each.values.numel()} values"
        elif any(map(raw_bytes(each.values).cpu().numpy().tobytes().__contains__, ends)):
            yield f"{wanted}, saw an unquantised operand in one {each}"


COLLECTIVES = Check("collectives", run, lambda config, instances: config.ranks.mesh is not None)
