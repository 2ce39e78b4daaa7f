"""Getting a layer's gradients, wherever it delivers them."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Whatever the model's own call does with the tensors that are saved for its backward pass."""
    keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda held: held)
    with torch.enable_grad(), keeping:
        yield


def gradients(
    y: Tensor, leaves: Sequence[Tensor], given: Tensor, owner: nn.Module
) -> list[Tensor | None]:
    """As in Megatron, a weight's may be added to its `main_grad`, or wait for `backward_dw`."""
    totals = [getattr(leaf, "main_grad", None) for leaf in leaves]
    with contextlib.ExitStack() as stack, torch.autocast(y.device.type, enabled=False):
        for total in totals:
            if isinstance(total, Tensor):
                stack.callback(total.copy_, total.clone())
                total.zero_()
        is_put_off = hasattr(owner, "backward_dw")
        for parameter in owner.parameters() if is_put_off else ():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        found: list[Tensor | None] = [*torch.autograd.grad(y, leaves, given, allow_unused=True)]
        if is_put_off:
            owner.backward_dw()  # type: ignore[operator]
        for index, (leaf, total) in enumerate(zip(leaves, totals, strict=True)):
            if isinstance(total, Tensor) and total.any():
                found[index] = total.to(leaf.dtype, copy=True)
            elif is_put_off and leaf.is_leaf and leaf.grad is not None:
                found[index] = leaf.grad
        return found
