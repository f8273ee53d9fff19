"""Loads a thread's neighbouring bytes in a few wide accesses, however they are aligned.

The L1 cache serves a load one line at a time, and a warp's threads lie in many lines of a table. So
what counts is the number of loads, not their width: a strip is read as the aligned pieces that hold
it, and is moved into place in registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rowfold.codegen.emitter import Vector
from rowfold.gpu.codegen.memory import MemoryEmitter
from rowfold.planning.views import ceil_div
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import UINT32, UINT64

WORD = 4  # bytes


class Pieces(NamedTuple):
    """The aligned loads that cover a strip wherever it lies."""

    count: int  # type: ignore[assignment]
    size: int

    @staticmethod
    def of(length: int, alignment: int, widest: int) -> Pieces:
        """The fewest, and of those the narrowest."""
        sizes = (size for size in (WORD, 2 * WORD, 4 * WORD) if size <= widest)
        return min(Pieces(ceil_div(length + s - math.gcd(s, alignment), s), s) for s in sizes)


class Strip:
    """`length` bytes from the address `first`. No piece that is loaded lies wholly outside them."""

    def __init__(
        self, k: MemoryEmitter, first: Value, length: int, alignment: int, widest: int
    ) -> None:
        self._k, self._alignment = k, alignment
        count, size = Pieces.of(length, alignment, widest)
        starts = [(first if alignment >= size else first & -size, n) for n in range(count)]
        if count > ceil_div(
            length, size
        ):  # threads that do not need the last reload the one before
            starts[-1] = first + (length - 1) & -size, 0
        width, low = size // WORD, first.astype(UINT32)
        pieces = (Vector(base, UINT32, n * width, 1, size, width) for base, n in starts)
        self._words = [word for piece in pieces for word in k.load(piece, None)]
        # Registers cannot be indexed, so the words move down by two and by one, as the address says.
        for step in (2, 1):
            if alignment <= step * WORD < size:
                pairs = zip(self._words[step:], self._words, strict=False)
                moved = [select(low & step * WORD != 0, *pair) for pair in pairs]
                self._words[: len(moved)] = moved
        self._shift = (low & WORD - 1) * 8 if alignment < WORD else k.constant(0, UINT32)

    def word(self, byte: int) -> Value:
        """The four bytes from there. Any past the strip's end are arbitrary."""
        n, part = divmod(byte, WORD)
        if part > self._alignment:  # one shift could exceed 32 bits
            low, high = (self.word(WORD * each) for each in (n, n + 1))
            return self._funnel(low, high, self._k.constant(8 * part, UINT32))
        low, high = (self._words[min(each, len(self._words) - 1)] for each in (n, n + 1))
        if self._alignment >= WORD and not part:
            return low
        return self._funnel(low, high, self._shift + 8 * part)

    def _funnel(self, low: Value, high: Value, shift: Value) -> Value:
        """By up to 32 bits."""
        if self._k.is_nvidia:
            return self._k.instruction("shf.r.clamp.b32 $0, $1, $2, $3;", UINT32, low, high, shift)
        both = high.astype(UINT64) << 32 | low.astype(UINT64)
        return self._k.apply("shr", UINT64, both, shift.astype(UINT64)).astype(UINT32)
