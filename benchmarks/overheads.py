"""Fixed costs, and one thread's decoding rate beside ggml's: `python -m benchmarks.overheads`."""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from types import MethodType

import gguf
import numpy as np
import torch
import torch.nn.functional as F

import rowfold as rf
import rowfold.nn
from benchmarks.cases.namespaces import ROWFOLD
from benchmarks.cases.rows import random_blocks
from benchmarks.programs import sample
from benchmarks.timing import microseconds
from rowfold.numerics.formats import FORMATS

_COMPILING = """
import time, numpy as np, rowfold as rf
x = np.ones((64, 512), np.float32)
start = time.perf_counter()
rf.sum(x[0])
times = [time.perf_counter() - start]
for call in (rf.rms_norm, rf.layer_norm, rf.var, rf.cumulative_sum, rf.cumulative_logsumexp):
    for axis in (0, 1):
        start = time.perf_counter()
        call(x, axis=axis)
        times.append(time.perf_counter() - start)
print(f"first call {times[0]:.2f} s, slowest of ten further calls {max(times[1:]):.2f} s")
"""
_FUSING = """
import time, numpy as np, rowfold as rf

@rf.fuse
def add_norm_int8(x, skip, weight):
    total = x + skip
    y = rf.rms_norm(total, weight)
    scale = rf.max(abs(y), -1, keepdims=True) / 127
    return rf.astype(rf.math.round(y / scale), np.int8), scale, total

for rows, width in (64, 4096), (333, 1001):
    arrays = [np.ones(shape, np.float32) for shape in ((rows, width), (rows, width), width)]
    if "{device}" != "cpu":
        import torch
        arrays = [torch.from_numpy(array).to("{device}") for array in arrays]
    start = time.perf_counter()
    float(add_norm_int8(*arrays)[1][0, 0])
    print(f"{{rows}} x {{width}} in {{time.perf_counter() - start:.2f}} s")
"""
_IMPORTING = (
    "import numpy, time; t = time.perf_counter(); import rowfold; print(time.perf_counter() - t)"
)


def _python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=True
    ).stdout.strip()


def _best(*calls):
    """Interleaved, so that a change in the machine's speed reaches all alike."""
    rounds = [[microseconds(call) for call in calls] for _ in range(5)]
    return np.min(rounds, axis=0)


def small_calls(device):
    x, weight = torch.randn(1, 64, device=device), torch.randn(64, device=device)
    ours, theirs = _best(lambda: rf.rms_norm(x, weight), lambda: F.rms_norm(x, (64,), weight, 1e-6))
    print(f"rms_norm of a 1 x 64 tensor: {ours:.1f} us, PyTorch {theirs:.1f} us")
    if device == "cpu":
        print(
            "rms_norm of a 1 x 64 NumPy array:",
            f"{_best(partial(rf.rms_norm, x.numpy(), weight.numpy()))[0]:.1f} us",
        )
    xs = [torch.randn(8, 128, device=device) for _ in range(16)]
    together, apart = _best(lambda: rf.l2_norm_many(xs), lambda: [rf.l2_norm(x) for x in xs])
    print(f"l2_norm_many of 16 tensors: {together:.0f} us, 16 calls {apart:.0f} us")
    leaf = torch.randn(8, 512, device=device, requires_grad=True)
    layers = [module.RMSNorm(512, device=device) for module in (rowfold.nn, torch.nn)]
    ours, theirs = _best(
        *(lambda layer=layer: layer(leaf).backward(leaf.detach()) for layer in layers)
    )
    print(f"RMSNorm forward and backward, 8 x 512: {ours:.0f} us, PyTorch {theirs:.0f} us")


def _host_time(call, device, launches=60):
    """Of a burst that is too short to fill a GPU's queue."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(launches):
        call()
    return (time.perf_counter() - start) / launches * 1e6


def _with_backward(function, *tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    grad = torch.ones_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def eager_twins(device):
    x, z, w, b = (torch.randn(s, device=device) for s in ((8, 512), (8, 512), 512, 512))
    ids = torch.tensor([1, 2], device=device)
    layers = {
        "rms_norm": (rf.rms_norm, lambda x, w: F.rms_norm(x, (512,), w, 1e-6), x, w),
        "layer_norm": (rf.layer_norm, lambda x, w, b: F.layer_norm(x, (512,), w, b), x, w, b),
        "softmax": (rf.softmax, lambda x: x.softmax(-1), x),
    }
    gated = lambda x, z, w: F.rms_norm(x * F.silu(z), (512,), w, 1e-6)  # noqa: E731
    layers["fused gated norm"] = (rf.fuse(gated), gated, x, z, w)
    pairs = {
        "sum": (lambda: rf.sum(x, 1), lambda: x.sum(1)),
        "var": (lambda: rf.var(x, 1), lambda: x.var(1, correction=0)),
        "argmax": (lambda: rf.argmax(x, 1), lambda: x.argmax(1)),
        "cumulative_sum": (lambda: rf.cumulative_sum(x, 1), lambda: x.cumsum(1)),
        "get_rows": (lambda: rf.get_rows(x, ids), lambda: F.embedding(ids, x)),
    }
    for name, (ours, theirs, *tensors) in layers.items():
        pairs[name] = [partial(f, *tensors) for f in (ours, theirs)]
        pairs[f"{name} and its gradient"] = [_with_backward(f, *tensors) for f in (ours, theirs)]
    for name, pair in pairs.items():
        ours, theirs = np.min([[_host_time(f, device) for f in pair] for _ in range(15)], axis=0)
        print(f"host time of {name}, 8 x 512: {ours:.1f} us, {ours / theirs:.2f} times eager")


@rf.fuse
def _norm(x, weight):
    return rf.rms_norm(x, weight)


@rf.fuse
def _scaled_norm(x, weight, scale):
    return rf.rms_norm(x, weight) * scale


class _Layer(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    @rf.fuse
    def forward(self, x):
        return rf.rms_norm(x, self.weight)


def fused_calls(device):
    """Every call reads two arrays and writes one."""

    def compare(kind, x, weight):
        layer = _Layer(weight)
        built_in, *fused = _best(
            lambda: rf.rms_norm(x, weight),
            lambda: _norm(x, weight),
            lambda: _scaled_norm(x, weight, 0.5),
            lambda: layer.forward(x),
        )
        plain, number, method = (f"{time - built_in:+.1f}" for time in fused)
        print(
            f"rms_norm of a 1 x 64 {kind}: built in {built_in:.1f} us; fused {plain}, "
            f"with a number {number}, as a method {method}"
        )

    x, weight = torch.randn(1, 64, device=device), torch.randn(64, device=device)
    compare("tensor", x, weight)
    if device == "cpu":
        compare("NumPy array", x.numpy(), weight.numpy())


def first_fused_call(device):
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        for state in ("empty", "filled"):
            first, second = _python(_FUSING.format(device=device), **caches).splitlines()
            print(f"first fused call, {state} kernel cache: {first}, then {second}")


def _peak_bytes(call, device):
    """Of a warm call. On the CPU, tracemalloc sees what NumPy allocates."""
    call()
    if device == "cpu":
        tracemalloc.start()
        results, peak = call(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return results, peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before


def fused_memory(device):
    x, skip, weight = (torch.randn(s, device=device) for s in ((2048, 4096), (2048, 4096), 4096))
    for program, tensors in (
        (sample.add_norm_int8, (x, skip, weight)),
        (sample.cosine, (x, skip)),
        (sample.weighted_mean, (x, skip)),
    ):
        arrays = [t.numpy() for t in tensors] if device == "cpu" else tensors
        results, peak = _peak_bytes(partial(rf.fuse(MethodType(program, ROWFOLD)), *arrays), device)
        kept = sum(r.nbytes for r in (results if isinstance(results, tuple) else [results]))
        print(
            f"{program.__name__} of {x.nbytes / 1e6:.0f} MB arrays: "
            f"{(peak - kept) / 1e3:,.1f} kB beyond its results"
        )


def starting_up(folder):
    print(f"import rowfold after NumPy: {min(float(_python(_IMPORTING)) for _ in range(5)):.3f} s")
    for state in ("empty", "filled"):
        print(f"{state} kernel cache: {_python(_COMPILING, NUMBA_CACHE_DIR=folder)}")
    writer = gguf.GGUFWriter(path := Path(folder, "vocabulary.gguf"), "test")
    writer.add_token_list([f"token{n}" for n in range(150_000)])
    writer.add_token_types([1] * 150_000)
    writer.add_token_merges([f"to ken{n}" for n in range(150_000)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    start = time.perf_counter()
    gguf.GGUFReader(path)
    theirs, ours = time.perf_counter() - start, microseconds(lambda: rf.open_gguf(path)) / 1e6
    print(
        f"opening 150,000 tokens and merges: {ours * 1e3:.0f} ms, "
        f"GGUFReader {theirs:.1f} s, {theirs / ours:.0f} times"
    )


def decoding(library):
    """Into a reused float32 array that fits the cache, and into one that does not."""
    rf.set_num_threads(1)
    ggml, gains = ctypes.CDLL(library), []
    print("\n| format | in cache GB/s | ggml | in memory GB/s | ggml |\n|---|---|---|---|---|")
    for name in FORMATS:
        function = getattr(ggml, "dequantize_row_" + name.lower().replace("_k", "_K"), None)
        if function is None:
            continue
        rates = []
        for rows in (32, 8192):
            data, outs = (
                random_blocks(name, rows, 4096, "cpu").numpy(),
                np.zeros((2, rows, 4096), np.float32),
            )
            ours = partial(rf.dequantize, rf.QuantizedTensor(data, name), out=outs[0])
            theirs = partial(
                function,
                *(ctypes.c_void_p(a.ctypes.data) for a in (data, outs[1])),
                ctypes.c_int64(outs[1].size),
            )
            rates += [outs[0].nbytes / time / 1e3 for time in _best(ours, theirs)]
            assert outs[0].tobytes() == outs[1].tobytes(), name
        gains.append((rates[0] / rates[1], rates[2] / rates[3]))
        print(f"| {name} | " + " | ".join(f"{rate:.1f}" for rate in rates) + " |")
    for place, column in zip(("cache", "memory"), zip(*gains, strict=True), strict=True):
        print(f"in {place}: {geometric_mean(column):.1f} times ggml, at worst {min(column):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ggml", help="the path of libggml-base")
    parser.add_argument("--fused", action="store_true", help="only the costs of fused functions")
    options = parser.parse_args()
    for measure in (fused_calls, first_fused_call, fused_memory):
        measure(options.device)
    if not options.fused:
        small_calls(options.device)
        eager_twins(options.device)
        if options.device == "cpu":
            with tempfile.TemporaryDirectory() as scratch:
                starting_up(scratch)
    if options.ggml:
        decoding(options.ggml)
