"""The settings of a LayerNorm or an RMSNorm, which modules and kernels share."""

from dataclasses import dataclass

from torch import Tensor

from quantcheck.reference_impl.values import Value


@dataclass(frozen=True)
class Norm(Value):
    normalization: str
    eps: float
    zero_centered_gamma: bool

    def __post_init__(self) -> None:
        if self.normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(
                f"normalization must be LayerNorm or RMSNorm, not {self.normalization!r}"
            )
        if not self.eps >= 0:
            raise ValueError(f"eps must not be negative, but is {self.eps}")
        super().__post_init__()

    @property
    def centres(self) -> bool:
        return self.normalization == "LayerNorm"

    def gain(self, gamma: Tensor) -> Tensor:
        return gamma.float() + 1 if self.zero_centered_gamma else gamma.float()
