"""What a checkpoint's `quantization_config` says of its layers."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from quantcheck.harness.audit.casts import OWN_SCALE, ROW, TENSOR
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.formats import E2M1, E4M3, INT4, INT8
from quantcheck.harness.spec.recipes import UNQUANTISED, Cast, ScaleRule

METHODS = ("compressed-tensors", "modelopt", "fp8")
_FORMATS = {("float", 8): E4M3, ("float", 4): E2M1, ("int", 8): INT8, ("int", 4): INT4}
_LEFT_ALONE = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")


class Config:
    def __init__(self, given: Mapping[str, Any], source: object) -> None:
        self._given, self.method = given, str(given.get("quant_method")).replace("_", "-")
        if self.method.startswith("modelopt") or "quant_algo" in given:
            self.method = "modelopt"
        if self.method not in METHODS:
            raise UsageError(
                f"{source} has the unknown format {given.get('quant_method')!r}. The formats that "
                f"can be read are {', '.join(METHODS)}. Give --text to load and run it instead"
            )
        if given.get("transform_config"):
            raise UsageError(f"{source} has rotated its weights, so they cannot be compared")
        try:
            self._groups = list(self._pairs())
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{source} has a `quantization_config` that is not known: {error!r}"
            ) from None

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """That its weights may have. Empty where it does not say."""
        return [] if self.method == "modelopt" else [weight.block for _, weight in self._groups]

    def input_beside(self, weight: Cast, *, has_scale: bool) -> Cast:
        """`has_scale` says whether a static one is stored for the input."""
        alike = [pair for pair in self._groups if pair[1].format is weight.format]
        alike.sort(key=lambda pair: pair[1].block != weight.block)
        if self.method != "modelopt" and alike:
            return alike[0][0]
        if weight.rule.stored_as is not ScaleRule.AMAX.stored_as:
            is_cast = has_scale or "W4A16" not in str(self._given.get("quant_algo"))
            return weight if is_cast else UNQUANTISED
        if has_scale:
            return Cast(weight.format, ScaleRule.STATIC, static_scale=OWN_SCALE)
        is_by_token = "PER_TOKEN" in str(self._given.get("quant_algo"))
        return replace(weight, block=ROW) if is_by_token else UNQUANTISED

    def needs_input_scales(self, weight: Cast) -> bool:
        if self.method == "modelopt":
            return self._given.get("quant_algo") in ("FP8", "NVFP4")
        rule = self.input_beside(weight, has_scale=False).rule
        return rule is ScaleRule.STATIC or rule.two_level

    def leaves_alone(self, layer: str) -> bool:
        patterns = [str(each) for key in _LEFT_ALONE for each in self._given.get(key) or ()]
        groups = (self._given.get("config_groups") or {}).values()
        targets = [str(each) for group in groups for each in group.get("targets") or ()]
        is_target = "Linear" in targets or not targets or any(_matches(t, layer) for t in targets)
        return not is_target or any(_matches(each, layer) for each in patterns)

    def _pairs(self) -> Iterator[tuple[Cast, Cast]]:
        if self.method == "fp8":
            across, along = self._given.get("weight_block_size") or TENSOR
            weight = Cast(E4M3, ScaleRule.AMAX, (int(across), int(along)))
            static = Cast(E4M3, ScaleRule.STATIC, static_scale=OWN_SCALE)
            dynamic = replace(weight, block=(min(weight.block[0], 1), weight.block[1]))
            yield static if self._given.get("activation_scheme") == "static" else dynamic, weight
        elif self.method != "modelopt":
            for group in self._given["config_groups"].values():
                if weights := group.get("weights"):
                    yield _cast(group.get("input_activations"), is_input=True), _cast(weights)


def _cast(args: Mapping[str, Any] | None, *, is_input: bool = False) -> Cast:
    """From compressed-tensors' arguments."""
    if not args:
        return UNQUANTISED
    fmt, size = _FORMATS[args.get("type", "int"), args.get("num_bits", 8)], args.get("group_size")
    strategy = args.get("strategy") or (
        "group" if size and size > 0 else "channel" if size else "tensor"
    )
    blocks: dict[str, Any] = {
        "tensor": TENSOR,
        "channel": ROW,
        "token": ROW,
        "block": args.get("block_structure"),
    }
    across, along = blocks.get(strategy, (1, size))
    if is_input and strategy == "tensor" and not args.get("dynamic"):
        return Cast(fmt, ScaleRule.STATIC, static_scale=OWN_SCALE)
    rule = ScaleRule.NVFP4 if strategy == "tensor_group" else ScaleRule.AMAX
    if "uint8" in str(args.get("scale_dtype")):
        rule = ScaleRule.MX_EVEN if fmt is E2M1 else ScaleRule.MX_CEIL
    return Cast(fmt, rule, (int(across), int(along)), zero_point=not args.get("symmetric", True))


def _matches(pattern: str, layer: str) -> bool:
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(layer, pattern) or f".{pattern}." in f".{layer}."
    try:
        return bool(re.match(pattern.removeprefix("re:"), layer))
    except re.error as error:
        raise UsageError(f"the checkpoint's pattern {pattern!r} is not valid: {error}") from None
