"""Float16 conversions for processors without them, with the bits of those that have them.

LLVM would call a runtime library instead, which is not loaded.
"""

from rowfold.scalars.narrow_floats import nearest_code
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import FLOAT16, FLOAT32, INT32, UINT16

_REBIAS = (127 - 15) << 23
_INFINITY, _QUIET = 0x7F800000, 0x400000
_OVERFLOW = _REBIAS + (31 << 23)  # 2^16


def widened(half: Value) -> Value:
    bits = half.view(UINT16).astype(INT32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.astype(FLOAT32) * 2.0**-24).view(INT32)
    finite = select(magnitude < 0x400, subnormal, (magnitude << 13) + _REBIAS)
    special = select(magnitude > 0x7C00, magnitude << 13 | _QUIET, 0) | _INFINITY
    return (select(magnitude < 0x7C00, finite, special) | (bits & 0x8000) << 16).view(FLOAT32)


def narrowed(x: Value) -> Value:
    """The bits of the nearest float16 to a float32; ties go to the even one."""
    bits = x.view(INT32)
    magnitude = bits & 0x7FFFFFFF
    finite = select(magnitude < _OVERFLOW, nearest_code(abs(x), FLOAT16), 0x7C00)
    nearest = select(magnitude > _INFINITY, magnitude >> 13 & 0x3FF | 0x7E00, finite)
    return (nearest | bits >> 16 & 0x8000).astype(UINT16)
