"""Recipes: which quantiser each GEMM operand gets. Names follow TransformerEngine's."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch

from quantcheck.reference_impl.compat import at_a_fixed_address
from quantcheck.reference_impl.quantizers.base import Quantizer, Scaling
from quantcheck.reference_impl.quantizers.blocks import WHOLE
from quantcheck.reference_impl.quantizers.delayed import DelayedQuantizer
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer, StaticQuantizer
from quantcheck.reference_impl.quantizers.mx import MXQuantizer
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer
from quantcheck.reference_impl.values import Value


class Format(StrEnum):
    """HYBRID is E4M3 for inputs and weights, and E5M2 for gradients."""

    E4M3 = "E4M3"
    HYBRID = "HYBRID"


class Quantizers(NamedTuple):
    input: Quantizer
    weight: Quantizer
    grad_output: Quantizer


@dataclass(frozen=True, kw_only=True)
class Recipe(Value, ABC):
    """Build recipes outside compiled code, and pass them in."""

    alignment: ClassVar[int] = 16  # of every dimension that a GEMM sums over
    fast_forward_accumulation: ClassVar[bool] = False
    trainable: ClassVar[bool] = True

    # The backward pass quantises nothing. It multiplies the original operands, or else those of
    # the forward pass, dequantised.
    backward_override: Literal["high_precision", "dequantized"] | None = None
    # The quantisers, if all are compile-time values. Otherwise each module keeps its own.
    constants: Quantizers | None = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.backward_override is not None:
            override = self.backward_override
            _require_one_of("backward_override", override, "high_precision", "dequantized")
        super().__post_init__()
        object.__setattr__(self, "constants", self._constants())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a `qfactory` may not equal it, and would pass for another recipe."""
        return self

    def _constants(self) -> Quantizers | None:
        return self.quantizers(torch.device("cpu"))

    @abstractmethod
    def quantizers(self, device: torch.device) -> Quantizers: ...


@dataclass(frozen=True, kw_only=True)
class _Float8Recipe(Recipe):
    fp8_format: Format = Format.E4M3
    fnuz: bool = False  # the FP8 formats of AMD's gfx942
    fnuz_max: float = 240.0  # where E4M3 saturates with them. vLLM has 224

    def __post_init__(self) -> None:
        _require_one_of("fp8_format", self.fp8_format, *map(str, Format))
        if self.fnuz_max not in (240, 224):
            raise ValueError(f"fnuz_max must be 240 or 224, not {self.fnuz_max!r}")
        super().__post_init__()

    def formats(self) -> tuple[str, str, str]:
        """For the input, the weight and the output gradient."""
        e4m3, e5m2 = "e4m3", "e5m2"
        if self.fnuz:
            e4m3, e5m2 = "e4m3fnuz" if self.fnuz_max == 240 else "e4m3fnuz_224", "e5m2fnuz"
        return e4m3, e4m3, e5m2 if self.fp8_format == Format.HYBRID else e4m3


@dataclass(frozen=True, kw_only=True)
class Float8CurrentScaling(_Float8Recipe):
    """One scale for each tensor, from its own amax."""

    fast_forward_accumulation: ClassVar[bool] = True
    fp8_format: Format = Format.HYBRID

    def quantizers(self, device: torch.device) -> Quantizers:
        return Quantizers(*map(Float8Quantizer, self.formats()))


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(_Float8Recipe):
    """One scale for each tensor, from the amaxes of earlier steps."""

    fast_forward_accumulation: ClassVar[bool] = True
    fp8_format: Format = Format.HYBRID
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] = "max"

    def __post_init__(self) -> None:
        _require_one_of("amax_compute_algo", self.amax_compute_algo, "max", "most_recent")
        if self.backward_override is not None:
            raise ValueError("DelayedScaling takes no backward_override")
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len must be at least 1, not {self.amax_history_len}")
        super().__post_init__()

    def _constants(self) -> None:
        return None

    def quantizers(self, device: torch.device) -> Quantizers:
        """Fresh state on every call: the caller keeps it from step to step."""
        return Quantizers(*(self._quantizer(name, device) for name in self.formats()))

    @torch.inference_mode(False)  # state made during evaluation must be usable in training
    def _quantizer(self, name: str, device: torch.device) -> DelayedQuantizer:
        scale = torch.ones(1, 1, dtype=torch.float32, device=device)
        return DelayedQuantizer(
            name,
            scale=at_a_fixed_address(scale),
            amax_history=at_a_fixed_address(scale.new_zeros(self.amax_history_len)),
            margin=self.margin,
            amax_compute_algo=self.amax_compute_algo,
        )


@dataclass(frozen=True, kw_only=True)
class Float8RowwiseScaling(_Float8Recipe):
    """torchao's `rowwise`: a power of two for each run along the summed dimension."""

    fast_forward_accumulation: ClassVar[bool] = True

    def quantizers(self, device: torch.device) -> Quantizers:
        return Quantizers(
            *(
                Float8Quantizer(name, (1, WHOLE), amax_floor=1e-12, power_of_two=True)
                for name in self.formats()
            )
        )


@dataclass(frozen=True, kw_only=True)
class Float8BlockScaling(_Float8Recipe):
    """A power of two for each 1x128 block of activations and 128x128 block of weights."""

    def quantizers(self, device: torch.device) -> Quantizers:
        blocks = (1, 128), (128, 128), (1, 128)
        return Quantizers(
            *(
                Float8Quantizer(name, block, power_of_two=True)
                for name, block in zip(self.formats(), blocks, strict=True)
            )
        )


@dataclass(frozen=True, kw_only=True)
class Float8StaticScaling(_Float8Recipe):
    """Inference with calibrated decode factors, as in vLLM."""

    fast_forward_accumulation: ClassVar[bool] = True
    trainable: ClassVar[bool] = False
    input_scale: float = 1.0
    weight_scale: float = 1.0

    def __post_init__(self) -> None:
        for name in ("input_scale", "weight_scale"):
            scale = float(getattr(self, name))
            if not 0 < scale < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {scale}")
            object.__setattr__(self, name, scale)
        super().__post_init__()

    def quantizers(self, device: torch.device) -> Quantizers:
        scales = self.input_scale, self.weight_scale, 1.0
        return Quantizers(*(StaticQuantizer(self.formats()[0], scale=s) for s in scales))


@dataclass(frozen=True, kw_only=True)
class MXFP8BlockScaling(_Float8Recipe):
    """An E8M0 scale for each block of 32."""

    alignment: ClassVar[int] = 32
    scale_rounding: Literal["ceil", "floor"] = "ceil"

    def __post_init__(self) -> None:
        _require_one_of("scale_rounding", self.scale_rounding, "ceil", "floor")
        super().__post_init__()

    def quantizers(self, device: torch.device) -> Quantizers:
        return Quantizers(*(MXQuantizer(name, self.scale_rounding) for name in self.formats()))


@dataclass(frozen=True, kw_only=True)
class NVFP4BlockScaling(Recipe):
    """FP4 with 16x16 weight blocks, a rotated weight gradient and stochastic gradients."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False

    def quantizers(self, device: torch.device) -> Quantizers:
        hadamard = not self.disable_rht
        return Quantizers(
            NVFP4Quantizer(hadamard=hadamard),
            NVFP4Quantizer(block=(1, 16) if self.disable_2d_quantization else (16, 16)),
            NVFP4Quantizer(hadamard=hadamard, stochastic=not self.disable_stochastic_rounding),
        )


@dataclass(frozen=True, kw_only=True)
class CustomRecipe(Recipe):
    """`qfactory(role)` makes the quantiser for "input", "weight" or "grad_output".

    It is called here, to see what it makes, and again for each GEMM unless that is a constant.
    """

    fast_forward_accumulation: ClassVar[bool] = True  # only per-tensor and per-row GEMMs have it
    qfactory: Callable[[str], Quantizer]

    def __post_init__(self) -> None:
        made = self.quantizers(torch.device("cpu"))
        object.__setattr__(self, "constants", made if all(q.key for q in made) else None)
        if any(quantizer.scaling is Scaling.MX for quantizer in made):
            object.__setattr__(self, "alignment", MXFP8BlockScaling.alignment)

    def quantizers(self, device: torch.device) -> Quantizers:
        made = Quantizers(*map(self.qfactory, Quantizers._fields))
        for quantizer in made:
            if not isinstance(quantizer, Quantizer):
                raise TypeError(f"qfactory must return a Quantizer, not {type(quantizer).__name__}")
        return made


def _require_one_of(name: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")


NAMED_RECIPES: MappingProxyType[str, Recipe] = MappingProxyType(
    {
        "fp8_current": Float8CurrentScaling(),
        "fp8_delayed": DelayedScaling(),
        "fp8_rowwise": Float8RowwiseScaling(),
        "fp8_block": Float8BlockScaling(),
        "fp8_static": Float8StaticScaling(),
        "mxfp8": MXFP8BlockScaling(),
        "mxfp8_floor": MXFP8BlockScaling(scale_rounding="floor"),
        "nvfp4": NVFP4BlockScaling(),
    }
)
