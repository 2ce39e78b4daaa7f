"""Running a model's calls from the state that it came in, with a visitor at each layer."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import state
from quantcheck.harness.audit.calls import reference_of
from quantcheck.harness.audit.gemms import Context
from quantcheck.harness.audit.layers import Visit
from quantcheck.harness.audit.watcher import Sightings, Watcher
from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import named_tensors, walk
from quantcheck.harness.execution.module.instance import copied

_CACHE = re.compile(r"past_key_values|\bcache")
Key = tuple[int, str, int]  # a call's index, a layer's name, and how often that was called before
Visitor = Callable[[Key, Visit], Tensor | None]


@contextlib.contextmanager
def left_as_it_was(model: nn.Module, device: torch.device) -> Iterator[None]:
    """And the random state too. Each pass draws the same numbers."""
    before = state.saved(model, weights=True)
    try:
        with state.random_state_kept(device):
            torch.manual_seed(0)
            yield
    finally:
        with dispatch.unwatched():
            before.restore()


@contextlib.contextmanager
def only_forward(model: nn.Module, device: torch.device) -> Iterator[None]:
    """For eager calls that leave no trace, and that no backward pass follows."""
    with (
        left_as_it_was(model, device),
        keeping_nothing_for_backward(),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def called(function: Callable[..., Any], call: Call) -> Any:
    own = staged(call)
    return function(*own.args, **own.kwargs)


def staged(call: Call) -> Call:
    """A copy, since a call may write to its arguments."""
    own: Call = copied(call, {})
    return own


def moved(call: Call, device: torch.device) -> Call:
    args, kwargs = pytree.map_tensors(lambda each: each.to(device), (call.args, call.kwargs))
    return Call(*args, **kwargs)


def visited(
    context: Context,
    model: nn.Module,
    calls: Sequence[Call],
    visitor: Visitor,
    seen: Sightings | None = None,
) -> Iterator[Any]:
    """Each call's result. It adds to `seen` what runs without a visit."""
    device, reference = context.device, functools.partial(reference_of, context)
    with left_as_it_was(model, device), torch.compiler.set_stance("force_eager"):
        for index, call in enumerate(calls):
            counts = Counter[str]()

            def visit(layer: Visit) -> Tensor | None:
                key = index, layer.name, counts[layer.name]  # noqa: B023
                counts[layer.name] += 1  # noqa: B023
                with state.random_state_kept(device):
                    return visitor(key, layer)

            watcher = Watcher(model, device, visit, seen or Sightings(), reference)
            with watcher.hooked():
                with watcher:
                    result = called(model, call)
                watcher.is_busy = True  # a checkpoint calls its layers again in the backward pass
                yield result


def floating_tensors(result: object) -> dict[str, Tensor]:
    """What a model returns, without its caches."""
    found = named_tensors(item for item in walk({"output": result}) if not item.enclosed)
    kept = {n: t for n, t in found.items() if t.is_floating_point() and not _CACHE.search(n)}
    return dict({id(tensor): (name, tensor) for name, tensor in kept.items()}.values())


def backward_seeds(result: object) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that a backward pass starts from, and their gradients: a loss's, or random."""
    outputs = [each for each in floating_tensors(result).values() if each.requires_grad]
    outputs = [each for each in outputs if not each.dim()] or outputs
    rng = torch.Generator().manual_seed(0)
    return outputs, [
        torch.randn(each.shape, generator=rng).to(each) if each.dim() else torch.ones_like(each)
        for each in outputs
    ]


@contextlib.contextmanager
def keeping_nothing_for_backward() -> Iterator[None]:
    """Autograd stays on, since a layer may work differently without it."""
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda held: held):
        yield
