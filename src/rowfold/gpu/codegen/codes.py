"""Decodes a thread's values as codes, scales and offsets, for a sum of products.

Such a kernel stores next to nothing, so instructions bound it. Neighbouring bytes are loaded as one
strip of whole words, however the block is aligned, and each byte becomes a float in two instructions.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np

from rowfold.codegen.emitter import Vector
from rowfold.gpu.codegen.decode import VectorDecoder, same_in_every_vector
from rowfold.numerics.blocks import Bits
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import INT64, UINT32, UINT64

_WORD = 4  # bytes


class CodeDecoder(VectorDecoder):
    """For a `Factored` format. Without `whole_words`, the table begins or ends within a word."""

    def __init__(self, *args: Any, whole_words: bool, **options: Any) -> None:
        self._whole_words = whole_words
        super().__init__(*args, **options)

    def _four_bytes(self, read: Bits, position: int, element: int) -> Value:
        width, (plane, start) = self._vector_width, self._decoding.locate(read.field)
        lead, operand = element - element % width, self._planes.operands[plane]
        places = self._tables[position] + 8 * start
        alignment = math.gcd(operand.alignment, width, *places[:, lead] // 8)
        may_overrun = alignment < _WORD and not self._whole_words
        if may_overrun or (np.diff(places[:, lead : lead + width]) != 8).any():
            return super()._four_bytes(read, position, element)

        def at(column: np.ndarray, own: Value) -> Scalar:
            return int(column[0]) if same_in_every_vector(column) else own

        # Vectors whose bytes lie at a fixed distance share their address, and equal ones their loads.
        apart = places[:, lead] // 8 - places[:, 0] // 8
        anchor, distance = (0, int(apart[0])) if same_in_every_vector(apart) else (lead, 0)
        byte = at(places[:, anchor] // 8, self._value(position, anchor) // 8 + start)
        first = operand.base + self._k.index(self._planes.offsets[plane] + byte).astype(INT64)
        word = self._strip(first, distance, alignment)[element % width // _WORD]
        shift = at(places[:, lead] % 8, (self._value(position, lead) % 8).view(UINT32))
        return (
            word >> shift if isinstance(shift, int) else self._k.apply("shr", UINT32, word, shift)
        )

    def _strip(self, first: Value, distance: int, alignment: int) -> list[Value]:
        """A byte for each value of a vector, as words, from `distance` bytes past an address."""
        count = self._vector_width // _WORD
        if alignment >= _WORD:
            return self._load(Vector(first + distance, UINT32, 0, 1, alignment, count))
        # The words that hold these bytes, shifted into place. None lies wholly outside the strip.
        first, words = first + distance % _WORD, distance // _WORD
        starts = [(first & -_WORD, n) for n in range(count)]
        starts.append((first + (_WORD - 1) & -_WORD, count - 1))
        loaded = [self._load(Vector(base, UINT32, words + n, 1))[0] for base, n in starts]
        shift = (first.astype(UINT32) & _WORD - 1) * 8
        return [self._funnel(low, high, shift) for low, high in pairwise(loaded)]

    def _funnel(self, low: Value, high: Value, shift: Value) -> Value:
        if self._k.is_nvidia:
            return self._k.instruction("shf.r.wrap.b32 $0, $1, $2, $3;", UINT32, low, high, shift)
        both = high.astype(UINT64) << 32 | low.astype(UINT64)
        return self._k.apply("shr", UINT64, both, shift.astype(UINT64)).astype(UINT32)

    def _byte_as_float(self, word: Value, mask: int, byte: int) -> tuple[Value, float]:
        if not self._k.is_nvidia:
            return super()._byte_as_float(word, mask, byte)
        return self._k.instruction(
            f"prmt.b32 $0, $1, 0x4B000000, 0x744{byte};", UINT32, word
        ), 2**23
