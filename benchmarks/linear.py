"""Products with quantized tables: `python -m benchmarks.linear --help`.

On a GPU they race the dense bfloat16 product, in CUDA graphs. On the CPU they race ggml's `mul_mat`,
which should be built for the processor, or else the dense float32 product. Every contender goes through
more copies of its table than the cache holds, as the layers of a model do.
"""

import argparse
import ctypes
import math
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import rowfold as rf
from benchmarks.cases.rows import random_blocks
from benchmarks.report import table
from benchmarks.timing import microseconds
from rowfold.numerics.formats import FORMATS

# Rows and width: the MLP and the head of Llama 3 8B, and the MLP of Qwen2.5 7B.
SHAPES = ["14336x4096", "4096x14336", "18944x3584", "128256x4096"]
COMMON = ["Q4_0", "Q4_K", "Q5_K", "Q6_K"]
BEYOND_CACHE = {"cpu": 96 << 20, "cuda": 192 << 20}  # bytes
_TURNS = 3


class Ggml:
    """`mul_mat` on the CPU back end, with weights as a file holds them."""

    class _Arena(ctypes.Structure):
        _fields_ = [("size", ctypes.c_size_t), ("at", ctypes.c_void_p), ("bare", ctypes.c_bool)]

    def __init__(self, directory):
        ctypes.CDLL(str(directory / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(directory / "libggml-cpu.so"))
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, rf.get_num_threads())

    def _call(self, name, *args):
        function = self._library[f"ggml_{name}"]
        function.restype = ctypes.c_void_p
        return function(*(ctypes.c_int64(arg) if type(arg) is int else arg for arg in args))

    def products(self, x, tables):
        """A call that multiplies `x` by each table in turn. Both sides read the same memory."""
        context = self._call("init", self._Arena(1 << 22, None, True))

        def placed(tensor, memory):
            start = memory.data_ptr()
            buffer = self._call("backend_cpu_buffer_from_ptr", start & -64, memory.nbytes + 64)
            self._call("backend_tensor_alloc", buffer, tensor, start)
            return tensor

        def matrix(kind, shape, memory):
            return placed(self._call("new_tensor_2d", context, kind, *shape[::-1]), memory)

        graph, vectors = self._call("new_graph", context), matrix(0, x.shape, x)
        y = torch.empty(len(x), len(tables[0]))
        for each in tables:
            weights = matrix(FORMATS[each.format].id, each.shape, each.data)
            product = placed(self._call("mul_mat", context, weights, vectors), y)
            self._call("build_forward_expand", graph, product)

        def run():
            self._call("backend_graph_compute", self._backend, graph)
            return y

        return run


def copies(data):
    count = math.ceil(BEYOND_CACHE[data.device.type] / data.nbytes)
    return [data.clone() for _ in range(count)]


def each_in_turn(product, x, tables):
    def run():
        return [product(x, each) for each in tables][-1]

    if x.is_cpu:
        return run
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def check(x, quantized):
    values = rf.dequantize(quantized[:67]).double()
    error = (rf.linear(x, quantized)[:, :67] - x.double() @ values.T).abs()
    limit = 8 * torch.finfo(x.dtype).eps * (x.double().abs() @ values.abs().T)
    if not (error <= limit).all():
        raise AssertionError(f"wrong answer for {quantized} and {len(x)} vectors")


def race(name, shape, counts, device, ggml):
    """For each count of vectors, rowfold's microseconds and its peer's."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tables = [
        rf.QuantizedTensor(each, name) for each in copies(random_blocks(name, *shape, device))
    ]
    dense = tables if ggml else copies(torch.randn(shape, dtype=dtype, device=device))
    peer = ggml.products if ggml else partial(each_in_turn, torch.nn.functional.linear)
    for count in counts:
        x = torch.randn(count, shape[1], dtype=dtype, device=device)
        check(x, tables[0])
        calls = [(each_in_turn(rf.linear, x, tables), len(tables)), (peer(x, dense), len(dense))]
        best = [math.inf, math.inf]
        for _ in range(_TURNS if device == "cpu" else 1):  # a shared CPU changes speed
            for n, (call, products) in enumerate(calls):
                best[n] = min(best[n], microseconds(call) / products)
        yield best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=list(FORMATS))
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="ROWSxWIDTH")
    parser.add_argument("--vectors", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--ggml", type=Path, help="the directory of libggml-cpu.so")
    options = parser.parse_args()
    ggml = Ggml(options.ggml) if options.ggml and options.device == "cpu" else None
    shapes = [tuple(map(int, shape.split("x"))) for shape in options.shapes]
    rows, gains = [], {}
    for name in options.formats:
        races = [race(name, shape, options.vectors, options.device, ggml) for shape in shapes]
        by_count = zip(*map(list, races), strict=True)
        times = [[geometric_mean(side) for side in zip(*own, strict=True)] for own in by_count]
        gains[name] = [peer / ours for ours, peer in times]
        rows.append(
            [name, *(f"{ours:.1f} / {peer:.1f}: {peer / ours:.2f}x" for ours, peer in times)]
        )
    for label, names in ((" ".join(COMMON), COMMON), ("all", options.formats)):
        if gains.keys() >= set(names):
            columns = zip(*(gains[name] for name in names), strict=True)
            rows.append([label, *(f"{geometric_mean(column):.2f}x" for column in columns)])
    print(f"Microseconds, rowfold / {'ggml' if ggml else 'dense'}; geometric means over the shapes")
    print(table(["format", *(f"{count} vectors" for count in options.vectors)], rows))


if __name__ == "__main__":
    main()
