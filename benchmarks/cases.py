"""What each job computes, in rowfold and in every peer. A new family only adds a function here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec

import gguf
import numpy as np
import torch
import torch.nn.functional as F

import rowfold as rf
from benchmarks import torch_decoders
from rowfold.formulas.formats import FORMATS


@dataclass
class Case:
    inputs: list
    ours: Callable
    torch: Callable | None  # also the reference, on float64 inputs, unless `reference` is given
    array: Callable | None = None  # takes NumPy, CuPy or jax.numpy first
    liger: Callable | None = None
    reference: Callable | None = None
    others: dict = field(default_factory=dict)  # further peers, on NumPy inputs
    read: int | None = None  # bytes, where not all of the inputs
    backward: bool = False


FAMILIES, BUILDERS = {}, {}


def family(name, *ops):
    def register(builder):
        for op in ops:
            FAMILIES[op], BUILDERS[op] = name, builder
        return builder

    return register


def build(job, device):
    torch.manual_seed(0)
    dtype = getattr(torch, job["dtype"])

    def draw(*shape):
        if not dtype.is_floating_point:
            return torch.randint(100, shape, dtype=dtype, device=device)
        return torch.randn(shape, dtype=dtype, device=device)

    return BUILDERS[job["op"]](job, draw)


def _liger(name, *fixed):
    """Liger-Kernel's function of that name, if it is installed."""
    if not (find_spec("liger_kernel") and torch.cuda.is_available()):
        return None
    import liger_kernel.ops

    return lambda *inputs: getattr(liger_kernel.ops, name).apply(*inputs, *fixed)


def _rms(xp, x):
    wide = x.astype(xp.float32)
    return wide / xp.sqrt(xp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)


def _layer(xp, x, w, b):
    wide = x.astype(xp.float32)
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
    )


@family("norm", "l2_norm")
def l2_norm(job, draw):
    def array(xp, x):
        length = xp.sqrt(xp.sum(xp.square(x.astype(xp.float32)), axis=-1, keepdims=True))
        return (x / xp.maximum(length, 1e-12)).astype(x.dtype)

    return Case([draw(*job["shape"])], rf.l2_norm, lambda x: F.normalize(x, dim=-1), array)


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
    )


def _logsumexp(xp, x, axis):
    top = x.max(axis=axis, keepdims=True).astype(xp.float32)
    return (xp.log(xp.exp(x - top).sum(axis=axis)) + top.squeeze(axis)).astype(x.dtype)


def _accumulate(name, jax_name):
    def array(xp, x, axis):
        if xp.__name__ == "jax.numpy":
            return getattr(__import__("jax").lax, jax_name)(x, axis)
        return getattr(xp, name).accumulate(x, axis)

    return array


# rowfold, PyTorch and the array libraries, each as a function of x and the axis.
REDUCTIONS = {
    "sum": (rf.sum, torch.sum, lambda xp, x, a: xp.sum(x, axis=a)),
    "mean": (rf.mean, torch.mean, lambda xp, x, a: xp.mean(x, axis=a)),
    "max": (rf.max, torch.amax, lambda xp, x, a: xp.max(x, axis=a)),
    "argmax": (rf.argmax, torch.argmax, lambda xp, x, a: xp.argmax(x, axis=a)),
    "var": (rf.var, lambda x, a: torch.var(x, a, correction=0), lambda xp, x, a: xp.var(x, axis=a)),
    "logsumexp": (rf.logsumexp, torch.logsumexp, _logsumexp),
    "l3_norm": (
        lambda x, a: rf.vector_norm(x, a, ord=3),
        lambda x, a: torch.linalg.vector_norm(x, 3, a),
        lambda xp, x, a: xp.sum(xp.abs(x) ** 3, axis=a) ** (1 / 3),
    ),
}
SCANS = {
    "cumsum": (rf.cumulative_sum, torch.cumsum, lambda xp, x, a: xp.cumsum(x, axis=a)),
    "cummax": (
        rf.cumulative_max,
        lambda x, a: x.cummax(a).values,
        _accumulate("maximum", "cummax"),
    ),
    "logcumsumexp": (
        rf.cumulative_logsumexp,
        torch.logcumsumexp,
        _accumulate("logaddexp", "cumlogsumexp"),
    ),
}


@family("reduce", *REDUCTIONS)
@family("scan", *SCANS)
def along_axis(job, draw):
    ours, theirs, array = (REDUCTIONS | SCANS)[job["op"]]
    axis = tuple(job["axis"]) if isinstance(job["axis"], list) else job["axis"]
    return Case(
        [draw(*job["shape"])],
        lambda x: ours(x, axis),
        lambda x: theirs(x, axis),
        lambda xp, x: array(xp, x, axis),
    )


def _relu_scale(y, scale):
    return rf.math.relu(y) * scale


@family("reduce", "mean_relu_mul_int8")
def pooled(job, draw):
    return Case(
        [draw(*job["shape"]), draw(job["shape"][1]).float().abs() * 100],
        lambda x, s: rf.mean(x, (2, 3), post=_relu_scale, operands=(s,), out_dtype="int8"),
        lambda x, s: (
            (x.mean((2, 3), dtype=s.dtype).relu() * s).round().clamp(-128, 127).to(torch.int8)
        ),
        lambda xp, x, s: xp.clip(
            xp.round(xp.maximum(x.mean((2, 3), xp.float32), 0) * s), -128, 127
        ).astype(xp.int8),
    )


def random_blocks(name, rows, width, device):
    """Random bytes whose float16 scales, read at any even place, are ordinary numbers."""
    format = FORMATS[name]
    data = torch.randint(
        256, (rows, width // format.values, format.block_bytes), dtype=torch.uint8, device=device
    )
    for part, start in format.starts(tuple(format.fields)).items():
        if part in ("d", "m"):
            data[..., start + 1] = 0x20
        elif part == "e":
            data[..., start] = 120
        elif name == "IQ1_M" and part == "s":
            data[..., start + 7] &= 0x2F
    return data.view(rows, -1)


@family("gather", "get_rows", "dequantize")
def lookup(job, draw):
    (rows, width, count), name, like = job["shape"], job["format"], draw(1)
    whole = job["op"] == "dequantize"
    rows = count if whole else rows
    ids = (
        torch.arange(rows, device=like.device)
        if whole
        else torch.randint(rows, (count,), device=like.device)
    )
    if name not in FORMATS:
        return Case(
            [draw(rows, width), ids],
            rf.get_rows,
            lambda t, i: F.embedding(i, t),
            lambda xp, t, i: t[i],
            read=count * width * like.itemsize,
        )
    blocks, layout, tables = (
        random_blocks(name, rows, width, like.device),
        job.get("layout", "blocks"),
        {},
    )
    data = (
        rf.QuantizedTensor(blocks, name).with_layout(layout).data if layout == "planar" else blocks
    )

    def ours(data, ids):
        table = tables.get(id(data)) or tables.setdefault(
            id(data), rf.QuantizedTensor(data, name, layout=layout)
        )
        return (
            rf.dequantize(table, out_dtype=like.dtype)
            if whole
            else rf.get_rows(table, ids, out_dtype=like.dtype)
        )

    def reference(data, ids):
        sample = blocks[ids[:: max(count // 64, 1)]].cpu().numpy()
        return torch.from_numpy(torch_decoders.by_numpy(sample, name)), max(count // 64, 1)

    decode = getattr(torch_decoders, name.lower(), None) if layout == "blocks" else None
    case = Case(
        [data, ids],
        ours,
        decode and (lambda d, i: decode(d[i]).to(like.dtype)),
        reference=reference,
    )
    case.read = count * blocks.shape[1]
    if name not in ("Q1_0", "Q2_0") and layout == "blocks":
        case.others["gguf"] = lambda d, i: gguf.dequantize(d[i], gguf.GGMLQuantizationType[name])
    return case


@family("gather", "get_rows_backward")
def lookup_gradient(job, draw):
    rows, width, count = job["shape"]
    grad, random = draw(count, width), np.random.default_rng(0)
    shares = 1 / np.arange(1, rows + 1)
    ids = torch.from_numpy(
        random.permutation(rows)[random.choice(rows, count, p=shares / shares.sum())]
    )
    ids[: job.get("repeats", 0)] = rows // 2
    return Case(
        [grad, ids.to(grad.device)],
        lambda g, i: rf.get_rows_backward(g, i, rows),
        lambda g, i: torch.ops.aten.embedding_dense_backward(g, i, rows, -1, False),
    )


@family("gather", "embedding_bag")
def bags(job, draw):
    rows, width, *shape = job["shape"]
    table = draw(rows, width)
    return Case(
        [table, torch.randint(rows, shape, device=table.device)],
        rf.embedding_bag,
        lambda t, i: F.embedding_bag(i, t, mode="sum"),
        read=math.prod(shape) * width * table.itemsize,
    )
