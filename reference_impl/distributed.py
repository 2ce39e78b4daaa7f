"""Weights and saved activations that are split over a process group."""

import copy
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class DistributedWeight(nn.Parameter):
    """This rank's rows of a weight. Every rank of `group` holds as many, in rank order."""

    group: dist.ProcessGroup

    def __new__(
        cls, shard: Tensor, group: dist.ProcessGroup, requires_grad: bool = True
    ) -> "DistributedWeight":
        weight: Any = super().__new__(cls, shard.detach(), requires_grad)
        weight.group = group
        return weight  # type: ignore[no-any-return]

    def __init__(self, shard: Tensor, group: dist.ProcessGroup, requires_grad: bool = True) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedWeight":
        return DistributedWeight(copy.deepcopy(self.data, memo), self.group, self.requires_grad)

    def whole(self) -> Tensor:
        """All the rows. Their gradient is summed over the ranks, and each keeps its own."""
        whole: Tensor = _Gather.apply(self)
        return whole

    def reduce_scatter(self, gradient: Tensor) -> Tensor:
        parts = list(gradient.contiguous().chunk(self.group.size()))
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=self.group)
        return own


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: DistributedWeight) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        return torch.cat(_all_gather(weight.detach(), weight.group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else ctx.weight.reduce_scatter(gradient)


def shard(group: dist.ProcessGroup, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """This rank's share of a tensor that every rank holds, and the way to gather it again."""
    shape, dtype, ranks = tensor.shape, tensor.dtype, group.size()
    # As bytes, because no backend carries every 8-bit format.
    content = tensor.detach().contiguous().view(-1).view(torch.uint8)
    length = len(content)
    if ranks > 1:
        _require_replicated(content, group)

    def gather(share: Tensor) -> Tensor:
        return torch.cat(_all_gather(share, group))[:length].view(dtype).view(shape)

    padded = F.pad(content, (0, -length % ranks))
    return padded.view(ranks, len(padded) // ranks)[group.rank()].clone(), gather


def _require_replicated(content: Tensor, group: dist.ProcessGroup) -> None:
    digest = [len(content), zlib.crc32(content.cpu().numpy().tobytes())]
    digests = _all_gather(torch.tensor(digest, device=content.device), group)
    if any(other.tolist() != digest for other in digests):
        raise ValueError(
            "every rank of fsdp_group must hold the same activations, since each keeps only its "
            "share of them: give the ranks the same input and parameters"
        )


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor, group=group)
    return parts
