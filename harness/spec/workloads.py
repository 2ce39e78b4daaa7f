"""What is timed: an op at the sizes of a real model's layer, in one of the passes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.models import Model

LINEAR, GROUPED = USUAL_OPS = "linear", "grouped_linear"
BASELINE = "bf16"  # the recipe that speed-ups are over
INFER, TRAIN, DECODE = PASSES = "infer", "train", "decode"
TORCH_SUBJECTS = ("torch", "torch_plain")
UNFUSED = "+unfused"  # ends the name of a workload that is compiled without the subject's pass
CPU_DIVISOR = 16
SCALED_DOWN = f"_div{CPU_DIVISOR}"
_LARGEST_ELEMENTS = 2**31
_UNIT = 32  # a scaled-down width is a multiple of MX's block
_SLOTS = 2048
_HELD_EXPERTS = 8  # by one rank


class Tokens(NamedTuple):
    on_gpu: tuple[int, ...]
    on_cpu: tuple[int, ...]


# From a batch that decodes to a long prefill. Only the two largest are trained on.
_DENSE = Tokens((32, 256, 2048, 16384), (32, 128, 256))
# A decoding batch leaves an expert less than one block of rows.
_ROUTED = Tokens(_DENSE.on_gpu[1:], _DENSE.on_cpu[1:])
_ATTENDING = Tokens((128, 512, _SLOTS), (8, 32, _SLOTS // CPU_DIVISOR))
_DECODING = Tokens((2, 8, 32), (2, 8, 32))


class Layer(NamedTuple):
    name: str
    widths: tuple[int, ...]  # the op's dimensions after the tokens, which a CPU scales down
    counts: tuple[int, ...] = ()  # those that follow, which it does not
    tokens: Tokens = _DENSE


def _dense(model: Model) -> list[Layer]:
    width, shared = (heads * model.head_size for heads in (model.heads, model.key_value_heads))
    return [
        Layer("qkv", (model.dim, width + 2 * shared)),
        Layer("out", (width, model.dim)),
        Layer("gate_up", (model.dim, 2 * model.hidden)),
        Layer("down", (model.hidden, model.dim)),
    ]


def _experts(model: Model) -> list[Layer]:
    """The grouped ops have four, as one of several ranks holds them."""
    prefix, hidden = "expert_" * bool(model.hidden), model.expert_hidden
    return [
        Layer(f"{prefix}gate_up", (model.dim, 2 * hidden), tokens=_ROUTED),
        Layer(f"{prefix}down", (hidden, model.dim), tokens=_ROUTED),
    ]


def _attention(model: Model) -> list[Layer]:
    """One key-value head with its queries, as a rank holds it. The oracle needs every score."""
    heads = model.heads // (model.key_value_heads or 1)
    return [Layer("attention", (_SLOTS,), (heads, 1, model.head_size), _ATTENDING)]


def _block(model: Model) -> list[Layer]:
    heads = model.heads // (model.key_value_heads or 1), 1, model.head_size
    return [Layer("block", (model.dim, model.hidden, model.vocabulary), heads)]


def _stream(model: Model) -> list[Layer]:
    return [Layer("stream", (model.dim,))] * bool(model.hidden)


def _mixture(model: Model) -> list[Layer]:
    return [
        Layer("experts", (model.dim, model.expert_hidden), (min(model.experts, _HELD_EXPERTS),))
    ]


_LAYERS: Mapping[str, Callable[[Model], list[Layer]]] = MappingProxyType(
    {
        **dict.fromkeys((LINEAR, "gemm"), _dense),
        **dict.fromkeys((GROUPED, "grouped_gemm"), _experts),
        **dict.fromkeys(("attention", "attention_quant", "paged_attention"), _attention),
        "layernorm_linear": lambda model: _dense(model)[::2],
        "layernorm_mlp": lambda model: [Layer("mlp", (model.dim, model.hidden))],
        "activation_quant": lambda model: [Layer("hidden", (model.hidden,))],
        "moe": _mixture,
        "train_step": _block,
    }
)


class Workload(NamedTuple):
    layer: str
    op: str
    sizes: tuple[int, ...]  # of the op's dimensions, in their order
    passes: str
    variant: str = ""  # the op's, in place of the one that the pass has
    unfused: bool = False

    @property
    def name(self) -> str:
        """A benchmark's row has this as its variant."""
        changes = f"+{self.variant}" * bool(self.variant) + UNFUSED * self.unfused
        return f"{self.layer}@{'x'.join(map(str, self.sizes))}.{self.passes}{changes}"

    @property
    def tokens(self) -> int:
        return self.sizes[0]

    @property
    def trains(self) -> bool:
        return self.passes == TRAIN

    @property
    def is_scaled_down(self) -> bool:
        return self.layer.endswith(SCALED_DOWN)


def parse(text: str, op: str = LINEAR, passes: Sequence[str] = PASSES) -> list[Workload]:
    """Sizes with an x between them, or a workload's whole name."""
    pattern = rf"(?:([\w.]+)@)?(\d{{1,9}}(?:[x×,]\d{{1,9}}){{0,8}})(?:\.({'|'.join(PASSES)}))?"
    plain = (whole := text.replace(" ", "")).removesuffix(UNFUSED)
    found = re.fullmatch(pattern + r"(?:\+(\w+))?", plain, re.IGNORECASE)
    sizes = tuple(map(int, re.findall(r"\d+", found[2]))) if found else ()
    if not found or not all(sizes):
        raise UsageError(f"a shape is sizes from 1 on, such as 2048x4096x6144, and not {text!r}")
    if math.prod(sorted(sizes)[-2:]) > _LARGEST_ELEMENTS:
        raise UsageError(f"shape {text} has a matrix of more than 2^31 elements")
    wanted = [found[3].lower()] if found[3] else passes
    changes = found[4] or "", plain != whole
    return [Workload(found[1] or "custom", op, sizes, each, *changes) for each in wanted]


def sweep(
    model: Model,
    op: str,
    passes: Sequence[str],
    tokens: Sequence[int] = (),
    *,
    on_gpu: bool,
    quick: bool,
    trains_on_few: bool = False,
) -> Iterator[Workload]:
    """The quick tier takes the first layer. An op with none of its own gets the model's width."""
    layers = [each for each in _LAYERS.get(op, _stream)(model) if all(each.widths + each.counts)]
    for name, widths, counts, usual in layers[: 1 if quick else None]:
        if not on_gpu:
            name += SCALED_DOWN
            widths = tuple(-(-width // CPU_DIVISOR // _UNIT) * _UNIT for width in widths)
        for each in passes:
            own = _DECODING if each == DECODE else usual
            every = own.on_gpu if on_gpu else own.on_cpu
            for count in tokens or every:
                if each != TRAIN or trains_on_few or count >= every[-2]:
                    yield Workload(f"{model.name}.{name}", op, (count, *widths, *counts), each)
