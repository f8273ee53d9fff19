"""Quantize your own embeddings, save them as a GGUF file, and search that file.

python examples/search_embeddings.py [EMBEDDINGS.npy [OUT.gguf]]

The input is a matrix with an embedding in each row. Without one, random vectors stand in.
"""

import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import rowfold as rf


def save(path, table):
    writer = gguf.GGUFWriter(path, "embeddings")
    writer.add_tensor("embeddings", table.data, raw_dtype=gguf.GGMLQuantizationType[table.format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@rf.fuse
def similarities(table, query):
    return rf.sum(rf.dequantize(table) * query, -1)  # one kernel, with no decoded copy


def main(embeddings, path):
    if path.exists():
        sys.exit(f"{path} exists already")
    unit = rf.l2_norm(embeddings, out_dtype=np.float32)  # so that a dot product is a cosine
    table = rf.quantize(unit, "Q4_K" if unit.shape[1] % 256 == 0 else "Q4_0")
    save(path, table)
    print(f"{unit.nbytes:,} bytes of float32 became {path.stat().st_size:,} of {table.format}")

    query = unit[0]
    scores = similarities(rf.open_gguf(path)["embeddings"], query)
    print("the rows nearest to row 0:")
    for row in np.argsort(-scores)[:5]:
        print(f"{row:8}  cosine {scores[row]:.3f}, before quantizing {unit[row] @ query:.3f}")


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    stand_in = np.random.default_rng(0).standard_normal((2000, 768))
    main(
        np.load(sys.argv[1], mmap_mode="r") if sys.argv[1:] else stand_in,
        Path(sys.argv[2]) if sys.argv[2:] else Path(folder, "embeddings.gguf"),
    )
