"""Which tokens a batch of sequences has, and where their pages lie."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Options
from quantcheck.harness.ops.routing import route

PAGE_SIZE = 16
SEQUENCES = 4
MIXED_SEQUENCES = 6
CHUNK = 64  # of each sequence but the last, where the tokens are many
_USUAL_SLOTS = 150
_SHARED_PAGES = 2
_PADDING = 5
_DECODING = 4  # of the mixed sequences


class Batch(NamedTuple):
    counts: Tensor  # of each sequence's new tokens
    lengths: Tensor  # with those
    table: Tensor  # page 0 is nobody's

    def slots(self, starts: Tensor, stops: Tensor) -> Tensor:
        """Of these positions in each sequence in turn."""
        sequences = torch.repeat_interleave(sizes := stops - starts)
        positions = torch.arange(len(sequences)) - (sizes.cumsum(0) - stops)[sequences]
        return self.table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def first_seen(self, window: int | None) -> Tensor:
        """The first position in each sequence that one of its queries sees."""
        prefixes = self.lengths - self.counts
        return (prefixes - window + 1).clamp(min=0) if window else torch.zeros_like(prefixes)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def set_aside(options: Options) -> int:
    """The tokens that the last sequence cannot have, where it has as many as it can."""
    return _PADDING + 1 if options.get("padded") else _DECODING * (options["phase"] == "mixed")


def shared_slots(options: Options) -> int:
    return _SHARED_PAGES * PAGE_SIZE if options.get("shared_pages") else 0


def draw_batch(drawing: Drawing, options: Options) -> tuple[Batch, int]:
    """With the number of pages in its cache. The last sequence fills its row of the table."""
    rng, counts = drawing.rng, _counts(drawing, options)
    least = shared_slots(options)
    slots = max(options["slots"], least + int(counts.max()))
    room = (min(slots, _USUAL_SLOTS) - least - counts).clamp(min=0)
    prefixes = least + (torch.rand(counts.shape, generator=rng) * room).long()
    prefixes[0], prefixes[-1] = least, slots - counts[-1]
    prefixes[1:2] -= (prefixes + counts)[1:2] % PAGE_SIZE * (prefixes[1:2] >= least + PAGE_SIZE)
    if drawing.setting.real_size and drawing.setting.real_size.timed:
        prefixes = slots - counts
    lengths = counts if options["phase"] == "prefill" else counts + prefixes
    if options.get("padded"):
        lengths[-2] *= bool(counts[-2])
    entries = torch.arange(pages_for(slots))
    used = entries * PAGE_SIZE < lengths[:, None]
    pages = drawing.sizes["pages"]
    if stretched := drawing.setting.stretched("pages"):
        free = stretched.live[1:]
    else:
        free = torch.arange(1, pages := max(pages, int(used.sum()) + 1))
    chosen = free[torch.randperm(len(free), generator=rng)]
    if not stretched and not options.get("scattered_pages"):
        chosen = chosen[chosen <= used.sum()]
    batch = Batch(counts, lengths, used.long().masked_scatter(used, chosen))
    batch.table[:, : least // PAGE_SIZE] = batch.table[0, : least // PAGE_SIZE].clone()
    # A server frees the pages that have left the window.
    batch.table[entries < batch.first_seen(options["window"])[:, None] // PAGE_SIZE] = 0
    return batch, pages


def _counts(drawing: Drawing, options: Options) -> Tensor:
    tokens, phase = drawing.sizes["tokens"], options["phase"]
    if phase == "decode":
        return torch.ones(tokens, dtype=torch.int64)
    real = drawing.setting.real_size
    if real and (real.shape or real.timed or "slots" in dict(real.options)):
        return _with_a_long_chunk(tokens, options)
    if phase == "mixed":
        counts = torch.ones(MIXED_SEQUENCES, dtype=torch.int64)
        counts[1] = tokens // 3
        counts[4] += tokens - counts.sum()
        return counts
    if options.get("padded"):
        counts = route(drawing.family, SEQUENCES - 1, tokens - _PADDING, 1, 0, drawing.rng)
        return torch.cat([counts[:-1], counts.new_zeros(1), counts[-1:]])
    return route(drawing.family, SEQUENCES, tokens, 1, 0, drawing.rng)


def _with_a_long_chunk(tokens: int, options: Options) -> Tensor:
    """The last sequence has as many new tokens as its slots hold."""
    room, padded = options["slots"] - shared_slots(options), bool(options.get("padded"))
    last = min(room, tokens - set_aside(options))
    ones = [1] * (_DECODING if options["phase"] == "mixed" else 0)
    rest = torch.arange(tokens - last - len(ones) - _PADDING * padded) // min(CHUNK, room)
    return torch.tensor([*ones, *rest.bincount().tolist(), *[0] * padded, last])
