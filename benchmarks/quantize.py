"""The speed and error of `rf.quantize`: `python -m benchmarks.quantize [--ggml libggml-base.so]`.

Each format is timed on one thread, or on a GPU. With `--ggml`, so is `ggml_quantize_chunk`, without an
importance matrix and into memory that it has used before. `--weights` takes the matrices of a
safetensors file in place of random numbers.
"""

import argparse
import ctypes
from functools import partial

import gguf
import numpy as np
import torch

import rowfold as rf
from benchmarks.report import table
from benchmarks.timing import microseconds
from rowfold.numerics.encoders import ENCODERS

WIDTH = 4096


def values(path, rows):
    """Float32 rows. From a file, an equal share comes from the start of each matrix."""
    if path is None:
        return 0.02 * np.random.default_rng(0).standard_t(6, (rows, WIDTH)).astype(np.float32)
    from safetensors.torch import load_file

    matrices = [w.flatten() for w in load_file(path).values() if w.ndim == 2]
    share = max(rows // len(matrices), 1) * WIDTH
    parts = [w[: min(share, len(w) // WIDTH * WIDTH)] for w in matrices]
    return torch.cat(parts).float().view(-1, WIDTH).numpy()


def ggml_quantizer(path):
    """A function that quantizes the float32 matrix `x` into the bytes `out`."""
    chunk = ctypes.CDLL(path).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    chunk.argtypes = ctypes.c_int, pointer, pointer, count, count, count, pointer
    chunk.restype = ctypes.c_size_t

    def quantize(x, name, out):
        kind = gguf.GGMLQuantizationType[name]
        assert chunk(kind, x.ctypes.data, out.ctypes.data, 0, *x.shape, None) == out.nbytes

    return quantize


def rms_error(x, data, name):
    decoded = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    return np.sqrt(np.mean(np.square(decoded - x), dtype=np.float64))


def measure(x, name, device, ggml):
    given = x if device == "cpu" else torch.from_numpy(x).to(device)
    data = torch.as_tensor(rf.quantize(given, name).data).cpu().numpy()
    time, error = microseconds(partial(rf.quantize, given, name)), rms_error(x, data, name)
    row = [name, f"{x.size / time:,.0f}", f"{error / x.std():.4f}"]
    if ggml is None:
        return row
    theirs = microseconds(partial(ggml, x, name, data))
    ratio = error / rms_error(x, data, name)
    return [*row, f"{x.size / theirs:,.0f}", f"{theirs / time:.1f}", f"{ratio:.3f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", help="the path of ggml's base library")
    parser.add_argument("--weights", help="the path of a safetensors file")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=4096, help=f"of {WIDTH} values each")
    parser.add_argument("--formats", nargs="+", default=list(ENCODERS), choices=list(ENCODERS))
    options = parser.parse_args()
    rf.set_num_threads(1)
    x, ggml = values(options.weights, options.rows), options.ggml and ggml_quantizer(options.ggml)
    headings = ["format", "million values/s", "RMS error / std"]
    headings += ["ggml, million values/s", "speed-up", "error / ggml's"] if ggml else []
    print(f"{x.size:,} float32 values on {options.device}\n")
    print(table(headings, [measure(x, name, options.device, ggml) for name in options.formats]))


if __name__ == "__main__":
    main()
