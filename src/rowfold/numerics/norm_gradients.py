"""The gradient of a norm, as formulas and as a body for the row skeleton.

With h = grad * weight and y the normalized x: dx = inverse * (h - mean(h) - y * mean(h * y)).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from rowfold.numerics.accumulators import Product, State, total_of
from rowfold.numerics.bodies import Body, Map, Measure
from rowfold.numerics.elementary import power_of_two
from rowfold.numerics.norms import RANGES, Factors, Finalized, Norm, Rescale
from rowfold.numerics.scaled import exponent_above
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar, Value, fma, select
from rowfold.support.dtypes import DType

_FACTORS = len(Factors._fields)


@dataclass(frozen=True)
class Backward:
    """Inputs: x, grad, then whichever exist of weight, weight offset and a gradient to add to dx."""

    norm: Norm
    dtype: DType
    weights: int  # how many inputs add up to the weight: it, and its offset
    adds: bool  # the last input is added to dx

    @property
    def correction_count(self) -> int:
        return 1 + self.norm.centered

    def weighted(self, grad: Value, weights: Sequence[Value]) -> Value:
        grad = grad.astype(self.dtype)
        return grad * total_of([w.astype(self.dtype) for w in weights]) if weights else grad

    def parameter_terms(self, factors: Factors, x: Value, grad: Value) -> tuple[Value, Value]:
        """Of dweight and dbias."""
        grad = grad.astype(self.dtype)
        return grad * self.norm.normalized(x.astype(self.dtype), factors), grad

    def corrections(
        self, factors: Factors, along: Value, total: Value, count: Value, eps: Value
    ) -> State:
        """From the sums of h * y and of h."""
        along, total, count = (value.astype(self.dtype) for value in (along, total, count))
        if self.norm.floored:  # under the floor, the divisor does not depend on x
            return (select(factors.inverse < 1 / eps.astype(self.dtype), along, 0),)
        return tuple(value * (1 / count) for value in (along, total)[: self.correction_count])

    def dx(self, x: Value, h: Value, *rest: Value) -> tuple[Value]:
        """`rest` is the row's factors, its corrections, and what is added."""
        factors, (along, *mean) = Factors(*rest[:_FACTORS]), rest[_FACTORS : len(rest) - self.adds]
        y = self.norm.normalized(x.astype(self.dtype), factors)
        dx = fma(-along, y, h - mean[0] if mean else h) * factors.inverse
        return (dx + rest[-1].astype(self.dtype) if self.adds else dx,)

    def through_factors(self, x: Value, count: Value, eps: Value, *rest: Scalar) -> Value:
        """dx, where `rest` is the gradients of the mean, the gain and the inverse, then the factors."""
        (of_mean, of_gain, of_inverse), factors = rest[:3], Factors(*rest[3:])
        along = factors.gain * of_gain + factors.inverse * of_inverse
        along, *mean = self.corrections(factors, along, factors.scale * of_mean, count, eps)
        dx = -along * self.norm.normalized(x.astype(self.dtype), factors) * factors.inverse
        return dx + mean[0] if mean else dx

    def body(
        self,
        dtypes: Sequence[DType],
        row_loads: frozenset[int],
        terms: Sequence[bool] = (),
        keeps_factors: bool = False,
    ) -> Body:
        """Its loads are the inputs and eps. Its outputs are dx, then the factors or `terms`.

        `terms` says which of the `parameter_terms` are wanted.
        """
        x, grad, eps, h = 0, 1, len(dtypes) - 1, len(dtypes)
        *measured, dx, of_weight = range(h + 1, h + 3 + _FACTORS + self.correction_count)
        factors = measured[:_FACTORS]
        steps = (
            Map((grad, *range(2, 2 + self.weights)), (h,), bound(_weighted, self)),
            _MeasureWithSlope((x, h), tuple(measured), self.norm, self.dtype, eps),
            Map((x, h, *measured, *[eps - 1] * self.adds), (dx,), bound(Backward.dx, self)),
            Map((x, grad, *factors), (of_weight,), bound(_weight_term, self)),
        )
        others = factors if keeps_factors else [*compress((of_weight, grad), terms)]
        return Body(
            dtypes=(*dtypes, *[self.dtype] * (of_weight - eps)),
            loads=len(dtypes),
            row_loads=row_loads,
            steps=steps,
            outputs=(dx, *others),
            row_outputs=(False, *[keeps_factors] * len(others)),
        )


def _weighted(formulas: Backward, grad: Value, *weights: Value) -> tuple[Value]:
    return (formulas.weighted(grad, weights),)


def _weight_term(formulas: Backward, x: Value, grad: Value, *factors: Value) -> State:
    return formulas.parameter_terms(Factors(*factors), x, grad)[:1]


@dataclass(frozen=True)
class _MeasureWithSlope(Measure):
    """Of x and h. Its sums of h share the pass and the rescale, and give the corrections too."""

    @property
    def sum_count(self) -> int:
        return 2 * super().sum_count

    def terms(self, *values: Value) -> tuple[Scalar, ...]:
        x, h, scale, shift = values
        deviation = self.norm.deviation(x.astype(self.dtype), scale, shift)
        return *super().terms(x, scale, shift), *(Product(h, deviation), h)[: super().sum_count]

    def finalize(self, rescale: Rescale, sums: State, count: Value, eps: Value) -> Finalized:
        factors, variance, better = self.judged(rescale, sums, count, eps)
        of_h = [total.astype(self.dtype) for total in sums[super().sum_count :]]
        along = self.norm.centered_sum(of_h[0], of_h[-1], factors.mean) * factors.gain
        formulas = Backward(self.norm, self.dtype, weights=0, adds=False)
        corrections = formulas.corrections(factors, along, of_h[-1], count, eps)
        better = self._within_range(better, factors, variance, abs(of_h[0]))
        return Finalized.of(factors, better, corrections)

    def _within_range(
        self, rescale: Rescale, factors: Factors, variance: Value, along: Value
    ) -> Rescale:
        """`rescale`, scaled further if the sum of h * x left its range."""
        served = (rescale.scale == factors.scale) & (variance > 0)
        gain, tiny = factors.gain, RANGES[self.dtype].tiny
        overflows = ~(along < math.inf) & (gain < 0.5) & (gain > tiny**2)
        underflows = (along < tiny**2) & (gain > 2**16) & (factors.inverse < math.inf)
        needed = select(overflows | underflows, power_of_two(exponent_above([gain])), 1)
        change = select(served, needed, 1)
        return Rescale(rescale.scale * change, rescale.shift * change)
