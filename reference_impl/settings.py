"""What the contexts around a call have switched on. Each thread has its own."""

import threading
from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_compiling

from quantcheck.reference_impl.quantizers.base import Quantizer
from quantcheck.reference_impl.recipes import Recipe

OperandHook = Callable[[str, Tensor], object]
# Frozen copies of delayed quantisers, by the `id` of the live ones.
Scales = dict[int, Quantizer]


class _Settings(threading.local):
    """Dynamo traces and guards a `threading.local`, but not a context variable."""

    def __init__(self) -> None:
        self.recipe: Recipe | None = None
        self.amax_group = ""  # the name of the ranks that share delayed scaling's amaxes
        self.operand_hook: OperandHook | None = None
        self.offload = False
        self.target: str | None = None
        self.weight_recipe: Recipe | None = None
        self.keep_initial_weights = False
        # One for each `checkpoint` whose forward is running, and the one that is recomputing.
        self.recorded_scales: tuple[Scales, ...] = ()
        self.replayed_scales: Scales | None = None
        self.left_graph = False  # whether a `checkpoint` that was being compiled is running eagerly
        self.outer: list[dict[str, object]] = []  # what each open `Override` will restore


settings = _Settings()


class Override:
    """A context that changes some settings, and restores them."""

    def __init__(self, **changes: object) -> None:
        self._changes = changes
        # Threads may share a context, but a graph would be guarded on `settings.outer`.
        self._traced_outer: list[dict[str, object]] = []

    def __enter__(self) -> None:
        stack = self._traced_outer if is_compiling() else settings.outer
        stack.append({name: getattr(settings, name) for name in self._changes})
        for name, value in self._changes.items():
            setattr(settings, name, value)

    def __exit__(self, *exception: object) -> None:
        for name, value in (self._traced_outer or settings.outer).pop().items():
            setattr(settings, name, value)


def inspect_operands(hook: OperandHook) -> Override:
    """Call `hook(name, tensor)` on both operands of every GEMM of the modules called inside.

    That includes their backward, whenever it runs. Each operand is a float32 copy, dequantised,
    with the summed dimension last: the GEMM's result is `first @ second.T`.
    """
    return Override(operand_hook=hook)


def cpu_offload() -> Override:
    """Modules called inside keep their saved activations in host memory until backward."""
    return Override(offload=True)
