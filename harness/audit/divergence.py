"""How far a quantised model's outputs are from the original's."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import passes
from quantcheck.harness.audit.calls import unquantised_output
from quantcheck.harness.audit.gemms import Context
from quantcheck.harness.audit.layers import decoded
from quantcheck.harness.execution.module.calls import Call

_ROWS = 64  # of logits at a time


@torch.no_grad()
def divergence(context: Context, model: nn.Module, calls: Sequence[Call]) -> dict[str, float]:
    """Of each call's first output that is no scalar. Logits also give two figures of their own."""
    assert context.original
    ours = list(_outputs(model, calls, context.device))
    if (original := context.original.module) is not None:
        theirs = list(_outputs(original, calls, device_of(original) or context.device))
    else:  # a state dict cannot be run, so its weights take the place of each layer
        results = passes.visited(context, model, calls, lambda _, v: unquantised_output(context, v))
        theirs = list(map(_main, results))
    totals = torch.zeros(5, dtype=torch.float64)
    for (name, got), (_, expected) in zip(ours, theirs, strict=True):
        if got.shape == expected.shape:
            for a, b in zip(got.split(_ROWS), expected.split(_ROWS), strict=True):
                totals += _sums(
                    a.double(), b.double(), are_logits=name.endswith(("logits", "logits']"))
                )
    squares, size, rows, kl, same = totals.tolist()
    figures = {"output_error": (squares / size) ** 0.5} if size else {}
    return figures | ({"kl_divergence": kl / rows, "same_top_choice": same / rows} if rows else {})


def _sums(got: Tensor, expected: Tensor, *, are_logits: bool) -> Tensor:
    sums = [(got - expected).square().sum(), expected.square().sum(), 0.0, 0.0, 0.0]
    if are_logits:
        ours, theirs = got.log_softmax(dim=1), expected.log_softmax(dim=1)
        same = got.argmax(dim=1) == expected.argmax(dim=1)
        sums[2:] = len(got), (theirs.exp() * (theirs - ours)).nansum(), same.sum()
    return torch.tensor(sums, dtype=torch.float64)


def _outputs(
    model: nn.Module, calls: Sequence[Call], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    move = functools.partial(passes.moved, device=device)
    with passes.left_as_it_was(model, device), torch.compiler.set_stance("force_eager"):
        yield from (_main(passes.called(model, move(call))) for call in calls)


def _main(result: Any) -> tuple[str, Tensor]:
    tensors = {n: t for n, t in passes.floating_tensors(result).items() if t.dim() and t.numel()}
    name = next((each for each in tensors if "logits" in each), next(iter(tensors), ""))
    return name, decoded(tensors[name]).flatten(0, -2).cpu() if name and tensors[
        name
    ].dim() > 1 else tensors[name][None].cpu() if name else torch.zeros(1, 1)


def device_of(model: nn.Module) -> torch.device | None:
    devices = [each.device for each in (*model.parameters(), *model.buffers())]
    return next((each for each in devices if each.type == "cuda"), next(iter(devices), None))
