"""Conversions of floats narrower than float32, in bit arithmetic that every device has."""

from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    UINT16,
    DType,
    float_info,
)

_NAN = 0x7F  # in both 8-bit types


def nearest_code(size: Value, dtype: DType) -> Value:
    """The bits of the nearest `dtype` to a float32 magnitude in its range; ties go to even."""
    info, bits = float_info(dtype), size.view(INT32)
    dropped = 23 - info.nmant
    # From here on, float32 has the spacing of the narrow subnormals, so the addition rounds.
    start = FLOAT32.type(2.0 ** (info.minexp + dropped))
    subnormal = (size + start).view(INT32) - start.view(INT32)
    rebias, below_half = (126 + info.minexp) << 23, (1 << (dropped - 1)) - 1
    normal = (bits + (below_half - rebias) + (bits >> dropped & 1)) >> dropped
    return select(size < 2.0**info.minexp, subnormal, normal)


def to_float8(x: Value, dtype: DType) -> Value:
    """The nearest to a float32. Beyond the range, that is the largest finite one."""
    size, largest = abs(x), float(float_info(dtype).max)
    code = nearest_code(select(size < largest, size, largest), dtype) | x.view(INT32) >> 24 & 0x80
    return select(x == x, code, _NAN).astype(UINT8).view(dtype)


def from_float8(x: Value) -> Value:
    """As a float32, by way of the float16 with the same fields."""
    if x.dtype.name == "float8_e5m2":
        return (x.view(UINT8).astype(UINT16) << 8).view(FLOAT16).astype(FLOAT32)
    bits = x.view(INT8).astype(UINT16) << 7  # the sign fills the exponent's spare bit too
    half = select(bits & _NAN << 7 == _NAN << 7, bits | 0x4000, bits & 0xBFFF)
    return half.view(FLOAT16).astype(FLOAT32) * 2.0**8  # the difference of the biases
