"""GGUF files as read-only mappings from tensor names to memory-mapped arrays."""

from __future__ import annotations

import math
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rowfold.numerics.formats import FORMATS
from rowfold.quantized import QuantizedTensor
from rowfold.quantized.gguf_header import GGUFError, Header, TensorEntry, read_header
from rowfold.support.dtypes import UINT8, as_dtype

_DENSE = {
    0: ("F32", "float32"), 1: ("F16", "float16"), 24: ("I8", "int8"), 25: ("I16", "int16"),
    26: ("I32", "int32"), 27: ("I64", "int64"), 28: ("F64", "float64"), 30: ("BF16", "bfloat16"),
}  # fmt: skip
_QUANTIZED = {format.id: format for format in FORMATS.values()}
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class TensorInfo(NamedTuple):
    format: str  # "type 200" for one that rowfold does not know
    shape: tuple[int, ...]
    nbytes: int | None


def _describe(entry: TensorEntry) -> TensorInfo:
    count = math.prod(entry.shape)
    if entry.type in _DENSE:
        name = _DENSE[entry.type][0]
        return TensorInfo(name, entry.shape, count * int(name.lstrip("BFI")) // 8)
    if entry.type in _QUANTIZED:
        format = _QUANTIZED[entry.type]
        return TensorInfo(format.name, entry.shape, count // format.values * format.block_bytes)
    return TensorInfo(f"type {entry.type}", entry.shape, None)


class GGUFFile(Mapping[str, Any]):
    """Quantized tensors come as `QuantizedTensor` and the others as NumPy arrays, all read-only."""

    def __init__(self, parts: list[Header]) -> None:
        self.metadata: Mapping[str, Any] = parts[0].metadata
        self.paths = tuple(part.path for part in parts)
        self._entries: dict[str, tuple[Header, TensorEntry]] = {}
        for part in parts:
            for entry in part.tensors:
                if entry.name in self._entries:
                    raise GGUFError(part.path, f"it holds two tensors named {entry.name!r}")
                end = entry.start + (_describe(entry).nbytes or 0)
                if end > len(part.content) and 0 not in entry.shape:
                    raise GGUFError(
                        part.path,
                        f"it is truncated: tensor {entry.name!r} ends at byte {end:,}, "
                        f"but the file has {len(part.content):,}",
                    )
                self._entries[entry.name] = part, entry

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __repr__(self) -> str:
        return f"<GGUFFile of {len(self)} tensors>"

    def info(self, name: str) -> TensorInfo:
        """A tensor's format, shape and size, also where its type is unknown."""
        return _describe(self._entries[name][1])

    def __getitem__(self, name: str) -> Any:
        part, entry = self._entries[name]
        size = _describe(entry).nbytes
        if size is None:
            raise GGUFError(part.path, f"tensor {name!r} has the unknown type {entry.type}")
        content = np.frombuffer(part.content, UINT8)[entry.start : entry.start + size]
        if entry.type in _DENSE:
            return content.view(as_dtype(_DENSE[entry.type][1], name)).reshape(entry.shape)
        format = _QUANTIZED[entry.type]
        *rows, width = entry.shape or (1,)
        if width % format.values:
            raise GGUFError(
                part.path,
                f"tensor {name!r} has rows of {width} values, which is no whole number of "
                f"{format.name} blocks of {format.values}",
            )
        row_bytes = width // format.values * format.block_bytes
        return QuantizedTensor(content.reshape(*rows, row_bytes), format.name)


def open_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Open a GGUF file, or any part of a split one, without reading its tensors.

    Example:
        >>> file = rf.open_gguf("model.gguf")
        >>> rf.get_rows(file["token_embd.weight"], [1, 2]).dtype
        dtype('float32')
    """
    return map_gguf(Path(path), mmap.ACCESS_READ)


def map_gguf(path: Path, access: int) -> GGUFFile:
    """With `mmap.ACCESS_COPY` the tensors are writable, and a written page becomes a private copy."""
    given = read_header(path, access)
    count = given.metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return GGUFFile([given])
    match = _PART_NAME.fullmatch(given.path.name)
    if match is None or int(match[2]) != count:
        raise GGUFError(
            given.path,
            f"it is one of {count} parts, but is not named NAME-0000K-of-{count:05}.gguf",
        )
    parts: list[Header] = []
    for number in range(1, count + 1):
        sibling = given.path.with_name(f"{match[1]}-{number:05}-of-{match[2]}{match[3]}")
        if not sibling.exists():
            raise FileNotFoundError(f"{sibling}: part {number} of {count} is missing")
        if parts:  # only the first part need state the alignment
            parts.append(read_header(sibling, access, parts[0].alignment))
        else:
            parts.append(given if sibling == given.path else read_header(sibling, access))
    return GGUFFile(parts)
