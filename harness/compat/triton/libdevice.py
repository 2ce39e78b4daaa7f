"""libdevice for the interpreter. Each result is rounded once, where a GPU's may be an ulp off."""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from quantcheck.harness.compat.triton.arithmetic import to_integers

_MODULES = ("cuda.libdevice", "libdevice", "hip.libdevice", "cuda")


def _nearest_away(x: Any) -> Any:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _bits(x: Any) -> Any:
    """Highest first, along a new last axis."""
    return np.unpackbits(x.astype(f">u{x.itemsize}")[..., None].view(np.uint8), axis=-1)


_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sinh cosh sqrt cbrt hypot "
_IN_NUMPY += "floor ceil trunc rint fabs abs fmod fmax fmin copysign ldexp"
# By the symbol's name, without `__nv_`, `fast_` or the letter for its type.
_FUNCTIONS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {
        **{name: getattr(np, name) for name in _IN_NUMPY.split()},
        **dict.fromkeys(("nearbyint", "llrint", "float2int_rn"), np.rint),
        **dict.fromkeys(("round", "llround"), _nearest_away),
        **dict.fromkeys(("fma", "fmaf_rn", "fma_rn"), lambda x, y, z: x * y + z),
        **dict.fromkeys(("fdiv_rn", "ddiv_rn", "fdivide"), np.divide),
        **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
        **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
        **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
        **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
        **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
        **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
        **dict.fromkeys(("pow", "powi"), np.power),
        **dict.fromkeys(("finite", "isfinite"), np.isfinite),
        "isnan": np.isnan,
        "isinf": np.isinf,
        "signbit": np.signbit,
        "scalbn": np.ldexp,
        "float2int_rz": np.trunc,
        "erf": lambda x: torch.erf(torch.from_numpy(x)).numpy(),
        "popc": lambda x: _bits(x).sum(axis=-1),
        "clz": lambda x: (_bits(x).cumsum(axis=-1) == 0).sum(axis=-1),
    }
)


def evaluate(symbol: str, operands: list[Any], result: Any) -> Any:
    name = re.sub(r"^__nv_(fast_)?", "", symbol)
    known = (each for each in (name, re.sub("(f|d|ll)$", "", name)) if each in _FUNCTIONS)
    if (function := _FUNCTIONS.get(next(known, ""))) is None:
        raise NotImplementedError(f"libdevice's {name} is not interpreted")
    wide = [x.data.astype(np.float64) if x.dtype.scalar.is_floating() else x.data for x in operands]
    values, dtype = function(*wide), interpreter._get_np_dtype(result.scalar)
    if result.scalar.is_int() and values.dtype.kind == "f":
        return to_integers(values, result)
    return interpreter.TensorHandle(np.asarray(values).astype(dtype), result.scalar)


def interpretable(value: Any) -> Any:
    """What to call in place of one of these functions, or of a module of them. Or else `value`."""
    return _stand_ins().get(id(value), value)


def modules() -> Iterator[tuple[Any, str, Any]]:
    """Where each module hangs, its name there, and its stand-in."""
    for path in _MODULES:
        parent, _, name = f"triton.language.extra.{path}".rpartition(".")
        stand_in = interpretable(importlib.import_module(f"{parent}.{name}"))
        yield sys.modules[parent], name, stand_in


@functools.cache
def _stand_ins() -> dict[int, Any]:
    """CUDA's functions check their arguments' types, and then reach `evaluate`."""
    known = [importlib.import_module(f"triton.language.extra.{path}") for path in _MODULES]
    ours = {
        name: functools.partial(function, _semantic=interpreter.interpreter_semantic)
        for module in (known[0], known[-1])
        for name, function in inspect.getmembers(module, interpreter.tl.core.is_builtin)
    }
    found: dict[int, Any] = {}
    for module in known:
        members = vars(module)
        found |= {id(members[name]): ours[name] for name in ours.keys() & members.keys()}
        stand_ins = {name: found.get(id(member), member) for name, member in members.items()}
        found[id(module)] = SimpleNamespace(**stand_ins)
    return found
