"""Programs that were written after tuning. No rule may be fitted to them."""

import numpy as np

from benchmarks.programs.registry import inputs


@inputs(
    24571, ("bfloat16", "n", 3584), ("bfloat16", "n", 3584), ("bfloat16", 3584), ("bfloat16", 3584)
)
def sandwich_norm(xp, x, skip, before, after):
    """Gemma's: a norm, the residual, and the next block's norm."""
    total = xp.rms_norm(x, before) + skip
    return xp.rms_norm(total, after), total


@inputs(31, ("bfloat16", "n", 4173, 1152), ("bfloat16", "n", 1, 1152), ("bfloat16", "n", 1, 1152))
def modulated_norm(xp, x, scale, shift):
    return xp.layer_norm(x) * (1 + scale) + shift


@inputs(37, ("float16", "n", 16, 577, 577))
def soft_capped_attention(xp, scores):
    return xp.softmax(xp.math.tanh(scores / 30) * 30, -1)


@inputs(1048573, ("float32", "n", 64), ("float32", 64))
def router(xp, logits, bias):
    """The experts' shares, the best one, and the z-loss of each token."""
    shares = xp.softmax(logits + bias, -1)
    return shares, xp.max(shares, -1), xp.math.square(xp.logsumexp(logits, -1))


@inputs(65521, ("float16", "n", 1280))
def to_uint8_rows(xp, x):
    x = xp.astype(x, np.float32)
    low = xp.min(x, -1, keepdims=True)
    step = (xp.max(x, -1, keepdims=True) - low) / 255
    return xp.astype(xp.math.round((x - low) / step), np.uint8), step, low


@inputs(83, ("float32", "n", 3, 511, 767), ("float32", "n", 3, 511, 767))
def psnr_and_error(xp, image, reference):
    error = image - reference
    return -10 * xp.math.log(xp.mean(error * error, (1, 2, 3))), xp.mean(abs(error), (1, 2, 3))


@inputs(1460, ("gappy", "n", 241, 480), ("float32", 241, 480))
def mean_anomaly(xp, x, climate):
    anomaly = x - climate
    return xp.nanmean(anomaly, 0), xp.nansum(anomaly * anomaly, 0)


@inputs(30011, ("float32", "n", 2520))
def largest_day_and_wealth(xp, returns):
    growth = xp.math.log1p(abs(returns) * 0.01)
    return xp.math.exp(xp.cumulative_sum(growth, -1)), xp.max(growth, -1)


@inputs(8191, ("float32", 500009, 128), (500009, "n", 50), ("positive", "n", 50, 1))
def weighted_bag(xp, table, ids, weights):
    return xp.sum(xp.get_rows(table, ids) * weights, 1) / xp.sum(weights, 1)


@inputs(400009, ("float16", "n", 384), ("float32", 384))
def distance_to_query(xp, points, query):
    return xp.math.sqrt(xp.sum(xp.math.square(points - query), -1))


@inputs(251, ("bfloat16", "n", 672, 28, 28), ("bfloat16", 672, 1, 1), ("bfloat16", 672, 1, 1))
def activate_and_squeeze(xp, x, scale, shift):
    y = xp.math.silu(x * scale + shift)
    return y, xp.mean(y, (2, 3))


@inputs(50021, ("float32", "n", 1000), ("mask", "n", 1000))
def binary_cross_entropy(xp, logits, target):
    losses = xp.math.relu(logits) - logits * target + xp.math.log1p(xp.math.exp(-abs(logits)))
    return xp.mean(losses, -1)
