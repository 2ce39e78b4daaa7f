"""One audit of a checkpoint, from its folder to its run."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quantcheck.harness.audit import causes
from quantcheck.harness.audit.casts import FORWARD, PLAIN, Pair, kind_of, name_of
from quantcheck.harness.audit.checkpoint import verdicts
from quantcheck.harness.audit.checkpoint.config import Config
from quantcheck.harness.audit.checkpoint.files import Tensors, quantization_config
from quantcheck.harness.audit.checkpoint.weights import (
    WIDE,
    LayoutError,
    Stored,
    base_of,
    is_a_part,
    stored,
)
from quantcheck.harness.audit.factors import Factors, indices_in
from quantcheck.harness.audit.layers import layer_name
from quantcheck.harness.audit.original import MISMATCH, is_rescaled, is_unchanged, moved_factors
from quantcheck.harness.audit.results import Judged, is_mismatched, with_calibration_settled
from quantcheck.harness.audit.runs import Progress, new_run
from quantcheck.harness.audit.wanted import Recipes
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.report.audit import naturally, place
from quantcheck.harness.results.limits import read_json
from quantcheck.harness.results.records import (
    STORED,
    UNKNOWN,
    Audited,
    AuditedModel,
    Diagnosis,
    Evidence,
)
from quantcheck.harness.results.store import Run
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.formats import BFLOAT16
from quantcheck.harness.spec.generations import CPU
from quantcheck.harness.spec.recipes import UNQUANTISED

_TABLE = re.compile(r"embed|(^|\.)(wte|wpe|shared)\.|conv")
# An original may hold these, and a checkpoint leave them out: a tied head, and stored constants.
_OPTIONAL = re.compile(r"lm_head|mtp|inv_freq|attn\.(masked_)?bias$|position_ids")
_RIGHT = Verdict(0.0, 1.0)
_NOTHING_RAN = "The model did not run, so its kernels and its activations' casts were not judged."
_NO_ORIGINAL = (
    "There was no original, so only the layout and the range of the codes and scales were checked. "
    "A wrong code or another layer's scale would pass: give --original."
)


def audit_checkpoint(
    subject: str, folder: Path, original: Path | None, recipe: object, progress: Progress
) -> Run:
    audit = _Audit(folder, original, Recipes(recipe))
    results: list[Judged] = []
    for _, block in itertools.groupby(audit.weights, lambda each: indices_in(each[0])[:1]):
        found = {}
        for weight in block:
            found[weight] = audit.judged(*weight)
            progress("Reading weights", len(results) + len(found), len(audit.weights))
        # Their factors may come from a layer that was read after them.
        results += [audit.judged(*w) if r.moved.fits_if_fitted else r for w, r in found.items()]
    results += audit.others()
    if is_mismatched([each for each in results if each.audited.recipe != PLAIN]):
        raise UsageError(f"{MISMATCH}: no layer's weight is like the original's")
    rows = [each.row(subject, STORED, Evidence.CPU) for each in with_calibration_settled(results)]
    notes = [_NOTHING_RAN, *[_NO_ORIGINAL] * (original is None)]
    return new_run(subject, STORED, rows, AuditedModel(notes=notes), torch.device("cpu"))


class _Audit:
    def __init__(self, folder: Path, original: Path | None, recipes: Recipes) -> None:
        self._config, self._tensors = Config(quantization_config(folder), folder), Tensors(folder)
        self._recipes, self._original = recipes, original and Tensors(original)
        blocks = read_json(folder / "config.json").get("num_hidden_layers")
        self._blocks = blocks if isinstance(blocks, int) else math.inf
        entries = self._tensors.entries
        matrices = [
            n for n, e in entries.items() if len(e.shape) in (2, 3) and min(e.shape[-2:]) > 1
        ]
        matrices = sorted((n for n in matrices if not is_a_part(n)), key=naturally)
        self._coded = [
            name for name in matrices if entries[name].dtype not in (*WIDE, "I64", "BOOL")
        ]
        plain = [n for n in matrices if entries[n].dtype in WIDE and not _TABLE.search(n)]
        self.weights = [
            each for n in matrices if n in {*self._coded, *plain} for each in self._each(n)
        ]
        if not self._coded:
            raise UsageError(f"{folder} says that it is quantised, and has no weight in codes")
        recipes.check([_layer(name, index) for name, index in self.weights])
        self._kinds = {place(_layer(name, ()))[::2] for name in self._coded}
        tables = [name for name in matrices if _TABLE.search(name)]
        self._factors = Factors(self._compare_with_the_original(tables))
        self._tensor_scales = Counter(self._scale_key(name) for name in self._coded)

    def judged(self, name: str, index: tuple[int, ...]) -> Judged:
        layer, entry = _layer(name, index), self._tensors.entries[name]
        wanted = self._recipes.of(layer)
        audited = Audited(recipe=PLAIN, flops=2 * entry.shape[-2] * entry.shape[-1])
        result = Judged(layer, FORWARD, audited, _RIGHT, expected=wanted.name if wanted else None)
        pair = Pair(UNQUANTISED, UNQUANTISED)
        try:
            if entry.dtype in WIDE:
                result = self._unquantised(result, name, index)
            else:
                result, pair = self._quantised(
                    result, stored(self._tensors, name, index, self._config.blocks)
                )
        except LayoutError as error:
            result = replace(result, audited=replace(audited, recipe=UNKNOWN))
            return _failed(result, "layout", str(error))
        if not wanted or (result.has_failed and not result.if_calibrated):
            return result
        allowed = wanted.casts(FORWARD, BFLOAT16, CPU)
        if all(
            kind in map(kind_of, casts) for kind, casts in zip(pair.kinds, allowed, strict=True)
        ):
            return result
        expected = Pair(*(casts[0] for casts in allowed))
        found = causes.other_recipe(FORWARD, expected, pair, result.audited.recipe)
        return _failed(result, found.cause, f"expected {wanted.name}, but {found.detail}")

    def others(self) -> Iterator[Judged]:
        """What it lacks of the original's tensors, and the vectors in which it differs."""
        if not (original := self._original):
            return
        own = {base_of(name) for name in self._tensors.entries}
        for name, entry in original.entries.items():
            result = Judged(name, FORWARD, Audited(recipe=UNKNOWN))
            if (
                name not in own
                and not _OPTIONAL.search(name)
                and (place(name).block or 0) < self._blocks
            ):
                yield _failed(result, "missing", "the checkpoint lacks it")
            elif (
                name in own
                and len(entry.shape) == 1
                and entry.dtype in WIDE
                and not self._factors
                and not is_unchanged(self._tensors.read(name), original.read(name), rows=None)
            ):
                yield _failed(result, "changed", "it is not the original's")

    def _unquantised(self, result: Judged, name: str, index: tuple[int, ...]) -> Judged:
        is_odd = place(result.layer)[::2] in self._kinds and not self._config.leaves_alone(
            result.layer
        )
        if is_odd:
            words = "it is not quantised, though its configuration does not leave it out"
            return _failed(result, PLAIN, words)
        if self._original and name in self._original.entries and not self._factors:
            ours, theirs = (each.read(name, *index) for each in (self._tensors, self._original))
            if not is_unchanged(ours, theirs, rows=None):
                return _failed(result, "changed", "it is not quantised, and not the original's")
        return result

    def _quantised(self, result: Judged, weight: Stored) -> tuple[Judged, Pair]:
        cast, prefix = weight.cast, base_of(weight.data).removesuffix("weight")
        names = [
            prefix + n
            for n in ("input_scale", "input_global_scale")
            if prefix + n in self._tensors.entries
        ]
        problem = verdicts.damage(weight)
        for name in names:
            if not ((scale := self._tensors.read(name).double()).isfinite() & (scale > 0)).all():
                problem = problem or f"its {name.removeprefix(prefix)} is {scale.flatten()[0]:g}"
        if not names and self._config.needs_input_scales(cast):
            result = _failed(result, "missing", "it lacks the static scale of its input")
        elif problem:
            result = _failed(result, "scale_range", problem)
        elif self._original:
            original = self._original_of(weight)
            key = self._scale_key(weight.data)
            tally = verdicts.tallied(
                weight, original, shares_its_scale=self._tensor_scales[key] > 1
            )
            cast = cast if tally.problem else tally.rules[0]
            result = self._with_its_tally(result, weight, original, tally)
        pair = Pair(self._config.input_beside(cast, has_scale=bool(names)), cast)
        audited = replace(
            result.audited, recipe=name_of(pair), flops=2 * weight.shape[0] * weight.shape[1]
        )
        return replace(result, audited=audited), pair

    def _with_its_tally(
        self, result: Judged, weight: Stored, original: Tensor, tally: verdicts.Tally
    ) -> Judged:
        squares, size, clipped, vanished = tally.sums.tolist()
        audited = replace(
            result.audited,
            error=(squares / size) ** 0.5 if size and not self._factors else None,
            saturated=None if self._factors else clipped / original.numel(),
            underflowed=vanished / original.numel(),
        )
        result = replace(result, audited=audited, verdict=tally.verdict)
        if not tally.problem or not (
            found := verdicts.explained(weight, original, tally, self._factors.beside(result.layer))
        ):
            return result
        if (columns := found.columns) is not None:
            runs = (
                (part.values, original[start : start + len(part.codes)].double() * columns)
                for start, part in verdicts.runs_of(weight)
            )
            self._factors.learn(result.layer, runs, weight.cast)
        return replace(
            result,
            audited=replace(audited, distance=found.distance),
            diagnosis=Diagnosis(cause=found.cause, operands=["weight"], detail=found.words),
            if_calibrated=Verdict(None, None) if found.may_be_calibrated else None,
            shrinkage=found.shrinkage,
            moved=found.moved,
        )

    def _original_of(self, weight: Stored) -> Tensor:
        assert self._original
        tensor = self._original.read(name := base_of(weight.data), *weight.index)
        if tensor.shape not in (weight.shape, weight.shape[::-1]):
            shapes = f"{list(tensor.shape)}, and the checkpoint's is {list(weight.shape)}"
            raise UsageError(f"{MISMATCH}: its {name} is {shapes}")
        return tensor if tensor.shape == weight.shape else tensor.t()

    def _compare_with_the_original(self, tables: list[str]) -> list[Tensor]:
        """The factors that a method has moved into the layers, if any."""
        if not (original := self._original):
            return []
        for name in map(base_of, self._coded):
            if name not in original.entries:
                raise UsageError(f"{MISMATCH}: {original.folder} has no {name}")
            if original.entries[name].dtype not in WIDE:
                raise UsageError(f"{MISMATCH}: its {name} is quantised already")

        def is_same(name: str) -> bool:
            return is_unchanged(
                self._tensors.read(name, slice(256)), original.read(name, slice(256))
            )

        both = [
            n for n, e in self._tensors.entries.items() if n in original.entries and e.dtype in WIDE
        ]
        if (tables := [name for name in tables if name in both]) and not any(map(is_same, tables)):
            raise UsageError(f"{MISMATCH}: its {tables[0]} has other values")
        norms = [n for n in both if n.endswith("weight") and len(original.entries[n].shape) == 1]
        same, read = {name: is_same(name) for name in norms}, self._tensors.read
        moved = ((read(name), original.read(name)) for name in norms if not same[name])
        own = [1 / read(n).double() for n in self._tensors.entries if "pre_quant_scale" in n]
        return [*own, *moved_factors(moved)] if own or is_rescaled([*same.values()]) else []

    def _each(self, name: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        shape = self._tensors.entries[name].shape
        yield from ((name, (e,)) for e in range(shape[0])) if len(shape) == 3 else [(name, ())]

    def _scale_key(self, name: str) -> object:
        """Equal for the layers of one module that have one scale for the whole tensor."""
        base, entries = base_of(name), self._tensors.entries
        names = (base + each for each in ("_global_scale", "_scale_2", "_scale"))
        scale = next((n for n in names if n in entries and set(entries[n].shape) <= {1}), None)
        return (base.rsplit(".", 2)[0], float(self._tensors.read(scale))) if scale else name


def _failed(result: Judged, cause: str, words: str) -> Judged:
    diagnosis = Diagnosis(cause=cause, detail=words)
    return replace(
        result, verdict=Verdict(None, None, words), diagnosis=diagnosis, if_calibrated=None
    )


def _layer(name: str, index: tuple[int, ...]) -> str:
    return layer_name(base_of(name), *index)
