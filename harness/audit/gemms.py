"""What judging any of a layer's three GEMMs has in common."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from quantcheck.harness.audit import causes
from quantcheck.harness.audit.casts import (
    ROLES,
    SOUGHT,
    Casts,
    Pair,
    conventions_of,
    name_of,
    variants,
)
from quantcheck.harness.audit.original import Original
from quantcheck.harness.audit.products import FORMATS, Arithmetic
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.search import Evidence, Fit, Search
from quantcheck.harness.audit.wanted import Recipes, Wanted
from quantcheck.harness.execution.dispatch_modes import GemmWatcher
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.targets.binaries import is_native, matrix_instructions
from quantcheck.harness.oracle.chain.graph import Picks
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.results.records import UNKNOWN, Audited
from quantcheck.harness.spec.formats import Format
from quantcheck.harness.spec.generations import Generation
from quantcheck.harness.spec.recipes import Cast, Recipe
from quantcheck.harness.spec.user_recipes import nearest_gemm


class Found(NamedTuple):
    """A GEMM's result and, if a pair of casts fits, that pair and what it fits."""

    result: Judged
    evidence: Evidence | None = None
    pair: Pair | None = None


@dataclass
class Context:
    """What the layers of one audit share."""

    generation: Generation
    device: torch.device
    recipes: Recipes
    original: Original | None
    searches: dict[str, Search] = field(default_factory=lambda: defaultdict(Search))
    flaws: causes.Flaws = field(default_factory=causes.Flaws)
    grids: Counter[Cast] = field(default_factory=Counter)  # of the weights that were read out
    views: Counter[str] = field(default_factory=Counter)  # that have fitted, by their keys
    # Of fused modules: by op, the last recipe and its misfit, and where each search has ended.
    fused: dict[str, tuple[Recipe, float]] = field(default_factory=dict)
    picks: dict[tuple[str, str], Picks] = field(default_factory=dict)

    def arithmetic(self, dtype: torch.dtype) -> Arithmetic:
        cuts = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Arithmetic(self.generation, FORMATS[dtype], cuts and dtype == torch.float32)

    def catalogue(self, dtype: Format) -> list[Cast]:
        return _catalogue(dtype, self.generation.is_amd)

    def allowed(self, wanted: Wanted | None, gemm: str, dtype: Format) -> Casts | None:
        return wanted.casts(gemm, dtype, self.generation) if wanted and wanted.has(gemm) else None


@functools.cache
def _catalogue(dtype: Format, fnuz: bool) -> list[Cast]:
    return [each for cast in SOUGHT.values() for each in variants(cast, dtype, fnuz=fnuz)]


def identified(result: Judged, fit: Fit, forward: str = "") -> Judged:
    casts = dict(zip(ROLES[result.gemm], fit.pair, strict=True))
    name = name_of(fit.pair, result.gemm, forward)
    audited = Audited(recipe=name, conventions=conventions_of(casts), flops=result.audited.flops)
    return replace(result, audited=audited, verdict=fit.verdict)


def with_convention(result: Judged, words: str) -> Judged:
    conventions = "; ".join(filter(None, (result.audited.conventions, words)))
    return replace(result, audited=replace(result.audited, conventions=conventions))


def unexplained(result: Judged, verdict: Verdict) -> Judged:
    return replace(result, audited=replace(result.audited, recipe=UNKNOWN), verdict=verdict)


def not_as_wanted(result: Judged, wanted: Fit, computed: Pair) -> Judged:
    diagnosis = causes.other_recipe(result.gemm, wanted.pair, computed, result.audited.recipe)
    return replace(result, verdict=wanted.verdict, diagnosis=diagnosis, if_calibrated=None)


class PathWatcher(GemmWatcher):
    """Tells whether the GEMMs inside it ran on low-precision hardware."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.device)
        self._generation = context.generation

    def watched(self, call: Any, *args: Any) -> Any:
        with running_kernels(self.device, self._note), self:
            return call(*args)

    def path_of(self, pair: Pair) -> str | None:
        gemm = nearest_gemm(*pair)
        has_it = gemm in self._generation.gemms or gemm.operands.is_integer
        has_it &= self._generation.is_gpu
        return (
            self.path(hardware_has_gemm=has_it, has_plain_layers=False) if pair.quantizes else None
        )

    def _note(self, launch: object, compiled: object) -> None:
        if compiled is not None:
            native = is_native(compiled, self._generation)
            self.launched(multiplies=bool(matrix_instructions(compiled)), native=native)
