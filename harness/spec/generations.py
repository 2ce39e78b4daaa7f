"""GPU generations: formats, GEMMs, their instructions and peak rates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from quantcheck.harness.spec import instructions
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.formats import E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, INT8, Format
from quantcheck.harness.spec.instructions import UNPUBLISHED, Accumulator, Instruction
from quantcheck.harness.spec.recipes import RECIPES, Gemm, Recipe


@dataclass(frozen=True)
class Peak:
    """Dense rates of one card of the generation, from its vendor's data sheet."""

    card: str
    terabytes_per_second: float
    bf16_teraflops: float
    fp8_teraflops: float | None = None
    fp4_teraflops: float | None = None
    device_name: str = ""  # a pattern for what torch calls it, where that is not `card`

    def describes(self, device_name: str) -> bool:
        return bool(re.search(self.device_name or rf"\b{self.card}\b", device_name))

    def teraflops(self, gemm: Gemm) -> float:
        rates = {E2M1: self.fp4_teraflops or self.fp8_teraflops, E4M3: self.fp8_teraflops}
        rates[INT8] = self.fp8_teraflops or 2 * self.bf16_teraflops
        return rates.get(gemm.operands) or self.bf16_teraflops


@dataclass(frozen=True)
class Vendor:
    name: str
    warp_size: int


_EVERYWHERE = (Gemm.BF16, Gemm.INT8)
NVIDIA, AMD = Vendor("NVIDIA", 32), Vendor("AMD", 64)


@dataclass(frozen=True)
class MatrixUnit:
    """Which dots Triton gives to its narrow instructions. It converts the others to 16 bits."""

    # A tile must have a multiple of these rows, no batch, and warps in fours. None takes any.
    fp8_rows: int | None = None
    scaled_rows: int | None = None
    bounds_sums: bool = False  # it obeys `max_num_imprecise_acc`


@dataclass(frozen=True)
class Chip:
    """What a kernel is built against."""

    vendor: Vendor
    capability: tuple[int, int]  # as torch reports it
    multiprocessors: int  # of its first card
    shared_memory: int  # the bytes that one block may have
    native_instruction: str | None = None  # a pattern for its FP8 and FP4 matrix instructions
    matrix_unit: MatrixUnit = MatrixUnit()


@dataclass(frozen=True, kw_only=True)
class Generation:
    name: str
    aliases: tuple[str, ...] = ()
    formats: tuple[Format, ...] = (E4M3, E5M2)
    # The low-precision ones that torch offers there, and how each sums.
    gemms: Mapping[Gemm, Instruction] = field(default_factory=dict, hash=False)
    sixteen_bit: Instruction = UNPUBLISHED  # for bfloat16 and float16
    grouped_gemms: tuple[Gemm, ...] = ()
    groups_on_device: bool = False  # `_grouped_mm` in bfloat16 leaves its offsets on the GPU
    any_layout: bool = False  # a per-tensor GEMM's operands may each be row- or column-major
    unnamed_gemms: tuple[Gemm, ...] = ()  # which `_scaled_mm` has and `F.scaled_mm` lacks
    rowwise_by_cublas: bool = False  # the others have CUTLASS's or ROCm's, which take less
    peaks: tuple[Peak, ...] = ()
    device_name: str = ""  # the driver's for the first card, by which libraries pick their tiles
    chip: Chip | None = None

    @property
    def is_gpu(self) -> bool:
        return bool(self.peaks)

    @property
    def is_amd(self) -> bool:
        return self.chip is not None and self.chip.vendor == AMD

    @property
    def recipes(self) -> list[str]:
        return [name for name, recipe in RECIPES.items() if self.has_gemm(recipe)]

    def has_gemm(self, recipe: Recipe) -> bool:
        return recipe.gemm in _EVERYWHERE or recipe.gemm in self.gemms

    def lacks(self, recipe: Recipe, *, needed: bool) -> str | None:
        """Why a subject that needs the recipe's GEMM cannot run on this GPU."""
        missing = needed and self.is_gpu and not self.has_gemm(recipe)
        return f"{self.name} has no {recipe.gemm} GEMM" if missing else None

    def localise(self, recipe: Recipe) -> Recipe:
        """The recipe in the formats that this generation's GEMM takes."""
        if E4M3_FNUZ not in self.formats or not self.has_gemm(recipe):
            return recipe
        fnuz = {E4M3: E4M3_FNUZ, E5M2: E5M2_FNUZ}
        return recipe.with_casts(
            lambda cast: replace(
                cast,
                format=fnuz.get(cast.format, cast.format),
                limit=recipe.fnuz_max if cast.format is E4M3 else None,
            )
        )

    def accumulator(self, recipe: Recipe) -> Accumulator:
        return self.gemms.get(recipe.gemm, self.sixteen_bit).accumulator


_FP8 = (Gemm.TENSOR, Gemm.ROW)
_BLACKWELL = {
    **dict.fromkeys((*_FP8, Gemm.MX), instructions.BLACKWELL_FP8),
    **dict.fromkeys((Gemm.MXFP4, Gemm.NVFP4), instructions.BLACKWELL_FP4),
}
_NARROW_MMA = r"mma\.sync.*e(4m3|5m2|2m1)"

_DECLARED = (
    Generation(name="cpu"),
    Generation(
        name="sm80",
        aliases=("sm86", "sm87", "a100", "ampere"),
        formats=(),
        sixteen_bit=instructions.AMPERE_16_BIT,
        peaks=(Peak("A100 80GB SXM", 2.039, 312, device_name="A100-SXM4-80GB"),),
        device_name="NVIDIA A100-SXM4-80GB",
        chip=Chip(NVIDIA, (8, 0), 108, 166_912),
    ),
    Generation(
        name="sm89",
        aliases=("l4", "l40s", "ada"),
        gemms=dict.fromkeys(_FP8, instructions.ADA_FP8),
        sixteen_bit=instructions.AMPERE_16_BIT,
        peaks=(Peak("L40S", 0.864, 362, 733),),
        device_name="NVIDIA L40S",
        chip=Chip(NVIDIA, (8, 9), 142, 101_376, _NARROW_MMA),
    ),
    Generation(
        name="sm90",
        aliases=("sm90a", "h100", "h200", "hopper"),
        gemms=dict.fromkeys((*_FP8, Gemm.BLOCK_128), instructions.HOPPER_FP8),
        sixteen_bit=instructions.HOPPER_16_BIT,
        grouped_gemms=(Gemm.ROW,),
        groups_on_device=True,
        rowwise_by_cublas=True,
        peaks=(
            Peak("H100 SXM", 3.35, 989, 1979, device_name="H100 80GB HBM3"),
            Peak("H200 SXM", 4.8, 989, 1979, device_name="H200$"),
        ),
        device_name="NVIDIA H100 80GB HBM3",
        chip=Chip(
            NVIDIA, (9, 0), 132, 232_448, r"wgmma.*e(4m3|5m2)", MatrixUnit(64, bounds_sums=True)
        ),
    ),
    Generation(
        name="sm100",
        aliases=("sm100a", "sm103", "b200", "b300"),
        formats=(E4M3, E5M2, E2M1),
        gemms=_BLACKWELL,
        sixteen_bit=instructions.HOPPER_16_BIT,
        grouped_gemms=(Gemm.MX, Gemm.NVFP4),
        groups_on_device=True,
        any_layout=True,
        peaks=(Peak("B200", 7.7, 2250, 4500, 9000),),
        device_name="NVIDIA B200",
        chip=Chip(
            NVIDIA, (10, 0), 148, 232_448, r"tcgen05.*kind::(f8f6f4|mxf)", MatrixUnit(64, 128)
        ),
    ),
    Generation(
        name="sm120",
        aliases=("sm121", "rtx5090"),
        formats=(E4M3, E5M2, E2M1),
        gemms=_BLACKWELL,
        sixteen_bit=instructions.HOPPER_16_BIT,
        unnamed_gemms=(Gemm.MXFP4,),
        # With float32 sums, plain FP8 has half that rate, and block-scaled FP8 all of it.
        peaks=(Peak("RTX 5090", 1.792, 209.5, 838, 1676, device_name="RTX 5090$"),),
        device_name="NVIDIA GeForce RTX 5090",
        chip=Chip(NVIDIA, (12, 0), 170, 101_376, _NARROW_MMA),
    ),
    Generation(
        name="gfx942",
        aliases=("mi300x",),
        formats=(E4M3_FNUZ, E5M2_FNUZ),
        gemms=dict.fromkeys(_FP8, instructions.CDNA3_FP8),
        sixteen_bit=instructions.CDNA3_16_BIT,
        grouped_gemms=(Gemm.ROW,),
        peaks=(Peak("MI300X", 5.3, 1307, 2614),),
        device_name="AMD Instinct MI300X",
        chip=Chip(AMD, (9, 4), 304, 65_536, r"v_mfma.*(fp8|bf8)"),
    ),
    Generation(
        name="gfx950",
        aliases=("mi355x",),
        formats=(E4M3, E5M2, E2M1),
        gemms=dict.fromkeys((*_FP8, Gemm.MX, Gemm.MXFP4), UNPUBLISHED),
        grouped_gemms=(Gemm.ROW,),
        peaks=(Peak("MI355X", 8.0, 2500, 5000, 10000),),
        device_name="AMD Instinct MI355X",
        chip=Chip(AMD, (9, 5), 256, 163_840, r"v_mfma.*(fp8|bf8|f8f6f4)"),
    ),
)
GENERATIONS = MappingProxyType({generation.name: generation for generation in _DECLARED})
CPU = GENERATIONS["cpu"]
DEFAULT_TARGET = GENERATIONS["sm90"]  # of a run without a GPU
NO_TARGET = "none"
# It has sm80's GEMMs, so only a kernel's build tells the two apart.
_SM86 = replace(
    GENERATIONS["sm80"], name="sm86", aliases=(), chip=Chip(NVIDIA, (8, 6), 84, 101_376)
)
# For a GPU that is not declared, the first that matches: the one whose GEMMs torch gives it.
_NEAREST = (
    (r"sm9\d", "sm90"),
    (r"sm10\d", "sm100"),
    (r"sm\d{3}", "sm120"),  # torch's grouped GEMMs stop at compute capability 10
    (r"gfx94.", "gfx942"),
    (r"gfx(95|125).", "gfx950"),
    (r"gfx120.", "sm89"),  # per-tensor and row-wise, in NVIDIA's formats
    (r".*", "sm80"),  # none
)


def find_generation(spelling: str) -> Generation:
    """Accepts `sm90`, `SM_90`, `H100` and the like."""
    if generation := declared_generation(spelling):
        return generation
    raise unknown("GPU generation", spelling, GENERATIONS)


def declared_generation(spelling: str) -> Generation | None:
    name = plain_name(spelling)
    return next((each for each in _DECLARED if name in (each.name, *each.aliases)), None)


def nearest_generation(architecture: str) -> Generation:
    """The one whose rules a GPU that is present runs under."""
    nearest = next(name for pattern, name in _NEAREST if re.fullmatch(pattern, architecture))
    return declared_generation(architecture) or GENERATIONS[nearest]


def plain_name(spelling: str) -> str:
    return re.sub(r"[\s_.-]", "", spelling.lower()).removeprefix("nvidia").removeprefix("amd")


def find_target(spelling: str) -> Generation:
    generation = find_generation(spelling)
    if not generation.is_gpu:
        raise UsageError(f"a target must be a GPU generation, such as sm90, not {spelling!r}")
    return _SM86 if plain_name(spelling) == _SM86.name else generation
