"""Programs from models and data analysis, with odd sizes, other axes and other layouts."""

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.programs.registry import inputs


@inputs(8191, ("bfloat16", "n", 2 * 11008))
def gate_to_fp8_groups(xp, both):
    """The gate and the values are the halves of one projection. Each 128 values share a scale."""
    rows, width = both.shape[0], both.shape[1] // 2
    gate, up = xp.astype(both[:, :width], np.float32), xp.astype(both[:, width:], np.float32)
    groups = (xp.math.silu(gate) * up).reshape(rows, -1, 128)
    scale = xp.max(abs(groups), -1, keepdims=True) / 448
    return xp.astype(groups / scale, ml_dtypes.float8_e4m3fn).reshape(rows, width), scale


@inputs(32749, ("bfloat16", "n", 28, 128), ("bfloat16", 128), ("bfloat16", "n", 1, 2, 2, 64))
def norm_and_rotate(xp, q, weight, rotation):
    """Rotary embedding, with a 2 x 2 matrix for each position and frequency."""
    halves = xp.rms_norm(q, weight).reshape(*q.shape[:2], 2, 1, 64)
    turned = halves[:, :, 0] * rotation[:, :, 0] + halves[:, :, 1] * rotation[:, :, 1]
    return turned.reshape(q.shape)


def _batch_norm(x, weight, bias):
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)


@inputs(251, ("float32", "n", 96, 55, 55), ("float32", 96), ("float32", 96), native=_batch_norm)
def batch_norm(xp, x, weight, bias):
    var, mean = xp.var_mean(x, (0, 2, 3))
    inverse = xp.math.rsqrt(var + 1e-5)
    y = (x - mean[:, None, None]) * (inverse * weight)[:, None, None] + bias[:, None, None]
    return y, mean, inverse


def _group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x.permute(0, 3, 1, 2), 32, weight, bias)).permute(0, 2, 3, 1)


@inputs(
    101, ("float16", "n", 61, 67, 320), ("float16", 320), ("float16", 320), native=_group_norm_silu
)
def group_norm_silu(xp, x, weight, bias):
    """Channels last."""
    groups = x.reshape(x.shape[0], -1, 32, 10)
    y = xp.layer_norm(groups, weight.reshape(32, 10), axis=(1, 3)) + bias.reshape(32, 10)
    return xp.math.silu(y).reshape(x.shape)


@inputs(2039, ("bfloat16", "n", 50257), ("bfloat16", "n", 50257))
def entropy_and_kl(xp, logits, reference):
    log_p = xp.log_softmax(xp.astype(logits, np.float32), -1)
    log_q = xp.log_softmax(xp.astype(reference, np.float32), -1)
    p = xp.math.exp(log_p)
    return -xp.sum(p * log_p, -1), xp.sum(p * (log_p - log_q), -1)


@inputs(100003, ("float32", "n", 787))
def z_scores(xp, x):
    var, mean = xp.var_mean(x, 0)
    return (x - mean) * xp.math.rsqrt(var)


@inputs(20011, ("float32", "n", 3001), ("float32", "n", 3001))
def pearson(xp, a, b):
    (var_a, mean_a), (var_b, mean_b) = xp.var_mean(a, 0), xp.var_mean(b, 0)
    return xp.mean((a - mean_a) * (b - mean_b), 0) * xp.math.rsqrt(var_a * var_b)


@inputs(1999, ("gappy", "n", 181, 359), ("mask", 181, 359))
def regional_mean(xp, x, region):
    return xp.nanmean(xp.math.where(region > 0, x, np.nan), (1, 2))


@inputs(33554393, ("float32", "n"), ("float32", "n"), ("float32", "n"), ("positive", "n"))
def adam_step(xp, parameter, grad, mean, square):
    mean = 0.9 * mean + 0.1 * grad
    square = 0.999 * square + 0.001 * grad * grad
    return parameter * 0.9999 - 0.01 * mean / (xp.math.sqrt(square) + 1e-8), mean, square


@inputs(100003, ("float32", "n", 997))
def normalised_returns(xp, rewards):
    return xp.layer_norm(xp.discounted_sum(rewards, 0.99))


@inputs(32749, ("Q4_K", 32003, 3584), (32003, "n"), ("float32", 3584))
def q4_k_embed_and_norm(xp, blocks, ids, weight):
    return xp.rms_norm(xp.get_q4_k_rows(blocks, ids), weight)


@inputs(2503, ("float32", "n", 32003))
def nucleus_mass(xp, logits):
    """What top-p sampling compares with p, once the logits are sorted."""
    return xp.cumulative_sum(xp.softmax(logits / 0.7, -1), -1)
