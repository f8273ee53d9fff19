"""The work that the planner hands to a device: a description for each kind of kernel.

All views in one description have the same shape, with axes already ordered and merged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rowfold.numerics.accumulators import Accumulator
from rowfold.numerics.blocks import Format
from rowfold.numerics.norms import Pass
from rowfold.planning.views import Shape, View
from rowfold.scalars.tracing import Bound, Function


class ChunkTail(NamedTuple):
    """The first reduced axis is a chunk of a longer one: it starts at `start` and stops at `end`."""

    start: Any
    end: Any


class Reduction(NamedTuple):
    """outputs = finish(state, *operands). The first `kept` axes are kept."""

    accumulator: Accumulator
    finish: Bound
    inputs: Sequence[View]
    operands: Sequence[View]
    outputs: Sequence[View]
    kept: int
    by_columns: bool  # lanes run along the last kept axis, not the last reduced one
    batch_invariant: bool  # the order of combining must not depend on the kept axes
    chunk_tail: ChunkTail | None = None

    @property
    def shape(self) -> Shape:
        return self.inputs[0].shape

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape[self.kept :])

    @property
    def result_axis(self) -> int | None:
        """The kept axis along which whole results lie in memory, unless it is the last."""
        steps = [abs(stride) for stride in self.outputs[0].strides[: self.kept - 1]]
        return steps.index(1) if 1 in steps and not self.chunk_tail else None


class Normalization(NamedTuple):
    """Each row is measured and then mapped."""

    formulas: Pass
    eps: View
    inputs: Sequence[View]
    outputs: Sequence[View]
    factors: Sequence[View]  # where to keep each row's, if anywhere
    kept: int
    stack: Shape = ()  # slots that the first input takes in turn, along the first axis
    # In place of column sums: their terms, summed along the last axis.
    line_sums: Sequence[View] = ()


class Scan(NamedTuple):
    """outputs = finish(state so far), along the last axis."""

    accumulator: Accumulator
    finish: Bound
    inputs: Sequence[View]
    outputs: Sequence[View]
    exclusive: bool
    by_columns: bool


class Decoding(NamedTuple):
    """The first inputs are the byte planes of a quantized table, each holding the fields named."""

    format: Format
    planes: tuple[tuple[str, ...], ...]

    def locate(self, field: str) -> tuple[int, int]:
        """The plane that holds a field, and the field's first byte in a block of that plane."""
        plane = next(n for n, names in enumerate(self.planes) if field in names)
        return plane, self.format.starts(self.planes[plane])[field]


class Lookup(NamedTuple):
    """An id moves each of the first inputs by its step."""

    ids: Any
    rows: Any
    steps: tuple[Any, ...]
    raw_floats: bool = False  # floats are being copied as integers


class Elementwise(NamedTuple):
    """outputs = formula(*inputs) along the last axis, or the last two: blocks and their values."""

    formula: Function
    inputs: Sequence[View]
    outputs: Sequence[View]
    decoding: Decoding | None = None
    lookup: Lookup | None = None


class BagReduction(NamedTuple):
    """outputs[n] = finish(state of bag n's rows, its length, *operands)."""

    accumulator: Accumulator
    finish: Bound
    table: Sequence[View]
    decoding: Decoding | None
    lookup: Lookup
    bags: Any
    pieces: Sequence[Sequence[View]]
    operands: Sequence[View]
    outputs: Sequence[View]
