"""Decodes a thread's values as codes, scales and offsets, for a sum of products.

Such a kernel stores next to nothing, so its loads and instructions bound it. Reads that lie together
share a `Strip`, even across fields, and each byte becomes a float in two instructions.

A thread's share can start at several places in a block, and its reads move with it: in a block of 256
with shares of 32, the codes might lie 0, 16, ..., 112 bytes in, and their scale always at 0. Those
distances, in whole words, are a read's *drift*. Reads that drift alike lie a fixed distance apart.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from rowfold.gpu.codegen.decode import VectorDecoder, field_of, same_in_every_vector
from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.strips import WORD, Pieces, Strip
from rowfold.numerics.blocks import Bits
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import INT64, UINT32

_WORD_BITS = 8 * WORD
_MOST_UNREAD = 16  # bytes that a strip may hold between two reads


class _Drift(NamedTuple):
    plane: int
    distances: tuple[int, ...]  # in bytes, for each place of a share


class _Span(NamedTuple):
    """Of bytes in a block, less the drift."""

    start: int
    stop: int


class _Read(NamedTuple):
    drift: _Drift
    bits: np.ndarray  # its first for each place of a share, less the drift
    span: _Span


def _clusters(spans: list[_Span]) -> Iterator[list[_Span]]:
    cluster: list[_Span] = []
    for span in sorted(spans):
        if cluster and span.start > max(stop for _, stop in cluster) + _MOST_UNREAD:
            yield cluster
            cluster = []
        cluster.append(span)
    yield cluster


class CodeDecoder(VectorDecoder):
    """For a `Factored` format.

    Each plane begins and ends at a multiple of `edge_alignment` bytes. No load is wider, so none leaves
    the plane, though one may reach between the rows of a sliced table. Only a decoder that
    `spares_loads` makes them wider than its bytes are aligned, since that costs instructions.
    """

    def __init__(self, *args: Any, edge_alignment: int, spares_loads: bool, **options: Any) -> None:
        super().__init__(*args, **options)
        self._edge_alignment, self._spares_loads = edge_alignment, spares_loads
        self._strips = defaultdict[_Drift, dict[_Span, Strip]](dict)
        if edge_alignment >= WORD:
            self._add_strips()

    def _add_strips(self) -> None:
        spans, distances = defaultdict[_Drift, list[_Span]](list), dict[_Drift, Value]()
        reads = (node for node in self._formula.nodes if node.op == "bits")
        for node, element in product(reads, range(len(self._offsets))):
            drift, _, span = self._located(node.detail, node.args[0], element)
            spans[drift].append(span)
            if any(drift.distances) and drift not in distances:
                distances[drift] = self._own_distance(node.detail, node.args[0], element)
        for drift, own in spans.items():
            for cluster in _clusters(own):
                self._add_strip(drift, cluster, distances.get(drift, 0))

    def _places(self, read: Bits, position: int, element: int) -> np.ndarray:
        """Bits from the block's start, for each place of a share."""
        return self._tables[position][:, element] + 8 * self._decoding.locate(read.field)[1]

    def _place(self, read: Bits, position: int, element: int) -> Value:
        """The same for this thread."""
        return self._value(position, element) + 8 * self._decoding.locate(read.field)[1]

    def _located(self, read: Bits, position: int, element: int) -> _Read:
        places = self._places(read, position, element)
        drift = (places // _WORD_BITS - places.min() // _WORD_BITS) * WORD
        bits = places - 8 * drift
        span = _Span(int(bits.min()) // 8, int(bits.max() + read.width + 7) // 8)
        plane, _ = self._decoding.locate(read.field)
        return _Read(_Drift(plane, tuple(drift.tolist())), bits, span)

    def _own_distance(self, read: Bits, position: int, element: int) -> Value:
        nearest = int(self._places(read, position, element).min()) // _WORD_BITS
        return (self._place(read, position, element) // _WORD_BITS - nearest) * WORD

    def _add_strip(self, drift: _Drift, reads: list[_Span], distance: Scalar) -> None:
        """Unless it would leave the block, or narrow loads are as few."""
        (plane, drifts), stop = drift, max(stop for _, stop in reads)
        operand = self._planes.operands[plane]
        alignment = math.gcd(operand.alignment, *drifts)
        start, narrow = reads[0].start // alignment * alignment, min(alignment, WORD)
        loads = {byte // narrow for span in reads for byte in range(*span)}
        widest = min(
            self._edge_alignment, WIDEST_ACCESS if self._spares_loads else max(alignment, WORD)
        )
        pieces = Pieces.of(stop - start, alignment, widest)
        if stop + max(drifts) <= self._decoding.plane_bytes[plane] and pieces.count < len(loads):
            offset = self._k.index(self._planes.offsets[plane] + distance + start)
            first = operand.base + offset.astype(INT64)
            self._strips[drift][_Span(start, stop)] = Strip(
                self._k, first, stop - start, alignment, widest
            )

    def _bits(self, read: Bits, position: int, element: int) -> Value:
        drift, bits, span = self._located(read, position, element)
        for (start, stop), strip in self._strips[drift].items():
            if start <= span.start and span.stop <= stop:
                # A whole word of the strip serves other reads too. Failing that, one of its own.
                for byte in (span.start - (span.start - start) % WORD, span.start):
                    if bits.max() + read.width <= 8 * byte + _WORD_BITS:
                        word = self._steadied(strip.word(byte - start), read, position, element)
                        return field_of(word, int(bits.min()) - 8 * byte, read)
        return super()._bits(read, position, element)

    def _steadied(self, word: Value, read: Bits, position: int, element: int) -> Value:
        """Shifted so that the read lies at the same bit for every thread."""
        shifts = (self._tables[position] + 8 * self._decoding.locate(read.field)[1]) % _WORD_BITS
        if same_in_every_vector(shifts[:, element]):
            return word
        least = shifts.min(0)
        # Elements that vary alike take the first one's shift, so that they share the shifted word.
        extra = (shifts - least).T
        lead = int((extra == extra[element]).all(1).argmax())
        varying = self._place(read, position, lead) % _WORD_BITS - int(least[lead])
        return self._k.apply("shr", UINT32, word, varying.view(UINT32))

    def _byte_as_float(self, word: Value, mask: int, byte: int) -> tuple[Value, float]:
        if not self._k.is_nvidia:
            return super()._byte_as_float(word, mask, byte)
        return self._k.instruction(
            f"prmt.b32 $0, $1, 0x4B000000, 0x744{byte};", UINT32, word
        ), 2**23
