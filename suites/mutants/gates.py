"""Other projects' published thresholds.

These are their gates and not their suites, which hold other tests too. A gate counts as catching a
fault only on inputs where it accepts the correct form.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instance import Instance, Observation
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.diagnosis.witnesses import Witness
from quantcheck.harness.ops.gemm_base import GemmOp
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.verdict import Showable
from quantcheck.harness.spec.recipes import UNQUANTISED, Gemm

_SQNR = {  # torchao's floors in dB: a cast, a layer's output and its gradients
    Gemm.MX: (18, 25, 25),
    Gemm.NVFP4: (8, 15, 15),
}
_FLOAT8_SQNR = (25, 18, 17)
_GEMM_SQNR = 80  # against the product of its dequantised operands


class Answer(NamedTuple):
    got: Tensor
    eager: Tensor  # of the same implementation


Answers = dict[tuple[int, str], Answer]  # by call and tensor
Standards = dict[tuple[int, str], tuple[Answer, Tensor]]  # each with the unquantised result


class Tried(NamedTuple):
    """One tensor of one call, and what a gate may compare it with."""

    config: CellConfig
    name: str
    got: Tensor
    unquantised: Tensor
    eager: Tensor  # of the same implementation
    correct: Tensor


@dataclass(frozen=True)
class Gate:
    name: str
    accepts: Callable[[Tried], bool | None]  # None where it does not apply


def _close(got: Tensor, expected: Tensor, rtol: float, atol: float) -> bool:
    return torch.allclose(got, expected, rtol, atol, equal_nan=True)


def _te_tolerances(t: Tried) -> bool:
    is_coarse = t.config.recipe.gemm is Gemm.NVFP4
    return _close(t.got, t.unquantised, *((0.25, 0.125) if is_coarse else (0.125, 0.0675)))


def _te_exact(t: Tried) -> bool | None:
    if t.config.inputs.is_stochastic:
        return None
    if t.config.mode.compiled and not _close(t.got, t.eager, 0, 0):
        return False
    if not t.config.op.has_gemm:
        return _close(t.got, t.correct, 0, 0)
    if t.config.recipe.gemm is Gemm.NVFP4:
        return _close(t.got, t.correct, 8e-3, 8e-3)
    return t.config.mode.compiled or None


def _torchao_sqnr(t: Tried) -> bool:
    cast, output, gradient = _SQNR.get(t.config.recipe.gemm, _FLOAT8_SQNR)
    floor = cast if not t.config.op.has_gemm else output if t.name == OUTPUT else gradient
    floor = _GEMM_SQNR if isinstance(t.config.op, GemmOp) else floor
    return bool((t.got - t.unquantised).norm() <= t.unquantised.norm() * 10 ** (-floor / 20))


def _torchao_compiled(t: Tried) -> bool:
    tolerance = {OUTPUT: 0.095, "grad_input": 0.08}.get(t.name, 0.2)
    return _close(t.got, t.unquantised, tolerance, tolerance)


def _deepgemm(t: Tried) -> bool:
    limit = 0.02 if t.config.recipe.gemm is Gemm.NVFP4 else 0.001
    energy = (t.got**2 + t.unquantised**2).sum()
    return bool(((t.got - t.unquantised) ** 2).sum() <= limit * energy)


def _dynamo(t: Tried) -> bool | None:
    def rmse(values: Tensor) -> float:
        return float((values - t.unquantised).norm()) / math.sqrt(values.numel())

    return rmse(t.got) <= 3 * rmse(t.eager) + 1e-4 / 10 if t.config.mode.compiled else None


GATES = (
    Gate("TransformerEngine: rtol and atol", _te_tolerances),
    Gate("TransformerEngine: its reference, and compiled equals eager", _te_exact),
    Gate("torchao: SQNR floors", _torchao_sqnr),
    Gate("torchao: rtol and atol of its compile tests", _torchao_compiled),
    Gate("DeepGEMM: squared error over energy", _deepgemm),
    Gate("PyTorch: RMSE within 3 times eager's", _dynamo),
)


def gaussian_calls(config: CellConfig) -> list[Inputs]:
    """Delayed scaling's first call has no scale yet."""
    return [config.inputs] * (1 + config.recipe.stateful)


def answers(instances: Instances, calls: Sequence[Inputs]) -> Answers:
    return _answers(instances, calls, _observed(instances.build(calls[0]), calls))


def standards(instances: Instances, calls: Sequence[Inputs]) -> Standards:
    """From a correct implementation."""
    config, seen = instances.config, _observed(instances.build(calls[0]), calls)
    # The kernel ops' operands come quantised, so their reference is the exact product.
    is_given = isinstance(config.op, GemmOp) or config.op.recipes is not None
    plain, exact = config.recipe.with_casts(lambda cast: UNQUANTISED), []
    for inputs, each in zip(calls, seen, strict=True):
        setting = inputs.setting if is_given else replace(inputs.setting, recipe=plain)
        written = {name: each.results[name] for name in inputs.signature.caches}
        exact.append(config.op.expect(setting, replace(inputs.sample, written=written), {}).tensors)
    return {
        (index, name): (answer, _legal(exact[index][name]))
        for (index, name), answer in _answers(instances, calls, seen).items()
    }


def rejecting(config: CellConfig, faulty: Answers, correct: Standards) -> set[str]:
    """A result that is missing fails every gate."""

    def catches(gate: Gate, key: tuple[int, str]) -> bool:
        good, exact = correct[key]

        def accepts(answer: Answer) -> bool | None:
            return gate.accepts(Tried(config, key[1], answer.got, exact, answer.eager, good.got))

        return accepts(good) is True and (key not in faulty or accepts(faulty[key]) is False)

    return {gate.name for gate in GATES if any(catches(gate, key) for key in correct)}


def _legal(expectation: object) -> Tensor:
    assert isinstance(expectation, Showable)
    return expectation.legal()


def _observed(instance: Instance, calls: Sequence[Inputs]) -> list[Observation]:
    return [instance.run(inputs) for inputs in calls]


def _answers(instances: Instances, calls: Sequence[Inputs], seen: Sequence[Observation]) -> Answers:
    got = eager = dict(_readable(seen))
    if instances.config.mode.compiled:
        eager = dict(_readable(_observed(instances.eager(calls[0]), calls)))
    return {key: Answer(got[key], eager.get(key, got[key])) for key in got}


def _readable(seen: Sequence[Observation]) -> Iterator[tuple[tuple[int, str], Tensor]]:
    for index, call in enumerate(seen):
        for name in call.results:
            if (witness := Witness([call], name)).is_readable:
                yield (index, name), witness.got
