"""From a whole sample to what each rank is given, and from the ranks' results to whole ones."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Probed, Sample, Setting
from quantcheck.harness.ops.signature import OUTPUT, Signature
from quantcheck.harness.spec.parallelism import Parallelism, Tokens

_T = TypeVar("_T")
Results = Mapping[str, Any]
# No ratio of two is a power of two, and each is so large that a scale of that kind shows too.
_GAINS = (1.0, 2.0**-1.7, 2.0**-0.6, 2.0**-2.4)
_OF_AN_EXPERT = re.compile(r"(\D+)(\d+)")


def on_rank(name: str, rank: int) -> str:
    return f"{name} on rank {rank}"


@dataclass(frozen=True)
class Sharding(ABC):
    parallelism: Parallelism
    signature: Signature
    ranks: int

    @abstractmethod
    def unlike(self, sample: Sample) -> Sample:
        """With another magnitude on each rank."""

    @abstractmethod
    def share(self, sample: Sample, rank: int) -> Sample: ...

    @abstractmethod
    def joined(self, sample: Sample, results: Sequence[Results]) -> list[dict[str, Any]]:
        """For each rank, the whole results. They differ only in what every rank has a copy of."""

    def options(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def operands(self, by_name: Mapping[str, _T], rank: int) -> dict[str, _T]:
        """Those that a rank has, by the names that it knows."""
        own = {name.removesuffix(on_rank("", rank)): each for name, each in by_name.items()}
        return {name: each for name, each in own.items() if " " not in name}


class ByAxis(Sharding):
    def axis(self, name: str) -> int | None:
        """Along which that tensor, or its gradient, is split."""
        arg, features = self.signature.find(name), self.parallelism.features
        if features and (axis := arg.axis(features)) is not None:
            return axis
        if self._is_averaged(name):
            return 0
        return None if self.parallelism.tokens is Tokens.WHOLE else arg.axis("tokens")

    def unlike(self, sample: Sample) -> Sample:
        def scaled(name: str, tensor: Tensor) -> Tensor:
            if (axis := self.axis(name)) is None or not tensor.is_floating_point():
                return tensor
            # A weight is large where the activations are small, so that every rank's sum counts.
            first = name in self.signature.params
            parts = enumerate(tensor.chunk(self.ranks, axis), first)
            return torch.cat([part * _GAINS[index % len(_GAINS)] for index, part in parts], axis)

        return self._mapped(scaled, sample)

    def share(self, sample: Sample, rank: int) -> Sample:
        def own(name: str, tensor: Tensor) -> Tensor:
            axis = self.axis(name)
            return tensor if axis is None else tensor.chunk(self.ranks, axis)[rank].clone()

        return self._mapped(own, sample)

    def joined(self, sample: Sample, results: Sequence[Results]) -> list[dict[str, Any]]:
        whole = {}
        for name in results[0]:
            if (axis := self.axis(name)) is not None:
                parts = _concatenated([each.get(name) for each in results], axis)
                is_a_mean = self._is_averaged(name)
                whole[name] = parts * self.ranks if parts is not None and is_a_mean else parts
        return [{**own, **whole} for own in results]

    def _is_averaged(self, name: str) -> bool:
        is_a_parameter = name.removeprefix("grad_") in self.signature.params
        return is_a_parameter and self.parallelism.tokens is Tokens.BATCH

    def _mapped(self, change: Callable[[str, Tensor], Tensor], sample: Sample) -> Sample:
        params, grads = ({n: change(n, d[n]) for n in d} for d in (sample.params, sample.grads))
        return Sample(tuple(map(change, self.signature.args, sample.args)), params, grads)


class ByBatch(ByAxis):
    """Of a whole model. Each rank has a loss of its own, and its probes see its own tokens."""

    def joined(self, sample: Sample, results: Sequence[Results]) -> list[dict[str, Any]]:
        whole: dict[str, Any] = {}
        for name, first in results[0].items():
            parts = [each.get(name) for each in results]
            if isinstance(first, Probed):
                whole[name] = Probed(*(_concatenated(f, 0) for f in zip(*parts, strict=True)))
            elif name == OUTPUT:
                whole[name] = _concatenated([p[None] for p in parts if isinstance(p, Tensor)], 0)
        rest = [{name: own[name] for name in own if name not in whole} for own in results]
        return [whole | own for own in super().joined(sample, rest)]


class ByExpert(Sharding):
    """An expert's rows are in the order of the ranks that they come from."""

    def unlike(self, sample: Sample) -> Sample:
        x, splits = sample.args
        gains = torch.tensor(_GAINS)[self._sources(splits) % len(_GAINS), None]
        return Sample(((x * gains).to(x.dtype), splits), sample.params, sample.grads)

    def share(self, sample: Sample, rank: int) -> Sample:
        x, splits = sample.args
        own = self._sources(splits) == rank
        counts = torch.stack([each.sum() for each in own.split(splits.tolist())])
        grads = {name: grad[own] for name, grad in sample.grads.items()}
        return Sample((x[own], counts), self.operands(sample.params, rank), grads)

    def joined(self, sample: Sample, results: Sequence[Results]) -> list[dict[str, Any]]:
        whole: dict[str, Any] = {}
        places = self._sources(sample.args[1]).argsort(stable=True).argsort()
        for name in (OUTPUT, "grad_input"):
            if name in results[0]:
                rows = _concatenated([each[name] for each in results], 0)
                whole[name] = (
                    rows[places] if rows is not None and len(rows) == len(places) else rows
                )
        for rank, own in enumerate(results):
            for match in filter(None, map(_OF_AN_EXPERT.fullmatch, own)):
                whole[f"{match[1]}{int(match[2]) + rank * self._each}"] = own[match[0]]
        return [whole] * len(results)

    def options(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"num_gemms": self._each}

    def operands(self, by_name: Mapping[str, _T], rank: int) -> dict[str, _T]:
        matches = filter(None, map(_OF_AN_EXPERT.fullmatch, by_name))
        own = (match for match in matches if int(match[2]) // self._each == rank)
        return {f"{match[1]}{int(match[2]) % self._each}": by_name[match[0]] for match in own}

    @property
    def _each(self) -> int:
        return len(self.signature.weights) // self.ranks

    def _sources(self, splits: Tensor) -> Tensor:
        """Each row's rank. All have as many rows, and send some experts none."""
        rng = torch.Generator().manual_seed(zlib.crc32(repr(splits.tolist()).encode()))
        experts = torch.arange(len(splits)).repeat_interleave(splits)
        leaning = torch.rand(len(splits), generator=rng)[experts]
        order = (leaning + torch.rand(len(experts), generator=rng)).argsort().argsort()
        ranks = order * self.ranks // len(experts)
        return (experts * self.ranks + ranks).sort().values % self.ranks


def sharding_of(setting: Setting, signature: Signature, ranks: int) -> Sharding | None:
    if (parallelism := setting.variant.parallelism) is None:
        return None
    dense = ByBatch if signature.probes else ByAxis
    kind = ByExpert if parallelism.tokens is Tokens.ROUTED else dense
    return kind(parallelism, signature, ranks)


def _concatenated(parts: Sequence[Any], axis: int) -> Tensor | None:
    """A part of another shape stands for the whole, so that the oracle names that shape."""
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        return None
    odd = (part for part in parts if part.shape != parts[0].shape or part.dim() <= axis)
    first: Tensor | None = next(odd, None)
    return torch.cat(list(parts), axis) if first is None else first
