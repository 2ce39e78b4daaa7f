"""What an op declares: its dimensions, its signature and what is expected of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.ops.dimensions import Dimension, RealSize, each_in_turn, past_int32
from quantcheck.harness.ops.inputs.families import Family, Fill
from quantcheck.harness.ops.inputs.layouts import LAYOUTS, Layout
from quantcheck.harness.ops.inputs.patterns import Canvas, gaussian
from quantcheck.harness.ops.signature import OUTPUT, Signature, Sizes
from quantcheck.harness.ops.variants import COMMON, Variant
from quantcheck.harness.oracle.chain.activations import Activation, Own
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.llama import Probed as Probed
from quantcheck.harness.oracle.operand import Operand, Suppose, as_written
from quantcheck.harness.oracle.verdict import Expectation
from quantcheck.harness.spec.axes import BASE, DYNAMO_MODES, TRACED_MODES
from quantcheck.harness.spec.fallbacks import Fallback
from quantcheck.harness.spec.generations import Generation
from quantcheck.harness.spec.instructions import Accumulator
from quantcheck.harness.spec.recipes import RECIPES, Cast, Recipe
from quantcheck.harness.spec.workloads import INFER

# Amaxes by operand, for delayed scaling. A computed operand has one for each of its legal forms.
History = Mapping[str, tuple[float, ...]]


@dataclass(frozen=True)
class Setting:
    """All that inputs and the oracle depend on. Cells that share one share their verdicts."""

    recipe: Recipe
    variant: Variant
    accumulator: Accumulator
    suppose: Suppose = as_written
    real_size: RealSize | None = None  # the call that this setting's short problem stands for
    fixed_weights: bool = False  # the subject reads them once, when it is built
    drawn: "Setting | None" = None  # for which the inputs were drawn, if that is another
    laid_out_for: int = 1  # so many ranks, whose shares of the inputs differ in magnitude
    ranks: int = 1  # that run it, which are fewer after resuming

    @classmethod
    def on(
        cls, generation: Generation, recipe: Recipe, variant: Variant, fallback: Fallback
    ) -> "Setting":
        if fallback.is_option:
            variant = replace(variant, options=(*variant.options, (fallback.name, True)))
        recipe = generation.localise(recipe).with_casts(lambda cast: cast.beside(variant.dtype))
        if variant.nearest_rounding:
            recipe = recipe.with_casts(lambda cast: replace(cast, stochastic=False))
        return cls(recipe, variant, generation.accumulator(recipe))

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.variant.dtype.torch_name)
        return dtype

    @property
    def stored_dtype(self) -> torch.dtype:
        """Of the input and the parameters."""
        return torch.float32 if self.variant.autocast else self.dtype

    @property
    def token_counts(self) -> tuple[int, int, int]:
        one_block = max(self.recipe.input.block[1], self.recipe.alignment)
        first = one_block if self.variant.one_block else self.length(3)
        return first, self.length(6), self.length(5)

    def stretched(self, key: str) -> Dimension | None:
        """The dimension of this key, if the call has more of it than the oracle sees."""
        dimensions = self.real_size.dimensions if self.real_size else ()
        return next((each for each in dimensions if each.key == key and each.block), None)

    def repeats(self, key: str) -> Tensor:
        """For how many of the call's positions each of the oracle's stands. It broadcasts."""
        dimension = self.stretched(key)
        return dimension.repeats if dimension else torch.ones(1, dtype=torch.float64)

    def length(self, blocks: int) -> int:
        unit = max(64, self.laid_out_for * max(self.recipe.alignment, *self.recipe.input.block))
        return blocks * unit + self.variant.ragged * self.recipe.alignment

    def gemm(
        self, a: Operand, b: Operand, shape: torch.Size, bias: Tensor | None = None
    ) -> GemmExpectation:
        bias, early = None if bias is None else bias.double(), self.recipe.bfloat16_products
        return GemmExpectation(a, b, shape, self.variant.dtype, self.accumulator, bias, early)


@dataclass(frozen=True)
class Sample:
    """One call's values, on the CPU."""

    args: tuple[Tensor, ...]
    params: Mapping[str, Tensor] = field(default_factory=dict)
    grads: Mapping[str, Tensor] = field(default_factory=dict)  # of the outputs, by name
    probes: Mapping[str, Probed] = field(default_factory=dict)  # what they saw, once it has run
    written: Mapping[str, Any] = field(default_factory=dict)  # what it then left in its caches
    spelling: Own = Own()  # noqa: RUF009  (the subject's, of the op's activation)


@dataclass(frozen=True)
class Drawing:
    """Draws one sample's tensors in turn, in the shapes that the signature gives them."""

    setting: Setting
    signature: Signature
    family: Family
    sizes: Sizes
    rng: torch.Generator
    params: dict[str, Tensor] = field(default_factory=dict)  # those drawn so far

    def canvas(self, shape: Sequence[int], cast: Cast) -> Canvas:
        return Canvas(math.prod(shape[:-1]), shape[-1], cast, self.setting.variant.dtype, self.rng)

    def values(self, name: str, fill: Fill, role: str | None = None) -> Tensor:
        arg = self.signature.find(name)
        shape, cast = arg.shape(self.sizes), self.setting.recipe.casts[role or arg.role]
        return fill(self.canvas(shape, cast)).view(shape)

    def gain(self, fill: Fill) -> float:
        return fill.gain_in(self.setting.variant.dtype)

    def bias(self, name: str, beside: float) -> Tensor:
        """A third of the size of what it is added to."""
        return self.values(name, Fill(gaussian, 1.0)) * beside / 3 * self.family.bias

    def layer(self, names: str, input_gain: float) -> None:
        """`names` has a place for "weight" or "bias"."""
        fill, name = self.family.weight, names.format("weight")
        weight = self.params[name] = self.values(name, fill)
        if (name := names.format("bias")) in self.signature.params:
            product = input_gain * self.gain(fill) * math.sqrt(weight.shape[-1])
            self.params[name] = self.bias(name, product)

    def gradients(self, results: Iterable[str]) -> dict[str, Tensor]:
        """If the recipe has a backward pass. Only the output's has the family's pattern."""
        usual = self.family.grad_output
        fills = {n: usual if n == OUTPUT else replace(usual, pattern=gaussian) for n in results}
        trained = fills.items() if self.setting.recipe.trainable else ()
        return {name: self.values(name, fill, "grad_output") for name, fill in trained}

    def sample(self, *args: Tensor, grads: Mapping[str, Tensor] | None = None) -> Sample:
        """With all floating-point values rounded to the activations' dtype."""
        dtype, stored = self.setting.dtype, self.setting.stored_dtype
        return Sample(
            tuple(arg.to(dtype).to(stored) if arg.is_floating_point() else arg for arg in args),
            {name: value.to(dtype).to(stored) for name, value in self.params.items()},
            {name: value.to(dtype) for name, value in (grads or {}).items()},
        )


@dataclass(frozen=True)
class Expected:
    tensors: Mapping[str, Expectation]  # for each output, and each `grad_<name>`
    amaxes: Callable[[], History] = dict  # of this call's operands. Ask after judging the tensors


class Work(NamedTuple):
    forward_flops: int
    backward_flops: int
    forward_bytes: int


Options = Mapping[str, Any]


class GraphPass(NamedTuple):
    """The op is there to be rewritten by the subject's pass."""

    matches: Callable[[Options], int]
    required: bool = True  # or else a subject may have a fused kernel, and no pass


class WholeModel(NamedTuple):
    """A call is a model's step, which may run its own backward pass. The subject traces it."""

    quantized_layers: Callable[[Options], list[str]]  # whose three GEMMs must all be quantised
    probed_layers: Callable[[Options], list[str]]
    # Of a layer, in a call with so many tokens and these results: one count, or each expert's.
    rows: Callable[[Options, str, int, Mapping[str, Any]], list[int]]
    checkpoints: Callable[[Options], list[list[str]]]  # the layers of each block that is recomputed


class Op(ABC):
    """A subclass gives a `name`, `dims`, `families`, `signature` and `expect`.

    The other methods follow from those, and are there for an op that needs something else.
    """

    name: str
    dims: tuple[Dimension, ...]  # the tokens first
    families: tuple[Family, ...]  # the usual one first
    layouts: tuple[Layout, ...] = LAYOUTS
    recipes: tuple[str, ...] | None = None  # of the built-in ones, if not all that it can take
    defaults: dict[str, Any] = {}  # noqa: RUF012  (of the options that a builder is given)
    variants: dict[str, Variant] = COMMON
    fallbacks: tuple[str, ...] = ()
    has_gemm: bool = True
    takes_fixed_weights: bool = False
    costly: bool = True  # so the quick tier compiles only some of its recipes
    graph_pass: GraphPass | None = None
    model: WholeModel | None = None
    passes: Mapping[str, str] = {INFER: BASE}  # that a benchmark times, each with its variant
    timed_variants: tuple[str, ...] = ()  # that it may take instead, since they keep the sizes
    has_baseline: bool = True  # its work in bfloat16 is what a recipe has to beat
    is_a_layer: bool = False  # each token gets one weight's product and a bias, and no more

    @abstractmethod
    def signature(self, setting: Setting) -> Signature: ...

    @abstractmethod
    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        """`history` has the largest amaxes of earlier steps."""

    def draw(self, drawing: Drawing) -> Sample:
        """For a forward pass alone. A parameter that is no GEMM's weight is drawn as a norm's."""
        family, signature = drawing.family, drawing.signature
        args = [drawing.values(name, family.input) for name in signature.args]
        for name in signature.params:
            fill = family.weight if name in signature.weights else family.norm_weight
            drawing.params[name] = drawing.values(name, fill)
        return drawing.sample(*args)

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        options = self.options(setting)
        usual = {each.key: options.get(each.key, setting.length(each.usual)) for each in self.dims}
        return usual | {"tokens": tokens or setting.token_counts[0]}

    def real_sizes(self, setting: Setting) -> list[RealSize]:
        calls = each_in_turn(setting.recipe, self.dims, ragged=setting.variant.ragged)
        return past_int32(calls) if setting.variant.past_int32 else calls

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        """A call of those sizes, with fillers only where the op allows them."""
        return call

    def unit_of(self, setting: Setting, dimension: Dimension) -> int:
        """Of which a user's size must be a multiple. Only a weight's gradient sums over tokens."""
        is_free = dimension.key == "tokens" and not setting.recipe.trainable
        return 1 if is_free or not dimension.usual else setting.recipe.alignment

    def suits(self, setting: Setting, family: Family, sample: Callable[[], Sample]) -> bool:
        if family.needs_range and not setting.variant.dtype.has_wide_range:
            return False
        activation = self.activation(setting)
        return not family.needs_a_clamp or bool(activation and activation.clamp)

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        """The bytes are those of the input, the weights and the output."""
        signature = self.signature(setting)
        moved = next(iter(signature.args)), *signature.weights, OUTPUT
        nbytes = sum(signature.nbytes(name, sizes, setting.variant.dtype) for name in moved)
        return Work(flops := signature.flops(sizes), 2 * flops, nbytes)

    def options(self, setting: Setting) -> dict[str, Any]:
        options = self.defaults | dict(setting.variant.options)
        return setting.real_size.changed(options, call=False) if setting.real_size else options

    def adjust(self, setting: Setting) -> Setting:
        return setting

    def meeting(self, setting: Setting, fill: str) -> set[str]:
        """The roles whose quantisers a value of that fill reaches."""
        return {fill, "grad_output"} if self.activation(setting) else {fill}

    def activation(self, setting: Setting) -> Activation | None:
        """One that a subject may write out in its own way."""
        return None

    def summed(self, setting: Setting) -> dict[str, str]:
        """Where the output is one GEMM: its second operands, and the dimension of their sum."""
        signature = self.signature(setting)
        weights = signature.weights if self.is_a_layer else ()
        return {name: signature.params[name].dims.split()[1] for name in weights}

    def scales(self, setting: Setting) -> dict[str, float]:
        """The static decode factors that a builder is given."""
        casts = setting.recipe.casts.items()
        return {role: cast.static_scale for role, cast in casts if cast.static_scale is not None}

    def parts(self, setting: Setting, weight: Tensor) -> Sequence[Tensor]:
        """The layers that were merged into it, each of which a checkpoint has quantised alone."""
        return [weight]

    def arguments(
        self, setting: Setting, sample: Sample, args: tuple[Tensor, ...], *, cached: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call's positional and keyword arguments, from a sample's on the device."""
        return args, {}

    def specified(self, setting: Setting, sample: Sample, result: Any) -> Any:
        """The part of a result that a subject must write."""
        return result

    @property
    def modes(self) -> tuple[str, ...]:
        return TRACED_MODES if self.model else DYNAMO_MODES

    @property
    def sizable(self) -> tuple[Dimension, ...]:
        """To which a user may give sizes."""
        return () if self.model else self.dims

    @property
    def timed_dims(self) -> tuple[Dimension, ...]:
        """To which a benchmark's shape gives sizes."""
        return self.sizable

    @property
    def needs_a_pass(self) -> bool:
        return self.graph_pass is not None and self.graph_pass.required

    @property
    def identity(self) -> str:
        """Verdicts are remembered by it."""
        return self.name

    def refusal(self, recipe: Recipe) -> str | None:
        """Why it cannot take that recipe."""
        return None

    def recipes_among(self, known: Mapping[str, Recipe]) -> list[str]:
        listed = (n for n in known if n not in RECIPES or self.recipes is None or n in self.recipes)
        return [name for name in listed if not self.refusal(known[name])]

    def has_fallback(self, name: str, variant: Variant) -> bool:
        return name in self.fallbacks and name not in variant.excludes
