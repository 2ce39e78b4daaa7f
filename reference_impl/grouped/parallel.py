"""Expert parallelism, in shapes that no routing changes, so that it compiles and is captured."""

from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.reference_impl.collectives import gather_rows, scatter_rows
from quantcheck.reference_impl.grouped.module import GroupedLinear


class ExpertParallel(nn.Module):
    """Each rank of `group` holds the next `experts.num_gemms` experts, and as many tokens.

    `m_splits` counts this rank's rows for every expert of all ranks. All rows are gathered, so no
    size is read on the host, and a rank multiplies zeros in place of the other ranks' rows.
    """

    def __init__(self, experts: GroupedLinear, group: Any) -> None:
        super().__init__()
        if experts.return_bias:
            raise NotImplementedError("ExpertParallel takes no experts with return_bias")
        experts.hold_a_share(group.rank(), group.size())
        self.experts = experts
        self._group, self._rank, self._ranks = group.group_name, group.rank(), group.size()

    def forward(self, inp: Tensor, m_splits: Tensor) -> Tensor:
        count = self.experts.num_gemms
        if inp.dim() != 2 or m_splits.shape != (count * self._ranks,):
            raise ValueError("ExpertParallel takes a matrix, and a split for each rank's experts")
        splits = gather_rows(m_splits[None], self._group)
        positions = torch.arange(inp.shape[0], device=inp.device)
        expert = (positions[None, :, None] >= splits.cumsum(1)[:, None, :]).sum(dim=2).flatten()
        expert = expert - self._rank * count
        is_own = (expert >= 0) & (expert < count)
        order = torch.where(is_own, expert, count).argsort(stable=True)
        rows = torch.where(is_own[:, None], gather_rows(inp, self._group), 0)[order]
        sizes = splits.sum(dim=0)[self._rank * count :][: count - 1]
        sizes = torch.cat([sizes, rows.shape[0] - sizes.sum(dim=0, keepdim=True)])
        results = self.experts(rows, sizes)[order.argsort()]
        output: Tensor = scatter_rows(torch.where(is_own[:, None], results, 0), self._group)
        return output
