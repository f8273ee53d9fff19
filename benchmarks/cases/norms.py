"""The norms."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F

import rowfold as rf
from benchmarks.cases.common import Case, family


def _liger(name, *fixed):
    """Liger-Kernel's function of that name, if it is installed."""
    if not (find_spec("liger_kernel") and torch.cuda.is_available()):
        return None
    import liger_kernel.ops

    return lambda *inputs: getattr(liger_kernel.ops, name).apply(*inputs, *fixed)


def _widened(xp, x):
    return x.astype(xp.float32) if x.dtype.itemsize < 4 else x


def _rms(xp, x):
    wide = _widened(xp, x)
    return wide / xp.sqrt(xp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)


def _layer(xp, x, w, b):
    wide = _widened(xp, x)
    centered = wide - wide.mean(axis=-1, keepdims=True)
    return (centered / xp.sqrt(wide.var(axis=-1, keepdims=True) + 1e-5) * w + b).astype(x.dtype)


@family("norm", "rms_norm", "rms_norm_backward")
def rms_norm(job, draw):
    return Case(
        [draw(*job["shape"]), draw(job["shape"][-1])],
        rf.rms_norm,
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        lambda xp, x, w: (_rms(xp, x) * w).astype(x.dtype),
        _liger("LigerRMSNormFunction", 1e-6, 0.0, "gemma", False),
        backward=job["op"].endswith("backward"),
        module=lambda nn, x, w: (nn.RMSNorm(len(w), 1e-6), x),
    )


@family("norm", "add_rms_norm")
def add_rms_norm(job, draw):
    return Case(
        [draw(*job["shape"]), draw(*job["shape"]), draw(job["shape"][-1])],
        lambda x, r, w: rf.rms_norm(x, w, residual=r),
        lambda x, r, w: (F.rms_norm(s := x + r, w.shape, w, 1e-6), s),
        lambda xp, x, r, w: ((_rms(xp, s := x + r) * w).astype(x.dtype), s),
        _liger("LigerFusedAddRMSNormFunction", 1e-6, 0.0, "gemma", False),
    )


@family("norm", "rms_mul_add")
def rms_mul_add(job, draw):
    samples, _, width = job["shape"]
    return Case(
        [draw(*job["shape"]), draw(samples, 1, width), draw(samples, 1, width)],
        rf.rms_norm,
        lambda x, w, b: F.rms_norm(x, (width,), None, 1e-6) * w + b,
        lambda xp, x, w, b: (_rms(xp, x) * w + b).astype(x.dtype),
    )


@family("norm", "layer_norm", "layer_norm_backward")
def layer_norm(job, draw):
    return Case(
        [draw(*job["shape"]), draw(job["shape"][-1]), draw(job["shape"][-1])],
        rf.layer_norm,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        _layer,
        _liger("LigerLayerNormFunction", 1e-5),
        backward=job["op"].endswith("backward"),
        module=lambda nn, x, w, b: (nn.LayerNorm(len(w)), x),
    )


def _l2(xp, x):
    length = xp.sqrt(xp.sum(xp.square(_widened(xp, x)), axis=-1, keepdims=True))
    return (x / xp.maximum(length, 1e-12)).astype(x.dtype)


@family("norm", "l2_norm_many")
def l2_norm_many(job, draw):
    return Case(
        [draw(*job["shape"]) for _ in range(job["arrays"])],
        lambda *xs: tuple(rf.l2_norm_many(xs)),
        lambda *xs: tuple(F.normalize(x, dim=-1) for x in xs),
        lambda xp, *xs: tuple(_l2(xp, x) for x in xs),
    )


@family("norm", "l2_norm", "l2_norm_backward")
def l2_norm(job, draw):
    return Case(
        [draw(*job["shape"])],
        rf.l2_norm,
        lambda x: F.normalize(x, dim=-1),
        _l2,
        backward=job["op"].endswith("backward"),
    )


@family("norm", "group_norm", "group_norm_nhwc", "group_norm_backward", "group_norm_nhwc_backward")
def group_norm(job, draw):
    x, channels = draw(*job["shape"]), job["shape"][1]
    return Case(
        [
            x.to(memory_format=torch.channels_last) if "nhwc" in job["op"] else x,
            draw(channels),
            draw(channels),
        ],
        lambda x, w, b: rf.group_norm(x, 32, w, b),
        lambda x, w, b: F.group_norm(x, 32, w, b),
        liger=_liger("LigerGroupNormFunction", channels, 32, 1e-5),
        backward=job["op"].endswith("backward"),
        module=lambda nn, x, w, b: (nn.GroupNorm(32, channels), x),
    )
