"""The ways in which a module is split between ranks."""

from dataclasses import dataclass
from enum import Enum

RANK_COUNTS = (2, 4, 8)  # powers of two, so that the mean of the ranks' gradients is exact


class Tokens(Enum):
    WHOLE = "every rank has them all"
    SEQUENCE = "they are split wherever the features are whole, and gathered for each GEMM"
    BATCH = "each rank has its own, and a share of each parameter's rows"
    ROUTED = "each rank has its own, and they travel to the ranks that hold their experts"


@dataclass(frozen=True)
class Parallelism:
    features: str | None = None  # the dimension that is split in every tensor that has it
    tokens: Tokens = Tokens.WHOLE
