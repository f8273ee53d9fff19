"""Elementary functions for which AVX-512 has instructions. All take and give whole vectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from rowfold.numerics import elementary
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import FLOAT32, FLOAT64

_I32 = ir.IntType(32)
_QUIET_NEAREST, _ROUND_DOWN = _I32(8), _I32(9)  # quiet: no exception flags are raised


def _instruction(name: str, *vectors: Value, immediate: Any = None) -> Value:
    k: Any = vectors[0].scope
    dtype, lanes = vectors[0].dtype, vectors[0].ref.type.count
    if lanes * dtype.itemsize > 64:  # float64 fills two registers
        halves = np.arange(lanes).reshape(2, -1)
        low, high = (_instruction(name, *(k.shuffle(v, v, h) for v in vectors)) for h in halves)
        return k.shuffle(low, high, np.arange(lanes))
    kind, every_lane = vectors[0].ref.type, ir.IntType(lanes)(-1)
    args = [vector.ref for vector in vectors] + ([] if immediate is None else [immediate])
    name = f"llvm.x86.avx512.mask.{name}.{'ps' if dtype == FLOAT32 else 'pd'}.512"
    return Value(k, dtype, k.intrinsic(name, kind, *args, kind(None), every_lane, _QUIET_NEAREST))


def _ldexp(x: Value, whole: Value) -> Value:
    return _instruction("scalef", x, whole.astype(x.dtype))


def _decay(x: Value) -> Value:
    """exp(x) for x <= 0, as 2 ** fraction scaled by a whole power of two."""
    power = x * math.log2(math.e)
    fraction = _instruction("reduce", power, immediate=_ROUND_DOWN)
    return _ldexp(elementary.exp2_of_fraction(fraction), power)


def _exponent_of(magnitude: Value) -> Value:
    exponent = _instruction("getexp", magnitude)
    return select(abs(exponent) < math.inf, exponent, 0)


def _mantissa_of(x: Value, magnitude: Value) -> Value:
    return _ldexp(x, -_exponent_of(magnitude))


SHORTCUTS: dict[tuple[Any, Any], Callable[..., Value]] = {(elementary.decay, FLOAT32): _decay}
for _dtype in (FLOAT32, FLOAT64):
    SHORTCUTS[elementary.ldexp, _dtype] = SHORTCUTS[elementary.scaled_exp, _dtype] = _ldexp
    SHORTCUTS[elementary.exponent_of, _dtype] = _exponent_of
    SHORTCUTS[elementary.mantissa_of, _dtype] = _mantissa_of
