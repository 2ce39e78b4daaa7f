"""`paged_attention` on an FP8 cache, sequence by sequence, in steps that can each be replaced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case
from quantcheck.suites.mutants.plain.linears import Builder, to_fp8
from quantcheck.suites.mutants.plain.schemes import fitting


@dataclass(frozen=True)
class Paged:
    case: Case
    cast: Callable[[Tensor, torch.dtype], Tensor] = to_fp8
    is_written: Callable[[Tensor], Tensor] = lambda slots: slots >= 0
    pages_of: Callable[[Tensor], Tensor] = lambda entries: entries.long()
    written_with: str = "value"  # the scale by which the values are divided
    most_queries: int | None = None  # of a sequence, that it answers
    wider: int = 0  # than its window
    masked: float = -torch.inf  # the score of a key that is hidden
    sinks: Callable[[Tensor], Tensor] = lambda sinks: sinks
    capped: Callable[[Tensor, float], Tensor] = lambda scores, cap: cap * (scores / cap).tanh()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *places: Tensor) -> Tensor:
        table, starts, lengths, slots = places
        self._write("key", key, slots, "key")
        self._write("value", value, slots, self.written_with)
        queries = query.float() * self.case.scales.get("query", 1.0)
        result = torch.zeros_like(query, dtype=self.case.dtype)
        for entries, start, end, length in zip(table, starts, starts[1:], lengths, strict=False):
            result[start:end] = self._attend(queries[start:end], self.pages_of(entries), length)
            result[start:end][self.most_queries or len(query) :] = 0
        return result

    def _write(self, name: str, rows: Tensor, slots: Tensor, scale: str) -> None:
        params, kept = self.case.params, self.is_written(slots)
        rows, slots, cache = rows[kept].float(), slots[kept], params[f"{name}_cache"].flatten(0, 1)
        decode: Any = self.case.scales.get(scale)
        if f"{name}_scales" in params:
            decode = fitting(rows.abs().amax(dim=-1, keepdim=True), self.case.recipe.input.max)
            params[f"{name}_scales"].flatten(0, 1)[slots] = decode
        cache[slots] = (
            rows.to(cache.dtype) if decode is None else self.cast(rows / decode, cache.dtype)
        )

    def _read(self, name: str, pages: Tensor, positions: Tensor, heads: int) -> Tensor:
        params, size = self.case.params, self.case.params["key_cache"].shape[1]
        index = pages[positions // size], positions % size
        decode = self.case.scales.get(name, 1.0)
        if f"{name}_scales" in params:
            decode = params[f"{name}_scales"][index]
        rows = (params[f"{name}_cache"][index].float() * decode).transpose(0, 1)
        return rows.repeat_interleave(heads // len(rows), dim=0)

    def _attend(self, rows: Tensor, pages: Tensor, length: Tensor) -> Tensor:
        options, (count, heads, size) = self.case.options, rows.shape
        window = options["window"] or int(length)
        positions = torch.arange(int(length), device=rows.device)
        own = positions[len(positions) - count :, None]
        positions = positions[positions > length - count - window]
        keys, values = (self._read(name, pages, positions, heads) for name in ("key", "value"))
        scores = rows.transpose(0, 1) @ keys.mT / size**0.5
        if options["soft_cap"]:
            scores = self.capped(scores, options["soft_cap"])
        hidden = (positions > own) | (positions <= own - window - self.wider)
        scores = scores.masked_fill(hidden, self.masked)
        if options["sinks"]:
            sinks = self.sinks(self.case.params["sinks"]).float()[:, None, None]
            scores = torch.cat([scores, sinks.expand(-1, count, 1)], dim=-1)
        return torch.transpose(scores.softmax(dim=-1)[..., : len(positions)] @ values, 0, 1)


def paged(**changes: Any) -> Builder:
    return lambda case: Paged(case, **changes)
