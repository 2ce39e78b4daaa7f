"""A call's inputs, named by what they are drawn from, so that every cell sees the same ones."""

import functools
import zlib
from dataclasses import dataclass, replace

import torch

from harness.ops.base import OUTPUT, Op, Sample, Setting, Sizes
from harness.ops.families import GAUSSIAN, Family
from harness.ops.layouts import PLAIN, Layout


@dataclass(frozen=True)
class Inputs:
    op: Op
    setting: Setting
    family: Family = GAUSSIAN
    layout: Layout = PLAIN
    tokens: int | None = None
    seed: int = 0
    microbatch: int = 0  # others have other activations for the same parameters
    evaluate: bool = False  # forward only, without gradients
    cached: bool = False  # not a step's first microbatch, so cached weights are used

    @property
    def label(self) -> str:
        parts = [self.family.name if self.layout is PLAIN else self.layout.name]
        parts += [f"{self.tokens} tokens"] if self.tokens else []
        return ", ".join([*parts, "eval"] if self.evaluate else parts)

    @property
    def trains(self) -> bool:
        return self.setting.recipe.trainable and not self.evaluate

    @property
    def sizes(self) -> Sizes:
        return self.layout.resize(self.op.sizes(self.setting, self.tokens))

    @property
    def sample(self) -> Sample:
        sample = _draw(replace(self, evaluate=False, cached=False))
        return replace(sample, grads={}) if self.evaluate else sample


@functools.lru_cache(maxsize=128)
def _draw(inputs: Inputs) -> Sample:
    if inputs.microbatch:
        first = replace(inputs, microbatch=0)
        other = replace(first, seed=inputs.seed + 1000 * inputs.microbatch)
        return replace(_draw(other), params=_draw(first).params)
    rng = torch.Generator().manual_seed(zlib.crc32(f"{inputs.label}/{inputs.seed}".encode()))
    sample = inputs.op.draw(inputs.setting, inputs.family, inputs.sizes, rng)
    view = inputs.layout.view
    return Sample(
        (view(sample.args[0]), *sample.args[1:]),
        sample.params,
        {name: view(g) if name == OUTPUT and g.dim() else g for name, g in sample.grads.items()},
    )
