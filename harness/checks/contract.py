"""`contract`: what a call may touch, what it returns, and what its custom ops declare."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness import compat
from harness.checks.base import Finding, counted
from harness.checks.custom_ops import CustomOpAudit, shares_memory
from harness.execution.instance import Instance, Observation, Staged, copy_to_cpu, same_bits
from harness.execution.trial import Trial
from harness.execution.watching import Watcher
from harness.ops.base import OUTPUT, Sample
from harness.ops.families import STEPS
from harness.ops.inputs import Inputs
from harness.ops.layouts import TRANSPOSED
from harness.subject import Quantized

# As FP8, 16-bit or float32 values, the first is NaN and the second is finite and very large.
_POISONS = (0xFF, 0x7B)


def run(trial: Trial) -> list[Finding]:
    audit = _audit_custom_ops(trial)
    found = [
        *_boundary(trial),
        *_writes_on_unusual_inputs(trial),
        *audit.problems,
    ]
    for family in (trial.inputs.family, *trial.op.leaves_unwritten):
        found += _uninitialised_memory(trial, replace(trial.inputs, family=family))
    audited = f"; audited {', '.join(sorted(audit.audited))}" if audit.audited else ""
    return counted(found, f"inputs, aliasing, metadata and fresh memory are in order{audited}")


def _given(instance: Instance, staged: Staged, sample: Sample) -> dict[str, tuple[Tensor, Tensor]]:
    """Each tensor that a call is given, and its original on the CPU."""
    given = {
        f"argument {index}" if index else "the input": pair
        for index, pair in enumerate(zip(staged.tensors, sample.args, strict=True))
    }
    given |= {name: (instance.case.params[name], value) for name, value in sample.params.items()}
    return given | {
        f"the {name} gradient": (staged.grads[name], g) for name, g in sample.grads.items()
    }


def _written(given: dict[str, tuple[Tensor, Tensor]]) -> Iterator[str]:
    for name, (tensor, original) in given.items():
        if not same_bits(tensor.cpu(), original):
            yield f"expected {name} to be left unchanged, but the call wrote to it"


def _writes_on_unusual_inputs(trial: Trial) -> Iterator[str]:
    """Code may tidy a NaN or a view in place, and leave ordinary inputs alone."""
    instance = trial.eager()
    unusual = [
        replace(trial.inputs, family=family) for family in trial.op.families_in(trial.setting)
    ]
    for inputs in (*unusual, replace(trial.inputs, layout=TRANSPOSED)):
        staged = instance.stage(inputs)
        with contextlib.suppress(Exception):  # an error is for `numerics` to judge
            instance.step(staged)
        yield from _written(_given(instance, staged, inputs.sample))


def _boundary(trial: Trial) -> Iterator[str]:
    instance = trial.main
    staged = instance.stage(trial.inputs)
    results = instance.step(staged)
    observation = instance.observe(trial.inputs, results)
    given = _given(instance, staged, trial.inputs.sample)
    yield from _written(given)

    # A returned bias may be the parameter itself, and its gradient the one that was passed in.
    if trial.op.options(trial.setting).get("return_bias"):
        results = {name: result for name, result in results.items() if "bias" not in name}
    returned = [(name, t) for name, result in results.items() for t in compat.tensors_in(result)]
    for (name, tensor), (other, (held, _)) in itertools.product(returned, given.items()):
        if shares_memory(tensor, held):
            yield f"expected {name} in memory of its own, but it aliases {other}"

    yield from _metadata(trial, results[OUTPUT])

    # CUDA graphs reuse their outputs by design.
    if not trial.uses_cuda_graphs:
        instance.run(replace(trial.inputs, family=STEPS[0]))
        for name, result in results.items():
            if not same_bits(copy_to_cpu(result), observation.results[name]):
                yield f"expected {name} to outlast the next call, but that call overwrote it"


def _metadata(trial: Trial, output: Any) -> Iterator[str]:
    if isinstance(output, Quantized) and not trial.op.has_gemm:
        return  # the oracle reads its layout
    shape, dtype = trial.op.output(trial.setting, trial.inputs.sample)
    expected = f"{dtype} {tuple(shape)} on {trial.device.type}"
    seen = type(output).__name__
    if isinstance(output, Tensor):
        seen = f"{output.dtype} {tuple(output.shape)} on {output.device.type}"
    if seen != expected:
        yield f"expected an output of {expected}, saw {seen}"


def _audit_custom_ops(trial: Trial) -> CustomOpAudit:
    audit = CustomOpAudit(trial.device)
    # Some libraries reach their custom ops only under the compiler.
    instances = [trial.eager(), *([trial.traced] if trial.mode.compiled else [])]
    for instance in instances:
        staged = instance.stage(trial.inputs)
        with audit:
            results = instance.step(staged)
        instance.observe(trial.inputs, results)
    # A fake that copies its input's strides is right only for contiguous inputs.
    staged = instances[0].stage(replace(trial.inputs, layout=TRANSPOSED))
    with contextlib.suppress(Exception), audit:  # a subject may refuse the view
        instances[0].step(staged)
    return audit


def _uninitialised_memory(trial: Trial, inputs: Inputs) -> Iterator[str]:
    def run_with(byte: int) -> Observation:
        torch.manual_seed(0)
        with _FilledAllocations(trial.device, byte):
            instance = trial.eager()
            results = instance.step(instance.stage(inputs))
        return instance.observe(inputs, results)

    clean, again = run_with(0).results, run_with(0).results
    for byte in _POISONS:
        for name, result in run_with(byte).results.items():
            if same_bits(clean[name], again[name]):
                changed = not same_bits(clean[name], result)
            else:  # not repeatable, as with atomics, so only NaN is evidence
                changed = _has_nan(result) and not _has_nan(clean[name])
            if changed:
                yield f"expected {name} not to depend on uninitialised memory, but it does"


def _has_nan(result: object) -> bool:
    return any(t.isnan().any() for t in compat.tensors_in(result) if t.element_size() > 1)


class _FilledAllocations(Watcher):
    _ALLOCATORS = frozenset(
        {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
    )

    def __init__(self, device: torch.device, byte: int) -> None:
        super().__init__(device)
        self._byte = byte

    def built_in(self, operator: compat.Operator, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if operator.overloadpacket.__name__ in self._ALLOCATORS and not result.is_meta:
            result.untyped_storage().fill_(self._byte)
        return result
