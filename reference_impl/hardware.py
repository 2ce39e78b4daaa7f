"""Which GPU generation a device is, and which scaled GEMMs torch has for it."""

from types import MappingProxyType

import torch

from quantcheck.reference_impl.quantizers.base import Scaling
from quantcheck.reference_impl.settings import Override, settings

_FP8 = frozenset({Scaling.TENSOR, Scaling.ROW})
_BLACKWELL = _FP8 | {Scaling.MX, Scaling.NVFP4}
# gfx950's MX GEMM is left to emulation: its scale layout depends on the ROCm release.
_NATIVE = MappingProxyType(
    {
        "sm89": _FP8,
        "sm90": _FP8 | {Scaling.BLOCK_128},
        "sm100": _BLACKWELL,
        "sm120": _BLACKWELL,
        "gfx942": _FP8,
        "gfx950": _FP8,
    }
)
_REFRESHES = MappingProxyType({"sm103": "sm100", "sm121": "sm120"})
FNUZ_DTYPES = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FIRST_CUDA_WITH_128_BLOCKS = (12, 9)
_INTERPRETED_MULTIPROCESSORS = 4  # so few that a persistent program gets several tiles


def targeting(generation: str) -> Override:
    """Take that GPU's path on CPU and meta tensors, for whoever interprets or builds kernels."""
    return Override(target=generation)


def architecture(device: torch.device) -> str:
    return _generation_of(device) if device.type == "cuda" else settings.target or device.type


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def uses_fnuz(device: torch.device) -> bool:
    return architecture(device) == "gfx942"


def has_native_gemm(device: torch.device, scaling: Scaling, dtype: torch.dtype) -> bool:
    in_its_formats = (dtype in FNUZ_DTYPES) == uses_fnuz(device)
    if scaling not in _NATIVE.get(architecture(device), ()) or not in_its_formats:
        return False
    if scaling is Scaling.BLOCK_128 and torch.version.cuda:
        return tuple(map(int, torch.version.cuda.split("."))) >= _FIRST_CUDA_WITH_128_BLOCKS
    return True


def _generation_of(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).split(":")[0]
    name = f"sm{properties.major}{properties.minor}"
    return _REFRESHES.get(name, name)
