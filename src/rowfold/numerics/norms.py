"""The norms, as formulas.

A row is measured by plain sums of d = x * scale - shift and of its square. The first try has scale 1
and shift 0. Only a row whose squares overflow, underflow or cancel is measured again, with a
`Rescale` that avoids it. The sums give the row's `Factors`, which then map each element.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from rowfold.numerics.accumulators import Accumulator, State
from rowfold.numerics.scaled import ScaledWelford, WholePowers, unit
from rowfold.scalars.values import Scalar, Value, fma, primitive, select
from rowfold.support.dtypes import FLOAT32, FLOAT64, DType

MOST_TRIES = 5  # at measuring one row


class _Ranges(NamedTuple):
    shrink: float  # the scale for rows whose squares overflow
    grow: float  # the scale for rows whose squares lose digits to underflow
    tiny: float  # a root mean square below which they do
    small: float  # a magnitude that is safe to multiply by `grow`


RANGES = {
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
        ranges = RANGES[squares.dtype]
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


def normalized_by(norm: Norm, x: Value, *factors: Value) -> tuple[Value]:
    """`Norm.normalized` as the function of a map."""
    return (norm.normalized(x, Factors(*factors)),)


class Finalized(NamedTuple):
    """The outcome of one try at measuring a row."""

    results: tuple[Value, ...]  # the row's `Factors`, then any further ones
    rescale: Rescale  # for the next try
    again: Value  # whether the row needs one

    @staticmethod
    def of(factors: Factors, better: Rescale, further: State = ()) -> Finalized:
        again = (better.scale != factors.scale) | (better.shift != factors.shift)
        return Finalized((*factors, *further), better, again)
