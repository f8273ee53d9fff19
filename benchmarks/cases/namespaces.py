"""rowfold's names in each library, bound to the fastest form that the library has."""

from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import rowfold as rf
from benchmarks.cases.torch_decoders import q4_k

ROWFOLD = SimpleNamespace(
    **{name: getattr(rf, name) for name in rf.__all__},
    var_mean=lambda x, axis: (rf.var(x, axis), rf.mean(x, axis)),
    discounted_sum=lambda x, factor: rf.linear_recurrence(factor, x, -1, reverse=True),
    get_q4_k_rows=lambda blocks, ids: rf.get_rows(rf.QuantizedTensor(blocks, "Q4_K"), ids),
)
# The same in every library.
_MATH = ("abs", "cos", "exp", "expm1", "floor", "isnan", "log", "log1p", "maximum", "minimum",
         "clip", "round", "sign", "sin", "sqrt", "square", "tanh", "where")  # fmt: skip
_TORCH_DTYPES = {
    kind: getattr(torch, kind.__name__)
    for kind in (np.float32, np.float16, np.int8, np.uint8, np.int32, ml_dtypes.bfloat16,
                 ml_dtypes.float8_e4m3fn)
}  # fmt: skip


def _torch_layer_norm(x, weight=None, bias=None, axis=-1):
    if axis == -1:
        return F.layer_norm(x, x.shape[-1:], weight, bias)
    var, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
    return _affine((x - mean) * torch.rsqrt(var + 1e-5), weight, bias)


def _affine(y, weight, bias):
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _torch_discounted_sum(x, factor):
    """Far faster than a loop over the steps, and right as long as the powers do not underflow."""
    powers = factor ** torch.arange(x.shape[-1], dtype=x.dtype, device=x.device)
    return (x * powers).flip(-1).cumsum(-1).flip(-1) / powers


def _torch_reduction(function):
    return lambda x, axis, keepdims=False: function(x, axis, keepdim=keepdims)


def _for_torch():
    reductions = {
        **{
            name: getattr(torch, name) for name in ("sum", "mean", "nansum", "nanmean", "logsumexp")
        },
        "min": torch.amin,
        "max": torch.amax,
        "var": partial(torch.var, correction=0),
    }
    return SimpleNamespace(
        **{name: _torch_reduction(function) for name, function in reductions.items()},
        math=SimpleNamespace(
            **{name: getattr(torch, name) for name in (*_MATH, "rsqrt", "sigmoid", "relu")},
            silu=F.silu,
        ),
        astype=lambda x, dtype: x.to(_TORCH_DTYPES[dtype]),
        var_mean=lambda x, axis: torch.var_mean(x, axis, correction=0),
        softmax=torch.softmax,
        log_softmax=torch.log_softmax,
        cross_entropy=F.cross_entropy,
        rms_norm=lambda x, weight=None: F.rms_norm(x, x.shape[-1:], weight, 1e-6),
        layer_norm=_torch_layer_norm,
        l2_norm=lambda x: F.normalize(x, dim=-1),
        cumulative_sum=torch.cumsum,
        discounted_sum=_torch_discounted_sum,
        get_rows=lambda table, ids: F.embedding(ids, table),
        get_q4_k_rows=lambda blocks, ids: q4_k(blocks[ids]),
    )


def _exact_astype(x, dtype):
    return x.to(_TORCH_DTYPES[dtype]) if np.issubdtype(dtype, np.integer) else x.double()


TORCH = _for_torch()
# For float64 tensors, which no cast may round.
EXACT = SimpleNamespace(
    **vars(TORCH)
    | {"astype": _exact_astype, "get_q4_k_rows": lambda blocks, ids: q4_k(blocks[ids]).double()}
)


def _in_float32(function):
    """NumPy's 16-bit arithmetic is slow, and its sums in 16 bits are wrong."""

    def widened(x, *args, **options):
        if x.dtype.itemsize >= 4:
            return function(x, *args, **options)
        return function(x.astype(np.float32), *args, **options).astype(x.dtype)

    return widened


def _q4_k(xp, data):
    blocks = data.reshape(len(data), -1, 144)
    factors = xp.array(blocks[..., :4]).view(xp.float16).astype(xp.float32)
    first, second, third = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = xp.concatenate([first & 63, third & 15 | first >> 6 << 4], -1) * factors[..., :1]
    minima = xp.concatenate([second & 63, third >> 4 | second >> 6 << 4], -1) * factors[..., 1:]
    pairs = blocks[..., 16:].reshape(*blocks.shape[:2], 4, 32)
    codes = xp.stack([pairs & 15, pairs >> 4], -2).reshape(*blocks.shape[:2], 8, 32)
    return (scales[..., None] * codes - minima[..., None]).reshape(len(data), -1)


@cache
def for_arrays(xp):
    """Of NumPy or `jax.numpy`."""

    def softmax(x, axis):
        y = x - x.max(axis, keepdims=True)
        np.exp(y, out=y)
        return np.divide(y, y.sum(axis, keepdims=True), out=y)

    def log_softmax(x, axis):
        y = x - x.max(axis, keepdims=True)
        return np.subtract(y, np.log(np.exp(y).sum(axis, keepdims=True)), out=y)

    def logsumexp(x, axis, keepdims=False):
        top = x.max(axis, keepdims=True)
        y = xp.log(xp.exp(x - top).sum(axis, keepdims=True)) + top
        return y if keepdims else y.squeeze(axis)

    def var_mean(x, axis):
        mean = x.mean(axis, keepdims=True)
        return xp.square(x - mean).mean(axis), mean.squeeze(axis)

    def squares(x):
        return (np.vecdot(x, x) if xp is np else (x * x).sum(-1))[..., None]

    def rms_norm(x, weight=None):
        return _affine(x * math.rsqrt(squares(x) / x.shape[-1] + 1e-6), weight, None)

    def layer_norm(x, weight=None, bias=None, axis=-1):
        y = x - x.mean(axis, keepdims=True)
        var = squares(y) / x.shape[-1] if axis == -1 else (y * y).mean(axis, keepdims=True)
        return _affine(y * math.rsqrt(var + 1e-5), weight, bias)

    def cross_entropy(x, target):
        x = x.astype(np.float32)
        return (logsumexp(x, -1) - xp.take_along_axis(x, target[:, None], -1)[:, 0]).mean()

    def discounted_sum(x, factor):
        powers = factor ** xp.arange(x.shape[-1], dtype=x.dtype)
        return xp.cumsum((x * powers)[..., ::-1], -1)[..., ::-1] / powers

    math = SimpleNamespace(
        **{name: getattr(xp, name) for name in _MATH},
        rsqrt=lambda x: 1 / xp.sqrt(x),
        relu=lambda x: xp.maximum(x, 0),
        sigmoid=_in_float32(lambda x: 1 / (1 + xp.exp(-x))),
        silu=_in_float32(lambda x: x / (1 + xp.exp(-x))),
    )
    if xp is not np:
        jax = import_module("jax")
        softmax, log_softmax, math.rsqrt = jax.nn.softmax, jax.nn.log_softmax, jax.lax.rsqrt
        math.sigmoid, math.silu = jax.nn.sigmoid, jax.nn.silu
    functions = {
        **{n: getattr(xp, n) for n in ("sum", "mean", "min", "max", "var", "nansum", "nanmean")},
        "logsumexp": logsumexp,
        "softmax": softmax,
        "log_softmax": log_softmax,
        "rms_norm": rms_norm,
        "layer_norm": layer_norm,
        "l2_norm": lambda x: x / xp.maximum(xp.sqrt(squares(x)), 1e-12),
        "cumulative_sum": xp.cumsum,
        "discounted_sum": discounted_sum,
    }
    return SimpleNamespace(
        **{name: _in_float32(function) for name, function in functions.items()},
        math=math,
        astype=lambda x, dtype: x.astype(dtype),
        var_mean=var_mean,
        cross_entropy=cross_entropy,
        get_rows=lambda table, ids: table[ids],
        get_q4_k_rows=lambda blocks, ids: _q4_k(xp, blocks[ids]),
    )
