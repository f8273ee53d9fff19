"""Plans the combining of looked-up rows by segment, and the part of it that both kernels share.

One long bag must not hold up the rest. So a first launch combines each aligned piece of `PIECE` ids
that lies inside one bag, and the second takes those pieces whole and only the other ids singly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowfold.dtypes import FLOAT32, INT32, INT64
from rowfold.formulas.statistics import Element, State, Statistic
from rowfold.formulas.tracing import Bound, bound
from rowfold.formulas.values import Scalar, Value, primitive, select
from rowfold.planning.arguments import Number, Operand
from rowfold.planning.backend import Bagging, Lookup
from rowfold.planning.emitter import Cursor, Emitter
from rowfold.planning.job import Job
from rowfold.planning.tables import Table
from rowfold.planning.views import View

PIECE = 64


class Span(NamedTuple):
    """One bag's ids: `singles` of them are taken one by one, around `pieces` whole pieces."""

    start: Value
    length: Value
    head: Value  # singles before the first piece
    singles: Value
    pieces: Value
    first_piece: Value
    good: Value

    def position(self, single: Scalar) -> Value:
        return self.start + single + select(single < self.head, 0, self.pieces * PIECE)


class Bags(NamedTuple):
    """Views in a plan and operands in a kernel. Bag n ends where bag n + 1 starts, or at `total`."""

    offsets: Any
    entries: Any  # of `offsets`
    total: Any
    weights: Any
    padding: Any
    complete: bool  # ids outside every bag are bad ones
    pieces_first: bool = False  # this launch's bags are the pieces
    in_pieces: bool = False

    def for_kernel(self, operand: Callable[[View], Operand]) -> Bags:
        views = {name: getattr(self, name) for name in ("offsets", "weights", "padding")}
        given: dict[str, Any] = {name: operand(view) for name, view in views.items() if view}
        return self._replace(entries=Number(self.entries), total=Number(self.total), **given)

    def boundary(self, k: Emitter, index: Value) -> Value:
        inside = primitive("minimum", index, self.entries - 1)
        (offset,) = Cursor.start([self.offsets]).moved(0, inside).offsets
        return select(
            index < self.entries, k.read_one(self.offsets, offset).astype(INT64), self.total
        )

    def span(self, k: Emitter, bag: Value) -> Span:
        start, end = (
            self._piece(k, bag)
            if self.pieces_first
            else (self.boundary(k, bag + n) for n in (0, 1))
        )
        good = (start >= 0) & (start <= end) & (end <= self.total)
        start, end = (select(good, edge, 0).astype(bag.dtype) for edge in (start, end))
        first = (start + (PIECE - 1)) // PIECE
        pieces = primitive("maximum", end // PIECE - first, 0) * int(self.in_pieces)
        length = end - start
        return Span(
            start, length, first * PIECE - start, length - pieces * PIECE, pieces, first, good
        )

    def _piece(self, k: Emitter, piece: Value) -> tuple[Value, Value]:
        """Its ids, or none if a bag ends among them."""
        start = piece * PIECE
        search = k.variable(start * 0, start * 0 + self.entries)
        with k.loop(0, self.halvings(k)):
            low, high = search.get()
            middle = low + (high - low) // 2
            after = self.boundary(k, middle) > start
            search.set(
                [
                    select(after, low, primitive("minimum", middle + 1, high)),
                    select(after, middle, high),
                ]
            )
        following = search.get()[1]
        inside = (following > 0) & (self.boundary(k, following) >= start + PIECE)
        return start, select(inside, start + PIECE, start)

    def halvings(self, k: Emitter) -> Value:
        """Enough for a binary search of `offsets`: the exponent of their count, plus one."""
        return ((self.entries.astype(FLOAT32).view(INT32) >> 23) - 126).astype(self.entries.dtype)

    def element(self, k: Emitter, position: Value, row: Value, live: Value | None) -> Any:
        """A function from a value of the row at `position` to its `Element`."""
        if self.padding is not None:
            counts = row != k.scalar(self.padding)
            live = counts if live is None else live & counts
        if self.weights is None:
            return lambda value: Element((value,), live)
        (offset,) = Cursor.start([self.weights]).moved(0, position).offsets
        weight = k.read_one(self.weights, offset)
        return lambda value: Element((value * weight.astype(value.dtype),), live)


def _unfinished(state: State, length: Value) -> State:
    return state


def combine_bags(
    job: Job,
    statistic: Statistic,
    finish: Bound,
    table: Table,
    ids: View,
    bags: Bags,
    operands: Sequence[View],
    output: View,
) -> None:
    """`output` and `operands` are (bags, width). `finish` gets a state, a length, the operands."""
    if job.skips(output):
        return
    lookup = Lookup(ids, table.shape[0], tuple(view.strides[0] for view in table.views))

    def launch(bags: Bags, finish: Bound, *groups: Sequence[View]) -> None:
        pieces, operands, outputs = ([table.in_blocks(view) for view in group] for group in groups)
        rows = [view.removed(0).inserted(0, outputs[0].shape[0]) for view in table.views]
        work = Bagging(
            statistic, finish, rows, table.decoding, lookup, bags, pieces, operands, outputs
        )
        job.backend.combine_bags(job, work)

    pieces: list[View] = []
    if bags.total >= 4 * PIECE and (
        bags.offsets.kind == "memory" or bags.offsets.strides[0] >= 4 * PIECE
    ):
        shape = (bags.total // PIECE, output.shape[1])
        pieces = [job.scratch(shape, part.dtype) for part in statistic.identity]
        launch(bags._replace(pieces_first=True, complete=False), bound(_unfinished), [], [], pieces)
    launch(bags._replace(in_pieces=bool(pieces)), finish, pieces, operands, [output])
