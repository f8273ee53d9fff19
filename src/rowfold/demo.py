"""`rowfold demo`: the library's main job on a GGUF file made on the spot."""

import tempfile
import timeit
from pathlib import Path

import gguf
import numpy as np

import rowfold as rf

_ROWS, _WIDTH, _IDS = 8192, 1024, 2048
_FORMAT = gguf.GGMLQuantizationType.Q4_0
_NAME = "token_embd.weight"


def _write_table(path: Path, values: np.ndarray) -> None:
    writer = gguf.GGUFWriter(path, "demo")
    writer.add_tensor(_NAME, gguf.quantize(values, _FORMAT), raw_dtype=_FORMAT)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _compare(table: rf.QuantizedTensor, ids: np.ndarray) -> None:
    def with_rowfold() -> np.ndarray:
        rows = rf.get_rows(table, ids)
        return rf.rms_norm(rows, out=rows)

    def with_numpy() -> np.ndarray:
        rows = gguf.dequantize(table.data[ids], _FORMAT)
        return rows / np.sqrt(np.mean(rows * rows, axis=-1, keepdims=True) + 1e-6)

    print(f"Looking up {_IDS} rows of {table} and normalising them.")
    print("Kernels are compiled on first use, once per machine.", flush=True)
    difference = np.abs(with_rowfold() - with_numpy()).max()
    if not difference < 1e-5:
        raise ValueError(f"the result differs from NumPy's by {difference}")
    ours, theirs = (min(timeit.repeat(f, number=1, repeat=9)) for f in (with_rowfold, with_numpy))
    print(f"rowfold  {ours * 1e3:7.2f} ms")
    print(f"NumPy    {theirs * 1e3:7.2f} ms  ({theirs / ours:.0f} times as long)")
    print(f"The results agree to {difference:.0e}.")


def run() -> None:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "demo.gguf")
        _write_table(path, random.standard_normal((_ROWS, _WIDTH), np.float32))
        _compare(rf.open_gguf(path)[_NAME], random.integers(_ROWS, size=_IDS))
