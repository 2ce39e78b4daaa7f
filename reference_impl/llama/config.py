"""The sizes of a Llama."""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple


class RopeScaling(NamedTuple):
    """Llama 3 slows the rotations that are longer than its first context."""

    factor: float = 8.0
    low_frequency: float = 1.0
    high_frequency: float = 4.0
    original_context: int = 8192


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    dim: int
    layers: int
    heads: int
    key_value_heads: int
    head_size: int
    hidden: int
    vocabulary: int
    norm_eps: float = 1e-5
    rope_theta: float = 500_000.0
    rope_scaling: RopeScaling | None = RopeScaling()  # noqa: RUF009  (a tuple)
    experts: int = 0  # with none, the MLP is dense
    active_experts: int = 2

    def __post_init__(self) -> None:
        if self.key_value_heads < 1 or self.heads % self.key_value_heads:
            raise ValueError(f"{self.key_value_heads} key-value heads cannot serve {self.heads}")
        if self.head_size % 2:
            raise ValueError(f"rotary embedding needs an even head size, not {self.head_size}")
        if self.experts and not 1 <= self.active_experts <= self.experts:
            raise ValueError(f"cannot choose {self.active_experts} of {self.experts} experts")


# torchtitan's debug model.
_DEBUG = LlamaConfig(
    dim=256, layers=6, heads=16, key_value_heads=16, head_size=16, hidden=768, vocabulary=2048
)
_TINY = LlamaConfig(
    dim=64, layers=2, heads=4, key_value_heads=2, head_size=16, hidden=96, vocabulary=256
)
LLAMAS = MappingProxyType(
    {
        "debug": _DEBUG,
        "debug_moe": replace(_DEBUG, experts=8, hidden=256),
        "tiny": _TINY,
        "tiny_moe": replace(_TINY, experts=4),
    }
)
