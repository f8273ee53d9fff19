"""The programs that `rf.fuse` was designed for."""

import numpy as np

from benchmarks.programs.registry import inputs


@inputs(96, ("bfloat16", "n", 8, 300, 1100), ("bfloat16", "n", 1, 1, 1100))
def masked_softmax(xp, x, bias):
    return xp.softmax(x * 0.125 + bias, -1)


@inputs(2000, ("bfloat16", "n", 128256))
def log_softmax(xp, x):
    return xp.log_softmax(x, -1)


@inputs(32768, ("bfloat16", "n", 4096), ("bfloat16", "n", 4096), ("float32", 4096))
def add_norm_int8(xp, x, skip, weight):
    total = x + skip
    y = xp.rms_norm(xp.astype(total, np.float32), weight)
    scale = xp.max(abs(y), -1, keepdims=True) / 127
    return xp.astype(xp.math.round(y / scale), np.int8), scale, total


@inputs(100000, ("float32", "n", 768), ("float32", "n", 768))
def cosine(xp, a, b):
    return xp.sum(a * b, -1) * xp.math.rsqrt(xp.sum(a * a, -1) * xp.sum(b * b, -1))


@inputs(2000, ("float32", "n", 181, 360), ("positive", "n", 1, 1))
def weighted_mean(xp, x, weights):
    return xp.sum(x * weights, 0) / xp.sum(weights, 0)


@inputs(200, ("float32", "n", 3, 500, 500))
def describe(xp, x):
    axes = (0, 2, 3)
    var, mean = xp.var_mean(x, axes)
    return mean, var, xp.min(x, axes), xp.max(x, axes)


@inputs(2000, ("float16", "n", 256, 384), ("mask", "n", 256, 1))
def pool_and_normalise(xp, x, mask):
    return xp.l2_norm(xp.sum(x * mask, 1) / xp.sum(mask, 1))


@inputs(256, ("float32", 30522, 768), (30522, "n", 512), ("float32", 512, 768), ("float32", 768))
def embed_and_norm(xp, table, ids, positions, weight):
    return xp.layer_norm(xp.get_rows(table, ids) + positions, weight)


@inputs(16384, ("bfloat16", "n", 4096), ("bfloat16", "n", 4096), ("bfloat16", 4096))
def gated_norm(xp, x, gate, weight):
    return xp.rms_norm(x * xp.math.silu(gate), weight)


@inputs(20000, ("positive", "n", 5000))
def cdf(xp, p):
    return xp.cumulative_sum(p / xp.sum(p, -1, keepdims=True), -1)
