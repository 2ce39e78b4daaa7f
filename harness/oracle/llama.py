"""A Llama's training step in float64, for all that lies between its quantised layers.

Each probed layer is given the results that the subject's own gave, so nothing here is chaotic.
What is left is smooth, and errs only by its roundings.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.oracle.verdict import Result, Verdict, mismatch, norm, ratio, shape_problem
from quantcheck.harness.spec.formats import FLOAT32, Format
from quantcheck.harness.spec.recipes import Recipe

LOSS, _EMBEDDING = "loss", "grad_embedding.weight"
GROUP_ALIGNMENT = 32
_DRAWS = 4
# A mean of errors is about normal, and has no norm to concentrate it.
_DEVIATIONS_OF_THE_LOSS = 5.0


class Probed(NamedTuple):
    """What a probe saw of one layer. A gradient that was never computed is None."""

    input: Tensor | None
    output: Tensor | None
    grad_output: Tensor | None
    grad_input: Tensor | None
    # The input that `output` was made from, where a checkpoint has recomputed only the input.
    earlier_input: Tensor | None = None


class Repeats(NamedTuple):
    """For how many of the call's each token, each feature and each word stands."""

    tokens: Tensor
    features: Tensor  # of the residual stream
    words: Tensor


class Step:
    """One evaluation. With `rng`, every intermediate errs by its format's worst rounding."""

    def __init__(self, model: "Model", rng: torch.Generator | None = None) -> None:
        self._model, self._rng, self._options = model, rng, model.options
        self._params = {name: p.double().requires_grad_() for name, p in model.params.items()}
        self.results: dict[str, Tensor] = {}
        self.ends: dict[str, list[int]] = {}  # of each expert's rows, by layer
        with torch.enable_grad():
            repeats = model.repeats.tokens.expand(model.tokens.numel())
            self.losses = self._forward() * repeats / repeats.sum()
            self.losses.sum().backward()
        self.results[LOSS] = self.losses.detach().sum()
        for name, param in self._params.items():
            if param.grad is not None:
                self.results[f"grad_{name}"] = param.grad
        self.results["grad_head.weight"] /= model.repeats.words[:, None]
        self.results[_EMBEDDING] = model.of_live_words(self.results[_EMBEDDING])

    def _forward(self) -> Tensor:
        x = self._round(self._parameter("embedding")[self._model.tokens])
        for layer in (f"layers.{index}" for index in range(self._options["layers"])):
            normed = self._norm(f"{layer}.attention_norm", x)
            x = self._round(x + self._attention(f"{layer}.attention", normed))
            mlp = self._experts if self._options["experts"] else self._mlp
            x = self._round(x + mlp(f"{layer}.mlp", self._norm(f"{layer}.mlp_norm", x)))
        logits = self._round(self._norm("norm", x) @ self._parameter("head").t())
        targets = self._model.targets.flatten()
        logits = logits + self._model.repeats.words.log()
        return F.cross_entropy(logits.flatten(0, 1), targets, reduction="none")

    def _norm(self, name: str, x: Tensor) -> Tensor:
        x = self._round(x)
        # A feature's repeats count in the mean, but its gradient is that of one of them.
        repeats, squares = self._model.repeats.features.expand(x.shape[-1]), x.square()
        total = (squares + squares.detach() * (repeats - 1)).sum(dim=-1, keepdim=True)
        normed = x * (total / repeats.sum() + self._options["norm_eps"]).rsqrt()
        return self._round(self._round(normed) * self._parameter(name))

    def _attention(self, name: str, x: Tensor) -> Tensor:
        heads, shared, size = (self._options[n] for n in ("heads", "key_value_heads", "head_size"))
        projected = self._linear(f"{name}.qkv", x).unflatten(-1, (-1, size)).transpose(1, 2)
        query, key, value = projected.split([heads, shared, shared], dim=1)
        query, key = self._rotate(query), self._rotate(key)
        key, value = (self._round(t.repeat_interleave(heads // shared, 1)) for t in (key, value))
        scores = self._round(query @ key.mT / math.sqrt(size))
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        weights = self._round(scores.masked_fill(future, -torch.inf).softmax(dim=-1))
        return self._linear(f"{name}.out", self._round(weights @ value).transpose(1, 2).flatten(2))

    def _rotate(self, heads: Tensor) -> Tensor:
        length, size = heads.shape[-2:]
        theta, scaling = self._options["rope_theta"], self._options["rope_scaling"]
        speeds = [_slowed(theta ** (-2 * pair / size), *scaling) for pair in range(size // 2)]
        angles = torch.outer(torch.arange(length).double(), heads.new_tensor(speeds))
        turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(angles**0, angles)
        return self._round(torch.cat([turned.real, turned.imag], dim=-1))

    def _mlp(self, name: str, x: Tensor, ends: Sequence[int] = ()) -> Tensor:
        gate, up = self._linear(f"{name}.gate_up", x, ends).chunk(2, dim=-1)
        return self._linear(f"{name}.down", self._round(self._round(F.silu(gate)) * up), ends)

    def _experts(self, name: str, x: Tensor) -> Tensor:
        rows, router = x.flatten(0, 1), f"{name}.router"
        logits = self._round(rows) @ self._parameter(router).t()
        self.results[f"{router}.output"] = logits.detach()
        # A choice can turn on the last bit, so it follows the logits that the subject saw.
        seen = self._model.probes[router].output
        assert seen is not None
        chosen = seen.reshape(logits.shape).topk(self._options["active_experts"]).indices
        shares = self._round(logits.softmax(dim=-1).gather(1, chosen))
        places, ends = torch.zeros_like(chosen), [0]
        for expert in range(logits.shape[1]):
            count = int((chosen == expert).sum())
            places[chosen == expert] = ends[-1] + torch.arange(count)
            ends.append(ends[-1] + count + -count % GROUP_ALIGNMENT)
        copies = self._round(rows)[:, None].expand(*chosen.shape, -1)
        grouped = rows.new_zeros(ends[-1], rows.shape[1]).index_put((places,), copies)
        results = self._mlp(name, grouped, ends[1:])[places]
        return self._round(self._round(results * shares[..., None]).sum(dim=1)).view_as(x)

    def _linear(self, name: str, x: Tensor, ends: Sequence[int] = ()) -> Tensor:
        self.ends[name] = list(ends)
        if name in self._model.probes:
            repeats = 1.0 if ends else self._model.repeats.tokens[:, None]
            forced: Tensor = _Forced.apply(x, self._model.probes[name], self.results, name, repeats)
            return forced
        # Unprobed, the recipe's own rounding is one more error.
        recipe, weight = self._model.recipe, self._parameter(name)
        assert recipe.grad_output is not None
        x = self._erring(x, recipe.input.format, FLOAT32)
        product = x @ self._erring(weight, recipe.weight.format, FLOAT32).t()
        return self._erring(product, self._model.dtype, recipe.grad_output.format)

    def _parameter(self, name: str) -> Tensor:
        return self._erring(self._params[f"{name}.weight"], FLOAT32, self._model.dtype)

    def _round(self, x: Tensor) -> Tensor:
        return self._erring(x, self._model.dtype, self._model.dtype)

    def _erring(self, x: Tensor, forward: Format, backward: Format) -> Tensor:
        """A real rounding errs by at most half a step, and typically by 0.4 of that."""
        if self._rng is None:
            return x
        signs = torch.randint(2, (2, *x.shape), generator=self._rng).double() * 2 - 1
        ahead, back = (
            1 + sign * 2.0 ** -(fmt.mantissa_bits + 1)
            for sign, fmt in zip(signs, (forward, backward), strict=True)
        )
        erring: Tensor = x * back + (x * (ahead - back)).detach()
        return erring


@dataclass(frozen=True)
class Model:
    options: Mapping[str, Any]
    recipe: Recipe
    dtype: Format
    params: Mapping[str, Tensor]
    tokens: Tensor
    targets: Tensor
    probes: Mapping[str, Probed]
    repeats: Repeats

    @functools.cached_property
    def exact(self) -> Step:
        return Step(self)

    @functools.cached_property
    def _erring(self) -> list[Step]:
        rng = torch.Generator().manual_seed(0)
        return [Step(self, rng) for _ in range(_DRAWS)]

    def on_ranks(self, count: int) -> list["Model"]:
        """Each has all of the parameters, and its share of the sequences."""

        def of(rank: int) -> Model:
            def own(whole: Any) -> Any:
                return None if whole is None else whole.chunk(count)[rank]

            probes = {name: Probed(*map(own, seen)) for name, seen in self.probes.items()}
            return replace(self, tokens=own(self.tokens), targets=own(self.targets), probes=probes)

        return list(map(of, range(count)))

    def of_live_words(self, rows: Tensor) -> Tensor:
        """torch adds up a word's gradients in bfloat16, where a sum of hundreds stops growing."""
        repeated = self.repeats.tokens.expand(self.tokens.numel()) > 1
        return rows.index_fill(0, self.tokens.flatten()[repeated], 0.0)

    def limit(self, name: str) -> float:
        """How far a result moves when every rounding before it is as large as it can be."""
        if name != LOSS:
            return max(norm(s.results[name] - self.exact.results[name]) for s in self._erring)
        # Tokens share errors only through attention, within their own sequence.
        moves = torch.stack([(s.losses - self.exact.losses).detach() for s in self._erring])
        deviation = float(moves.square().sum(dim=1).mean().sqrt())
        return max(_DEVIATIONS_OF_THE_LOSS * deviation, float(moves.sum(dim=1).abs().max()))


@dataclass(frozen=True)
class Smooth:
    """One result of `Step`, in the call that was probed. Its verdict is in units of the limit."""

    model: Model
    name: str

    def judge(self, draws: Sequence[Result]) -> Verdict:
        draw, exact = draws[0], self.model.exact.results[self.name]
        if problem := _malformed(draw, exact):
            return Verdict(None, None, problem)
        assert isinstance(draw, Tensor)
        draw = self.model.of_live_words(draw) if self.name == _EMBEDDING else draw
        return _within(self.model.limit(self.name), draw, exact)


@dataclass(frozen=True)
class SmoothSum:
    """A parameter's gradient, added up over ranks that each have a model of their own."""

    models: Sequence[Model]
    name: str

    def judge(self, draws: Sequence[Result]) -> Verdict:
        parts = torch.stack([model.exact.results[self.name] for model in self.models])
        draw, exact = draws[0], parts.sum(dim=0)
        if problem := _malformed(draw, exact):
            return Verdict(None, None, problem)
        assert isinstance(draw, Tensor)
        # The ranks err independently. In any order, each sum may be rounded, and none exceeds this.
        rounding = norm(parts.abs().sum(dim=0)) * 2.0 ** -(self.models[0].dtype.mantissa_bits + 1)
        limits = (model.limit(self.name) for model in self.models)
        return _within(math.hypot(*limits, math.sqrt(len(parts) - 1) * rounding), draw, exact)


def _malformed(draw: Result, exact: Tensor) -> str | None:
    if problem := shape_problem(draw, exact.shape):
        return problem
    assert isinstance(draw, Tensor)
    return mismatch(wrong, draw, exact) if (wrong := ~draw.isfinite()).any() else None


def _within(limit: float, draw: Tensor, exact: Tensor) -> Verdict:
    value = ratio(norm(draw.double() - exact), limit)
    problem = f"expected no more error than its roundings allow, saw {value:.3g} times that"
    return Verdict(value, 1.0, problem if value > 1 else None)


class _Forced(torch.autograd.Function):
    """Notes what the layer should have been given, and answers as the subject's did."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, seen: Probed, results: dict[str, Tensor], name: str, repeats: Any
    ) -> Tensor:
        ctx.given = seen, results, name, x.shape, repeats
        results[f"{name}.input"] = x.detach().flatten(0, -2)
        return _like(seen.output, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        seen, results, name, shape, repeats = ctx.given
        results[f"{name}.grad_output"] = grad_output.flatten(0, -2) / repeats
        grad_input = _like(seen.grad_input, shape[:-1]).flatten(0, -2) * repeats
        return grad_input.view(shape), None, None, None, None


def _like(seen: Tensor | None, rows: torch.Size) -> Tensor:
    """The experts' rows may be followed by spare ones."""
    assert seen is not None
    return seen.double().flatten(0, -2)[: rows.numel()].reshape(*rows, -1)


def _slowed(speed: float, factor: float, low: float, high: float, context: int) -> float:
    """Llama 3's scaling of one rotation, by its wavelength."""
    wavelength = 2 * math.pi / speed
    if wavelength < context / high:
        return speed
    if wavelength > context / low:
        return speed / factor
    smooth = (context / wavelength - low) / (high - low)
    return (1 - smooth) * speed / factor + smooth * speed
