"""The verdict on a quantiser: every value, or every byte, must be a legal one."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck.harness.oracle.operand import Operand, Quantization, block_max
from quantcheck.harness.oracle.prequantized import as_bytes, read
from quantcheck.harness.oracle.rounding import decode, round_nearest, single, spacing
from quantcheck.harness.oracle.scales import Freedoms
from quantcheck.harness.oracle.stochastic import judge_draws
from quantcheck.harness.oracle.verdict import (
    MalformedError,
    Result,
    Verdict,
    mismatch,
    norm,
    ratio,
    shape_problem,
)
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.subject import Quantized

# Decoding multiplies or divides by up to two scales, each a few float32 roundings from ideal.
_DECODING_ERROR = 8 * 2.0**-23


@dataclass(frozen=True)
class CastExpectation:
    """A subject's results are in the input's orientation, also for a column-wise copy."""

    operand: Operand
    columnwise: bool
    judged: Tensor | None = None  # the dequantised values that count, if not all

    def judge(self, draws: Sequence[Result]) -> Verdict:
        written = next(self.operand.distinct())
        unit = max(
            norm(written.codes * written.decode - self.operand.unquantised),
            norm(spacing(written.values, FLOAT32)) / math.sqrt(12),
        )
        decoded = []
        for draw in draws:
            try:
                values, nearest, problem = self._compare(draw, written)
            except MalformedError as error:
                return Verdict(None, None, str(error))
            value = ratio(norm(values - nearest), unit)
            limit = ratio(_DECODING_ERROR * norm(nearest), unit)
            if problem:
                return Verdict(value if value > limit else None, limit, problem)
            decoded.append(values)
        if not self.operand.cast.stochastic or not self.operand.unquantised.isfinite().all():
            return Verdict(value, limit)
        return self._judge_stochastic(torch.stack(decoded), unit)

    def legal(self, near: Sequence[Result] = ()) -> Tensor:
        written = next(self.operand.distinct())
        if not near or self.operand.cast.stochastic:
            return self._orient(written.values)
        return self._orient(self._compare(near[0], written)[1])

    def decoded(self, draw: Result) -> Result:
        if not isinstance(draw, Quantized):
            return draw
        return self._orient(self._compare(draw, next(self.operand.distinct()))[0])

    def _compare(self, draw: Result, written: Quantization) -> tuple[Tensor, Tensor, str | None]:
        """The decoded values, the nearest legal ones, and what is wrong."""
        found = []
        # Blocks may not differ here, or a block that is lost could pass as one under a floor.
        for bottom in self.operand.bottoms:
            compare = self._compare_bytes if isinstance(draw, Quantized) else self._compare_values
            found.append(compare(draw, written, bottom))  # type: ignore[arg-type]
            if not found[-1][2]:
                return found[-1]
        return min(found, key=lambda each: norm(each[0] - each[1]))

    def _compare_values(
        self, draw: Result, written: Quantization, bottom: Freedoms
    ) -> tuple[Tensor, Tensor, str | None]:
        if problem := shape_problem(draw, self._orient(written.values).shape):
            raise MalformedError(problem)
        assert isinstance(draw, Tensor)
        got = self._orient(draw.double())
        judged = None if self.judged is None else self._orient(self.judged)
        nearest, wrong = self._nearest(got, bottom, _legal_values, _DECODING_ERROR, judged)
        return got, nearest, self._mismatch(wrong, got, nearest, "values")

    def _compare_bytes(
        self, draw: Quantized, written: Quantization, bottom: Freedoms
    ) -> tuple[Tensor, Tensor, str | None]:
        if self.operand.cast.zero_point:
            raise MalformedError("Quantized holds no zero points: return the dequantised values")
        for field, value in draw._asdict().items():
            if not isinstance(value, Tensor):
                raise MalformedError(f"Quantized.{field}: expected a tensor, saw {value!r}")
        codes, scales = self._read_data(draw.data), self._read_scales(draw.scales, written)
        # Beside a NaN or an infinity, libraries store unlike bytes for the same decoded values.
        reached = self.operand.reach_of_nonfinite()
        # Where every code is zero, no finite scale changes a value.
        first = next(self.operand.legal(bottom))
        largest = torch.stack(list(_legal_codes(first))).abs().amax(dim=0)
        idle = (block_max(largest, first.cast) == 0) & scales.isfinite()
        # A float32 scale may be a few roundings off. E8M0 and E4M3 ones are far coarser than that.
        legal_scales, wrong = self._nearest(
            scales, bottom, lambda q: [q.scales], _DECODING_ERROR, ~reached & ~idle
        )
        problem = self._mismatch(wrong, scales, legal_scales, "scales")
        judged = ~self.operand.spread(reached)
        legal_codes, wrong = self._nearest(codes, bottom, _legal_codes, 0.0, judged)
        problem = problem or self._mismatch(wrong, codes, legal_codes, "codes")

        def decoded(codes: Tensor, scales: Tensor) -> Tensor:
            change = torch.where(first.scales == 0, 1.0, scales / first.scales)
            return codes * first.decode * self.operand.spread(change)

        values, source = decoded(codes, scales), self.operand.unquantised
        legal = torch.where(judged, decoded(legal_codes, legal_scales), values)
        if self.operand.cast.keeps_nan:
            lost = source.isnan() & values.isfinite()
            problem = problem or self._mismatch(lost, values, source, "values")
            legal = torch.where(lost, source, legal)
        return values, legal, problem

    def _nearest(
        self,
        got: Tensor,
        bottom: Freedoms,
        options: Callable[[Quantization], Iterable[Tensor]],
        tolerance: float,
        judged: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Element by element, since each block's arithmetic may round its own way."""
        every = self.operand.legal(bottom)
        first = next(every)
        nearest = next(iter(options(first)))
        wrong = torch.ones_like(got, dtype=torch.bool) if judged is None else judged
        for quantization in itertools.chain([first], every):
            for legal in options(quantization):
                distance = (got - legal).abs()
                match = distance <= tolerance * legal.abs()
                match = torch.where(legal.abs() <= FLOAT32.max, match, ~got.isfinite())
                closer = wrong & (match | (distance < (got - nearest).abs()))
                nearest = torch.where(closer, legal, nearest)
                wrong = wrong & ~match
            if not wrong.any():
                break
        return nearest, wrong

    def _judge_stochastic(self, draws: Tensor, unit: float) -> Verdict:
        for quantization in self.operand.distinct():
            variance, jump = quantization.randomness()
            verdict = judge_draws(
                draws,
                mean=quantization.values,
                variance=variance,
                jump=jump,
                mixing=None,
                slack=_DECODING_ERROR * norm(quantization.values),
                unit=unit,
                offset=norm(self.operand.ambiguity(quantization)),
            )
            if not verdict.problem:
                break
        return verdict

    def _read_data(self, data: Tensor) -> Tensor:
        fmt = self.operand.cast.format
        rows, columns = self.operand.unquantised.shape
        stored = self._orient(torch.empty(rows, columns // fmt.packed, device="meta")).shape
        if problem := shape_problem(data, stored):
            raise MalformedError(f"Quantized.data: {problem}")
        return read(self._orient(as_bytes(data, fmt, "data")), fmt)

    def _read_scales(self, scales: Tensor, written: Quantization) -> Tensor:
        fmt = self.operand.cast.rule.stored_as
        values = scales.double() if fmt is FLOAT32 else decode(as_bytes(scales, fmt, "scales"), fmt)
        grid = self._orient(written.scales).shape
        if values.numel() == grid.numel():
            return self._orient(values.reshape(grid))
        # A square block's scale may be repeated for each of its rows.
        height = self.operand.block[0]
        rows, columns = written.scales.shape
        if values.dim() == len(grid) and self._orient(values).shape == (rows * height, columns):
            copies = self._orient(values).reshape(rows, height, columns)
            if not torch.equal(copies.nan_to_num(), copies[:, :1].nan_to_num().expand_as(copies)):
                raise MalformedError(
                    f"expected one scale for all {height} rows of a block, saw several"
                )
            return copies[:, 0]
        raise MalformedError(
            f"Quantized.scales: expected shape {tuple(grid)}, saw {tuple(scales.shape)}"
        )

    def _mismatch(self, wrong: Tensor, got: Tensor, legal: Tensor, what: str) -> str | None:
        if not wrong.any():
            return None
        return mismatch(self._orient(wrong), self._orient(got), self._orient(legal), what)

    def _orient(self, matrix: Tensor) -> Tensor:
        return matrix.t() if self.columnwise else matrix


def _legal_codes(quantization: Quantization) -> Iterable[Tensor]:
    return quantization.neighbours() if quantization.cast.stochastic else [quantization.codes]


def _legal_values(quantization: Quantization) -> Iterable[Tensor]:
    values = [codes * quantization.decode for codes in _legal_codes(quantization)]
    if (dtype := quantization.cast.scale_dtype) is FLOAT32:
        return values
    return values + [round_nearest(single(each), dtype) for each in values]
