"""The vocabulary in which a quantized format says what value `i` of a block is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from rowfold.scalars.tracing import Formula, Tracer, replay
from rowfold.scalars.values import HOST, Scalar, Value, convert
from rowfold.support.dtypes import FLOAT16, FLOAT32, INT32, UINT16


class Bits(NamedTuple):
    """A read of `width` bits of a field, at a bit position that depends on `i` alone."""

    field: str
    width: int
    signed: bool = False


@dataclass(frozen=True)
class Codebook:
    """A table of small integers. It is loaded on first use, which imports `gguf`."""

    name: str
    load: Callable[[], Any] = field(repr=False, compare=False)

    @cached_property
    def entries(self) -> np.ndarray:
        """A vector of float32, or a matrix of int8 whose rows hold 4 or 8 neighbouring values."""
        table = np.asarray(self.load())
        return np.ascontiguousarray(table, np.float32 if table.ndim == 1 else np.int8)

    def __getitem__(self, index: Value) -> Value:
        """Entry `index` of a vector; of a matrix, row `index` and column `i % columns`."""
        assert isinstance(index.scope, Tracer)
        return index.scope.record("lookup", FLOAT32, [index], self)


class Block:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def bits(self, field: str, position: Scalar, width: int, signed: bool = False) -> Value:
        """The number of `width` bits at bit `position` of a field, lowest bit first."""
        place = convert(self._tracer, position, INT32)
        return self._tracer.record("bits", INT32, [place], Bits(field, width, signed))

    def byte(self, field: str, index: Scalar, signed: bool = False) -> Value:
        return self.bits(field, 8 * index, 8, signed)

    def half(self, field: str) -> Value:
        return as_half(self.bits(field, 0, 16))

    def striped(self, field: str, i: Value, bits: int, run: int) -> Value:
        """Number `i` where each `run` of bytes holds the lowest `bits` first, then the next."""
        per_byte = 8 // bits
        byte = run * (i // (run * per_byte)) + i % run
        return self.bits(field, 8 * byte + bits * (i // run % per_byte), bits)


def as_half(pattern: Value) -> Value:
    return pattern.astype(UINT16).view(FLOAT16).astype(FLOAT32)


def real(number: Value) -> Value:
    return number.astype(FLOAT32)


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    name: str
    id: int
    values: int
    fields: Mapping[str, int]
    planes: tuple[tuple[str, ...], ...]
    decode: Callable[[Block, Value], Value]

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def block_bytes(self) -> int:
        return sum(self.fields.values())

    def starts(self, names: tuple[str, ...]) -> dict[str, int]:
        """Where each field begins when those named lie side by side."""
        return dict(
            zip(names, accumulate((self.fields[n] for n in names), initial=0), strict=False)
        )

    @cached_property
    def formula(self) -> Formula:
        tracer = Tracer()
        return tracer.finish([self.decode(Block(tracer), tracer.input(INT32))])

    @cached_property
    def codebooks(self) -> tuple[Codebook, ...]:
        return tuple(dict.fromkeys(n.detail for n in self.formula.nodes if n.op == "lookup"))


@cache
def index_tables(format: Format) -> dict[int, np.ndarray]:
    """For each node that depends on `i` alone, its value at every `i`."""
    known: dict[int, Value] = {}
    for number, node in enumerate(format.formula.nodes):
        if node.op == "input":
            known[number] = HOST.constant(np.arange(format.values), INT32)
        elif node.op not in ("bits", "lookup") and all(arg in known for arg in node.args):
            known[number] = replay(HOST, node, [known[arg] for arg in node.args])
    return {number: np.broadcast_to(value.ref, format.values) for number, value in known.items()}


FORMATS: dict[str, Format] = {}


def block_format(
    id: int, values: int, fields: Mapping[str, int], planes: str | None = None
) -> Callable[[Callable[[Block, Value], Value]], Format]:
    """Register a format under its function's name.

    `fields` lists names and sizes in byte order. `planes` orders the planar layout: one word a
    plane, one letter a field. By default each field is a plane, the widest first.
    """

    def register(decode: Callable[[Block, Value], Value]) -> Format:
        words = planes.split() if planes else sorted(fields, key=lambda name: -fields[name])
        name = decode.__name__.upper()
        FORMATS[name] = Format(
            name=name,
            id=id,
            values=values,
            fields=fields,
            planes=tuple(map(tuple, words)),
            decode=decode,
        )
        return FORMATS[name]

    return register
