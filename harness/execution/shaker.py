"""Eager mode with its roundings fallen another way, which shows how far Inductor may move it."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.dispatch_modes import Watcher

_LARGEST_COUNT = 2**16
# Beside views: operators whose results are some of their inputs' values, whole, or constants.
_EXACT = re.compile(
    "abs|amax|amin|cat|ceil|clamp.*|clone|copy|embedding|fill|floor|gather|index|index_select|max|"
    "masked_fill|maximum|min|minimum|neg|relu|repeat|round|scalar_tensor|stack|trunc|where|"
    "_unsafe_view|(new_)?(empty|full|ones|zeros)(_like)?"
)


class Shaker(Watcher):
    """Moves a random half of each rounded result by one unit in the last place."""

    def __init__(self, device: torch.device, seed: int) -> None:
        super().__init__(device)
        self._rng = torch.Generator().manual_seed(seed)

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        return operator(*args, **kwargs) if dispatch.is_opaque(operator) else run()

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        result, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        given = pytree.tensors_in(args)
        widens = name == "_to_copy" and result.itemsize >= given[0].itemsize
        moves_nothing = operator.is_view or torch.Tag.inplace_view in operator.tags or widens
        if not moves_nothing and not _EXACT.fullmatch(name.removesuffix("_")):
            for tensor in pytree.tensors_in(result):
                if tensor.is_floating_point() and tensor.itemsize > 1:
                    self._shake(tensor)
        return result

    def _shake(self, tensor: Tensor) -> None:
        draw = torch.randint(4, tensor.shape, generator=self._rng).to(tensor.device)
        toward = torch.where(draw == 0, 0.0, 2 * tensor.detach())
        moves = (draw < 2) & (tensor != 0) & tensor.isfinite()
        if tensor.itemsize > 2:  # a whole number was not rounded, and may be a scale's exponent
            moves &= (tensor != tensor.round()) | (tensor.abs() > _LARGEST_COUNT)
        tensor.data.copy_(torch.where(moves, tensor.nextafter(toward), tensor))
