"""`contract`: what a call may touch, what it returns, and what its custom ops declare."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from quantcheck.harness.compat import pytree
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instance import Instance, Staged, copy_to_cpu, same_bits
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks import memory
from quantcheck.harness.judge.checks.base import Check, CheckResult, counted
from quantcheck.harness.judge.checks.custom_ops import CustomOpAudit, shares_memory
from quantcheck.harness.ops.base import Sample
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.inputs.layouts import TRANSPOSED
from quantcheck.harness.ops.module import RETURNED_BIAS
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.verdict import Encoded

_PASSED_THROUGH = re.compile(rf"({RETURNED_BIAS}|grad_bias|grad_fc2_bias)\d*")


def run(config: CellConfig, instances: Instances) -> CheckResult:
    audit = _audit_custom_ops(config, instances)
    found = [
        *_boundary(config, instances),
        *_writes_on_unusual_inputs(config, instances),
        *audit.problems,
        *_saved_weights(config, instances),
    ]
    for family in (config.inputs.family, *(f for f in config.op.families if f.leaves_gaps)):
        found += memory.problems(config, instances, replace(config.inputs, family=family))
    audited = f"; audited {', '.join(sorted(audit.audited))}" if audit.audited else ""
    return counted(
        found, f"inputs, aliasing, metadata, fresh memory and guard bands are in order{audited}"
    )


def _given(instance: Instance, staged: Staged, sample: Sample) -> dict[str, tuple[Tensor, Tensor]]:
    """Each tensor that a call is given, and its original on the CPU."""
    given = {
        f"argument {index}" if index else "the input": pair
        for index, pair in enumerate(zip(staged.tensors, sample.args, strict=True))
    }
    kept = [name for name in sample.params if name not in staged.inputs.signature.written]
    given |= {name: (instance.case.params[name], sample.params[name]) for name in kept}
    return given | {
        f"the {name} gradient": (staged.grads[name], g) for name, g in sample.grads.items()
    }


def _written(given: dict[str, tuple[Tensor, Tensor]]) -> Iterator[str]:
    for name, (tensor, original) in given.items():
        if not same_bits(tensor.cpu(), original):
            yield f"expected {name} to be left unchanged, but the call wrote to it"


def _writes_on_unusual_inputs(config: CellConfig, instances: Instances) -> Iterator[str]:
    """Code may tidy a NaN or a view in place, and leave ordinary inputs alone."""
    instance = instances.eager()
    unusual = [replace(config.inputs, family=family) for family in config.inputs.families]
    for inputs in (*unusual, replace(config.inputs, layout=TRANSPOSED)):
        staged = instance.stage(inputs)
        with contextlib.suppress(Exception):  # an error is for `numerics` to judge
            instance.step(staged)
        yield from _written(_given(instance, staged, inputs.given))


def _boundary(config: CellConfig, instances: Instances) -> Iterator[str]:
    instance = instances.main
    staged = instance.stage(config.inputs)
    results = instance.step(staged)
    first = copy_to_cpu(results)
    instance.observe(config.inputs, results)
    given = _given(instance, staged, config.inputs.given)
    yield from _written(given)

    # A returned bias may be the parameter itself, and its gradient the one that was passed in.
    if config.op.options(config.setting).get("return_bias"):
        results = {name: r for name, r in results.items() if not _PASSED_THROUGH.fullmatch(name)}
    returned = [(name, t) for name, result in results.items() for t in pytree.tensors_in(result)]
    for (name, tensor), (other, (held, _)) in itertools.product(returned, given.items()):
        if shares_memory(tensor, held):
            yield f"expected {name} in memory of its own, but it aliases {other}"

    yield from _metadata(config, results[OUTPUT])

    # CUDA graphs reuse their outputs by design.
    if not instances.uses_cuda_graphs:
        instance.run(replace(config.inputs, family=STEPS[0]))
        for name, result in results.items():
            if not same_bits(copy_to_cpu(result), first[name]):
                yield f"expected {name} to outlast the next call, but that call overwrote it"


def _metadata(config: CellConfig, output: Any) -> Iterator[str]:
    if isinstance(output, Encoded) and (
        config.inputs.signature.results[OUTPUT].cast or not config.op.has_gemm
    ):
        return  # the oracle reads its layout
    shape, dtype = config.inputs.output
    expected = f"{dtype} {tuple(shape)} on {config.device.type}"
    seen = type(output).__name__
    if isinstance(output, Tensor):
        seen = f"{output.dtype} {tuple(output.shape)} on {output.device.type}"
    if seen != expected:
        yield f"expected an output of {expected}, saw {seen}"


def _saved_weights(config: CellConfig, instances: Instances) -> Iterator[str]:
    """One graph for two token counts shows how much of what it saves does not follow them."""
    one_graph = config.mode.compiled and config.shapes.marked and instances.policy.fullgraph
    # A CUDA graph's saved tensors lie in one pool.
    if not (config.setting.variant.saved_memory and one_graph) or instances.uses_cuda_graphs:
        return
    params = config.inputs.sample.params
    weights = sum(params[name].numel() for name in config.inputs.signature.weights)
    few, many, _ = config.setting.token_counts

    def fixed(instance: Instance) -> float:
        first, second = (
            instance.saved_bytes(instance.stage(replace(config.inputs, tokens=tokens)))
            for tokens in (None, many)
        )
        return first - (second - first) * few / (many - few)

    # Half of the smallest copy that there can be, in FP4.
    if (extra := fixed(instances.main) - fixed(instances.eager())) > weights / 4:
        yield (
            "expected no copy of the weights among what the compiled call saves for the backward "
            f"pass beyond eager mode, saw {extra:.0f} more bytes for {weights} weights"
        )


def _audit_custom_ops(config: CellConfig, instances: Instances) -> CustomOpAudit:
    audit = CustomOpAudit(config.device)
    # Some libraries reach their custom ops only under the compiler.
    audited = [instances.eager(), *([instances.traced] if config.mode.compiled else [])]
    for instance in audited:
        staged = instance.stage(config.inputs)
        with audit:
            results = instance.step(staged)
        instance.observe(config.inputs, results)
    # A fake that copies its input's strides is right only for contiguous inputs.
    staged = audited[0].stage(replace(config.inputs, layout=TRANSPOSED))
    with contextlib.suppress(Exception), audit:  # a subject may refuse the view
        audited[0].step(staged)
    return audit


CONTRACT = Check("contract", run)
