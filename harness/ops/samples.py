"""A call's inputs, named by what they are drawn from, so that every cell sees the same ones."""

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Op, Sample, Setting
from quantcheck.harness.ops.dimensions import RealSize
from quantcheck.harness.ops.inputs.families import FLOORS, GAUSSIAN, Family
from quantcheck.harness.ops.inputs.layouts import PLAIN, Layout
from quantcheck.harness.ops.real_sizes import Named, stretched, with_fillers
from quantcheck.harness.ops.sharding import Sharding, sharding_of
from quantcheck.harness.ops.signature import OUTPUT, Signature, Sizes

_NUDGE = 2.0**-5  # four to eight steps of bfloat16


@dataclass(frozen=True)
class Inputs:
    op: Op
    setting: Setting
    family: Family = GAUSSIAN
    layout: Layout = PLAIN
    tokens: int | None = None
    seed: int = 0
    nudge: int = 0  # others have nearly the same values, which round in other ways
    microbatch: int = 0  # others have other activations for the same parameters
    evaluate: bool = False  # forward only, without gradients
    cached: bool = False  # not a step's first microbatch, so cached weights are used
    rebuilt: bool = False  # for an instance of their own, so they may change fixed weights
    rank: int = 0  # whose share is `given`

    def at(self, real: RealSize) -> "Inputs":
        return replace(self, setting=replace(self.setting, real_size=real), family=real.family)

    @property
    def real_size(self) -> RealSize | None:
        return self.setting.real_size

    @property
    def label(self) -> str:
        parts = [self.family.name if self.layout is PLAIN else self.layout.name]
        parts = [self.real_size.label] if self.real_size else parts
        parts += [f"{self.tokens} tokens"] if self.tokens else []
        return ", ".join([*parts, "eval"] if self.evaluate else parts)

    @property
    def trains(self) -> bool:
        return self.setting.recipe.trainable and not self.evaluate

    @property
    def families(self) -> tuple[Family, ...]:
        """All from which this setting's inputs are drawn."""
        return _families(self.op, self.setting)

    @functools.cached_property
    def signature(self) -> Signature:
        return self.op.signature(self.setting)

    @property
    def sharding(self) -> Sharding | None:
        return sharding_of(self.setting, self.signature, self.setting.ranks)

    @property
    def is_stochastic(self) -> bool:
        if any(each.cast and each.cast.stochastic for each in self.signature.results.values()):
            return True
        return bool(self.signature.weights) and self.setting.recipe.stochastic

    @property
    def sizes(self) -> Sizes:
        sizes = dict(self.op.sizes(self.setting, self.tokens))
        if self.layout.resize:
            rows, columns, *_ = sizes.values()
            sizes.update(zip(list(sizes), self.layout.resize(rows, columns), strict=False))
        return {**sizes, **self.real_size.sizes(call=False)} if self.real_size else sizes

    @property
    def output(self) -> tuple[torch.Size, torch.dtype]:
        result = self.signature.results[OUTPUT]
        dtype = result.dtype or self.setting.variant.dtype
        shape = result.shape(self.sizes)
        if self.sharding:
            whole = replace(self.sample, grads={OUTPUT: torch.empty(shape)})
            shape = self.sharding.share(whole, self.rank).grads[OUTPUT].shape
        return shape, getattr(torch, dtype.torch_name)

    @property
    def sample(self) -> Sample:
        sample = _draw(replace(self, evaluate=False, cached=False, rank=0))
        return replace(sample, grads={}) if self.evaluate else sample

    @property
    def given(self) -> Sample:
        """What the subject gets. At a real size, that is more than the oracle's `sample`."""
        if self.sharding:
            return self.sharding.share(self.sample, self.rank)
        return _changed(self, self.sample, stretched) if self.real_size else self.sample

    @property
    def given_params(self) -> Mapping[str, Tensor]:
        params = (self.given if self.sharding else self.sample).params
        return stretched(self.real_size, self.signature, params) if self.real_size else params

    @property
    def given_sizes(self) -> Sizes:
        return {**self.sizes, **self.real_size.sizes(call=True)} if self.real_size else self.sizes

    @property
    def given_options(self) -> dict[str, Any]:
        options = self.op.options(self.setting)
        options = self.sharding.options(options) if self.sharding else options
        return self.real_size.changed(options, call=True) if self.real_size else options


@functools.lru_cache(maxsize=128)
def _families(op: Op, setting: Setting) -> tuple[Family, ...]:
    casts = setting.recipe.casts
    unspecified = {role for role, cast in casts.items() if not cast.propagates_nan}

    def is_judged(family: Family) -> bool:
        if family.nonfinite and unspecified & op.meeting(setting, family.nonfinite):
            return False
        if family.nonfinite and setting.variant.parallelism:
            return False  # whether a collective's maximum keeps a NaN depends on its order
        return op.suits(setting, family, lambda: Inputs(op, setting, family).sample)

    usual, *others = op.families + setting.variant.families
    others += [FLOORS] * any(cast.floor for cast in casts.values())
    return usual, *filter(is_judged, others)


def _changed(inputs: Inputs, sample: Sample, change: Callable[..., Named]) -> Sample:
    real, signature = inputs.real_size, inputs.signature
    args = dict(zip(signature.args, sample.args, strict=True))
    changed = [change(real, signature, each) for each in (args, sample.params, sample.grads)]
    return Sample(tuple(changed[0].values()), changed[1], changed[2])


@functools.lru_cache(maxsize=128)
def _draw(inputs: Inputs) -> Sample:
    resized = inputs.real_size or inputs.layout.resize
    if inputs.setting.fixed_weights and not (inputs.rebuilt or resized):
        usual = Inputs(inputs.op, inputs.setting, inputs.op.families[0], rebuilt=True)
        return replace(_draw(replace(inputs, rebuilt=True)), params=_draw(usual).params)
    if inputs.microbatch:
        first = replace(inputs, microbatch=0)
        other = replace(first, seed=inputs.seed + 1000 * inputs.microbatch)
        return replace(_draw(other), params=_draw(first).params)
    rng = torch.Generator().manual_seed(zlib.crc32(f"{inputs.label}/{inputs.seed}".encode()))
    drawing = Drawing(inputs.setting, inputs.signature, inputs.family, inputs.sizes, rng)
    sample = inputs.op.draw(drawing)
    sharding = sharding_of(inputs.setting, inputs.signature, inputs.setting.laid_out_for)
    if sharding and inputs.family.bias:  # the others need their exact values
        sample = sharding.unlike(sample)
    if inputs.nudge:
        sample = _nudged(drawing, sample, torch.Generator().manual_seed(inputs.nudge))
    if inputs.real_size:
        return _changed(inputs, sample, with_fillers)
    view = inputs.layout.view
    return Sample(
        (view(sample.args[0]), *sample.args[1:]),
        sample.params,
        {name: view(g) if name == OUTPUT and g.dim() else g for name, g in sample.grads.items()},
    )


def _nudged(drawing: Drawing, sample: Sample, rng: torch.Generator) -> Sample:
    """Away from zero, so that no normal number becomes subnormal."""

    def nudged(values: Tensor) -> Tensor:
        if not values.is_floating_point() or values.itemsize == 1:
            return values
        gain = 1 + _NUDGE * torch.rand(values.shape, generator=rng, dtype=torch.float64)
        return (values * gain).to(drawing.setting.dtype).to(values.dtype)

    params, grads = ({n: nudged(v) for n, v in d.items()} for d in (sample.params, sample.grads))
    # The fields of an operand that is quantised already are exact, and have no luck to lose.
    given = zip(drawing.signature.args, sample.args, strict=True)
    return Sample(tuple(arg if "." in name else nudged(arg) for name, arg in given), params, grads)
