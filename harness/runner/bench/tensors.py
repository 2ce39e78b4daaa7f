"""A workload's calls, drawn as the matrix draws a real size, and their tensors on the device.

The matrix's calls have zeros in their fillers, on which a GPU draws less power and runs faster, so
the timed call is dense. All calls pass through the same memory, which shows up a result that was
remembered.
"""

from dataclasses import replace

import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instance import Staged, staged_on
from quantcheck.harness.ops.base import Sample
from quantcheck.harness.ops.dimensions import exactly
from quantcheck.harness.ops.inputs.families import GAUSSIAN, Family
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.spec.workloads import Workload


def _gaussian(name: str, times: float) -> Family:
    fills = GAUSSIAN.input, GAUSSIAN.weight, GAUSSIAN.grad_output
    x, weight, grad_output = (replace(fill, gain=fill.gain * times) for fill in fills)
    return Family(name, x, weight, grad_output)


# Each is far larger than the last, so that its own amaxes are those in force under delayed scaling,
# however many of the earlier steps a subject's history still holds.
TIMED, DENSE = _gaussian("timed", 1 / 32), _gaussian("dense", 1 / 3)
BEFORE, AFTER = GAUSSIAN, _gaussian("after", 3)


def inputs_of(config: CellConfig, workload: Workload, family: Family) -> Inputs:
    real = exactly(config.setting.recipe, config.op.dims, workload.sizes)
    inputs = config.inputs.at(replace(real, family=family, dense=family in (TIMED, DENSE)))
    return replace(inputs, evaluate=not workload.trains, seed=inputs.seed + (family is AFTER))


class Tensors:
    def __init__(self, config: CellConfig, workload: Workload) -> None:
        self.workload, self._timed = workload, inputs_of(config, workload, TIMED)
        self.sample, self._held = _evenly_routed(self._timed), self._timed
        self.staged: Staged = staged_on(config.device, self._timed, self.sample)
        self.params = {
            name: torch.nn.Parameter(value.to(config.device, copy=True))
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
                tensor.copy_(value)
            self._held = inputs


def _evenly_routed(inputs: Inputs) -> Sample:
    sample, sizes = inputs.given, inputs.given_sizes
    args = (
        torch.full_like(tensor, sizes[arg.counts] // len(tensor)) if arg.counts else tensor
        for tensor, arg in zip(sample.args, inputs.signature.args.values(), strict=True)
    )
    return replace(sample, args=tuple(args))
