"""Packs a block by inverting its format's formula, so that no layout is described twice.

The integers that a formula turns into floats are made by moving bits and adding a constant. Decoding
blocks in which a single bit is set therefore shows where each of their bits lies.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from rowfold.numerics.accumulators import tree
from rowfold.numerics.blocks import Format, index_tables
from rowfold.scalars.tracing import replay
from rowfold.scalars.values import HOST, Value
from rowfold.support.dtypes import FLOAT16, FLOAT32, INT32, UINT16, UINT32

WORD_BITS = 32


class IntegerField(NamedTuple):
    """Integers of one meaning, of which a block has one for each value or for each sub-block."""

    low: int
    high: int
    bias: int  # what bits of all zeros stand for
    places: np.ndarray  # [n, bit] is the bit of the block that holds that bit of integer n

    @property
    def width(self) -> int:
        return self.places.shape[1]

    def slot(self, n: int) -> tuple[int, int]:
        """The word and the shift of integer `n` in `gathered`.

        Neighbours go to neighbouring bytes, as in most blocks, so that four can move at once.
        """
        word, layer = divmod(n // 4, 8 // self.width)
        return word, 8 * (n % 4) + self.width * layer

    def gathered(self, integers: Iterable[Value]) -> list[Value]:
        """The bits of one sub-block's integers, in few words."""
        words: dict[int, Value] = {}
        for n, integer in enumerate(integers):
            bits = integer - self.bias if self.bias == self.low else integer & (1 << self.width) - 1
            word, shift = self.slot(n)
            placed = _shifted(bits.view(UINT32), shift)
            words[word] = words[word] | placed if word in words else placed
        return [*words.values()]


class Packing(NamedTuple):
    """A value is `d * scale * code - m * minimum`. Formats without sub-blocks have only codes."""

    format: Format
    code: IntegerField
    scale: IntegerField | None = None
    minimum: IntegerField | None = None

    @property
    def sub_blocks(self) -> int:
        return 1 if self.scale is None else len(self.scale.places)

    def packed(
        self, halves: Mapping[str, Value], sub_blocks: Sequence[Sequence[Sequence[Value]]]
    ) -> list[Value]:
        """A block as words. Each sub-block gives what was `gathered` for each field in turn."""
        parts: dict[int, list[Value]] = defaultdict(list)
        starts = self.format.starts(tuple(self.format.fields))
        for name, number in halves.items():
            word, shift = divmod(8 * starts[name], WORD_BITS)
            parts[word].append(_shifted(number.astype(FLOAT16).view(UINT16).astype(UINT32), shift))
        for field, words in zip(self[1:], zip(*sub_blocks, strict=True), strict=False):
            assert field is not None
            for places, own in zip(np.split(field.places, len(words)), words, strict=True):
                for (source, target, shift), mask in _moves(field, places).items():
                    parts[target].append(_shifted(own[source] & mask, shift))
        return [tree(operator.or_, parts[word]) for word in range(len(parts))]


def _shifted(word: Value, left: int) -> Value:
    return word << left if left > 0 else word >> -left if left else word


def _moves(field: IntegerField, places: np.ndarray) -> dict[tuple[int, int, int], int]:
    """A mask of the bits that go from one word to another by the same shift."""
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for (n, bit), place in np.ndenumerate(places):
        (source, start), (target, end) = field.slot(n), divmod(int(place), WORD_BITS)
        masks[source, target, end - start - bit] |= 1 << start + bit
    return masks


def _probed(format: Format, number: int) -> np.ndarray:
    """Node `number` of the formula at [b, i], if only bit b is set. In the last row none is."""
    node, known = format.formula.nodes[number], index_tables(format)
    if number in known:
        return known[number]
    if node.op != "bits":
        nodes = format.formula.nodes
        args = [HOST.constant(_probed(format, arg), nodes[arg].dtype) for arg in node.args]
        return replay(HOST, node, args).ref
    field, width, signed = node.detail
    first = 8 * format.starts(tuple(format.fields))[field] + known[node.args[0]]
    read = np.zeros((8 * format.block_bytes + 1, format.values), INT32)
    for bit in range(width):
        read[first + bit, range(format.values)] = (-1 if signed and bit == width - 1 else 1) << bit
    return read


def _integer_field(probed: np.ndarray) -> IntegerField:
    bias = int(probed[-1, 0])
    weights = probed[:-1] - bias
    first = weights[:, 0][weights[:, 0] != 0]
    places = np.stack([(abs(weights) == 1 << bit).argmax(0) for bit in range(len(first))], 1)
    sharing = int((places[:, 0] == places[0, 0]).sum())
    low = bias + int(first[first < 0].sum())
    return IntegerField(low, low + 2 ** len(first) - 1, bias, places[::sharing])


@cache
def packing(format: Format) -> Packing:
    """The code is the integer that no values share; a formula names the scale before the minimum."""
    nodes = format.formula.nodes
    fields = [
        _integer_field(_probed(format, node.args[0]))
        for node in nodes
        if node.op == "cast" and (nodes[node.args[0]].dtype, node.dtype) == (INT32, FLOAT32)
    ]
    return Packing(format, *sorted(fields, key=lambda field: len(field.places) < format.values))
