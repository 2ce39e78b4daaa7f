"""`attention`: f(query, keys, values, starts, lengths), over a cache, for prefill and decode."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Expected, History, Op, Sample, Setting, Work
from quantcheck.harness.ops.dimensions import MANY_FEATURES, TOKENS, Dimension, RealSize
from quantcheck.harness.ops.inputs import patterns
from quantcheck.harness.ops.inputs.families import FOR_ATTENTION, Family, Fill
from quantcheck.harness.ops.inputs.layouts import TRANSPOSED, Layout
from quantcheck.harness.ops.routing import route
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature, Sizes
from quantcheck.harness.ops.variants import PAST_INT32, Variant, by_name
from quantcheck.harness.oracle.attention import AttentionExpectation, Encoding, Segment
from quantcheck.harness.oracle.prequantized import read, store
from quantcheck.harness.spec.axes import BASE
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.formats import FLOAT16
from quantcheck.harness.spec.recipes import Cast, Recipe, ScaleRule
from quantcheck.harness.spec.workloads import DECODE, INFER

# Decode factors: unlike, and no powers of two.
CACHE_SCALES = {"key": 109 * 2.0**-13, "value": 83 * 2.0**-18}
_BOTH = ("bf16", "fp8_static")
_TOKENS_FOR_EACH_DECODING_SEQUENCE = 32


def _repelling(keys: Tensor) -> Tensor:
    """Against positive queries, these get weights far below any rounding."""
    lowest = torch.finfo(keys.dtype).min if keys.itemsize == 1 else -6.0
    return torch.full(keys.shape, lowest).to(keys.dtype)


_BLOCK = 64
_GROUP = 3  # the heads that share a key head
_MOST_VALUES = 2**26
# The fillers are queries that come before their sequence's first key.
_QUERIES = replace(TOKENS, tail=_BLOCK, block=_BLOCK)
_SLOTS = Dimension("slots", "slots", TOKENS.threshold, _BLOCK, _BLOCK)
_SEQUENCES = Dimension("sequences", "tokens", 1024)
HEADS = Dimension("heads", "heads", MANY_FEATURES // _BLOCK, tail=2)
_USUAL = FOR_ATTENTION[0]
POSITIVE = replace(_USUAL, input=replace(_USUAL.input, pattern=patterns.around_one))


def _variant(name: str, *, quick: bool = False, **options: object) -> Variant:
    return Variant(name, tuple(options.items()), recipes=_BOTH, quick=quick)


def _fused(name: str, *, quick: bool, **options: object) -> Variant:
    variant = _variant(name, quick=quick, output_scale=True, **options)
    return replace(variant, recipes=("fp8_static",), needs_quantization=True)


class AttentionOp(Op):
    """What attention has over either kind of cache."""

    layouts: tuple[Layout, ...] = (TRANSPOSED,)
    passes: Mapping[str, str] = MappingProxyType({INFER: BASE, DECODE: "decode"})

    @property
    def sizable(self) -> tuple[Dimension, ...]:
        keys = "tokens", "slots", "heads", "key_value_heads", "head_size"
        return tuple(Dimension(key, key, 0) for key in keys)

    def options(self, setting: Setting) -> dict[str, Any]:
        options = super().options(setting)
        given = {each.key for each in setting.real_size.dimensions} if setting.real_size else ()
        if HEADS.key in given and "key_value_heads" not in given:
            heads = options["heads"]
            options["key_value_heads"] = heads if heads % _GROUP else heads // _GROUP
        return options

    def unit_of(self, setting: Setting, dimension: Dimension) -> int:
        return 16 if dimension.key == "head_size" else 1

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        call = replace(call, family=_USUAL)
        setting = replace(setting, real_size=call)
        sizes = {**self.sizes(setting, None), **call.sizes(call=True)}
        heads, shared = (self.options(setting)[key] for key in ("heads", "key_value_heads"))
        if heads % shared:
            raise Unsupported(f"{shared} key-value heads cannot serve {heads} heads")
        if self.oracle_values(setting, sizes) > _MOST_VALUES:
            raise Unsupported("too large for the oracle, which needs every score and every key")
        return call

    @abstractmethod
    def oracle_values(self, setting: Setting, sizes: Sizes) -> int:
        """About how many scores and keys the oracle holds at once."""


class Attention(AttentionOp):
    name = "attention"
    timed_variants: tuple[str, ...] = "output_scale", "output_scale_only"
    families = FOR_ATTENTION
    dims = _QUERIES, _SLOTS, HEADS
    recipes: tuple[str, ...] | None = _BOTH
    output_scale = 71 * 2.0**-19  # which clips a few of the usual values
    defaults = Op.defaults | {
        "causal": True,
        "heads": 6,
        "key_value_heads": 2,
        "head_size": 64,
        "slots": 200,
        "decode": False,
        "fp8_cache": True,
        "output_scale": False,
    }
    variants = by_name(
        Variant(BASE),
        Variant("float16", dtype=FLOAT16, recipes=("fp8_static",)),
        replace(PAST_INT32, recipes=_BOTH),
        _variant("non_causal", quick=True, causal=False),
        replace(_variant("decode", quick=True, decode=True), shapes="dynamic", real_sizes=True),
        _variant("long_context", decode=True, slots=4096, heads=4, key_value_heads=1),
        _variant("multi_head", heads=3, key_value_heads=3),
        _variant("multi_query", heads=4, key_value_heads=1),
        _variant("head_size_128", head_size=128),
        _variant("head_size_80", head_size=80),
        _fused("output_scale", quick=True),
        _fused("output_scale_only", quick=False, fp8_cache=False),
    )

    def refusal(self, recipe: Recipe) -> str | None:
        cast = recipe.input
        if not recipe.quantizes or (cast.rule is ScaleRule.STATIC and cast.format.bits == 8):
            return None
        return "its input must have eight bits and a static scale"

    def options(self, setting: Setting) -> dict[str, Any]:
        options = super().options(setting)
        return options | {"fp8_cache": options["fp8_cache"] and setting.recipe.quantizes}

    def scales(self, setting: Setting) -> dict[str, float]:
        options = self.options(setting)
        output = {"output": self.output_scale} if options["output_scale"] else {}
        return (CACHE_SCALES if options["fp8_cache"] else {}) | output

    def signature(self, setting: Setting) -> Signature:
        sequences = "tokens" if self.options(setting)["decode"] else "sequences"
        rows, cache = "tokens heads head_size", f"{sequences} slots ..."
        return Signature(
            args={
                "query": Arg(rows),
                "keys": Arg(cache, fillers={"slots": _repelling}),
                "values": Arg(cache),
                "starts": Arg(sequences, positions="tokens"),  # and the last one's end
                "lengths": Arg(sequences, positions="slots"),
            },
            results={OUTPUT: Arg(rows, dtype=self._cast(setting, "output").format)},
        )

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        options, tokens = self.options(setting), tokens or setting.token_counts[0]
        tokens //= _TOKENS_FOR_EACH_DECODING_SEQUENCE if options["decode"] else 1
        heads, size = options["heads"], options["head_size"]
        reported = {"tokens": tokens, "slots": options["slots"], "width": heads * size}
        return reported | {"heads": heads, "head_size": size}

    def real_sizes(self, setting: Setting) -> list[RealSize]:
        def call(dimension: Dimension, tokens: int, family: Family, **options: int) -> RealSize:
            heads = {} if dimension is HEADS else {"heads": 2, "key_value_heads": 1}
            others = heads | {"slots": _BLOCK} | options
            return RealSize((dimension,), {"tokens": tokens}, tuple(others.items()), family)

        if setting.variant.past_int32:  # in each of the two caches
            slots = replace(_SLOTS, threshold=2**20)
            return [call(slots, 4, POSITIVE, heads=8, key_value_heads=8)]
        decodes = self.options(setting)["decode"]
        return [
            call(_SEQUENCES, 0, _USUAL, slots=16) if decodes else call(_QUERIES, 0, _USUAL),
            call(_SLOTS, 4 if decodes else 8, POSITIVE),
            call(HEADS, 4 if decodes else 8, _USUAL, slots=16),
        ]

    def oracle_values(self, setting: Setting, sizes: Sizes) -> int:
        tokens, size = sizes["tokens"], self.options(setting)["head_size"]
        sequences = tokens if self.options(setting)["decode"] else 4
        return sizes["heads"] * sizes["slots"] * max(tokens, sequences * size)

    def draw(self, drawing: Drawing) -> Sample:
        setting, family, options = drawing.setting, drawing.family, self.options(drawing.setting)
        size, slots = options["head_size"], options["slots"]
        counts, lengths = self._lengths(drawing)

        def heads(fill: Fill, name: str, rows: int, count: int) -> Tensor:
            cast = self._cast(setting, name)
            matrix = fill(drawing.canvas((rows, count * size), cast))
            return store(matrix.float(), cast).data.view(rows, count, size)

        query = heads(family.input, "query", drawing.sizes["tokens"], options["heads"])
        caches = []
        for name, fill in (("key", family.weight), ("value", family.grad_output)):
            each = [heads(fill, name, slots, options["key_value_heads"]).float() for _ in lengths]
            unfilled = (torch.arange(slots) >= lengths[:, None])[:, :, None, None]
            fmt = self._cast(setting, name).format
            cache = torch.stack(each).masked_fill(unfilled, torch.nan if fmt.has_nan else fmt.max)
            caches.append(cache.to(getattr(torch, fmt.torch_name)))
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        return Sample((query, *caches, starts.int(), lengths.int()))

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        expectation = self.attended(setting, sample)
        if scale := self.scales(setting).get("output"):
            encoding = Encoding(self._cast(setting, "output"), scale)
            expectation = replace(expectation, output=encoding)
        return Expected({OUTPUT: expectation})

    def attended(self, setting: Setting, sample: Sample) -> AttentionExpectation:
        query, keys, values, starts, lengths = sample.args[:5]
        options, scales = self.options(setting), self.scales(setting)

        def decoded(name: str, filled: Tensor) -> Tensor:
            matrix = read(filled, self._cast(setting, name).format) * scales.get(name, 1.0)
            return matrix.transpose(0, 1).repeat_interleave(query.shape[1] // keys.shape[2], dim=0)

        segments = [
            Segment(
                rows.double().transpose(0, 1),
                decoded("key", keys[index, : lengths[index]]),
                decoded("value", values[index, : lengths[index]]),
            )
            for index, rows in enumerate(query.split(starts.diff().tolist()))
        ]
        return AttentionExpectation(segments, options["causal"], setting.variant.dtype)

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        """Of the keys that queries really see, not of the cache's capacity."""
        query, keys, _, starts, lengths = sample.args[:5]
        counts, lengths = starts.diff().long(), lengths.long()
        pairs = counts * lengths
        if self.options(setting)["causal"]:
            seeing = counts.minimum(lengths)
            pairs = seeing * lengths - seeing * (seeing - 1) // 2
        cached = 2 * int(lengths[counts > 0].sum()) * keys[0, 0].nbytes
        dtype = self.signature(setting).results[OUTPUT].dtype or setting.variant.dtype
        written = query.numel() * getattr(torch, dtype.torch_name).itemsize
        return Work(4 * int(pairs.sum()) * sizes["width"], 0, query.nbytes + cached + written)

    def _cast(self, setting: Setting, name: str) -> Cast:
        if scale := self.scales(setting).get(name):
            return replace(setting.recipe.input, static_scale=scale)
        return Cast(setting.variant.dtype, ScaleRule.NONE)

    def _lengths(self, drawing: Drawing) -> tuple[Tensor, Tensor]:
        """Each sequence's queries and filled slots. One has no prefix, and one fills its cache."""
        setting, family, rng = drawing.setting, drawing.family, drawing.rng
        options, tokens = self.options(setting), drawing.sizes["tokens"]
        slots, counts = options["slots"], torch.ones(tokens, dtype=torch.int64)
        if not options["decode"]:
            counts = route(family, 4, tokens, 1, 0, rng)
        rows = setting.stretched("tokens")
        if rows or setting.stretched("slots") or (setting.real_size and setting.real_size.timed):
            counts = rows.groups if rows else counts
            return counts, torch.full_like(counts, slots)
        lengths = (counts + torch.randint(slots, counts.shape, generator=rng) // 2).clamp(max=slots)
        lengths[0], lengths[-1] = counts[0].clamp(max=slots), slots
        if family.empty_caches:  # as the sequences that pad a captured batch have
            lengths[1], lengths[2] = 0, counts[2].clamp(max=slots) // 2
        return counts, lengths
