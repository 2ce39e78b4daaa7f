"""What a kernel may compute before it quantises: a norm, an activation or a gated one."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Fusion = Callable[[Sequence[Tensor]], Tensor]  # of a kernel's tensors with a row for each token
_Gate = Callable[[Tensor, Tensor], Tensor]

_EPSILONS = (1e-6, 1e-5, 1e-12)
_LIMITS = (7.0, 10.0)  # of a clamped SwiGLU


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    F.silu,
    F.gelu,
    functools.partial(F.gelu, approximate="tanh"),
    _quick_gelu,
    F.relu,
    lambda x: F.relu(x).square(),
)


def fusions(widths: Sequence[int], width: int, vectors: Sequence[Tensor]) -> Iterator[Fusion]:
    """Of tensors with those widths, for a result of this one. `vectors` apply to all tokens."""
    alike, doubled, factors = (
        [place for place, each in enumerate(widths) if each == n] for n in (width, 2 * width, 1)
    )
    singles, pairs = (list(itertools.combinations(alike, count)) for count in (1, 2))
    for places, norm in itertools.product(singles + pairs, _norms(vectors)):  # after a residual
        yield functools.partial(_of_a_sum, norm, places)
    if vectors:
        return
    found: list[Fusion] = [
        functools.partial(_of_a_sum, *each) for each in itertools.product(_ACTIVATIONS, singles)
    ]
    for gate, places in itertools.product(_gates(), [*zip(doubled), *pairs]):
        found += [functools.partial(_gated, gate, places, first) for first in (0, 1)]
    yield from found
    # The router's, in a mixture of experts.
    yield from (functools.partial(_times, *each) for each in itertools.product(found, factors))


def _norms(vectors: Sequence[Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    orders = itertools.permutations(vectors) if len(vectors) < 3 else ()
    for order, is_centred, epsilon in itertools.product(orders, (False, True), _EPSILONS):
        gain, bias = (*order, None, None)[:2]
        for each in [None] if gain is None else [gain, 1 + gain]:
            yield functools.partial(_normed, is_centred, epsilon, each, bias)
    if len(vectors) == 1:  # SmoothQuant's factors
        yield from (functools.partial(each, other=vectors[0]) for each in (torch.mul, torch.div))


def _normed(
    is_centred: bool, epsilon: float, gain: Tensor | None, bias: Tensor | None, x: Tensor
) -> Tensor:
    y = F.rms_norm(x - x.mean(dim=1, keepdim=True) * is_centred, x.shape[1:], gain, epsilon)
    return y if bias is None else y + bias


def _gates() -> Iterator[_Gate]:
    def gate(
        activation: Callable[[Tensor], Tensor], limit: float, added: float, x: Tensor, up: Tensor
    ) -> Tensor:
        return activation(x.clamp(max=limit)) * (up.clamp(-limit, limit) + added)

    yield from (functools.partial(gate, each, torch.inf, 0.0) for each in _ACTIVATIONS)
    for limit in _LIMITS:
        yield from (
            functools.partial(gate, f, limit, n) for f, n in ((F.silu, 0), (_quick_gelu, 1))
        )


def _of_a_sum(
    function: Callable[[Tensor], Tensor], places: Sequence[int], given: Sequence[Tensor]
) -> Tensor:
    return function(functools.reduce(torch.add, (given[place] for place in places)))


def _gated(gate: _Gate, places: Sequence[int], first: int, given: Sequence[Tensor]) -> Tensor:
    halves = given[places[0]].chunk(2, dim=1) if len(places) == 1 else [given[p] for p in places]
    return gate(halves[first], halves[1 - first])


def _times(fusion: Fusion, place: int, given: Sequence[Tensor]) -> Tensor:
    return fusion(given) * given[place]
