"""Evaluates a format's formula on one block, sixteen values at a time.

What follows from the index `i` alone is tabulated while the kernel is built. So every read of a field
becomes a plain load and a fixed shuffle, and whatever all lanes share is computed once, as a scalar.
Where the kernel picks its vector as it runs, it fetches what differs between vectors from small tables.
"""

from __future__ import annotations

import hashlib

import numpy as np
from llvmlite import ir

from rowfold.codegen.emitter import Cursor
from rowfold.cpu.codegen.emitter import I32, LANES
from rowfold.cpu.codegen.memory import MemoryEmitter
from rowfold.numerics.accumulators import tree
from rowfold.numerics.blocks import Bits, Codebook, index_tables
from rowfold.planning.work import Decoding
from rowfold.scalars.tracing import replay
from rowfold.scalars.values import Value
from rowfold.support.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8, UINT32, DType


class BlockDecoder:
    def __init__(
        self, k: MemoryEmitter, decoding: Decoding, planes: Cursor, which: Value | None = None
    ) -> None:
        """With `which`, the block counts as starting at that vector."""
        self._k, self._decoding, self._which = k, decoding, which
        self._starts = [0] if which is None else range(0, decoding.format.values, LANES)
        self._formula, self._tables = decoding.format.formula, index_tables(decoding.format)
        pairs = zip(planes.operands, planes.offsets, strict=True)
        self._blocks = [(operand.base, offset) for operand, offset in pairs]
        self._values: dict[tuple[int, range], Value] = {}
        # LLVM cannot reuse a load across a store that might alias it.
        self._loads: dict[tuple[int, bytes, int, bool], Value] = {}

    def vector(self, start: int) -> Value:
        return self._value(self._formula.outputs[0], range(start, start + LANES))

    def _value(self, number: int, places: range) -> Value:
        """Node `number` of the formula, for the values of the block at `places`."""
        if (number, places) not in self._values:
            self._values[number, places] = self._evaluate(number, places)
        return self._values[number, places]

    def _evaluate(self, number: int, places: range) -> Value:
        node = self._formula.nodes[number]
        if number in self._tables:
            return self._chosen(self._known(number, places), node.dtype)
        if node.op == "bits":
            return self._bits(node.detail, self._known(node.args[0], places))
        if node.op == "lookup":
            return self._lookup(node.detail, node.args[0], places)
        return replay(self._k, node, [self._value(arg, places) for arg in node.args])

    def _known(self, number: int, places: range) -> np.ndarray:
        """A row of values for each vector that the kernel may pick."""
        return self._tables[number][np.add.outer(self._starts, places)]

    def _chosen(self, rows: np.ndarray, dtype: DType) -> Value:
        """The row of the vector picked; a scalar if lanes always agree."""
        k, rows = self._k, rows[:, 0] if (rows == rows[:, :1]).all() else rows
        if self._which is None or (rows == rows[0]).all():
            return k.constant(rows[0], dtype)
        assert self._which is not None
        entries = rows.astype(UINT8 if dtype == BOOL else dtype)
        table = k.table(f"decoding_{hashlib.sha256(entries.tobytes()).hexdigest()[:16]}", entries)
        count = rows.shape[1] if rows.ndim > 1 else None
        return k.fetch(table, entries.dtype, (count or 1) * self._which, count).astype(dtype)

    def _bytes(self, plane: int, firsts: np.ndarray, count: int, as_word: bool) -> Value:
        k, key = self._k, (plane, firsts.tobytes(), count, as_word)
        if key not in self._loads:
            base, offset = self._blocks[plane]
            offset = offset + self._chosen(firsts, INT64)
            if as_word:
                word = k.builder.load(
                    k.pointer(base, UINT8, offset, ir.IntType(8 * count)), align=1
                )
                self._loads[key] = Value(k, UINT32, k.builder.zext(word, I32))
            else:
                self._loads[key] = k.fetch(base, UINT8, offset, count)
        return self._loads[key]

    def _bits(self, read: Bits, positions: np.ndarray) -> Value:
        """Each lane's bit field: from one word that all share, or from a byte shuffled to the lane."""
        k = self._k
        plane, start = self._decoding.locate(read.field)
        firsts = positions.min(1, keepdims=True) // 8
        count = (int((positions - 8 * firsts).max()) + read.width + 7) // 8
        firsts = np.minimum(firsts, self._decoding.format.fields[read.field] - count)
        positions = positions - 8 * firsts
        if count <= 4:
            word = self._bytes(plane, start + firsts, count, as_word=True)
        else:
            assert (positions % 8 + read.width <= 8).all(), "a per-value number spans two bytes"
            assert (positions // 8 == positions[0] // 8).all(), "vectors need different shuffles"
            window = self._bytes(plane, start + firsts, count, as_word=False)
            word = k.shuffle(window, window, positions[0] // 8).astype(UINT32)
            positions = positions % 8
        shift = self._chosen(positions, UINT32)
        spare = 32 - read.width
        if read.signed:
            return k.apply("shl", UINT32, word, spare - shift).view(INT32) >> spare
        return (k.apply("shr", UINT32, word, shift) & (0xFFFFFFFF >> spare)).view(INT32)

    def _lookup(self, codebook: Codebook, index: int, places: range) -> Value:
        """A flat codebook is permuted in a register; one with rows is loaded a row at a time."""
        k, entries = self._k, codebook.entries
        if entries.ndim == 1:
            return k.permute(k.constant(entries, FLOAT32), self._value(index, places))
        table, columns = k.table(codebook.name, entries), entries.shape[1]
        rows = [
            k.fetch(table, INT8, self._value(index, places[n : n + columns]) * columns, columns)
            for n in range(0, LANES, columns)
        ]
        joined = tree(lambda a, b: k.shuffle(a, b, np.arange(2 * a.ref.type.count)), rows)
        return joined.astype(FLOAT32)
