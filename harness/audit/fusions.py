"""What a kernel may compute before it quantises: a norm, an activation or a gated one."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Fusion = Callable[[Sequence[Tensor]], Tensor]  # of a kernel's large tensors, with a row per token

_EPSILONS = (1e-6, 1e-5, 1e-12)
_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    F.silu,
    F.gelu,
    functools.partial(F.gelu, approximate="tanh"),
    F.relu,
    lambda x: F.relu(x).square(),
    lambda x: x * torch.sigmoid(1.702 * x),
)


def fusions(widths: Sequence[int], width: int, vectors: Sequence[Tensor]) -> Iterator[Fusion]:
    """Of tensors with those widths, for a result of this one. `vectors` are the model's."""
    alike = [place for place, each in enumerate(widths) if each == width]
    # A norm may add a residual first.
    sums = [*itertools.combinations(alike, 1), *itertools.combinations(alike, 2)]
    for places, norm in itertools.product(sums, _norms(vectors)):
        yield functools.partial(_of_a_sum, norm, places)
    doubled = [(place,) for place, each in enumerate(widths) if each == 2 * width]
    for activation in () if vectors else _ACTIVATIONS:
        yield from (functools.partial(_of_a_sum, activation, places) for places in sums)
        pairs = (*doubled, *itertools.combinations(alike, 2))
        for places, is_first in itertools.product(pairs, (True, False)):
            yield functools.partial(_gated, activation, places, is_first)


def _norms(vectors: Sequence[Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    orders = itertools.permutations(vectors) if len(vectors) < 3 else ()
    for order, is_centred, epsilon in itertools.product(orders, (False, True), _EPSILONS):
        gain, bias = (*order, None, None)[:2]
        for each in [None] if gain is None else [gain, 1 + gain]:
            yield functools.partial(_normed, is_centred, epsilon, each, bias)


def _normed(
    is_centred: bool, epsilon: float, gain: Tensor | None, bias: Tensor | None, x: Tensor
) -> Tensor:
    y = F.rms_norm(x - x.mean(dim=1, keepdim=True) * is_centred, x.shape[1:], gain, epsilon)
    return y if bias is None else y + bias


def _of_a_sum(
    function: Callable[[Tensor], Tensor], places: Sequence[int], given: Sequence[Tensor]
) -> Tensor:
    return function(functools.reduce(torch.add, (given[place] for place in places)))


def _gated(
    activation: Callable[[Tensor], Tensor],
    places: Sequence[int],
    is_first: bool,
    given: Sequence[Tensor],
) -> Tensor:
    halves = given[places[0]].chunk(2, dim=1) if len(places) == 1 else [given[p] for p in places]
    return activation(halves[not is_first]) * halves[is_first]
