"""Windows of a text file, and how well a language model predicts them."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.spec.errors import UsageError

_CHARACTERS_FOR_EACH_TOKEN = 16  # more than any text needs, so that a huge file is not read whole
_LARGEST_LOSS = 700  # whose exponential a float holds


def read_text(path: Path, tokens: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(tokens * _CHARACTERS_FOR_EACH_TOKEN)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:  # as in UTF-16 without a mark
        raise UsageError(f"{path} is not UTF-8 text")
    return text


def opening_of(tokenizer: Any) -> list[int]:
    """The token with which it begins a text, if it has one."""
    return [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]


def tokens_of(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def windows_of(tokenizer: Any, tokens: list[int], window: int, most: int) -> Tensor:
    """[windows, tokens], from the start. There is none if the tokens do not fill one."""
    opening = opening_of(tokenizer)
    length = window - len(opening)
    count = min(most, len(tokens) // length)
    return torch.tensor([opening + tokens[i * length : (i + 1) * length] for i in range(count)])


def score(logits_of: Callable[[Tensor], Tensor], windows: Iterable[Tensor]) -> tuple[float, Tensor]:
    """The perplexity, and the greedy choice after each token."""
    losses, choices = [], []
    for tokens in windows:
        logits = logits_of(tokens)[:-1].float()
        losses.append(F.cross_entropy(logits, tokens[1:], reduction="none"))
        choices.append(logits.argmax(dim=-1))
    loss = float(torch.cat(losses).mean())
    return math.inf if loss > _LARGEST_LOSS else math.exp(loss), torch.cat(choices)
