"""`paged_attention`: f(query, key, value, block_table, starts, lengths, slots).

It writes the new keys and values into the caches among its parameters, and then attends to those.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.ops.attention import CACHE_SCALES, HEADS, POSITIVE, AttentionOp
from quantcheck.harness.ops.base import Drawing, Expected, History, Op, Sample, Setting, Work
from quantcheck.harness.ops.dimensions import TOKENS, Dimension, RealSize
from quantcheck.harness.ops.inputs.families import FOR_PAGES, Family, Fill
from quantcheck.harness.ops.inputs.layouts import poisoned
from quantcheck.harness.ops.paging import (
    CHUNK,
    MIXED_SEQUENCES,
    PAGE_SIZE,
    Batch,
    draw_batch,
    pages_for,
    set_aside,
    shared_slots,
)
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature, Sizes
from quantcheck.harness.ops.variants import PAST_INT32, Variant, by_name
from quantcheck.harness.oracle.attention import AttentionExpectation, Segment
from quantcheck.harness.oracle.cache import CacheExpectation, values_at
from quantcheck.harness.oracle.cast import CastExpectation
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.prequantized import read, store
from quantcheck.harness.oracle.verdict import Expectation
from quantcheck.harness.spec.axes import BASE
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.formats import FLOAT16
from quantcheck.harness.spec.recipes import Cast, Recipe, ScaleRule
from quantcheck.harness.spec.subject import Scaled

_CACHES = ("key", "value")
_BOTH = ("bf16", "fp8_static")
_QUERY_SCALE = 97 * 2.0**-12
_TOKENS, _SEQUENCES_IN_DECODE = 48, 6  # in the usual call. Others have up to twice as many
_SCATTERING = 8
_QUERIES = Dimension("tokens", "tokens", TOKENS.threshold)
_SEQUENCES = Dimension("sequences", "tokens", 1024)
_LONG_CHUNK = Dimension("new tokens in a sequence", "tokens", 1024)
_SLOTS = Dimension("slots", "slots", TOKENS.threshold)
_PAGES = Dimension("pages", "pages", 2**15, tail=16, block=16)


def _variant(name: str, *, quick: bool = False, **options: object) -> Variant:
    return Variant(name, tuple(options.items()), recipes=_BOTH, quick=quick)


class PagedAttention(AttentionOp):
    name = "paged_attention"
    families = FOR_PAGES
    dims = _QUERIES, _SLOTS, HEADS, _PAGES
    has_gemm = False  # a cache is decoded before its products, so any GPU can run any recipe
    recipes = (*_BOTH, "w8a8_fp8", "w8a8_int8", "nvfp4")
    defaults = Op.defaults | {
        "heads": 6,
        "key_value_heads": 2,
        "head_size": 64,
        "slots": 150,
        "phase": "chunked",
        "window": None,
        "sinks": False,
        "soft_cap": None,
        "fp8_queries": False,
    }
    variants = by_name(
        Variant(BASE),
        Variant("float16", dtype=FLOAT16, recipes=("fp8_static",), quick=False),
        replace(PAST_INT32, recipes=_BOTH),
        replace(_variant("prefill", phase="prefill"), real_sizes=True),
        replace(_variant("decode", quick=True, phase="decode"), shapes="dynamic", real_sizes=True),
        _variant("mixed", quick=True, phase="mixed"),
        _variant("shared_pages", shared_pages=True),
        _variant("scattered_pages", scattered_pages=True),
        _variant("padded", padded=True),
        _variant("sliding_window", quick=True, window=40),
        _variant("sinks", sinks=True),
        _variant("soft_cap", soft_cap=30.0),
        _variant("head_size_128", head_size=128),
        replace(
            _variant("fp8_queries", fp8_queries=True),
            recipes=("fp8_static",),
            needs_static_scale=True,
        ),
    )

    def refusal(self, recipe: Recipe) -> str | None:
        cast = recipe.input
        if cast.zero_point:
            return "its cache has no place for zero points"
        if cast.rule in (ScaleRule.NONE, ScaleRule.STATIC) or cast.block[0] == 1:
            return None
        return "each scale of its input must be static, or belong to one row"

    def adjust(self, setting: Setting) -> Setting:
        cast = replace(setting.recipe.input, hadamard=False)
        return replace(setting, recipe=replace(setting.recipe, input=cast, grad_output=None))

    def scales(self, setting: Setting) -> dict[str, float]:
        rule = setting.recipe.input.rule
        if rule.two_level:  # which a block's scale multiplies by up to 448
            return {name: scale / 8 for name, scale in CACHE_SCALES.items()}
        query = {"query": _QUERY_SCALE} if self.options(setting)["fp8_queries"] else {}
        return CACHE_SCALES | query if rule is ScaleRule.STATIC else {}

    def signature(self, setting: Setting) -> Signature:
        options, rule = self.options(setting), (setting.drawn or setting).recipe.input.rule
        sequences = "tokens" if options["phase"] == "decode" else "sequences"
        fields = ("cache",) if rule in (ScaleRule.NONE, ScaleRule.STATIC) else ("cache", "scales")
        caches = {f"{name}_cache": tuple(f"{name}_{each}" for each in fields) for name in _CACHES}
        return Signature(
            args={
                "query": Arg("tokens heads head_size"),
                **dict.fromkeys(_CACHES, Arg("tokens ...")),
                "block_table": Arg(f"{sequences} ...", positions="pages"),
                "starts": Arg(sequences),  # and the last one's end
                "lengths": Arg(sequences),
                "slots": Arg("tokens", positions="pages", per_position=PAGE_SIZE),
            },
            params={name: Arg("pages ...") for names in caches.values() for name in names}
            | ({"sinks": Arg("heads")} if options["sinks"] else {}),
            results={OUTPUT: Arg("tokens heads head_size")},
            caches=caches,
        )

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        options, first = self.options(setting), setting.token_counts[0]
        decodes = options["phase"] == "decode"
        sequences = 2 * _SEQUENCES_IN_DECODE if decodes else MIXED_SEQUENCES
        spread = _SCATTERING if options.get("scattered_pages") else 1
        return {
            "tokens": (tokens or first) * (_SEQUENCES_IN_DECODE if decodes else _TOKENS) // first,
            "slots": options["slots"],
            "pages": 1 + spread * sequences * pages_for(self.defaults["slots"]),
            **{name: options[name] for name in ("heads", "head_size")},
        }

    def real_sizes(self, setting: Setting) -> list[RealSize]:
        def call(dimension: Dimension, family: Family = FOR_PAGES[0], **options: int) -> RealSize:
            heads = {} if dimension is HEADS else {"heads": 2, "key_value_heads": 1}
            others = {"tokens": 4 if decodes else 12, **heads}
            return RealSize((dimension,), others, (*(heads | options).items(),), family)

        decodes = self.options(setting)["phase"] == "decode"
        if setting.variant.past_int32:  # in each of the two caches
            return [call(replace(_PAGES, threshold=2**21))]
        queries = [call(_QUERIES, slots=72), call(_LONG_CHUNK, slots=_LONG_CHUNK.size + 40)]
        if self.options(setting)["phase"] == "prefill":
            return queries
        return [
            *([call(_SEQUENCES, slots=24)] if decodes else queries),
            call(_SLOTS, POSITIVE),
            call(HEADS, slots=24),
            call(_PAGES),
        ]

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        options, sizes = self.options(setting), call.sizes(call=True)
        tokens, spare = sizes.get("tokens", self.sizes(setting, None)["tokens"]), set_aside(options)
        if tokens <= spare:
            raise Unsupported(f"this variant needs more than {spare} tokens")
        if sizes.get("slots", options["slots"]) <= shared_slots(options):
            raise Unsupported(f"this variant needs more than {shared_slots(options)} slots")
        if options["phase"] == "prefill" and sizes.get("slots", 0) > tokens:
            raise Unsupported("in a prefill, no sequence has more slots than there are tokens")
        if "slots" not in sizes and options["phase"] != "decode":
            longest = min(tokens, _LONG_CHUNK.size) + options["slots"]
            call = replace(call, options=(*call.options, ("slots", longest)))
        return super().judgeable(setting, call)

    def oracle_values(self, setting: Setting, sizes: Sizes) -> int:
        """Only the last sequence is long, but for a benchmark's."""
        options, tokens, slots = self.options(setting), sizes["tokens"], sizes["slots"]
        decodes, size = options["phase"] == "decode", max(int(options["head_size"]), CHUNK)
        each = slots if setting.real_size and setting.real_size.timed else self.defaults["slots"]
        others: int = (tokens - 1) * each // (2 if decodes else CHUNK)
        return sizes["heads"] * (
            slots * max(size, 1 if decodes else min(tokens, slots)) + others * size
        )

    def draw(self, drawing: Drawing) -> Sample:
        setting, family, options = drawing.setting, drawing.family, self.options(drawing.setting)
        tokens, size = drawing.sizes["tokens"], options["head_size"]
        batch, pages = draw_batch(drawing, options)
        counts, lengths = batch.counts, batch.lengths
        old = batch.slots(torch.zeros_like(counts), lengths - counts)
        new, padding = batch.slots(lengths - counts, lengths), tokens - int(counts.sum())

        def rows(fill: Fill, name: str, count: int, heads: int) -> Tensor:
            canvas = drawing.canvas((count or 1, heads * size), self._cast(setting, name))
            return fill(canvas)[:count].view(count, heads, size).to(setting.dtype)

        query = rows(family.input, "query", tokens, options["heads"])
        args = [store(query.flatten(1), self._cast(setting, "query")).data.view(query.shape)]
        params, heads = {}, options["key_value_heads"]
        for name, fill in zip(_CACHES, (family.weight, family.grad_output), strict=True):
            each = [rows(fill, name, length, heads) for length in lengths.tolist()]
            if name == "key" and family == POSITIVE:
                _repel(each[-1])
            parts = [s.split([len(s) - n, n]) for s, n in zip(each, counts.tolist(), strict=True)]
            cached, fresh = map(torch.cat, zip(*parts, strict=True))
            args.append(torch.cat([fresh, rows(fill, name, padding, heads)]))
            # The new rows come too, since a batch may have no others to give the shapes.
            stored = store(torch.cat([cached, fresh[:1]]).flatten(0, 1), self._cast(setting, name))
            for field, held in zip(drawing.signature.caches[f"{name}_cache"], stored, strict=False):
                assert held is not None
                params[field] = _paged(held.unflatten(0, (-1, heads))[:-1], old, pages)
        if options["sinks"]:  # from far below the usual scores to above them
            params["sinks"] = torch.linspace(9, -2, options["heads"]).to(setting.dtype)
        places = (each.int() for each in (batch.table, F.pad(counts.cumsum(0), (1, 0)), lengths))
        return Sample((*args, *places, F.pad(new, (0, padding), value=-1)), params)

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        options, drawn = self.options(setting), setting.drawn or setting
        query, key, value, table, starts, lengths, slots = sample.args
        batch, real = Batch(starts.diff().long(), lengths.long(), table.long()), int(starts[-1])
        first = batch.first_seen(options["window"])
        seen, sizes = batch.slots(first, batch.lengths), (batch.lengths - first).tolist()
        tensors: dict[str, Expectation] = {}
        cached = []
        for name, new in zip(_CACHES, (key, value), strict=True):
            cache, cast = f"{name}_cache", self._cast(drawn, name)
            before = Scaled(*(sample.params[n] for n in self.signature(setting).caches[cache]))
            operand = Operand(new[:real].flatten(0, 1), self._cast(setting, name))
            rows = CastExpectation(setting.suppose(f"the input's {name}s", operand), False)
            tensors[cache] = CacheExpectation(before, slots[:real], cast, rows)
            # Attention is judged on what the subject wrote, whichever legal codes those are.
            cached.append(values_at(sample.written[cache], seen, cast).split(sizes))
        cast, group = self._cast(drawn, "query"), query.shape[1] // key.shape[1]
        queries = read(query[:real], cast.format) * (cast.static_scale or 1.0)
        segments = [
            Segment(
                rows.transpose(0, 1), *(t.transpose(0, 1).repeat_interleave(group, 0) for t in kv)
            )
            for rows, *kv in zip(queries.split(batch.counts.tolist()), *cached, strict=True)
            if len(rows)
        ]
        tensors[OUTPUT] = AttentionExpectation(
            segments,
            causal=True,
            dtype=setting.variant.dtype,
            padding=len(query) - real,
            window=options["window"],
            sinks=sample.params["sinks"].double() if options["sinks"] else None,
            soft_cap=options["soft_cap"],
            weights=cast.format if options["fp8_queries"] else None,
        )
        return Expected(tensors)

    def specified(self, setting: Setting, sample: Sample, result: Any) -> Any:
        return result[: int(sample.args[4][-1])] if isinstance(result, Tensor) else result

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        query, key, value, _, starts, lengths, _ = sample.args
        counts, lengths = starts.diff().long(), lengths.long()
        pairs = int((counts * lengths - counts * (counts - 1) // 2).sum())
        slot = sum(sample.params[name][0, 0].nbytes for name in self.signature(setting).written)
        moved = 2 * query.nbytes + key.nbytes + value.nbytes + slot * int(lengths.sum())
        return Work(4 * pairs * query[0].numel(), 0, moved)

    def _cast(self, setting: Setting, name: str) -> Cast:
        scale = self.scales(setting).get(name)
        if name == "query" and scale is None:
            return Cast(setting.variant.dtype, ScaleRule.NONE)
        return replace(setting.recipe.input, static_scale=scale)


def _repel(keys: Tensor) -> None:
    """Positive queries then see only a page at the start, a quarter, the middle and the end."""
    pages = torch.arange(len(keys)) // PAGE_SIZE
    last = int(pages[-1])
    keys[~torch.isin(pages, torch.tensor([0, last // 4, last // 2, last - 1, last]))] = -6.0


def _paged(rows: Tensor, slots: Tensor, pages: int) -> Tensor:
    """Every other slot is poisoned, and so is all of page 0."""
    cache = poisoned(rows, (pages * PAGE_SIZE, *rows.shape[1:]))
    kept = slots >= PAGE_SIZE
    # Of sequences that share a slot, the last one's row counts.
    last = torch.full((len(cache),), -1).scatter_reduce(0, slots, torch.arange(len(slots)), "amax")
    cache.view(torch.uint8)[slots[kept]] = rows.view(torch.uint8)[last[slots[kept]]]
    return torch.unflatten(cache, 0, (pages, PAGE_SIZE))
