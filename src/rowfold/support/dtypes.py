"""The element types that rowfold stores and computes in."""

from functools import lru_cache
from typing import Any

import numpy as np

from rowfold.support.forks import import_module

DType = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT8, INT32, INT64 = (np.dtype(f"i{size}") for size in (1, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
COMPLEX64 = np.dtype(np.complex64)

_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


def bfloat16() -> DType:
    """Importing ml_dtypes can take most of a second, so it waits until this type is needed."""
    return np.dtype(import_module("ml_dtypes").bfloat16)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.name == "bfloat16"


@lru_cache(256)
def _named(given: Any) -> DType:
    name = str(given).removeprefix("torch.")
    name = name if name in _NAMES else np.dtype(given).name
    if name not in _NAMES:
        raise TypeError
    return bfloat16() if name == "bfloat16" else np.dtype(name)


def as_dtype(given: Any, argument: str) -> DType:
    """The NumPy dtype for a NumPy, PyTorch or JAX dtype, or for its name."""
    try:
        return _named(given)
    except TypeError:
        expected = ", ".join(_NAMES)
        raise TypeError(f"{argument}: got dtype {given}, expected one of {expected}") from None


def computed(dtype: DType) -> DType:
    """The type that elements of `dtype` have inside a formula."""
    return FLOAT32 if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def is_real_float(dtype: DType) -> bool:
    return computed(dtype).kind == "f"


def real_part(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def signed(size: int) -> DType:
    return np.dtype(f"i{size}")


def unsigned(size: int) -> DType:
    return np.dtype(f"u{size}")
