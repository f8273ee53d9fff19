"""Checks narrow conversions and every format. Prints a digest to compare targets by."""

import hashlib

import gguf
import ml_dtypes
import numpy as np

import rowfold as rf
from rowfold.numerics.formats import FORMATS

digest, random = hashlib.sha256(), np.random.default_rng(0)
np.seterr(all="ignore")


def check(got, expected):
    np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))
    digest.update(got.tobytes())  # with the signs of zeros and the payloads of NaNs


for dtype in (np.float16, ml_dtypes.bfloat16):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)[None]
    wide = every.astype(np.float32)
    check(rf.get_rows(every, [0], out_dtype=np.float32), wide)
    ties = (wide[0, 1:] / 2 + wide[0, :-1] / 2).view(np.int32)
    bits = [ties - 1, ties, ties + 1, random.integers(-(2**31), 2**31, ties.size, np.int32)]
    between = np.append(bits, np.float32([65519.996, 65520, np.inf]).view(np.int32))
    between = between.view(np.float32)[None]
    check(rf.get_rows(between, [0], out_dtype=dtype), between.astype(dtype))
    whole = random.integers(-9, 9, (37, 49)).astype(dtype)[:, ::5]
    check(rf.sum(whole.astype(np.float64), 0, dtype=dtype), whole.astype(int).sum(0))
    check(rf.cumulative_sum(whole, 1), whole.astype(int).cumsum(1))

for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    check(rf.dequantize(every, out_dtype=np.float32), every)
    between = np.arange(-448, 448, 2.0**-7, np.float32)
    check(rf.dequantize(between, out_dtype=dtype), between.astype(dtype))

for name in FORMATS:
    kind = gguf.GGMLQuantizationType.__members__.get(name)
    data = random.integers(60, size=(3, FORMATS[name].block_bytes), dtype=np.uint8)
    got = rf.dequantize(rf.QuantizedTensor(data, name))
    digest.update(got.tobytes())
    if kind in gguf.quants._type_traits:
        check(got, gguf.dequantize(data, kind))

x = random.standard_normal((5, 100), np.float32)
digest.update(rf.layer_norm(x, x[0], x[1]).tobytes() + rf.var(x.astype(float), 1).tobytes())
print(digest.hexdigest())
