"""Ready configurations, and a short training loop on made-up text."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import torch
from torch import Tensor

from quantcheck.reference_impl.llama.config import LLAMAS, LlamaConfig
from quantcheck.reference_impl.llama.conversion import convert_to_fp8, convert_to_nvfp4
from quantcheck.reference_impl.llama.model import Llama, cross_entropy
from quantcheck.reference_impl.passes.training.recomputation import checkpoint_each
from quantcheck.reference_impl.passes.training.step import TrainStep


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The defaults are those of torchtitan's debug model."""

    model: LlamaConfig = LLAMAS["debug"]
    recipe: str = "fp8_current"  # or "bf16", in eager mode
    mode: Literal["eager", "regional", "full"] = "regional"
    activation_checkpoint: bool = False  # of each block
    batch: int = 8
    length: int = 2048
    steps: int = 10
    learning_rate: float = 8e-4
    warm_up_steps: int = 2
    seed: int = 0


TRAINING_CONFIGS = MappingProxyType(
    {"llama3_debug_regional": TrainingConfig(), "llama3_debug_full": TrainingConfig(mode="full")}
)


def train(
    config: TrainingConfig, device: torch.device | str = "cpu"
) -> Iterator[tuple[Llama, float]]:
    """After each AdamW step: the model, and the loss that it had before that step."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = Llama(config.model).to(device, torch.bfloat16)
    if config.recipe == "nvfp4":
        convert_to_nvfp4(model)
    elif config.recipe != "bf16":
        convert_to_fp8(model, config.recipe)
    if config.activation_checkpoint:
        checkpoint_each(*model.layers.values())

    def eager_step(tokens: Tensor, targets: Tensor) -> Tensor:
        loss = cross_entropy(model(tokens), targets)
        loss.backward()
        return loss.detach()

    step = (
        eager_step if config.mode == "eager" else TrainStep(model, cross_entropy, mode=config.mode)
    )
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda index: min(1.0, (index + 1) / max(config.warm_up_steps, 1))
    )
    for tokens, targets in batches(config):
        optimizer.zero_grad()
        loss = step(tokens.to(device), targets.to(device))
        optimizer.step()
        schedule.step()
        yield model, float(loss)


def batches(config: TrainingConfig) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens with Zipf's frequencies, in pairs whose second follows from the first."""
    rng, vocabulary = torch.Generator().manual_seed(config.seed), config.model.vocabulary
    frequencies = 1 / torch.arange(1.0, vocabulary + 1)
    successor = torch.randperm(vocabulary, generator=rng)
    for _ in range(config.steps):
        count = config.length // 2 + 1
        first = torch.multinomial(frequencies.expand(config.batch, -1), count, True, generator=rng)
        text = torch.stack([first, successor[first]], dim=-1).flatten(1)[:, : config.length + 1]
        yield text[:, :-1], text[:, 1:]
