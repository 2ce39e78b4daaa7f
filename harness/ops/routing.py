"""What the two grouped ops share: how many experts, and how many rows each gets."""

import torch
from torch import Tensor

from quantcheck.harness.ops.dimensions import EXPERTS, TOKENS, RealSize
from quantcheck.harness.ops.inputs.families import Family
from quantcheck.harness.ops.variants import Variant

SMALLEST_GROUP = 32  # where the sizes are not ragged
EXPERT_COUNTS = (
    Variant("one_expert", (("num_gemms", 1),), quick=False),
    Variant("many_experts", (("num_gemms", 64),), quick=False),
)


def with_groups(call: RealSize, experts: int) -> RealSize:
    """Fillers among the tokens make four groups."""
    has_four = call.sizes(call=True).get(EXPERTS.key, experts) == len(TOKENS.groups)
    return call if has_four else call.whole(TOKENS.key)


def route(
    family: Family, experts: int, tokens: int, unit: int, turn: int, rng: torch.Generator
) -> Tensor:
    """Random multiples of `unit`. Each expert that the family uses gets some, while there are
    enough. Where they are too many for one call, each `turn` reaches others.
    """
    everyone, units = torch.arange(experts), tokens // unit
    used = everyone[slice(*family.experts)]
    used = (used if len(used) else everyone).roll(-turn * units)[:units]
    shares = torch.rand(len(used), generator=rng) ** 3  # so that some get very little
    rest = torch.multinomial(shares, units, replacement=True, generator=rng)
    return torch.cat([used, used[rest[len(used) :]]]).bincount(minlength=experts) * unit
