"""`GroupedLinear`, with TransformerEngine's argument and parameter names."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from quantcheck.reference_impl.distributed import DistributedWeight
from quantcheck.reference_impl.grouped.op import grouped_linear_op, grouped_linear_reading_op
from quantcheck.reference_impl.grouped.quantize import can_quantize_together
from quantcheck.reference_impl.grouped.records import GroupedArgs, Splits
from quantcheck.reference_impl.modules import arguments
from quantcheck.reference_impl.modules.base import BaseModule, Call, InitMethod
from quantcheck.reference_impl.modules.layer import Layer, WgradSink
from quantcheck.reference_impl.modules.wgrad import WgradGemm
from quantcheck.reference_impl.settings import settings
from quantcheck.reference_impl.tensor import QuantizedTensor, wants_gradient

_UPSTREAM_DEFAULTS = {
    **arguments.PARALLEL_DEFAULTS,
    "rng_tracker_name": None,
    "parallel_mode": None,
    "sequence_parallel": False,
    "tp_group": None,
    "tp_size": 1,
}


class GroupedLinear(BaseModule):
    """Expert i applies `weight{i}` and `bias{i}` to the next `m_splits[i]` rows of the input.

    Groups may have any size. With `use_grouped_tensor=True`, splits that are an int64 tensor on
    the input's device are never read on the host. With `return_bias`, the result is (y without
    the biases, a list of the biases).
    """

    compiles_weight_caching: ClassVar[bool] = True
    compiles_delayed_scaling: ClassVar[bool] = False

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        use_grouped_tensor: bool | None = None,
        name: str | None = None,
        **upstream: object,
    ) -> None:
        arguments.require_defaults("GroupedLinear", upstream, _UPSTREAM_DEFAULTS)
        if num_gemms < 1:
            raise ValueError(f"num_gemms must be at least 1, not {num_gemms}")
        if single_grouped_weight and settings.weight_recipe is not None:
            raise NotImplementedError("single_grouped_weight inside quantized_model_init")
        super().__init__(
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            delay_wgrad_compute=delay_wgrad_compute,
            name=name,
        )
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.save_original_input = save_original_input
        self.use_grouped_tensor = bool(use_grouped_tensor)
        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias and bias
        self._names = tuple(f"{{}}{index}" for index in range(num_gemms))
        for names in self._names:
            self._add_gemm(names, (out_features, in_features), init_method, params_dtype, device)
        if self.single_grouped_weight:
            self._merge("weight")
        if self.single_grouped_bias:
            self._merge("bias")

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        return self._dispatch(
            inp,
            m_splits=m_splits,
            is_first_microbatch=is_first_microbatch,
            out=out,
            dgrad_out=dgrad_out,
        )

    def own_unsupported_reason(self, **arguments: Any) -> str | None:
        if arguments.get("out") is not None or arguments.get("dgrad_out") is not None:
            return "output_buffers: the results are written into the caller's tensors"
        if self.single_grouped_weight or self.single_grouped_bias:
            return "single_grouped_parameter: the experts are slices of one parameter"
        if self.save_original_input and self.use_grouped_tensor:
            return "save_original_input: the fused path quantises the input again in backward"
        return None

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"

    def _forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None,
        out: Tensor | None,
        dgrad_out: Tensor | None,
    ) -> Any:
        arguments.require_width(inp, "in_features", self.in_features)
        splits = _splits(m_splits, self.num_gemms)
        call = self._begin(inp, is_first_microbatch)
        if call.recipe is not None and call.recipe.backward_override is not None:
            raise NotImplementedError("GroupedLinear takes no recipe with a backward_override")
        values = inp.dequantize() if isinstance(inp, QuantizedTensor) else inp
        matrix = values.reshape(-1, self.in_features).to(call.dtype)
        _require_buffer("out", out, matrix, self.out_features)
        _require_buffer("dgrad_out", dgrad_out, matrix, self.in_features)
        layers, biases = self._layers(call, needs_dgrad=wants_gradient(inp))
        on_device = splits.tensor is not None and splits.tensor.device == inp.device
        fused = self.use_grouped_tensor and on_device and _can_fuse(layers)
        op = grouped_linear_op if fused or splits.tensor is None else grouped_linear_reading_op
        args = GroupedArgs(matrix, layers, splits, fused, self.save_original_input, dgrad_out)
        (output,) = self._run(op, args)
        if out is not None:
            output = out.detach().copy_(output)  # so that `out` itself gains no history
        output = output.view(*inp.shape[:-1], self.out_features)
        return (output, [bias.to(call.dtype) for bias in biases]) if self.return_bias else output

    def _layers(self, call: Call, needs_dgrad: bool) -> tuple[list[Layer], list[Tensor]]:
        """Each expert's layer, and its bias."""
        shape = self.out_features, self.in_features
        weights = self._of_experts("weight", self.single_grouped_weight, shape)
        biases = self._of_experts("bias", self.single_grouped_bias, shape[:1])
        layers = [
            self._layer(
                call,
                names,
                shape,
                tokens=None,
                needs_dgrad=needs_dgrad,
                add_bias=not self.return_bias,
                parameters=(weight, bias),
            )
            for names, weight, bias in zip(self._names, weights, biases, strict=True)
        ]
        if self.single_grouped_weight and layers[0].needs_wgrad:
            whole = super()._wgrad_sink(call, self.get_parameter("weight"))
            sink = whole and _stacking(whole, self.num_gemms)
            for expert in layers:
                expert.wgrad_sink = sink
        return layers, biases

    def _of_experts(self, kind: str, single: bool, shape: tuple[int, ...]) -> list[Tensor]:
        if not single:
            return [getattr(self, names.format(kind)) for names in self._names]
        parameter = getattr(self, kind)
        whole = parameter.whole() if isinstance(parameter, DistributedWeight) else parameter
        arguments.require_shape(kind, whole, (self.num_gemms, *shape))
        return list(whole.unbind())

    def _wgrad_sink(self, call: Call, parameter: Tensor) -> WgradSink | None:
        """A slice has no `grad` or `main_grad`: `_layers` gives slices one sink for them all."""
        return None if self.single_grouped_weight else super()._wgrad_sink(call, parameter)

    def _merge(self, kind: str) -> None:
        parts = [self._parameters.pop(names.format(kind)) for names in self._names]
        stacked = torch.stack([part.detach() for part in parts if part is not None])
        setattr(self, kind, nn.Parameter(stacked))


def _splits(m_splits: Sequence[int] | Tensor, count: int) -> Splits:
    """Only their form. The op checks the values, where no guard can come to depend on them."""
    if isinstance(m_splits, Tensor):
        if m_splits.dtype != torch.int64:
            raise TypeError(f"m_splits must be an int64 tensor, not {m_splits.dtype}")
        if m_splits.dim() == 1 and m_splits.shape[0] == count:
            return Splits([], m_splits.contiguous())
    elif not isinstance(m_splits, (list, tuple)) or not all(isinstance(m, int) for m in m_splits):
        raise TypeError("m_splits must be a list of ints or an int64 tensor")
    elif len(m_splits) == count:
        return Splits(list(m_splits), None)
    raise ValueError(f"m_splits must hold one row count for each of num_gemms={count} groups")


def _require_buffer(name: str, buffer: Tensor | None, matrix: Tensor, width: int) -> None:
    if buffer is None:
        return
    shape = matrix.shape[0], width
    if buffer.shape != shape or not buffer.is_contiguous() or buffer.requires_grad:
        raise ValueError(f"{name} must be a contiguous {shape} matrix that requires no gradient")
    if (buffer.dtype, buffer.device) != (matrix.dtype, matrix.device):
        raise TypeError(
            f"{name} must have the activation dtype, {matrix.dtype}, on {matrix.device}"
        )


def _can_fuse(layers: list[Layer]) -> bool:
    """A hook or a quantiser of the caller's takes one group at a time, which needs its size."""
    if layers[0].hook is not None:
        return False
    quantizers = [expert.quantizers for expert in layers if expert.quantizers is not None]
    if not quantizers or (quantizers[0].input.key and quantizers[0].grad_output.key):
        return True
    inputs, _, gradients = zip(*quantizers, strict=True)
    return can_quantize_together(inputs) and can_quantize_together(gradients)


def _stacking(sink: WgradSink, count: int) -> WgradSink:
    """Collects every expert's GEMM, then hands `sink` their stack."""
    pending: list[WgradGemm] = []

    def collect(gemm: WgradGemm) -> None:
        pending.append(gemm)
        if len(pending) == count:
            gemms = pending.copy()
            pending.clear()
            sink(lambda dtype: torch.stack([each(dtype) for each in gemms]))

    return collect
