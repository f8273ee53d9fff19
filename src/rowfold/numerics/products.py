"""Products whose exponent is kept apart, so that no order of multiplying overflows or underflows.

A state is a mantissa and an exponent, and stands for mantissa * 2 ** exponent. Zero, infinity and NaN
live in the mantissa. The exponent is a whole number held in a float, which cannot wrap around.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rowfold.numerics import elementary
from rowfold.numerics.accumulators import Accumulator, Element, State, total_of, tree
from rowfold.numerics.scaled import largest_magnitude
from rowfold.scalars.complexes import choose, flatten, unflatten
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import FLOAT64, DType, real_part, signed

_SAFE_FACTORS = 4  # roughly scaled numbers whose product stays normal, even if all were subnormal


def _magnitude(x: Scalar) -> Value:
    return x.scope.call(largest_magnitude, *flatten([x])) if x.dtype.kind == "c" else x


def times_power_of_two(x: Scalar, exponent: Scalar) -> Scalar:
    if exponent is None:
        return x
    parts = (x.scope.call(elementary.ldexp, p, exponent.astype(p.dtype)) for p in flatten([x]))
    return unflatten(parts, [x.dtype])[0]


def _roughly_scaled(x: Scalar) -> tuple[Scalar, Value]:
    """A mantissa from 1 to 16 (less for a subnormal) and an integer exponent, in three operations."""
    magnitude = _magnitude(x)
    info, bits = np.finfo(magnitude.dtype), magnitude.view(signed(magnitude.dtype.itemsize))
    # The complement of an exponent field nearly negates it. Ending in binary 10, it stays normal.
    inverse = ~bits & (2 * info.maxexp - 4) << info.nmant | 2 << info.nmant
    return x * inverse.view(magnitude.dtype), (info.maxexp - 1) - (inverse >> info.nmant)


@dataclass(frozen=True)
class ScaledProduct(Accumulator):
    """Unless `guarded`, factors are not scaled until some of them have been multiplied."""

    dtype: DType
    exponent: DType
    guarded: bool = True

    @staticmethod
    def of(dtype: DType, guarded: bool = True) -> ScaledProduct:
        return ScaledProduct(dtype, real_part(dtype), guarded)

    @property
    def identity(self) -> tuple[Any, ...]:
        return flatten([self.dtype.type(1), self.exponent.type(0)])

    @property
    def tuning_size(self) -> int:
        return len(self.identity) - 1

    def split(self, state: State) -> tuple[Scalar, ...]:
        """The mantissa and the exponent."""
        return unflatten(state, (self.dtype, self.exponent))

    def value(self, state: State) -> tuple[Scalar]:
        return (times_power_of_two(*self.split(state)),)

    def _normalized(self, x: Scalar, *exponents: Value) -> State:
        magnitude = _magnitude(x)
        mantissa = (x.scope.call(elementary.mantissa_of, part, magnitude) for part in flatten([x]))
        exponents = (x.scope.call(elementary.exponent_of, magnitude), *exponents)
        return *mantissa, total_of([exponent.astype(self.exponent) for exponent in exponents])

    def reduce_tile(self, tile: Sequence[Element]) -> State:
        factors = [
            e.values[0] if e.valid is None else choose(e.valid, e.values[0], 1) for e in tile
        ]
        if not self.guarded:
            return flatten(
                [tree(operator.mul, factors), factors[0].scope.constant(0, self.exponent)]
            )
        exponents: list[Value] = []
        while len(factors) > 1:
            scaled, found = zip(*map(_roughly_scaled, factors), strict=True)
            starts = range(0, len(scaled), _SAFE_FACTORS)
            factors = [tree(operator.mul, scaled[n : n + _SAFE_FACTORS]) for n in starts]
            exponents += found
        return self._normalized(factors[0], *([total_of(exponents)] if exponents else []))

    def combine_few(self, left: State, right: State) -> State:
        (a, i), (b, j) = self.split(left), self.split(right)
        return flatten([a * b, i + j])

    def combine(self, left: State, right: State) -> State:
        return self._normalized(*self.split(self.combine_few(left, right)))

    def advance(self, prefix: State, element: Element) -> State:
        """As a loop does: a product from the start is a result, and so needs no exponent."""
        no_exponent: Any = None
        return *flatten([self.value(prefix)[0] * element.values[0]]), no_exponent

    def for_long_runs(self) -> Accumulator:
        return replace(self, exponent=FLOAT64)  # float32 counts exactly only up to 2 ** 24
