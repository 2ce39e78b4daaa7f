"""Per-tensor FP8 whose scale comes from the amaxes of earlier steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from quantcheck.reference_impl.collectives import largest
from quantcheck.reference_impl.formats import FLOAT32_MAX, FP8_FORMATS, divide
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix
from quantcheck.reference_impl.quantizers.blocks import amax_skipping_nan
from quantcheck.reference_impl.quantizers.fp8 import Float8Storage


class Link(NamedTuple):
    """A delayed quantiser as a compiled graph sees it: two tensors that `advance` writes to."""

    scale: Tensor
    history: Tensor
    settings: str

    @property
    def is_for_backward(self) -> bool:
        return self.settings.startswith("backward")

    def recorder(self) -> "DelayedQuantizer":
        """For inside an op, which changes no argument: it notes its amax in a new tensor."""
        amax = self.scale.new_zeros(1) if isinstance(self.scale, Tensor) else self.scale
        name = self.settings.split()[2]
        return DelayedQuantizer(name, scale=self.scale, amax_history=amax, stands_for=self)


@dataclass(frozen=True, kw_only=True)
class DelayedQuantizer(Float8Storage):
    """Holds state, so unlike the others it enters a compiled graph as a `Link`."""

    scale: Tensor = field(compare=False)
    amax_history: Tensor = field(compare=False)
    margin: int = 0
    amax_compute_algo: Literal["max", "most_recent"] = "max"
    stands_for: Link | None = field(default=None, compare=False)

    def link(self, group: str, backward: bool = False, *, ends: bool = False) -> Link:
        """With `ends`, recording an amax also ends the step."""
        when = f"{'backward' if backward else 'forward'} {'ends' if ends else 'records'}"
        rule = f"{self.format} {self.margin} {self.amax_compute_algo}"
        return Link(self.scale, self.amax_history, f"{when} {rule} {group}")

    def rowwise(self, matrix: Tensor) -> QuantizedMatrix:
        return self.cast(matrix, *self.factors(amax_skipping_nan(matrix, self.block), matrix.dtype))

    def factors(self, amax: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Record this amax for `update`, and give the stored scale and its reciprocal."""
        self.amax_history[:1].clamp_(min=amax.view(1))
        return self.scale, self.scale.reciprocal()

    def update(self) -> None:
        """End a step. An amax of zero or infinity keeps the old scale.

        As upstream, a step that saw only zeros, as an idle expert does, forgets nothing.
        """
        history = self.amax_history
        amax = history.max() if self.amax_compute_algo == "max" else history[0].clone()
        history.copy_(torch.where(history[0] > 0, history.roll(-1), history))
        history[:1].zero_()
        self._rescale(amax)

    def fit(self, matrix: Tensor) -> None:
        """Take the scale from `matrix` itself, whatever the history holds."""
        self._rescale(amax_skipping_nan(matrix, self.block))

    def _rescale(self, amax: Tensor) -> None:
        scale = divide(FP8_FORMATS[self.format].max, amax) / 2**self.margin
        usable = (amax > 0) & amax.isfinite()
        self.scale.copy_(torch.where(usable, scale.clamp(max=FLOAT32_MAX), self.scale))


def end_step(quantizers: Sequence[DelayedQuantizer], group: str) -> None:
    """`group` names the groups of ranks that share their amaxes. Each takes one collective."""
    for name in group.split():
        amaxes = largest(torch.stack([each.amax_history[0] for each in quantizers]), name)
        for quantizer, amax in zip(quantizers, amaxes, strict=True):
            quantizer.amax_history[0] = amax
    for quantizer in quantizers:
        quantizer.update()


@torch.library.custom_op("quantcheck::advance", mutates_args=("scale", "history"))
def advance(scale: Tensor, history: Tensor, settings: str, amax: Tensor | None) -> None:
    """Takes a `Link`, and records `amax` if there is one."""
    _, step, name, margin, algorithm, group = settings.split(" ", 5)
    if amax is not None:
        history[:1].clamp_(min=amax)
    if step == "ends":
        rule: dict[str, Any] = {"margin": int(margin), "amax_compute_algo": algorithm}
        end_step([DelayedQuantizer(name, scale=scale, amax_history=history, **rule)], group)
