"""Calibrating on one text, and comparing the three forms of a model on another."""

import datetime
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantcheck.harness.audit import texts
from quantcheck.harness.audit.questions import Exam
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.spec.errors import UsageError
from quantcheck.reference_impl.llama.pretrained import (
    CheckpointError,
    load_pretrained,
    load_tokenizer,
)
from quantcheck.reference_impl.llama.serving import StaticLinear, calibrate
from quantcheck.suites.serving.measuring import Generation, Served

FORMAT = 1
BASELINE, UNFUSED, FUSED = "bfloat16", "FP8 unfused", "FP8 fused"
_GRAPHS = 2  # one for any number of tokens, and one for a single token
_WARM_UP_CALLS = 3  # a CUDA graph is warmed up, then recorded, then replayed
_PROMPTS = 8


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    calibrate: Path
    evaluate: Path
    window: int
    windows: int
    new_tokens: int
    exam: Exam | None = None

    @property
    def prompt(self) -> int:
        return self.window // 2


@torch.no_grad()
def compare(request: Request, say: Callable[[str], None]) -> dict[str, Any]:
    """The record that is stored as llama.json."""
    paths = request.calibrate, request.evaluate
    contents = [texts.read_text(path, request.window * request.windows) for path in paths]
    if contents[0] == contents[1]:
        raise UsageError("--calibrate and --evaluate hold the same text, which flatters FP8")
    environment, slots = (
        detect(["transformers"]),
        max(request.window, request.prompt + request.new_tokens),
    )
    try:
        model, logit_error, context = load_pretrained(request.model)
        tokenizer = load_tokenizer(request.model)
    except CheckpointError as error:
        raise UsageError(str(error)) from None
    slots = max(slots, exam.positions(tokenizer)) if (exam := request.exam) else slots
    if slots > context:
        raise UsageError(f"{request.model} has {context} positions, and this needs {slots}")
    calibration, evaluation = (
        _windows(tokenizer, text, path, request, model.config.vocabulary).to(environment.device)
        for text, path in zip(contents, paths, strict=True)
    )
    say(f"Calibrating on {calibration.numel()} tokens")
    try:
        amaxes = calibrate(model.to(environment.device), calibration)
    except ValueError as error:
        raise UsageError(f"{request.model}: {error}") from None
    forms = {
        name: Served(model, slots, None if name == BASELINE else amaxes, fused=name == FUSED)
        for name in (BASELINE, UNFUSED, FUSED)
    }
    prompts, scores = evaluation[:_PROMPTS, : request.prompt], {}
    for name, served in forms.items():
        say(f"Compiling {name}, and scoring {evaluation.numel()} tokens")
        scores[name] = texts.score(served.logits, evaluation)
        for _ in range(_WARM_UP_CALLS):
            served.generate(prompts[0], 2)
    say(f"Decoding {request.new_tokens} tokens after each of {len(prompts)} prompts")
    # In turns, so that a change in the machine's load falls on all alike.
    turns = [
        {n: s.generate(prompt, request.new_tokens) for n, s in forms.items()} for prompt in prompts
    ]

    accuracy = {}
    for name, served in forms.items() if exam else ():
        assert exam
        say(f"Asking {name} {len(exam.asked)} questions")
        accuracy[name] = {"accuracy": exam.accuracy(tokenizer, served.answer)}

    def measured(name: str) -> dict[str, Any]:
        ours = [turn[name] for turn in turns]
        return {
            "perplexity": scores[name][0],
            "same_next_token": float((scores[name][1] == scores[BASELINE][1]).float().mean()),
            "same_continuation": _common_start(ours, [turn[BASELINE] for turn in turns]),
            "first_token_ms": _spread([each.first_token_seconds for each in ours]),
            "inter_token_ms": _spread([s for each in ours for s in each.later_token_seconds]),
            "graphs": forms[name].graphs,
            "fused_layers": forms[name].fused_layers,
            **accuracy.get(name, {}),
        }

    same_text = all(turn[FUSED].tokens == turn[UNFUSED].tokens for turn in turns)
    native = StaticLinear(torch.ones(16, 16, device=environment.device), 1.0).native
    return {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "model": Path(request.model).resolve().name
        if Path(request.model).is_dir()
        else request.model,
        "environment": asdict(environment),
        "threads": torch.get_num_threads(),
        "path": "native" if native else "emulated",
        "logit_error": logit_error,
        "calibration": _described(request.calibrate, calibration),
        "evaluation": _described(request.evaluate, evaluation),
        "prompts": {"count": len(prompts), "tokens": request.prompt, "new": request.new_tokens},
        **({"questions": {"asked": len(exam.asked), "shots": len(exam.examples)}} if exam else {}),
        "layers": model.config.layers,
        "forms": {name: measured(name) for name in forms},
        "fusion_changes_no_token": same_text and torch.equal(scores[FUSED][1], scores[UNFUSED][1]),
        "problems": _problems(forms, model.config.layers),
    }


def _problems(forms: dict[str, Served], layers: int) -> list[str]:
    found = [
        f"{name}: expected at most {_GRAPHS} graphs, saw {served.graphs}"
        for name, served in forms.items()
        if served.graphs > _GRAPHS
    ]
    if (fused := forms[FUSED]).fused_layers != layers:
        reasons = "; ".join(fused.misses)
        found.append(
            f"{FUSED}: expected {layers} fused layers, saw {fused.fused_layers}. {reasons}"
        )
    return found


def _windows(tokenizer: Any, text: str, path: Path, request: Request, vocabulary: int) -> Tensor:
    tokens = texts.tokens_of(tokenizer, text)
    windows = texts.windows_of(tokenizer, tokens, request.window, request.windows)
    if not len(windows):
        length = request.window - len(texts.opening_of(tokenizer))
        raise UsageError(f"{path} has {len(tokens)} tokens, and one --window needs {length}")
    if windows.max() >= vocabulary:
        raise UsageError(f"the tokenizer of {request.model} has more tokens than its model")
    return windows


def _described(path: Path, windows: Tensor) -> dict[str, object]:
    digest = hashlib.sha256(windows.cpu().numpy().tobytes()).hexdigest()[:16]
    return {
        "file": path.name,
        "windows": len(windows),
        "window": windows.shape[1],
        "tokens": digest,
    }


def _common_start(ours: Sequence[Generation], theirs: Sequence[Generation]) -> float:
    """The share of tokens before the first difference. After it, the texts are not comparable."""
    same = np.array([each.tokens for each in ours]) == np.array([each.tokens for each in theirs])
    return float(same.cumprod(axis=1).mean())


def _spread(seconds: Sequence[float]) -> dict[str, float]:
    percentiles = np.percentile(np.array(seconds) * 1e3, [10, 50, 90]).round(3).tolist()
    return dict(zip(("p10", "median", "p90"), percentiles, strict=True))
