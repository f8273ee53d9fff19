"""Accumulators that carry their own scale, so that one pass neither overflows nor underflows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rowfold.numerics import elementary
from rowfold.numerics.accumulators import (
    Accumulator,
    Element,
    Product,
    State,
    add_terms,
    total_of,
    tree,
)
from rowfold.numerics.math import expand
from rowfold.scalars.complexes import flatten, integer_power
from rowfold.scalars.values import Scalar, Value, convert, fma, primitive, select
from rowfold.support.dtypes import FLOAT64, DType, signed

_ALWAYS = Element(())


def _largest(values: Sequence[Value]) -> Value:
    return tree(lambda a, b: primitive("maximum", a, b), values)


def largest_magnitude(*values: Value) -> Value:
    """By their bits, which order NaN above all at no cost."""
    patterns = [abs(value).view(signed(value.dtype.itemsize)) for value in values]
    return _largest(patterns).view(values[0].dtype)


def exponent_above(values: Sequence[Value]) -> Value:
    """About log2 of the largest magnitude, such that its `unit` is a normal number."""
    info = np.finfo(values[0].dtype)
    top = values[0].scope.call(largest_magnitude, *values).view(signed(info.bits // 8))
    return primitive("minimum", (top >> info.nmant) - (info.maxexp - 1), info.maxexp - 2)


def unit(exponent: Value) -> Value:
    """What a number is multiplied by to be counted in 2 ** exponent."""
    return elementary.power_of_two(-exponent)


def unscaled(number: Value, exponent: Value) -> Value:
    """`number / unit(exponent)`, in two factors since the smallest scale is not a normal number."""
    return number * 0.5 * elementary.power_of_two(exponent + 1)


def _lowest_exponent(dtype: DType) -> Any:
    return signed(dtype.itemsize).type(1 - np.finfo(dtype).maxexp)


def _common_exponent(a: Value, b: Value, dtype: DType) -> tuple[Value, Value, Value]:
    """The larger exponent, and the factors that bring numbers in units of each to it."""
    top, lowest = primitive("maximum", a, b), _lowest_exponent(dtype)
    first, second = (elementary.power_of_two(primitive("maximum", e - top, lowest)) for e in (a, b))
    return top, first, second


def _with_pivot(tile: Sequence[Element], part: int) -> list[Value]:
    """The first valid element's value, which also stands in for every one that is ruled out."""
    pivot: Scalar = 0
    for element in reversed(tile):
        pivot = element.keep(element.values[part], pivot)
    return [pivot, *(element.keep(element.values[part], pivot) for element in tile[1:])]


@dataclass(frozen=True)
class ScaledWelford(Accumulator):
    """Welford's mean and variance, merged by Chan's formula.

    A state is the count, an exponent, the mean as head plus tail, and the sum of squares about the
    mean. The last three are scaled by 2 ** -exponent, squared for the sum. The two-part mean keeps
    its digits where the variance is tiny beside it. With `in_two_parts`, an element is a head and a
    tail too.
    """

    dtype: DType
    in_two_parts: bool = False

    @property
    def identity(self) -> tuple[Any, ...]:
        zero = self.dtype.type(0)
        return zero, _lowest_exponent(self.dtype), zero, zero, zero

    def reduce_tile(self, tile: Sequence[Element]) -> State:
        pivot, *others = _with_pivot(tile, 0)
        exponent = exponent_above([pivot, *others])
        scale = unit(exponent)
        head = pivot * scale
        offsets = [fma(value, scale, -head) for value in others] or [head - head]
        if self.in_two_parts:
            first, *rest = (value * scale for value in _with_pivot(tile, 1))
            offsets = [a + (b - first) for a, b in zip(offsets, rest or [first], strict=True)]
        flags = [e.valid.astype(self.dtype) for e in tile if e.valid is not None]
        count = total_of([convert(head.scope, len(tile) - len(flags), self.dtype), *flags])
        total = total_of(offsets)
        if len(tile) == 1:  # its one offset is 0 or NaN
            return count, exponent, head, total + first if self.in_two_parts else total, total
        tail = total * (1 / primitive("maximum", count, 1))
        squares = add_terms([(_ALWAYS, Product(offset, offset)) for offset in offsets], self.dtype)
        squares = fma(-total, tail, squares)
        return count, exponent, head, tail + first if self.in_two_parts else tail, squares

    def combine(self, left: State, right: State) -> State:
        exponent, a, b = _common_exponent(left[1], right[1], self.dtype)
        count = left[0] + right[0]
        share = count.scope.call(elementary.tame_quotient, right[0], primitive("maximum", count, 1))
        head, tail = left[2] * a, left[3] * a
        head_gap, tail_gap = fma(right[2], b, -head), fma(right[3], b, -tail)
        moved = fma(head_gap, share, head)
        correction = fma(head_gap, share, head - moved)  # what rounding `moved` dropped
        gap = head_gap + tail_gap
        squares = fma(left[4] * a, a, fma(right[4] * b, b, gap * gap * (left[0] * share)))
        return count, exponent, moved, fma(tail_gap, share, tail + correction), squares

    def one_by_one(self, guarded: bool) -> Accumulator:
        if self.dtype != FLOAT64:
            return WideWelford()
        return self if guarded or self.in_two_parts else PivotedWelford()


@dataclass(frozen=True)
class WideWelford(Accumulator):
    """The count, mean and sum of squares of float32 elements. In float64 they need no scale or tail."""

    @property
    def identity(self) -> tuple[Any, ...]:
        return (FLOAT64.type(0),) * 3

    def lift(self, *values: Scalar) -> State:
        x = values[0].astype(FLOAT64)
        return x.scope.constant(1, FLOAT64), x, x - x

    def combine(self, left: State, right: State) -> State:
        count, gap = left[0] + right[0], right[1] - left[1]
        moved = gap * (right[0] / select(count > 1, count, 1))
        return count, left[1] + moved, fma(gap * left[0], moved, left[2] + right[2])

    def as_usual(self, state: State) -> State:
        count, mean, squares = state
        return count, count.scope.constant(0, signed(8)), mean, count * 0, squares


@dataclass(frozen=True)
class PivotedWelford(Accumulator):
    """The first of some float64 elements, then `WideWelford` of their distances from it."""

    @property
    def identity(self) -> tuple[Any, ...]:
        return (FLOAT64.type(0),) * 4

    def lift(self, *values: Scalar) -> State:
        count, x, zero = WideWelford().lift(*values)
        return x, count, zero, zero

    def combine(self, left: State, right: State) -> State:
        pivot = select(left[1] == 0, right[0], left[0])
        moved = right[1], (right[0] - pivot) + right[2], right[3]
        return pivot, *WideWelford().combine(left[1:], moved)

    def as_usual(self, state: State) -> State:
        pivot, count, mean, squares = state
        return count, count.scope.constant(0, signed(8)), pivot, mean, squares


@dataclass(frozen=True)
class _ScaledSum(Accumulator):
    dtype: DType  # of the elements
    total: DType  # of the sum

    @property
    def absorbs_small_terms(self) -> bool:
        return self.total != FLOAT64

    def for_long_runs(self) -> Accumulator:
        return replace(self, total=FLOAT64)


@dataclass(frozen=True)
class WholePowers(_ScaledSum):
    """An exponent, and the sum of abs(x / 2 ** exponent) ** power, for a small whole power."""

    power: int = 2

    @property
    def identity(self) -> tuple[Any, ...]:
        return _lowest_exponent(self.dtype), self.total.type(0)

    def reduce_tile(self, tile: Sequence[Element]) -> State:
        values = [e.keep(part, 0) for e in tile for part in flatten(e.values[:1])]
        exponent = exponent_above(values)
        scale = unit(exponent)
        scaled = [(abs(value) if self.power % 2 else value) * scale for value in values]
        terms = [(_ALWAYS, Product(integer_power(s, self.power - 1), s)) for s in scaled]
        return exponent, add_terms(terms, self.total)

    def combine(self, left: State, right: State) -> State:
        exponent, *factors = _common_exponent(left[0], right[0], self.dtype)
        a, b = (integer_power(factor, self.power) for factor in factors)
        return exponent, fma(left[1], a, right[1] * b)

    def rescaled(self, state: State, number: Value, times: int = 1) -> Value:
        """`number` times the state's scale, `times` over."""
        for _ in range(times):
            number = unscaled(number, state[0])
        return number


@dataclass(frozen=True)
class _RelativeToMax(_ScaledSum):
    """The largest x, and the sum of each x's weight relative to it."""

    def weight(self, x: Value, largest: Value) -> Value:
        raise NotImplementedError

    def _weight_or_one(self, x: Value, largest: Value) -> Value:
        # Where the largest is infinite, zero or NaN it alone decides the result.
        weight = self.weight(x, largest)
        return select(weight == weight, weight, 1)

    def reduce_tile(self, tile: Sequence[Element]) -> State:
        values = [element.keep(element.values[0], self.identity[0]) for element in tile]
        top = _largest(values)
        if len(tile) == 1:
            return top, convert(top.scope, 1, self.total)
        total = total_of([self.weight(value, top) for value in values])
        return top, select(total == total, total, 1).astype(self.total)

    def combine(self, left: State, right: State) -> State:
        ahead = left[0] > right[0]
        top = primitive("maximum", left[0], right[0])
        weight = self._weight_or_one(select(ahead, right[0], left[0]), top)
        return top, fma(select(ahead, right[1], left[1]), weight, select(ahead, left[1], right[1]))


@dataclass(frozen=True)
class OnlineLogSumExp(_RelativeToMax):
    """The state of an online softmax: the largest x, and the sum of exp(x - largest)."""

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.dtype.type(-math.inf), self.total.type(0)

    def weight(self, x: Value, largest: Value) -> Value:
        return expand(elementary.decay, x - largest)


@dataclass(frozen=True)
class Powers(_RelativeToMax):
    """The largest magnitude, and the sum of (x / largest) ** power, for any power above 1."""

    power: float

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.dtype.type(0), self.total.type(0)

    def weight(self, x: Value, largest: Value) -> Value:
        if self.power > 64:  # it would magnify the error of a device's approximate log
            return elementary.share_to_power(x, largest, self.power)
        return expand(elementary.share_to_power, x, largest, self.power)
