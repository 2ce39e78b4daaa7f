"""A workload's calls, drawn as the matrix draws a real size, and their tensors on the device.

The matrix's calls have zeros in their fillers, on which a GPU draws less power and runs faster, so
the timed call is dense. All calls pass through the same memory, which shows up a result that was
remembered.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instance import Staged, staged_on
from quantcheck.harness.ops.base import Sample
from quantcheck.harness.ops.dimensions import exactly
from quantcheck.harness.ops.routing import SMALLEST_GROUP
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.user_shapes import within_reach
from quantcheck.harness.spec.workloads import Workload


class Draw(NamedTuple):
    """One of a workload's calls."""

    seed: int
    # Under delayed scaling each is far larger than the last, so that its own amaxes are those in
    # force, however many of the earlier steps a subject's history still holds.
    gain: float
    dense: bool = False


TIMED, DENSE = Draw(2, 1 / 32, dense=True), Draw(3, 1 / 3, dense=True)
QUIET, BEFORE, AFTER = Draw(4, 1 / 6), Draw(0, 1.0), Draw(1, 3.0)
_LOUDER = ("input", "norm_weight", "weight", "grad_output")  # a norm undoes the gain of its input


def timed_config(config: CellConfig, workload: Workload) -> CellConfig:
    variant = workload.variant or config.op.passes[workload.passes]
    return replace(config, cell=config.cell._replace(variant=variant), timed=True)


def inputs_of(config: CellConfig, workload: Workload, draw: Draw) -> Inputs:
    op, setting, family = config.op, config.setting, config.inputs.family
    if setting.recipe.stateful:
        fills = {name: getattr(family, name) for name in _LOUDER}
        louder = {name: replace(fill, gain=fill.gain * draw.gain) for name, fill in fills.items()}
        family = replace(family, **louder)
    real = replace(exactly(setting.recipe, op.timed_dims, workload.sizes), timed=True)
    inputs = config.inputs.at(
        replace(within_reach(op, setting, real), family=family, dense=draw.dense)
    )
    return replace(inputs, evaluate=not workload.trains, seed=inputs.seed + draw.seed)


class Tensors:
    def __init__(self, config: CellConfig, workload: Workload) -> None:
        self.workload, self._timed = workload, inputs_of(config, workload, TIMED)
        self.sample, self._held = _routed(self._timed), self._timed
        self.staged: Staged = staged_on(config.device, self._timed, self.sample)
        self.params = {
            name: torch.nn.Parameter(
                value.to(config.device, copy=True), name not in self._timed.signature.written
            )
            for name, value in self.sample.params.items()
        }

    @torch.no_grad()
    def load(self, inputs: Inputs | None = None) -> None:
        """Those of the timed call, unless others are given."""
        if (inputs := inputs or self._timed) != self._held:
            new = self.sample if inputs is self._timed else inputs.given
            held = *self.staged.tensors, *self.params.values(), *self.staged.grads.values()
            values = *new.args, *new.params.values(), *new.grads.values()
            for tensor, value in zip(held, values, strict=True):
                plain(tensor).copy_(plain(value))
            self._held = inputs


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Packed FP4 has no copy kernel."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _routed(inputs: Inputs) -> Sample:
    """As a router does. The expert of rank r gets a share of 1 / r, in whole blocks."""
    sample, sizes = inputs.given, inputs.given_sizes
    unit = max(SMALLEST_GROUP, inputs.setting.recipe.input.block[1])

    def counts(experts: int, rows: int) -> torch.Tensor:
        shares = (1 / torch.arange(1.0, experts + 1, dtype=torch.float64)).cumsum(0)
        ends = (shares / shares[-1] * (rows // unit - experts)).round().long()
        return (1 + ends.diff(prepend=ends.new_zeros(1))) * unit

    args = (
        counts(len(tensor), sizes[arg.counts]).to(tensor) if arg.counts else tensor
        for tensor, arg in zip(sample.args, inputs.signature.args.values(), strict=True)
    )
    return replace(sample, args=tuple(args))
