"""The operators that a simulated GPU runs in its own way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.dispatch_modes import Watcher
from quantcheck.harness.execution.simulation import gemms, grouped_gemms
from quantcheck.harness.execution.simulation.device import GPU, HOST
from quantcheck.harness.execution.simulation.stand_ins import on_host
from quantcheck.harness.execution.targets import gemm_rules, grouped_rules
from quantcheck.harness.execution.targets.meta_device import GEMMS, META
from quantcheck.harness.spec.generations import Generation

_PLAIN_GEMMS = ("mm", "bmm", "addmm", "baddbmm")
_WITH_OUT_DTYPE = frozenset(f"aten.{name}.dtype" for name in _PLAIN_GEMMS)
_IN_ONE_DTYPE = frozenset(f"aten.{name}.default" for name in _PLAIN_GEMMS)


class GpuOperators(Watcher):
    def __init__(self, target: Generation) -> None:
        super().__init__(HOST)
        self._target = target

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if dispatch.handles_operators(types):
            return NotImplemented  # the subclass then runs its own ops, under this mode
        # Such as `cond`, which must start without a mode.
        if dispatch.is_higher_order(func) and all(map(_has_values, pytree.tensors_in(args))):
            return func(*(self._inside(a) if callable(a) else a for a in args), **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _inside(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def simulated(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return body if isinstance(body, dispatch.Operator) else simulated

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        kwargs = _with_host(kwargs)
        if not all(map(_has_values, pytree.tensors_in((args, kwargs)))):
            return operator(*args, **kwargs)
        device = GPU if dispatch.has_python_body(operator) else HOST
        with self:
            return dispatch.run_body(operator, device, args, kwargs)

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        if _only_cuda_has(operator, args) and _has_values(args[0]):
            with dispatch.unwatched():
                return _in_wider_dtype(operator, args, kwargs)
        if _is_a_bfloat16_gemm(operator, args):
            # A CPU's bfloat16 instructions take subnormals for zero, and a GPU's do not.
            with dispatch.unwatched():
                return operator(*(each.float() for each in args), **kwargs).bfloat16()
        if name not in GEMMS or not _has_values(args[0]):
            return operator(*args, **_with_host(kwargs))
        with dispatch.unwatched():
            return self._multiply(name, operator, args, kwargs)

    def _multiply(self, name: str, operator: dispatch.Operator, args: Any, kwargs: Any) -> Tensor:
        given = {key: arg for key, arg, _ in dispatch.declared_arguments(operator, args, kwargs)}
        if name == "_grouped_mm":
            if given["self"].itemsize != 2:
                result: Tensor = operator(*args, **kwargs)
                return result
            return grouped_gemms.grouped_mm(given, _result_like(operator, given), self._target)
        if "grouped" in name:
            self._refuse(name, grouped_rules.scaled_grouped_mm(given, self._target))
            return grouped_gemms.scaled_grouped_mm(given, self._target)
        self._refuse(name, gemm_rules.scaled_mm(given, self._target, traced=False))
        result, out = gemms.scaled_mm(given, self._target), given.get("out")
        return result if out is None else out.resize_(result.shape).copy_(result)

    def _refuse(self, name: str, broken: Iterable[str]) -> None:
        if rules := list(broken):
            raise RuntimeError(f"{name} on a simulated {self._target.name}: {'; '.join(rules)}")


def _has_values(tensor: Tensor) -> bool:
    """A tracer must see the operator itself."""
    return tensor.is_cpu and not dispatch.is_traced(tensor)


def _only_cuda_has(operator: dispatch.Operator, args: Any) -> bool:
    """A product with an `out_dtype`, and the histogram of integers by which experts are counted."""
    counts_integers = str(operator) == "aten.histc.default" and not args[0].is_floating_point()
    return counts_integers or str(operator) in _WITH_OUT_DTYPE


def _is_a_bfloat16_gemm(operator: dispatch.Operator, args: Any) -> bool:
    return str(operator) in _IN_ONE_DTYPE and all(
        _has_values(each) and each.dtype == torch.bfloat16 for each in args
    )


def _in_wider_dtype(operator: dispatch.Operator, args: Any, kwargs: Any) -> Tensor:
    if str(operator) not in _WITH_OUT_DTYPE:
        return cast(Tensor, operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype))
    *_, a, b, dtype = args
    if a.dtype != b.dtype or a.itemsize == 1 or dtype not in (a.dtype, torch.float32):
        raise RuntimeError(f"{operator} cannot multiply {a.dtype} by {b.dtype} into {dtype}")
    wide = (each.to(torch.promote_types(a.dtype, torch.float32)) for each in args[:-1])
    return cast(Tensor, operator.overloadpacket(*wide, **kwargs).to(dtype))


def _with_host(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"device": on_host(kwargs["device"])} if "device" in kwargs else kwargs


def _result_like(operator: dispatch.Operator, given: dict[str, Any]) -> Tensor:
    """torch's meta function checks the call, but in older releases knows only bfloat16."""
    a: Tensor = given["self"]
    b: Tensor = given["mat2"]
    if a.dtype != b.dtype or given["out_dtype"] not in (None, a.dtype):
        raise RuntimeError("_grouped_mm needs one dtype for both operands and the result")

    def shaped(tensor: Tensor) -> Tensor:
        dtype = torch.bfloat16 if tensor.is_floating_point() else tensor.dtype
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=META)

    like = operator(*pytree.map_tensors(shaped, (a, b, given["offs"], given["bias"])))
    return a.new_empty_strided(like.shape, like.stride())
