"""What `quantcheck audit` does with a model's name or folder."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.audit import pretrained, texts
from quantcheck.harness.audit.checkpoint.audit import audit_checkpoint
from quantcheck.harness.audit.checkpoint.files import folder_of, quantization_config
from quantcheck.harness.audit.model import audit_model
from quantcheck.harness.audit.quantizing import TRAINING, conversion
from quantcheck.harness.audit.questions import Exam
from quantcheck.harness.audit.runs import Progress, subject_name, with_model
from quantcheck.harness.audit.wanted import Recipes
from quantcheck.harness.execution.simulation.gpu import simulated
from quantcheck.harness.report.audit import model_of
from quantcheck.harness.results.store import Run
from quantcheck.harness.spec.axes import EAGER, MODES
from quantcheck.harness.spec.errors import UsageError, describe
from quantcheck.harness.spec.generations import find_target

_RANDOM = "Its inputs were random, so the errors and the divergence are not those of real data."


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    original: str | None
    quantize: str | None
    recipe: Mapping[str, str] | None
    mode: str
    target: str | None
    dtype: str | None
    text: Path | None
    window: int
    windows: int
    exam: Exam | None

    @property
    def must_run(self) -> bool:
        return bool(self.text or self.exam or self.target) or self.mode != EAGER.name


def audited(request: Request, progress: Progress) -> Run:
    Recipes(request.recipe)  # for its message, before anything is loaded
    convert = conversion(request.quantize) if request.quantize else None
    is_quantised = bool(quantization_config(folder_of(request.model, weights=False)))
    if is_quantised and request.quantize:
        raise UsageError(f"{request.model} is quantised already, so it takes no --quantize")
    if is_quantised and not request.must_run:
        folder = folder_of(request.model, weights=True)
        original = folder_of(request.original, weights=True) if request.original else None
        name = subject_name(str(folder) if Path(request.model).is_file() else request.model)
        return audit_checkpoint(name, folder, original, request.recipe, progress)
    target = find_target(request.target) if request.target else None
    progress("Loading", 0, 0)
    # A simulation holds for one thread, and transformers loads in several.
    model, original = _loaded(request)
    with simulated(target) if target else contextlib.nullcontext():
        device = "cuda" if torch.cuda.is_available() and not target else "cpu"
        model.to(device)
        if convert:
            convert(model)
        original = original and original.to(device).train(model.training)
        return _by_running(request, model, original, progress)


def _by_running(request: Request, model: Any, original: Any, progress: Progress) -> Run:
    tokenizer, windows = _text(request, model)
    call = pretrained.call_for(model, None if windows is None else windows[0], request.window)
    with torch.set_grad_enabled(request.quantize in TRAINING):
        try:
            with torch.no_grad():
                model(**call.kwargs)
        except Exception as error:
            raise UsageError(f"{request.model} does not run here: {describe(error)}") from None
        run = audit_model(model, [call], original, request.recipe, MODES[request.mode], progress)
    models = {"original_": original, "": model.eval()}
    figures = dict(_accuracy(request, models, tokenizer, windows, progress))
    whole = model_of(run)
    notes = [*whole.notes, *[_RANDOM] * (windows is None)]
    return with_model(run, replace(whole, figures={**whole.figures, **figures}, notes=notes))


def _loaded(request: Request) -> tuple[Any, Any]:
    """The model and its original."""
    dtype = request.dtype or ("bfloat16" if request.quantize else "auto")
    model = pretrained.load_model(request.model, dtype)
    if request.original:
        return model, pretrained.load_model(
            request.original, str(model.dtype).removeprefix("torch.")
        )
    return model, copy.deepcopy(model) if request.quantize else None


def _text(request: Request, model: Any) -> tuple[Any, Tensor | None]:
    if request.exam and not pretrained.writes_text(model):
        raise UsageError(f"--questions needs a model that continues a text, unlike {request.model}")
    if not pretrained.reads_text(model):
        if request.text:
            raise UsageError(f"{request.model} takes {model.main_input_name}, and no --text")
        return None, None
    try:
        tokenizer = pretrained.load_tokenizer(request.model)
    except UsageError:
        if request.text or request.exam:
            raise
        return None, None
    most = pretrained.positions_of(model)
    if request.exam and most and (needed := request.exam.positions(tokenizer)) > most:
        raise UsageError(f"{request.model} has {most} positions, and the questions need {needed}")
    windows = pretrained.text_windows(
        model, tokenizer, request.text, request.window, request.windows
    )
    return tokenizer, windows.to(model.device)


def _accuracy(
    request: Request,
    models: Mapping[str, Any],
    tokenizer: Any,
    windows: Tensor | None,
    progress: Progress,
) -> Iterator[tuple[str, float]]:
    for prefix, model in models.items():
        if model is None or windows is None or not pretrained.writes_text(model.eval()):
            continue
        who = "the original" if prefix else "the model"
        if request.text:
            progress(f"Scoring {who} on {windows.numel()} tokens", 0, 0)
            yield f"{prefix}perplexity", texts.score(functools.partial(_logits, model), windows)[0]
        if exam := request.exam:
            advance = functools.partial(_asked, progress, f"Asking {who}", len(exam.asked))
            generate = functools.partial(_generated, model)
            yield f"{prefix}accuracy", exam.accuracy(tokenizer, generate, advance)


def _asked(progress: Progress, step: str, total: int, done: int) -> None:
    progress(step, done, total)


@torch.no_grad()
def _logits(model: Any, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens[None]).logits[0]
    return logits


@torch.no_grad()
def _generated(
    model: Any, prompt: list[int], most: int, has_ended: Callable[[list[int]], bool]
) -> list[int]:
    """Greedily, whatever the checkpoint's own settings for generating are."""
    tokens = torch.tensor([prompt], device=model.device)

    def stops(so_far: Tensor, scores: object, **more: object) -> Tensor:
        return so_far.new_tensor([has_ended(so_far[0, len(prompt) :].tolist())], dtype=torch.bool)

    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "max_length": None}
    result = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=most,
        stopping_criteria=[stops],
        pad_token_id=0,
        **greedy,
    )
    return list(result[0, len(prompt) :].tolist())
