"""Sine and cosine. Huge angles are rare, so they branch off and are reduced a lane at a time.

The C library will not do for those: glibc's cosine is 8 units in the last place off at the worst.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from rowfold.numerics import trigonometry
from rowfold.scalars.values import Value, fma, primitive, select
from rowfold.support.dtypes import FLOAT64, INT64, UINT8, signed

_WINDOW = ir.IntType(192)  # counts quarter turns, with two bits before the point
_POINT = _WINDOW.width - 2
_TOP_EXPONENT = 976  # in whole bytes, above that of any float64's last bit
_DIGITS = 53


def sine(x: Value, is_cosine: bool) -> Value:
    k: Any = x.scope
    turns, rest = k.rarely(trigonometry.is_huge(x), lambda: _by_lane(x), trigonometry.reduced(x))
    if is_cosine:
        return trigonometry.sine(turns + 1, rest)
    return select(x == 0, x, trigonometry.sine(turns, rest))  # keeps the sign of a zero


def _by_lane(x: Value) -> tuple[Value, ...]:
    k: Any = x.scope
    if not isinstance(x.ref.type, ir.VectorType):
        return _reduced(x)
    found = k.variable(*trigonometry.reduced(x))
    with k.loop(0, x.ref.type.count) as lane:
        pairs = zip(found.get(), _reduced(k.lane(x, lane)), strict=True)
        found.set([k.with_lane(vector, lane, part) for vector, part in pairs])
    return found.get()


@cache
def _turns_in_a_radian() -> np.ndarray:
    """The bytes of 2 / pi, lowest first, and zeros above them for the windows of small exponents."""
    bits = 2 ** (_POINT + _TOP_EXPONENT) // trigonometry.quarter_turn()
    return np.frombuffer(bits.to_bytes(160, "little"), UINT8)


def _reduced(x: Value) -> tuple[Value, Value]:
    """`turns` and `rest` of one angle of size 1 or more (Payne and Hanek).

    With x = whole * 2 ** exponent, the bits of 2 / pi above a window add only full turns.
    """
    k: Any = x.scope
    build, bits = k.builder, x.astype(FLOAT64).view(INT64)
    exponent = primitive("maximum", bits >> 52 & 0x7FF, 1023) - 1075
    whole = (bits & (2**52 - 1) | 2**52) << (exponent & 7)
    table, start = k.table("turns_in_a_radian", _turns_in_a_radian()), _TOP_EXPONENT // 8
    window = build.load(k.pointer(table, UINT8, start - (exponent >> 3), _WINDOW), align=1)
    product = build.mul(window, build.sext(select(bits < 0, -whole, whole).ref, _WINDOW))

    def field(top: int, width: int) -> Value:
        shifted = build.lshr(product, _WINDOW(top - width))
        return Value(k, INT64, build.trunc(shifted, ir.IntType(64))) & (2**width - 1)

    high, middle, low = (
        field(_POINT - n * _DIGITS, _DIGITS).astype(FLOAT64) * 2.0 ** (-_DIGITS * (n + 1))
        for n in range(3)
    )
    turns, high = field(_WINDOW.width, 2) + (high >= 0.5), select(high >= 0.5, high - 1, high)
    head = high + middle
    tail = (high - head) + middle + low
    first, second, _ = trigonometry.quarter_turn_parts(FLOAT64)
    rest = fma(head, first, fma(head, second, tail * first)).astype(x.dtype)
    return turns.astype(signed(x.dtype.itemsize)), rest + (x - x)  # NaN for an infinity
