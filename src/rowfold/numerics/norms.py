"""The norms, as formulas for the normalize skeleton.

A row is measured by plain sums of d = x * scale - shift and of its square. The first try has scale 1
and shift 0. Only a row whose squares overflow, underflow or cancel is measured again, with a
`Rescale` that avoids it. The sums give the row's `Factors`, which then map each element.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from rowfold.numerics.accumulators import Accumulator, Product, State, Sums, total_of
from rowfold.numerics.elementary import power_of_two
from rowfold.numerics.scaled import ScaledWelford, WholePowers, exponent_above, unit
from rowfold.scalars.casts import rounded
from rowfold.scalars.tracing import Formula, bound
from rowfold.scalars.values import Scalar, Value, fma, primitive, select
from rowfold.support.dtypes import FLOAT32, FLOAT64, DType

MOST_TRIES = 5  # at measuring one row


class _Ranges(NamedTuple):
    shrink: float  # the scale for rows whose squares overflow
    grow: float  # the scale for rows whose squares lose digits to underflow
    tiny: float  # a root mean square below which they do
    small: float  # a magnitude that is safe to multiply by `grow`


_RANGES = {
    FLOAT32: _Ranges(shrink=2.0**-76, grow=2.0**90, tiny=2.0**-45, small=2.0**-20),
    FLOAT64: _Ranges(shrink=2.0**-600, grow=2.0**600, tiny=2.0**-460, small=2.0**-400),
}


class Rescale(NamedTuple):
    """A row is measured as x * scale - shift. None stands for the first try, which needs neither."""

    scale: Scalar = None
    shift: Scalar = None


class Factors(NamedTuple):
    """A normalized value is (x * scale - shift - mean) * gain; its slope in x is `inverse`."""

    scale: Value
    shift: Value
    mean: Value
    gain: Value
    inverse: Value


@dataclass(frozen=True)
class Norm:
    centered: bool = False  # the mean is subtracted
    floored: bool = False  # eps is a floor under the length, not a term under the root
    # Rows grow with an image or a sequence, so one program meets many widths.
    varying_width: bool = False

    def divisor(self, variance: Scalar, count: Value, eps: Value, scale: Scalar = 1) -> Value:
        """In units of 1 / scale. `eps` is float64, so that it survives being scaled."""
        if self.floored:
            length = primitive("sqrt", variance * count)
            return primitive("maximum", length, (eps * scale).astype(count.dtype))
        return primitive("sqrt", variance + (eps * scale * scale).astype(count.dtype))

    def deviation(self, x: Value, scale: Scalar, shift: Scalar) -> Value:
        if scale is None:
            return x
        return fma(x, scale, -shift) if self.centered else x * scale

    def normalized(self, x: Value, factors: Factors) -> Value:
        deviation = self.deviation(x, factors.scale, factors.shift)
        return (deviation - factors.mean if self.centered else deviation) * factors.gain

    def centered_sum(self, weighted: Value, weights: Value, mean: Value) -> Value:
        """The sum of h * (d - mean), from those of h * d and of h."""
        return fma(-mean, weights, weighted) if self.centered else weighted

    def factors(
        self, rescale: Rescale, mean: Value, variance: Value, count: Value, eps: Value
    ) -> Factors:
        eps = eps.astype(FLOAT64)
        if rescale.scale is None:
            gain = 1 / self.divisor(variance, count, eps)
            one, zero = (gain.scope.constant(number, gain.dtype) for number in (1, 0))
            return Factors(scale=one, shift=zero, mean=mean, gain=gain, inverse=gain)
        divisor = self.divisor(variance, count, eps, rescale.scale)
        # Where eps alone decides, scaling it may have overflowed or underflowed.
        plain = select(rescale.scale > 1, divisor == math.inf, variance == 0) & (
            variance < math.inf
        )
        unscaled = 1 / self.divisor(0, count, eps)
        gain = select(plain, unscaled / primitive("maximum", rescale.scale, 1), 1 / divisor)
        return Factors(*rescale, mean, gain, select(plain, unscaled, gain * rescale.scale))

    def improve(self, factors: Factors, squares: Value, variance: Value) -> Rescale:
        """The rescale for a row's next try; the same one if its sums were accurate."""
        ranges = _RANGES[squares.dtype]
        scale, shift = factors.scale, factors.shift
        overflows = (squares == math.inf) & (scale == 1)
        underflows = (factors.gain > 1 / ranges.tiny) & (scale == 1)
        underflows &= (squares < (1024 * ranges.tiny) ** 2) & (abs(shift) < ranges.small)
        change = select(
            overflows, scale * ranges.shrink, select(underflows, scale * ranges.grow, 1)
        )
        if self.centered:
            cancels = (factors.mean * factors.mean > 4 * variance) & (change == 1)
            shift = select(cancels, shift + factors.mean, shift * change)
        return Rescale(scale * change, shift)

    def accumulator(self, dtype: DType) -> Accumulator:
        """For rows that cannot be measured twice at little cost."""
        return ScaledWelford(dtype) if self.centered else WholePowers(dtype, dtype)

    def factors_of(self, state: State, count: Value, eps: Value) -> Factors:
        """From a state of `accumulator`."""
        if self.centered:
            _, exponent, shift, mean, squares = state
        else:
            exponent, squares = state
            shift = mean = count.scope.constant(0, count.dtype)
        rescale = Rescale(unit(exponent), shift)
        return self.factors(rescale, mean, squares.astype(count.dtype) / count, count, eps)


class Finalized(NamedTuple):
    coefficients: tuple[Value, ...]  # the row's `Factors`, then any extra ones, for `apply`
    rescale: Rescale  # for the next try
    again: Value  # whether the row needs one


@dataclass(frozen=True)
class Pass:
    """What the normalize skeleton runs: sums over each row, then a map of the same elements."""

    norm: Norm
    dtype: DType

    @property
    def measured(self) -> int:
        """How many of the inputs the sums read."""
        raise NotImplementedError

    @property
    def extra_sums(self) -> int:
        return 0

    @property
    def column_sums(self) -> int:
        return 0

    def subject(self, inputs: Sequence[Value]) -> Value:
        """The number that is normalized."""
        return inputs[0].astype(self.dtype)

    def extra_terms(self, inputs: Sequence[Value], deviation: Value) -> tuple[Scalar, ...]:
        return ()

    def extra_coefficients(self, factors: Factors, sums: State, count: Value, eps: Value) -> State:
        return ()

    def extra_rescale(
        self, rescale: Rescale, factors: Factors, variance: Value, sums: State
    ) -> Rescale:
        """`rescale`, scaled further if the extra sums left their range."""
        return rescale

    def apply(self, coefficients: State, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """The outputs for one element, then its terms of any column sums."""
        raise NotImplementedError

    def sums(self, long: bool) -> Accumulator:
        """Over elements made of the measured inputs followed by a scale and a shift."""
        count = 1 + self.norm.centered + self.extra_sums
        sums = Sums(bound(Pass._terms, self), (self.dtype,) * count)
        return sums.for_long_runs() if long else sums

    def _terms(self, *values: Value) -> tuple[Scalar, ...]:
        *inputs, scale, shift = values
        deviation = self.norm.deviation(self.subject(inputs), scale, shift)
        own = (Product(deviation, deviation), deviation)[: 1 + self.norm.centered]
        return *own, *self.extra_terms(inputs, deviation)

    def finalize(self, rescale: Rescale, sums: State, count: Value, eps: Value) -> Finalized:
        count = count.astype(self.dtype)
        squares, *rest = (total.astype(self.dtype) for total in sums)
        reciprocal = 1 / count  # ready before the sums are, unlike a division of them
        variance = squares * reciprocal
        mean = (
            rest.pop(0) * reciprocal if self.norm.centered else count.scope.constant(0, self.dtype)
        )
        if self.norm.centered:
            variance = primitive("maximum", fma(-mean, mean, variance), 0)
        factors = self.norm.factors(rescale, mean, variance, count, eps)
        better = self.norm.improve(factors, squares, variance)
        better = self.extra_rescale(better, factors, variance, tuple(rest))
        again = (better.scale != factors.scale) | (better.shift != factors.shift)
        extra = self.extra_coefficients(factors, tuple(rest), count, eps)
        return Finalized(coefficients=(*factors, *extra), rescale=better, again=again)


def _weight(inputs: Iterator[Value], count: int, dtype: DType) -> Value | None:
    parts = [next(inputs).astype(dtype) for _ in range(count)]
    return total_of(parts) if parts else None


@dataclass(frozen=True)
class Forward(Pass):
    """Inputs: x, then whichever exist of residual, weight, weight offset, bias and operands."""

    residual: DType | None  # the type that x + residual is rounded to
    weights: int  # how many inputs add up to the weight: it, and its offset
    biased: bool
    post: Formula | None

    @property
    def measured(self) -> int:
        return 1 if self.residual is None else 2

    def subject(self, inputs: Sequence[Value]) -> Value:
        if self.residual is None:
            return super().subject(inputs)
        return rounded(inputs[0] + inputs[1], self.residual)

    def apply(self, coefficients: State, inputs: Sequence[Value]) -> tuple[Value, ...]:
        x, rest = self.subject(inputs), iter(inputs[self.measured :])
        y = self.norm.normalized(x, Factors(*coefficients))
        weight = _weight(rest, self.weights, self.dtype)
        bias = next(rest).astype(self.dtype) if self.biased else None
        if weight is not None:
            y = y * weight if bias is None else fma(y, weight, bias)
        elif bias is not None:
            y = y + bias
        if self.post is not None:
            (y,) = self.post(y, *rest)
        return (y,) if self.residual is None else (y, x)


@dataclass(frozen=True)
class Backward(Pass):
    """Inputs: x, grad, then whichever exist of weight, weight offset and a gradient to add to dx.

    With h = grad * weight and y the normalized x: dx = inverse * (h - mean(h) - y * mean(h * y)).
    """

    weights: int
    adds: bool  # the last input is added to dx
    columns: tuple[bool, bool] = (False, False)  # whether to sum dweight, dbias on the way

    @property
    def measured(self) -> int:
        return 2 + self.weights

    @property
    def extra_sums(self) -> int:
        return 1 + self.norm.centered

    @property
    def column_sums(self) -> int:
        return sum(self.columns)

    def weighted(self, grad: Value, weights: Sequence[Value]) -> Value:
        weight = _weight(iter(weights), self.weights, self.dtype)
        return grad.astype(self.dtype) if weight is None else grad.astype(self.dtype) * weight

    def parameter_terms(self, factors: Factors, x: Value, grad: Value) -> tuple[Value, Value]:
        """Of dweight and dbias."""
        grad = grad.astype(self.dtype)
        return grad * self.norm.normalized(x.astype(self.dtype), factors), grad

    def extra_terms(self, inputs: Sequence[Value], deviation: Value) -> tuple[Scalar, ...]:
        h = self.weighted(inputs[1], inputs[2:])
        return (Product(h, deviation), h)[: self.extra_sums]

    def extra_coefficients(self, factors: Factors, sums: State, count: Value, eps: Value) -> State:
        along = self.norm.centered_sum(sums[0], sums[-1], factors.mean) * factors.gain
        return self.corrections(factors, along, sums[-1], count, eps)

    def extra_rescale(
        self, rescale: Rescale, factors: Factors, variance: Value, sums: State
    ) -> Rescale:
        served = (rescale.scale == factors.scale) & (variance > 0)
        along, gain, tiny = abs(sums[0]), factors.gain, _RANGES[self.dtype].tiny
        overflows = ~(along < math.inf) & (gain < 0.5) & (gain > tiny**2)
        underflows = (along < tiny**2) & (gain > 2**16) & (factors.inverse < math.inf)
        needed = select(overflows | underflows, power_of_two(exponent_above([gain])), 1)
        change = select(served, needed, 1)
        return Rescale(rescale.scale * change, rescale.shift * change)

    def corrections(
        self, factors: Factors, along: Value, total: Value, count: Value, eps: Value
    ) -> State:
        """From the sums of h * y and of h."""
        along, total, count = (value.astype(self.dtype) for value in (along, total, count))
        if self.norm.floored:  # under the floor, the divisor does not depend on x
            return (select(factors.inverse < 1 / eps.astype(self.dtype), along, 0),)
        return tuple(value * (1 / count) for value in (along, total)[: self.extra_sums])

    def apply(self, coefficients: State, inputs: Sequence[Value]) -> tuple[Value, ...]:
        factors, (along, *mean) = Factors(*coefficients[:5]), coefficients[5:]
        h = self.weighted(inputs[1], inputs[2:])
        y = self.norm.normalized(self.subject(inputs), factors)
        dx = fma(-along, y, h - mean[0] if mean else h) * factors.inverse
        dx = dx + inputs[-1].astype(self.dtype) if self.adds else dx
        return dx, *compress(self.parameter_terms(factors, *inputs[:2]), self.columns)
