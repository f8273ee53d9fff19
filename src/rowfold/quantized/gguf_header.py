"""Parses the header of one GGUF file. Every count is checked against the file's size before use."""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MOST_ENTRIES = 1 << 18  # tensors, and metadata keys
MOST_ITEMS = 1 << 24  # strings or arrays within arrays, in the whole header
MOST_NESTING = 8
MOST_AXES = 8
LONGEST_NAME = 65535

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_length_at = struct.Struct("<Q").unpack_from
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"<": "an HTML or XML page; download the file itself, not the page that links to it",
}


class GGUFError(ValueError):
    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return "cannot read {}: {}".format(*self.args)


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order
    type: int
    start: int  # in the file


class Header(NamedTuple):
    path: Path
    content: mmap.mmap
    metadata: Metadata
    tensors: list[TensorEntry]
    alignment: int


class _Reader:
    def __init__(self, path: Path, content: mmap.mmap, position: int = 0) -> None:
        self.path, self.content, self.position = path, content, position
        self._items = 0

    def need(self, size: int, what: str) -> None:
        if size > len(self.content) - self.position:
            raise GGUFError(
                self.path, f"it is truncated or damaged: {what} would run past the end of the file"
            )

    def skip(self, size: int, what: str) -> int:
        self.need(size, what)
        self.position += size
        return self.position - size

    def numbers(self, codes: str) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(f"<{codes}"), "the header")
        return struct.unpack_from(f"<{codes}", self.content, start)

    def limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise GGUFError(self.path, f"it has {count:,} {what}, over the limit of {most:,}")

    def text(self) -> str:
        start = self.skip(self.numbers("Q")[0], "a string")
        return self.content[start : self.position].decode(errors="replace")

    def name(self) -> str:
        (length,) = self.numbers("Q")
        self.need(length, "a name")
        self.limit(length, LONGEST_NAME, "bytes in a name")
        self.position -= 8
        return self.text()

    def value(self, kind: int, decode: bool, depth: int = 0) -> Any:
        """Without `decode`, only step over it."""
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind])[0]
        if kind == _STRING:
            return self.text() if decode else self.skip(self.numbers("Q")[0], "a string")
        if kind != _ARRAY:
            raise GGUFError(self.path, f"it is damaged: metadata has the unknown type {kind}")
        self.limit(depth + 1, MOST_NESTING, "levels of nested arrays")
        kind, count = self.numbers("IQ")
        if kind in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[kind]}")
            start = self.skip(count * dtype.itemsize, f"an array with a count of {count:,}")
            return np.frombuffer(self.content, dtype, count, start).tolist() if decode else None
        self.need(8 * count, f"an array with a count of {count:,}")
        self._items += count
        self.limit(self._items, MOST_ITEMS, "strings or arrays in its metadata arrays")
        if kind == _STRING:
            return self._strings(count) if decode else self._skip_strings(count)
        return [self.value(kind, decode, depth + 1) for _ in range(count)]

    def _strings(self, count: int) -> list[str]:
        """Their lengths were checked when the file was opened."""
        content, end, strings = self.content, self.position, []
        for _ in range(count):
            start = end + 8
            end = start + _length_at(content, end)[0]
            strings.append(content[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _skip_strings(self, count: int) -> None:
        """The time to open a file goes here, on the vocabulary."""
        content, position = self.content, self.position
        try:
            for _ in range(count):
                position += 8 + _length_at(content, position)[0]
        except (struct.error, OverflowError):
            position = len(content) + 1
        self.skip(position - self.position, "an array of strings")


class Metadata(Mapping[str, Any]):
    """Values are decoded when first asked for. Arrays come as lists."""

    def __init__(self, read: Callable[[int, int], Any], places: dict[str, tuple[int, int]]) -> None:
        self._read, self._places = read, places
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._decoded:
            self._decoded[key] = self._read(*self._places[key])
        return self._decoded[key]

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"<metadata of {len(self)} keys>"


def _map(path: Path, access: int) -> mmap.mmap:
    with path.open("rb") as file:
        start = file.read(64)
        if not start.startswith(b"GGUF"):
            opening = start.lstrip(b"\xef\xbb\xbf \t\r\n")
            known = (what for prefix, what in _LOOKALIKES.items() if opening.startswith(prefix))
            other = f"no GGUF file: it starts with {start[:4]!r}" if start else "empty"
            raise GGUFError(path, f"it is {next(known, other)}")
        return mmap.mmap(file.fileno(), 0, access=access)


def read_header(path: Path, access: int, default_alignment: int = 32) -> Header:
    content = _map(path, access)
    reader = _Reader(path, content, 4)
    version, tensor_count, key_count = reader.numbers("IQQ")
    if version in (2 << 24, 3 << 24):
        raise GGUFError(
            path, "its byte order is big-endian; convert it with `gguf-convert-endian FILE little`"
        )
    if version not in (2, 3):
        raise GGUFError(path, f"it has GGUF version {version}, expected 2 or 3")
    for count, least_bytes, what in (
        (key_count, 13, "metadata keys"),
        (tensor_count, 24, "tensors"),
    ):
        reader.need(count * least_bytes, f"its count of {count:,} {what}")
        reader.limit(count, MOST_ENTRIES, what)

    places = {}
    for _ in range(key_count):
        key, (kind,) = reader.name(), reader.numbers("I")
        places[key] = kind, reader.position
        reader.value(kind, decode=False)
    metadata = Metadata(lambda kind, at: _Reader(path, content, at).value(kind, True), places)

    tensors = []
    for _ in range(tensor_count):
        name, (rank,) = reader.name(), reader.numbers("I")
        reader.limit(rank, MOST_AXES, f"axes in tensor {name!r}")
        *sizes, kind, offset = reader.numbers(f"{rank}QIQ")
        reader.limit(math.prod(size or 1 for size in sizes), 2**59, f"values in tensor {name!r}")
        tensors.append(TensorEntry(name, tuple(reversed(sizes)), kind, offset))
    alignment = metadata.get("general.alignment", default_alignment)
    if type(alignment) is not int or alignment <= 0:
        raise GGUFError(path, "it is damaged: general.alignment is no positive integer")
    data = reader.position + -reader.position % alignment
    tensors = [tensor._replace(start=data + tensor.start) for tensor in tensors]
    return Header(path, content, metadata, tensors, alignment)
