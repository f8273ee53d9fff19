"""Float16 conversions for processors without them, with the bits of those that have them.

LLVM would call a runtime library instead, which is not loaded.
"""

from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import FLOAT32, INT32, UINT16

_REBIAS = (127 - 15) << 23
_INFINITY, _QUIET = 0x7F800000, 0x400000
_LEAST_NORMAL, _OVERFLOW = _REBIAS + (1 << 23), _REBIAS + (31 << 23)  # 2^-14 and 2^16
_ONE_HALF = 0x3F000000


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
    # Above 0.5, float32 has the spacing of float16's subnormals, so the addition rounds.
    subnormal = (abs(x) + 0.5).view(INT32) - _ONE_HALF
    normal = (magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13
    finite = select(
        magnitude < _LEAST_NORMAL, subnormal, select(magnitude < _OVERFLOW, normal, 0x7C00)
    )
    nearest = select(magnitude > _INFINITY, magnitude >> 13 & 0x3FF | 0x7E00, finite)
    return (nearest | bits >> 16 & 0x8000).astype(UINT16)
