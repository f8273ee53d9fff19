"""How each format that can be written chooses its scales and codes, for one block at a time.

Formats without sub-blocks follow a fixed rule. Its every rounding is that of the `gguf` package,
whose bytes they must give. The others search; see `scale_search.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rowfold.numerics.accumulators import tree
from rowfold.numerics.packing import IntegerField
from rowfold.scalars.values import Value, copysign, primitive, select
from rowfold.support.dtypes import FLOAT32, INT32, UINT32

_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))

greater, lesser = partial(primitive, "maximum"), partial(primitive, "minimum")


def _magnitude(x: Value) -> Value:
    """As an integer, which has the same order and puts NaN last."""
    return x.view(INT32) & 0x7FFFFFFF


def largest_magnitude(values: Sequence[Value]) -> Value:
    return tree(greater, [*map(_magnitude, values)]).view(FLOAT32)


def extreme(values: Sequence[Value]) -> Value:
    """The first value of the largest magnitude, or a NaN among them."""

    def larger(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        return greater(a[0], b[0]), select(b[0] > a[0], b[1], a[1])

    return tree(larger, [(_magnitude(x), x) for x in values])[1]


def bounds(values: Sequence[Value]) -> tuple[Value, Value]:
    """The least and the greatest value, one of which is NaN if any is.

    Comparing bits takes a CPU half the instructions. As unsigned integers, floats run from zero up,
    then from zero down.
    """
    top = tree(greater, [x.view(INT32) for x in values])
    first, last = (tree(pick, [x.view(UINT32) for x in values]) for pick in (lesser, greater))
    least = select(last.view(INT32) < 0, last, first)
    return least.view(FLOAT32), select(top < 0, first.view(INT32), top).view(FLOAT32)


class Rounded(NamedTuple):
    halves: dict[str, Value]  # the float16 fields, not yet rounded
    codes: Iterable[Value]  # each is computed as it is packed, which spills fewer registers
    largest: Value  # magnitude among the values; NaN if one is


def _inverse(d: Value) -> tuple[Value, Value]:
    """`1 / d`, or 0; and whether it overflowed, where `gguf` stores zero bits for every code."""
    inverse = 1 / d
    is_finite = abs(inverse) < math.inf
    return select(is_finite, inverse, 0), ~is_finite & (d != 0)


def _steps(code: IntegerField, values: Iterable[Value], d: Value) -> Iterable[Value]:
    """How far each value's code is above the lowest. Ties round up."""
    inverse, overflowed = _inverse(d)
    shift = select(overflowed, np.float32(0), np.float32(0.5 - code.low))
    return ((x * inverse + shift).astype(INT32) for x in values)


def by_extreme(code: IntegerField, values: Sequence[Value]) -> Rounded:
    """The value farthest from zero gets the lowest code."""
    farthest = extreme(values)
    d = farthest / code.low
    codes = (lesser(n, code.high - code.low) + code.low for n in _steps(code, values, d))
    return Rounded({"d": d}, codes, abs(farthest))


def by_range(code: IntegerField, values: Sequence[Value]) -> Rounded:
    """The codes run from the least value to the greatest."""
    least, greatest = bounds(values)
    d = (greatest - least) / code.high
    codes = _steps(code, (x - least for x in values), d)
    return Rounded({"d": d, "m": least}, codes, largest_magnitude([least, greatest]))


def by_magnitude(code: IntegerField, values: Sequence[Value]) -> Rounded:
    """The largest magnitude gets the highest code, and ties round away from zero."""
    largest = largest_magnitude(values)
    d = largest / code.high
    inverse, _ = _inverse(d)
    half = d.scope.constant(_BELOW_HALF, FLOAT32)
    codes = ((y + copysign(half, y)).astype(INT32) for y in (x * inverse for x in values))
    return Rounded({"d": d}, codes, largest)


class Search(NamedTuple):
    """How many neighbouring integers a sub-block tries. More lower the error, and take longer."""

    scales: int
    minima: int = 1  # for each scale
    headroom: int = 0  # scales left beyond the widest sub-block's, which can then try larger ones


Rule = Callable[[IntegerField, Sequence[Value]], Rounded]

ENCODERS: dict[str, Rule | Search] = {
    "Q4_0": by_extreme,
    "Q4_1": by_range,
    "Q5_0": by_extreme,
    "Q5_1": by_range,
    "Q8_0": by_magnitude,
    "Q2_K": Search(scales=3, minima=3),
    "Q3_K": Search(scales=7, headroom=1),
    "Q4_K": Search(scales=7, minima=5),
    "Q5_K": Search(scales=5, minima=3),
    "Q6_K": Search(scales=13, headroom=3),
}
