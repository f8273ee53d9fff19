"""The two ways to change type: `dtype=` casts elements as NumPy does, `out_dtype=` saturates."""

import numpy as np

from rowfold.scalars.complexes import Complex, to_type
from rowfold.scalars.values import Scalar, Value, nearest_integer, primitive, select
from rowfold.support.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, computed


def check_cast(source: DType, target: DType, argument: str) -> None:
    if source.kind == "c" and target.kind not in "cb":
        raise TypeError(f"{argument}: got {target}, which cannot hold complex values")


def _round_to_odd(x: Value) -> Value:
    """To float32 in a way that a second rounding, to fewer bits, is the only one that counts."""
    wide = x.astype(FLOAT64)
    near = wide.astype(FLOAT32)
    back, bits = near.astype(FLOAT64), near.view(INT32)
    truncated = select(abs(back) > abs(wide), bits - 1, bits)
    return select(back != wide, truncated | 1, bits).view(FLOAT32)


def truncated(x: Value, dtype: DType) -> Value:
    """A float as an integer type. It saturates, and NaN gives 0."""
    return x.scope.apply("saturate", dtype, x)


def stored(x: Scalar, dtype: DType) -> Scalar:
    """`x` ready to be written as `dtype`. The store itself rounds float32 to fewer bits."""
    if dtype == BOOL:
        return x if x.dtype == BOOL else x != 0
    if dtype.kind == "c":
        return to_type(x.scope, x, dtype)
    if dtype.kind not in "iu":
        fits = np.can_cast(x.dtype, FLOAT32) or dtype == computed(dtype)
        return x.astype(computed(dtype)) if fits else _round_to_odd(x)
    if x.dtype.kind == "f":
        return truncated(nearest_integer(x), dtype)
    if x.dtype != BOOL:
        have, want = np.iinfo(x.dtype), np.iinfo(dtype)
        x = primitive("maximum", x, want.min) if have.min < want.min else x
        x = primitive("minimum", x, want.max) if have.max > want.max else x
    return x.astype(dtype)


def rounded(x: Scalar, dtype: DType) -> Scalar:
    """What a formula would read back after `x` was stored as `dtype`."""
    x = stored(x, dtype)
    if dtype == computed(dtype):
        return x
    return x.scope.apply("cast", FLOAT32, x.scope.apply("cast", dtype, x))


def cast(x: Scalar, dtype: DType) -> Scalar:
    """As `astype` in NumPy: integers wrap, and floats truncate on the way to an integer."""
    if dtype.kind not in "iu" or isinstance(x, Complex):
        return rounded(x, dtype)
    if x.dtype.kind == "f":
        x = truncated(x, dtype if dtype.itemsize == 8 else INT64)
    return x.astype(dtype)
