"""The element types that rowfold stores and computes in."""

from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT8, INT16, INT32, INT64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
BY_NAME: dict[str, DType] = {
    dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS, COMPLEX64, COMPLEX128)
}


@lru_cache(256)
def _named(given: Any) -> DType:
    name = str(given).removeprefix("torch.")
    return BY_NAME[name if name in BY_NAME else np.dtype(given).name]


def as_dtype(given: Any, argument: str) -> DType:
    """The NumPy dtype for a NumPy, PyTorch or JAX dtype, or for its name."""
    try:
        return _named(given)
    except (KeyError, TypeError):
        expected = ", ".join(BY_NAME)
        raise TypeError(f"{argument}: got dtype {given}, expected one of {expected}") from None


def computed(dtype: DType) -> DType:
    """The type that elements of `dtype` have inside a formula."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def real_part(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def signed(size: int) -> DType:
    return np.dtype(f"i{size}")


def unsigned(size: int) -> DType:
    return np.dtype(f"u{size}")
