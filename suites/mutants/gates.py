"""Other projects' published thresholds, applied to our numerical mutants.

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
from quantcheck.harness.execution.instance import Observation
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.isolation import isolated
from quantcheck.harness.judge.diagnosis.witnesses import Witness
from quantcheck.harness.ops.gemm_base import GemmOp
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.verdict import Showable
from quantcheck.harness.spec.axes import EAGER
from quantcheck.harness.spec.recipes import UNQUANTISED, Gemm
from quantcheck.suites.mutants.faults import sizes
from quantcheck.suites.mutants.mutant import Mutant

_SQNR = {  # torchao's floors in dB: a cast, a layer's output and its gradients
    Gemm.MX: (18, 25, 25),
    Gemm.NVFP4: (8, 15, 15),
}
_FLOAT8_SQNR = (25, 18, 17)
_GEMM_SQNR = 80  # against the product of its dequantised operands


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


def catching(mutant: Mutant, config: CellConfig) -> tuple[set[str], set[str]]:
    """The gates that catch it on Gaussian inputs, and those that do on any of ours."""
    usual = config.inputs
    # Delayed scaling's first call has no scale yet.
    gaussian = [usual] * (1 + config.recipe.stateful)
    ours = [replace(usual, family=family) for family in (*STEPS, *usual.families)]
    if config.shapes.varies:
        ours += [replace(usual, tokens=tokens) for tokens in config.setting.token_counts[1:]]
    sequences = [[*gaussian, *ours]]
    if config.mode.thorough and config.is_plain and not config.shapes.varies:
        sequences += [[replace(usual, layout=layout)] for layout in config.op.layouts]
    if mutant in sizes.MUTANTS:  # the others show on smaller inputs, which cost far less
        sequences += [[usual.at(real)] for real in config.op.real_sizes(config.setting)]
    on_gaussian = _catching(mutant, config, gaussian)
    return on_gaussian, on_gaussian.union(*(_catching(mutant, config, each) for each in sequences))


def _catching(mutant: Mutant, config: CellConfig, calls: Sequence[Inputs]) -> set[str]:
    right = replace(config, builder=mutant.over.build)
    plain = config.recipe.with_casts(lambda cast: UNQUANTISED)
    with isolated(config), Instances(config).interpreting():
        faulty, seen = _results(config, calls), _observed(right, calls)
        correct = [dict(_readable(each)) for each in seen]
        faulty_eager, correct_eager = (
            _results(replace(each, part_of_stack=EAGER), calls) if config.mode.compiled else own
            for each, own in ((config, faulty), (right, correct))
        )
    caught = set()
    for index, inputs in enumerate(calls):
        # The kernel ops' operands come quantised, so their reference is the exact product.
        is_given = isinstance(config.op, GemmOp) or config.op.recipes is not None
        setting = inputs.setting if is_given else replace(inputs.setting, recipe=plain)
        written = {name: seen[index].results[name] for name in inputs.signature.caches}
        exact = config.op.expect(setting, replace(inputs.sample, written=written), {}).tensors
        for name in faulty[index].keys() & correct[index].keys():
            reference, good = _legal(exact[name]), correct[index][name]
            pair = (
                Tried(config, name, good, reference, correct_eager[index][name], good),
                Tried(
                    config, name, faulty[index][name], reference, faulty_eager[index][name], good
                ),
            )
            caught |= {g.name for g in GATES if [g.accepts(t) for t in pair] == [True, False]}
    return caught


def _legal(expectation: object) -> Tensor:
    assert isinstance(expectation, Showable)
    return expectation.legal()


def _results(config: CellConfig, calls: Sequence[Inputs]) -> list[dict[str, Tensor]]:
    return [dict(_readable(seen)) for seen in _observed(config, calls)]


def _observed(config: CellConfig, calls: Sequence[Inputs]) -> list[Observation]:
    instance = Instances(config).build(calls[0])
    return [instance.run(inputs) for inputs in calls]


def _readable(seen: Observation) -> Iterator[tuple[str, Tensor]]:
    for name in seen.results:
        if (witness := Witness([seen], name)).is_readable:
            yield name, witness.got
