"""The parts of sine and cosine, from primitives so that they vectorise.

An angle is reduced to `turns` and a small `rest`, with x = turns pi / 2 + rest. Only the lowest two
bits of `turns` count.
"""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from rowfold.numerics.elementary import by_precision, polynomial
from rowfold.scalars.values import Value, fma, select
from rowfold.support.dtypes import DType, signed


@cache
def quarter_turn() -> Fraction:
    """pi / 2 by Machin's formula, closely enough to reduce the largest float64."""
    one = 1 << 1250

    def arccot(x: int) -> int:
        return sum((-1) ** (n // 2) * (one // (n * x**n)) for n in range(1, 550, 2))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


@cache
def quarter_turn_parts(dtype: DType) -> tuple[float, ...]:
    """Three floats that add up to pi / 2, closely enough for an angle next to a multiple of it."""
    parts: list[float] = []
    for _ in range(3):
        parts.append(float(dtype.type(quarter_turn() - sum(map(Fraction, parts)))))
    return tuple(parts)


def is_huge(x: Value) -> Value:
    """Whether `reduced` could miscount the quarter turns in `x`."""
    return abs(x) > by_precision(x, 2**22, 2**40)


def reduced(x: Value) -> tuple[Value, Value]:
    """`turns` and `rest`, unless `is_huge(x)` (Cody and Waite)."""
    shift = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted, rest = fma(x, 2 / math.pi, shift), x
    for part in quarter_turn_parts(x.dtype):
        rest = fma(shifted - shift, -part, rest)
    return shifted.view(signed(x.dtype.itemsize)), rest


def sine(turns: Value, rest: Value) -> Value:
    square = rest * rest
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(by_precision(rest, 11, 18))]
    odd = fma(rest * square, polynomial(square, series[3::2]), rest)
    size = select(turns & 1, polynomial(square, series[::2]), odd)
    return select(turns & 2, -size, size)
