"""Compiling one form of the model, and measuring it."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx

from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.spec.axes import MODES, SHAPES
from quantcheck.harness.spec.subject import Rewrite
from quantcheck.reference_impl.llama.model import Llama
from quantcheck.reference_impl.llama.serving import Decoder
from quantcheck.reference_impl.passes.inference.manager import PassConfig, PostGradPassManager


class Generation(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    later_token_seconds: list[float]


class Served:
    def __init__(
        self, model: Llama, slots: int, amaxes: Mapping[str, float] | None, *, fused: bool
    ) -> None:
        self._decoder = Decoder(model, slots, amaxes=amaxes)
        self._on_gpu = next(model.parameters()).is_cuda
        config = PassConfig(fuse_attention_quant=fused)
        self._manager = PostGradPassManager(config, self._decoder.attention_layers)
        self._compiled = Compiled(
            self._decoder,
            MODES["reduce-overhead" if self._on_gpu else "default"],
            SHAPES["dynamic"],
            fullgraph=True,
            cuda_graphs=True,
            dynamic_dims=lambda args: [(arg, 0) for arg in args if len(arg) > 1],
            rewrite=Rewrite(self._run_passes),
        )

    @property
    def graphs(self) -> int:
        return sum(call.graphs_built for call in self._compiled.calls)

    @property
    def fused_layers(self) -> int:
        """In the graph that has the fewest."""
        return min(counts.get("AttnFusionPass", 0) for counts in self._manager.matches)

    @property
    def misses(self) -> list[str]:
        return self._manager.misses

    def logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._decoder.model.head(self._features(tokens, 0))
        return logits

    def answer(
        self, prompt: list[int], most: int, has_ended: Callable[[list[int]], bool]
    ) -> list[int]:
        tokens = torch.tensor(prompt, device="cuda" if self._on_gpu else "cpu")
        return self.generate(tokens, most, has_ended).tokens

    def generate(
        self, prompt: Tensor, count: int, has_ended: Callable[[list[int]], bool] = lambda _: False
    ) -> Generation:
        """Greedily. Reading each token waits for the device, as a server's stream does."""
        if self._on_gpu:
            torch.cuda.synchronize()
        times, tokens, given, start = [time.perf_counter()], [], prompt, 0
        for _ in range(count):
            last = self._features(given, start)[-1:]
            start, given = start + len(given), self._decoder.model.head(last).argmax(dim=-1)
            tokens.append(int(given))
            times.append(time.perf_counter())
            if has_ended(tokens):
                break
        first, *later = (after - before for before, after in itertools.pairwise(times))
        return Generation(tokens, first, later)

    def _features(self, tokens: Tensor, start: int) -> Tensor:
        positions = torch.arange(start, start + len(tokens), device=tokens.device)
        features: Tensor = self._compiled(tokens.clone(), positions)
        return features

    def _run_passes(self, graph: fx.Graph) -> int:
        return self._manager(graph)
