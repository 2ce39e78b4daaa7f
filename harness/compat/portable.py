"""Operators, kernels and the compiler's options, in forms that another process can take."""

import functools
import importlib
import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

OPTIONS_PATCH = "ConfigModule.patch.<locals>.ConfigPatch"  # each is of a class of its own
_PLAIN = ("_abstract_fn", "_setup_context_fn", "_backward_fn", "_disabled_kernel")


def reduced_kernel(value: Any) -> tuple[Any, ...] | None:
    """A Triton kernel's form for `pickle`, without what it has compiled."""
    jit = sys.modules.get("triton.runtime.jit")
    if jit is None or type(value) is not jit.JITFunction:
        return None
    unspecialised = value.do_not_specialize, value.do_not_specialize_on_alignment
    others = value.debug, value.noinline, value._repr, value.launch_metadata
    return jit.JITFunction, (value.fn, value.version, *unspecialised, *others)


def reduced_operator(value: object) -> tuple[str, tuple[Any, ...]] | None:
    """An operator's name, and its form for `pickle`. A `custom_op` is defined again."""
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return "::".join(str(value).split(".")[:2]), (_find, (str(value),))
    if not isinstance(value, CustomOpDef):
        return None
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapped)).nonlocals["fn"]
        for device, wrapped in value._backend_fns.items()
    }
    plain = {name: getattr(value, name) for name in _PLAIN}
    definition = value._namespace, value._name, value._schema, value._init_fn, value._tags
    state = kernels, value._torch_dispatch_fns, plain
    return value._qualname, (CustomOpDef, definition, state, None, None, _register)


def named_among(words: Collection[str]) -> set[str]:
    """The operators that code with these names may reach as `torch.ops.namespace.name`."""
    names = torch._C._dispatch_get_all_op_names() if "ops" in words else ()
    plain = {name.partition(".")[0] for name in names}
    return {name for name in plain if all(part in words for part in name.split("::"))}


def registrations(name: str) -> frozenset[str]:
    """The kinds of kernel that an operator has in this process."""
    lines = torch._C._dispatch_dump(name).splitlines()
    return frozenset(line.partition(":")[0] for line in lines if "(inactive)" not in line)


def options_patched_by(patch: Any) -> list[tuple[Any, str]]:
    """By module and name, of the result of a `config.patch(...)` that is in force."""
    shared = inspect.getclosurevars(type(patch).__enter__).nonlocals
    is_in_force = patch._prior.get() if hasattr(patch, "_prior") else shared.get("prior")
    return [(shared["config"], name) for name in patch.changes] if is_in_force else []


def changed_options() -> list[tuple[Any, str]]:
    parts = "_dynamo", "_functorch", "_inductor"
    configs = [importlib.import_module(f"torch.{part}.config") for part in parts]
    return [(each, name) for each in configs for name in each._get_dict(skip_default=True)]


def _find(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


def _register(op: CustomOpDef, state: tuple[dict[Any, Any], ...]) -> None:
    kernels, rules, plain = state
    for device, kernel in kernels.items():
        op.register_kernel(device, kernel)
    for kind, rule in rules.items():
        op.register_torch_dispatch(kind, rule)
    vars(op).update(plain)
