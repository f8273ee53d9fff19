"""Evaluates a format's formula on one thread's vector of neighbouring values.

What the formula computes from `i` alone is tabulated first. The tables show which words the values
of a vector share, so each is loaded once, as wide as the table's alignment allows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rowfold.codegen.emitter import Cursor, Vector
from rowfold.gpu.codegen.memory import MemoryEmitter
from rowfold.numerics.blocks import Bits, Codebook, index_tables
from rowfold.planning.work import Decoding
from rowfold.scalars.tracing import replay
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import FLOAT32, INT32, UINT32, bfloat16, unsigned

_EVERY_BYTE = 0x01010101
_BIT_TO_BYTE = 0x00204081  # as a factor, it copies bit n of four to the lowest of byte n


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(INT32))


def codebook_entries(codebook: Codebook) -> np.ndarray:
    """As the kernels read them: bfloat16 holds these integers exactly and widens by a shift."""
    return codebook.entries.astype(FLOAT32 if codebook.entries.ndim == 1 else bfloat16())


def same_in_every_vector(table: np.ndarray) -> bool:
    return bool((table == table[0]).all())


def field_of(word: Value, shift: int, read: Bits) -> Value:
    spare = 32 - read.width
    if read.signed:
        return (word << spare - shift).view(INT32) >> spare
    return (word >> shift & 0xFFFFFFFF >> spare).view(INT32)


class VectorDecoder:
    def __init__(
        self,
        k: MemoryEmitter,
        decoding: Decoding,
        planes: Cursor,
        first: Value,
        *,
        vector_width: int,
        gaps: Sequence[int],
        books: Mapping[Codebook, Value],
    ) -> None:
        """`planes` point at the block, and `first` is the index in it of the vector's first value.

        One vector is decoded at each of `gaps` from there. `books` are the codebooks' addresses.
        """
        self._k, self._decoding, self._planes, self._books = k, decoding, planes, books
        self._first, self._vector_width, self._formula = (
            first.astype(INT32),
            vector_width,
            decoding.format.formula,
        )
        self._offsets = np.add.outer(gaps, np.arange(vector_width)).ravel()
        indices = np.arange(decoding.format.values)
        firsts = [
            i for i in indices[::vector_width] if len(gaps) == 1 or i // gaps[1] % len(gaps) == 0
        ]
        places = np.add.outer(firsts, self._offsets)
        self._tables = {
            number: table[places] for number, table in index_tables(decoding.format).items()
        }
        self._values: dict[tuple[int, int], Value] = {}
        self._loads: dict[tuple[str, ...], list[Value]] = {}

    def values(self, number: int | None = None) -> list[Value]:
        """Of a node of the formula; by default its result."""
        number = self._formula.outputs[0] if number is None else number
        return [self._value(number, element) for element in range(len(self._offsets))]

    def _value(self, number: int, element: int) -> Value:
        if (number, element) not in self._values:
            self._values[number, element] = self._evaluate(number, element)
        return self._values[number, element]

    def _evaluate(self, number: int, element: int) -> Value:
        node, table = self._formula.nodes[number], self._tables.get(number)
        if table is not None and same_in_every_vector(table[:, element]):
            return self._k.constant(table[0, element], node.dtype)
        if table is not None and element and (table[:, element] == table[:, element - 1]).all():
            return self._value(number, element - 1)
        if node.op == "input":
            return self._first + int(self._offsets[element])
        if (
            node.op == "cast"
            and node.dtype == FLOAT32
            and self._formula.nodes[node.args[0]].dtype == INT32
        ):
            return self._as_float(node.args[0], element)
        if packed := self._packed(number, element // 4):
            return (packed[0] >> 8 * (element % 4) & 255).view(INT32)
        if node.op == "bits":
            return self._bits(node.detail, node.args[0], element)
        args = [self._value(arg, element) for arg in node.args]
        if node.op == "lookup":
            return self._lookup(node.detail, args[0], element)
        return replay(self._k, node, args)

    def _constant(self, number: int) -> int | None:
        return (
            int(self._tables[number][0, 0])
            if self._formula.nodes[number].op == "constant"
            else None
        )

    def _packed(self, number: int, quad: int) -> tuple[Value, int] | None:
        """Four elements as the bytes of one word, and the bits that each may have set."""
        node = self._formula.nodes[number]
        if node.op == "bits":
            places, read = self._tables[node.args[0]][:, 4 * quad : 4 * quad + 4], node.detail
            if read.signed or (places % 8 + read.width > 8).any():
                return None
            if read.width == 1 and (np.diff(places) == 1).all() and (places[:, 0] % 4 == 0).all():
                flags = self._bits(read._replace(width=4), node.args[0], 4 * quad).view(UINT32)
                return flags * _BIT_TO_BYTE & _EVERY_BYTE, 1
            if (np.diff(places) != 8).any():
                return None
            mask = 2**read.width - 1
            return self._four_bytes(read, node.args[0], 4 * quad) & mask * _EVERY_BYTE, mask
        left = self._packed(node.args[0], quad) if node.op in ("or", "shl") else None
        if left and node.op == "or" and (right := self._packed(node.args[1], quad)):
            return left[0] | right[0], left[1] | right[1]
        if (
            left
            and node.op == "shl"
            and (shift := self._constant(node.args[1]))
            and left[1] << shift < 256
        ):
            return left[0] << shift, left[1] << shift
        return None

    def _four_bytes(self, read: Bits, position: int, element: int) -> Value:
        """The word that starts with a read, which the next three elements make a byte apart."""
        return self._bits(read._replace(width=24 + read.width), position, element).view(UINT32)

    def _less_constant(self, number: int) -> tuple[int, int]:
        """A node as another less a constant."""
        node = self._formula.nodes[number]
        if node.op == "sub" and (constant := self._constant(node.args[1])) is not None:
            return node.args[0], constant
        return number, 0

    def _as_bytes(self, number: int, element: int) -> tuple[Value, int, int] | None:
        """As `_packed`, for the quad of `element`, and then what to subtract from each byte."""
        number, offset = self._less_constant(number)
        node, first = self._formula.nodes[number], element - element % 4
        is_int8 = node.op == "bits" and node.detail.signed and node.detail.width == 8
        if is_int8 and (np.diff(self._tables[node.args[0]][:, first : first + 4]) == 8).all():
            word = self._four_bytes(node.detail._replace(signed=False), node.args[0], first)
            return word ^ 128 * _EVERY_BYTE, 255, offset + 128
        packed = self._packed(number, element // 4)
        return packed and (*packed, offset)

    def _as_float(self, number: int, element: int) -> Value:
        """By placing the integer in a significand: the conversion instruction is far slower."""
        if found := self._as_bytes(number, element):
            word, mask, offset = found
            bits, base = self._byte_as_float(word, mask, element % 4)
        else:
            (number, offset), base = self._less_constant(number), 1.5 * 2**23
            bits = self._value(number, element) + _bits_of(base)
        return bits.view(FLOAT32) - (base + offset)

    def _byte_as_float(self, word: Value, mask: int, byte: int) -> tuple[Value, float]:
        """The bits of a float that is one byte of `word` plus a power of two, and that power."""
        # The second byte of a half needs no shift: it gets an exponent under which it counts ones.
        shift, half = 8 * (byte % 2), word >> 16 * (byte // 2)
        base = 2.0 ** (23 - shift)
        return half & mask << shift | _bits_of(base), base

    def _load(self, vector: Vector) -> list[Value]:
        """Once, however many elements ask for it."""
        offset = getattr(vector.offset, "ref", str(vector.offset))
        key = (vector.base.ref, vector.dtype.name, offset)
        if key not in self._loads:
            self._loads[key] = self._k.load(vector, None)
        return self._loads[key]

    def _bits(self, read: Bits, position: int, element: int) -> Value:
        k, (plane, start) = self._k, self._decoding.locate(read.field)
        operand, block = self._planes.operands[plane], self._planes.offsets[plane]
        table = self._tables[position]
        lead = (
            0
            if same_in_every_vector(table[:, element] - table[:, 0])
            else element - element % self._vector_width
        )
        places = table[:, [lead, element]] + 8 * start
        size, words, shifts = _words(places, read.width, min(operand.alignment, 4))
        anchor: Scalar = self._value(position, lead) + 8 * start
        if same_in_every_vector(places[:, 0]):
            anchor = int(places[0, 0])
        address = operand.base + k.index(block).astype(operand.base.dtype)

        def word(n: int) -> Value:
            vector = Vector(address, unsigned(size), anchor // (8 * size) + n, 1)
            return self._load(vector)[0].astype(UINT32)

        shift, count = (
            int(shifts[:, 1].min()),
            (shifts[0, 1] + read.width - 1) // (8 * size) + 1,
        )
        value = word(int(words[1]))
        for n in range(1, count):
            value |= word(int(words[1]) + n) << int(8 * size * n)
        if not same_in_every_vector(shifts[:, 0]):
            varying = anchor % (8 * size) - int(shifts[:, 0].min())
            value = k.apply("shr", UINT32, value, varying.view(UINT32))
        return field_of(value, shift, read)

    def _lookup(self, codebook: Codebook, index: Value, element: int) -> Value:
        entries = codebook_entries(codebook)
        if entries.ndim == 1:
            return self._load(Vector(self._books[codebook], entries.dtype, index, 1))[0]
        columns = entries.shape[1]
        count = min(columns, self._vector_width)
        offset = index * columns + (self._first % columns if count < columns else 0)
        vector = Vector(
            self._books[codebook],
            entries.dtype,
            offset,
            1,
            alignment=count * entries.itemsize,
            width=count,
        )
        return self._load(vector)[element % count].astype(FLOAT32)


def _words(places: np.ndarray, width: int, size: int) -> tuple[int, np.ndarray, np.ndarray]:
    """The widest word, up to `size` bytes, that every vector uses in the same way.

    `places` are those of each vector's first value and of the one wanted. Also returns their words,
    counted from the first's, and their shifts within them.
    """
    first, last = places // (8 * size), (places + width - 1) // (8 * size)
    shifts = places % (8 * size)
    alike = (first - first[:, :1], last - first, shifts - shifts[:, :1])
    if all(map(same_in_every_vector, alike)) and (shifts[:, 1] + width <= 32).all():
        return size, alike[0][0], shifts
    assert size > 1, "the values of a vector must lie at the same distances in every vector"
    return _words(places, width, size // 2)
