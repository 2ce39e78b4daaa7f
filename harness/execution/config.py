"""One cell, with every name resolved."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from quantcheck.harness.execution.ranks import Ranks
from quantcheck.harness.ops.base import Op, Setting
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.spec.axes import (
    BASE,
    MODES,
    NO_FALLBACK,
    SHAPES,
    Cell,
    Mode,
    Shapes,
)
from quantcheck.harness.spec.fallbacks import FALLBACKS, Fallback
from quantcheck.harness.spec.generations import Generation
from quantcheck.harness.spec.parallelism import RANK_COUNTS
from quantcheck.harness.spec.recipes import Recipe
from quantcheck.harness.spec.shapes import Shape
from quantcheck.harness.spec.subject import Builder

_SEED_STRIDE = 10_000  # leaves room for the seeds that checks derive


@dataclass(frozen=True)
class CellConfig:
    cell: Cell
    op: Op
    recipe: Recipe  # as declared. `setting` has it as this generation and variant use it
    builder: Builder
    device: torch.device
    generation: Generation
    targets: Sequence[Generation] = ()
    emulates: bool = False
    seed: int = 0
    fixed_weights: bool = False
    own_shapes: Sequence[Shape] = ()  # the user's
    simulated: bool = False  # its CPU stands for the generation's GPU
    part_of_stack: Mode | None = None  # in place of the cell's mode, for a diagnosis
    rank_count: int = RANK_COUNTS[0]  # if its variant runs on several
    ranks: Ranks = field(default_factory=Ranks)  # once they have been started
    timed: bool = False  # in a benchmark
    stops_early: bool = False  # at its first failure, where only the outcome is wanted

    @property
    def mode(self) -> Mode:
        return self.part_of_stack or MODES[self.cell.mode]

    @property
    def shapes(self) -> Shapes:
        return SHAPES[self.cell.shapes]

    @property
    def fallback(self) -> Fallback:
        return FALLBACKS[self.cell.fallback]

    @property
    def eager_reasons(self) -> str:
        """A pattern for the reasons with which the subject may decline to compile, if any."""
        return "|".join(filter(None, (self.fallback.reason, self.setting.recipe.eager_reason)))

    @property
    def needs_gemm(self) -> bool:
        return self.op.has_gemm and not self.emulates

    @property
    def is_plain(self) -> bool:
        return (self.cell.variant, self.cell.fallback) == (BASE, NO_FALLBACK)

    @property
    def caches_weights(self) -> bool:
        return bool(self.op.options(self.setting).get("weight_caching"))

    def standing_in(self, target: Generation, device: torch.device) -> "CellConfig":
        """The same cell for a GPU that is absent, with its tensors on `device`."""
        return replace(self, generation=target, device=device, targets=())

    @functools.cached_property
    def setting(self) -> Setting:
        variant = self.op.variants[self.cell.variant]
        recipe = replace(self.recipe, grad_output=None) if self.fixed_weights else self.recipe
        setting = self.op.adjust(Setting.on(self.generation, recipe, variant, self.fallback))
        if variant.parallelism:
            ranks = self.ranks.size if self.ranks.mesh else self.rank_count
            setting = replace(setting, laid_out_for=self.rank_count, ranks=ranks)
        return replace(setting, fixed_weights=self.fixed_weights)

    @functools.cached_property
    def inputs(self) -> Inputs:
        """The usual ones. Checks derive others with `dataclasses.replace`."""
        usual, evaluate = self.op.families[0], self.setting.variant.inference
        seed, rank = self.seed * _SEED_STRIDE, self.ranks.own
        return Inputs(self.op, self.setting, usual, seed=seed, evaluate=evaluate, rank=rank)
