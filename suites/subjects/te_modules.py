"""The adapter for any library whose four modules have TransformerEngine's signatures."""

import contextlib
import datetime
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import quantcheck

_VARIANTS = (
    *("float16", "float32", "ragged", "one_block", "nearest_rounding", "no_bias", "return_bias"),
    *("frozen_weight", "no_input_grad", "fp8_weights", "inference", "autocast"),
    "activation_checkpoint",
)
_NORM_VARIANTS = (*_VARIANTS, "rmsnorm", "zero_centered_gamma", "return_layernorm_output")
_ACTIVATIONS = (
    *("geglu", "qgelu", "qgeglu", "relu", "reglu", "srelu", "sreglu", "silu", "swiglu", "glu"),
    "clamped_swiglu",
)
_FALLBACKS = (
    *("debug", "cpu_offload", "delayed_wgrad", "fuse_wgrad_accumulation", "non_opaque_quantizer"),
)
_DENSE_FALLBACKS = (*_FALLBACKS, "quantized_input", "fsdp_group")


@dataclass(frozen=True)
class _Kind:
    class_name: str
    sizes: Callable[[quantcheck.Case], tuple[int, ...]]
    variants: tuple[str, ...]
    fallbacks: tuple[str, ...]


_KINDS = MappingProxyType(
    {
        "linear": _Kind(
            "Linear",
            lambda case: case.params["weight"].shape[::-1],
            (*_VARIANTS, "weight_caching", "saved_memory"),
            (*_DENSE_FALLBACKS, "distributed_weights", "fp8_output"),
        ),
        "layernorm_linear": _Kind(
            "LayerNormLinear",
            lambda case: case.params["weight"].shape[::-1],
            _NORM_VARIANTS,
            (*_DENSE_FALLBACKS, "weight_caching", "fp8_output"),
        ),
        "layernorm_mlp": _Kind(
            "LayerNormMLP",
            lambda case: case.params["fc2_weight"].shape,
            (*_NORM_VARIANTS, *_ACTIVATIONS),
            (*_DENSE_FALLBACKS, "weight_caching", "checkpoint", "gemm_gelu_fusion"),
        ),
        "grouped_linear": _Kind(
            "GroupedLinear",
            lambda case: (case.options["num_gemms"], *case.params["weight0"].shape[::-1]),
            (*_VARIANTS, "weight_caching", "host_splits", "one_expert", "many_experts"),
            (
                *(*_FALLBACKS, "distributed_weights", "output_buffers"),
                *("single_grouped_parameter", "save_original_input"),
            ),
        ),
    }
)
# The options that are constructor arguments of the same name, and the fallbacks that set some.
_ARGUMENTS = (
    *("bias", "return_bias", "normalization", "eps", "zero_centered_gamma"),
    *("return_layernorm_output", "activation"),
)
_SWITCHES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "delayed_wgrad": ("delay_wgrad_compute",),
        "fuse_wgrad_accumulation": ("fuse_wgrad_accumulation",),
        "checkpoint": ("checkpoint",),
        "single_grouped_parameter": ("single_grouped_weight", "single_grouped_bias"),
        "save_original_input": ("save_original_input",),
    }
)


class Adapter(ABC):
    """One built module. A subclass supplies what the signatures leave to the library."""

    def __init__(self, case: quantcheck.Case, library: ModuleType, recipe: object) -> None:
        self.case, self.library, self.recipe = case, library, recipe
        self.module = self._construct()
        # The module's parameters that are not the case's own, each with the values behind it.
        self._mirrors: list[tuple[Tensor, list[Tensor]]] = []
        self._awaits_backward = False
        self._adopt_parameters()
        if case.fallback == "fsdp_group":
            self.module.fsdp_group = self.process_group()
        if case.fallback == "gemm_gelu_fusion":
            self.module.gemm_gelu_fusion = True

    @abstractmethod
    def checkpoint(self, function: Callable[..., Any], *args: Any) -> Any: ...

    @abstractmethod
    def amax_histories(self) -> Mapping[str, Tensor]: ...

    def own_parameter(self, given: nn.Parameter) -> Tensor:
        """What the module gets for one of the case's parameters."""
        return given

    def process_group(self) -> Any:
        """A group of this process alone."""
        return one_process_group()

    def autocast_arguments(self) -> dict[str, object]:
        return {"enabled": self.recipe is not None, "recipe": self.recipe}

    def grouping_arguments(self) -> dict[str, object]:
        """What chooses a grouped layer's path."""
        return {"use_grouped_tensor": not self.case.options["host_splits"]}

    def hooked(self) -> quantcheck.Hooked:
        return quantcheck.Hooked(
            self._compiled_part(),
            around=self.around,
            after_backward=self._after_backward,
            amax_histories=self.amax_histories,
        )

    def around(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._awaits_backward:  # as an optimiser with master weights would
            with torch.no_grad():
                for own, masters in self._mirrors:
                    own.copy_(torch.stack(masters).view(own.shape))
        self._awaits_backward = torch.is_grad_enabled()
        returned = call(*args, **kwargs)
        if self.case.fallback != "fp8_output":
            return returned
        if isinstance(returned, tuple):
            return returned[0].dequantize(), *returned[1:]
        return returned.dequantize()

    def _compiled_part(self) -> Callable[..., Any]:
        module, autocast, settings = self.module, self.library.autocast, self.autocast_arguments()
        keywords = {"fp8_output": True} if self.case.fallback == "fp8_output" else {}
        checkpoint = self.checkpoint if self.case.options["activation_checkpoint"] else None

        def call(*args: Any, **kwargs: Any) -> Any:
            with autocast(**settings):
                if checkpoint is None:
                    return module(*args, **kwargs, **keywords)
                return checkpoint(lambda *given: module(*given, **kwargs, **keywords), *args)

        return call

    def _after_backward(self) -> None:
        self._awaits_backward = False
        if self.case.fallback == "delayed_wgrad":
            self.module.backward_dw()
        for own, masters in self._mirrors:
            if own.grad is not None:
                for master, grad in zip(masters, own.grad.view(-1, *masters[0].shape), strict=True):
                    master.grad = grad
                own.grad = None

    def _construct(self) -> Any:
        case, kind = self.case, _KINDS[self.case.op]
        arguments = {name: case.options[name] for name in _ARGUMENTS if name in case.options}
        arguments |= dict.fromkeys(_SWITCHES.get(case.fallback, ()), True)
        if "host_splits" in case.options:
            arguments |= self.grouping_arguments()
        if "activation" in case.options:
            arguments["output_layer_init_method"] = nn.init.zeros_
        with contextlib.ExitStack() as stack:
            if case.options["fp8_weights"]:
                stack.enter_context(self.library.quantized_model_init(recipe=self.recipe))
            return getattr(self.library, kind.class_name)(
                *kind.sizes(case),
                params_dtype=case.dtype,
                device=case.device,
                init_method=nn.init.zeros_,  # which leaves no amax in a history
                **arguments,
            )

    def _adopt_parameters(self) -> None:
        for name, built in list(self.module.named_parameters()):
            masters = list(self._given_for(name))
            if name in self.case.params and type(built) is nn.Parameter:
                built = self.own_parameter(self.case.params[name])
                setattr(self.module, name, built)
            if built is not masters[0]:
                self._mirrors.append((built.requires_grad_(masters[0].requires_grad), masters))

    def _given_for(self, name: str) -> Iterator[Tensor]:
        """A single grouped parameter stands for one of each expert's."""
        params = self.case.params
        return (params[given] for given in params if name in (given, given.rstrip("0123456789")))


def register_modules(
    subject: quantcheck.Subject,
    build: Callable[[quantcheck.Case], quantcheck.Hooked],
    *,
    recipes: Sequence[str],
    lacks: Sequence[tuple[str | None, str]] = (),
    emulates: bool = False,
    more_variants: Mapping[str, Sequence[str]] = MappingProxyType({}),
) -> None:
    """`lacks` pairs an op, or None for all, with a variant or fallback to leave out."""
    for op, kind in _KINDS.items():
        left_out = {name for where, name in lacks if where in (None, op)}
        subject.implements(
            op,
            recipes=recipes,
            variants=[n for n in (*kind.variants, *more_variants.get(op, ())) if n not in left_out],
            fallbacks=[name for name in kind.fallbacks if name not in left_out],
            emulates=emulates,
        )(build)


@functools.cache
def one_process_group() -> Any:
    return gloo_group(dist.HashStore(), 0, 1)  # type: ignore[attr-defined]


def gloo_group(store: object, rank: int, size: int) -> Any:
    """On loopback, and not the default group, which is for the subject to initialise."""
    distributed: Any = dist
    gloo = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = datetime.timedelta(seconds=120)
    return gloo(store, rank, size, options)
