"""Correct linears in plain PyTorch, each written another way. Tests plant faults in them."""

import torch

from reference_impl.quantizers import nvfp4

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def float32_matmul(a, b):
    return a.float() @ b.float().t()


def to_fp8(values, dtype):
    top = torch.finfo(dtype).max
    return values.clamp(-top, top).to(dtype)


def dtype_of(operand):
    return E5M2 if operand.startswith("dy") else E4M3


def per_tensor(matrix, operand, dtype=None):
    """Codes and a decode factor, for the operand of that name, with the summed dimension last."""
    dtype = dtype or dtype_of(operand)
    scale = torch.finfo(dtype).max / matrix.abs().max().float().clamp(min=1e-12)
    return to_fp8(matrix.float() * scale, dtype), 1 / scale


def covering_power_of_two(amax):
    """The least 2^n with amax <= 448 * 2^n. A GPU's logarithm is not exact enough for this."""
    bits = amax.float().view(torch.int32)
    exponent = (bits >> 23) - 8 + ((bits & 0x7FFFFF) > 0x600000).int()
    return (exponent.clamp(1, 254) << 23).view(torch.float32)


def per_row(matrix, operand):
    decode = covering_power_of_two(matrix.abs().amax(dim=1, keepdim=True))
    return to_fp8(matrix.float() / decode, E4M3), decode


def microscaled(matrix, operand, block=32):
    codes, decode = per_row(matrix.reshape(-1, block), operand)
    return (codes.float() * decode).view(matrix.shape), decode.new_ones(())


def nvfp4_in_another_order(quantizer, matrix):
    """Stands in for the reference's `rowwise`."""
    amax = nvfp4.block_amax(matrix, quantizer.block).repeat_interleave(quantizer.block[0], dim=0)
    encode = torch.where(amax.max() == 0, 1.0, 2688 / amax.max())
    scales = to_fp8(amax / 6 * encode, E4M3).contiguous()
    scaled = nvfp4.scale_blocks(matrix, (encode / scales.float()).clamp(max=1e38), (1, 16))
    data = nvfp4.to_e2m1(scaled, stochastic=quantizer.stochastic)
    return nvfp4.QuantizedMatrix(quantizer, data, scales, 1 / encode)


def linear_from(gemm):
    """A builder, from gemm(a, a's name, b, b's name, bias) = a @ b.T + bias."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight)
            return gemm(x, "x", weight, "weight", bias)

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            return (
                gemm(dy, "dy", weight.t(), "weight_t", None),
                gemm(dy.t(), "dy_t", x.t(), "x_t", None),
                dy.sum(dim=0),
            )

    def build(case):
        weight, bias = case.params["weight"], case.params["bias"]
        return lambda x: Function.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])

    return build


def fused(quantize=per_tensor, matmul=float32_matmul):
    """Scales and bias in float32, and one rounding."""

    def gemm(a, a_name, b, b_name, bias):
        (a_codes, a_scale), (b_codes, b_scale) = quantize(a, a_name), quantize(b, b_name)
        product = matmul(a_codes, b_codes) * a_scale * b_scale.t()
        return (product if bias is None else product + bias).to(a.dtype)

    return linear_from(gemm)


def rounding_thrice(matmul=float32_matmul):
    """Divides by a decode factor, and rounds before the scales, after them and after the bias."""

    def quantize(matrix, operand):
        decode = matrix.abs().max().float() / torch.finfo(dtype_of(operand)).max
        decode = torch.where(decode == 0, 1.0, decode)
        return to_fp8(matrix.float() / decode, dtype_of(operand)), decode

    def gemm(a, a_name, b, b_name, bias):
        (a_codes, a_scale), (b_codes, b_scale) = quantize(a, a_name), quantize(b, b_name)
        product = (matmul(a_codes, b_codes).to(a.dtype).float() * (a_scale * b_scale)).to(a.dtype)
        return product if bias is None else product + bias

    return linear_from(gemm)


def double_precision(matmul=float32_matmul):
    """Scales in float64, where the product with a scale is not rounded before the cast."""

    def quantize(matrix, operand):
        amax = matrix.double().abs().max()
        scale = torch.where(amax > 0, torch.finfo(dtype_of(operand)).max / amax, 1.0)
        return to_fp8((matrix.double() * scale).float(), dtype_of(operand)), 1 / scale

    return fused(quantize, lambda a, b: matmul(a, b).double())


def fake_quantised(matmul=float32_matmul):
    """Dequantises to the activation dtype, as quantisation-aware training does."""

    def fake(matrix, operand):
        codes, decode = per_tensor(matrix, operand)
        return (codes.float() * decode).to(matrix.dtype)

    def gemm(a, a_name, b, b_name, bias):
        product = matmul(fake(a, a_name), fake(b, b_name)).to(a.dtype)
        return product if bias is None else product + bias

    return linear_from(gemm)


def after(change, builder=None):
    """A correct linear whose output then goes through change(y, x, case)."""

    def build(case):
        layer = (builder or fused())(case)
        layer = getattr(layer, "call", layer)
        return lambda x: change(layer(x), x, case)

    return build
