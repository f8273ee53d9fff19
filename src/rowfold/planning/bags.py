"""Plans the combining of looked-up rows by segment, and the part of it that both kernels share.

One long bag must not hold up the rest. So earlier launches combine each aligned piece of 32, 1024
and 32768 ids that lies inside one bag, and a bag takes the largest pieces that fit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowfold.dtypes import BOOL, FLOAT32, INT32, INT64
from rowfold.formulas.statistics import Element, State, Statistic
from rowfold.formulas.tracing import Bound, bound
from rowfold.formulas.values import Scalar, Value, primitive, select
from rowfold.planning.arguments import Number, Operand
from rowfold.planning.backend import Bagging, Lookup
from rowfold.planning.emitter import Cursor, Emitter
from rowfold.planning.job import Job
from rowfold.planning.tables import Table
from rowfold.planning.views import View

BRANCHES, _MOST_LEVELS = 32, 3
_WORTH_A_LEVEL = 4  # pieces


class Items(NamedTuple):
    """Ids, or pieces of one size: `length` of them from `first`, with a gap after `head`."""

    first: Value
    length: Value
    head: Value
    gap: Value

    def at(self, number: Scalar) -> Value:
        return self.first + number + select(number < self.head, 0, self.gap)


class Span(NamedTuple):
    """One bag. `levels` cover it: single ids first, then ever larger pieces."""

    start: Value
    length: Value
    good: Value
    levels: list[Items]


class Bags(NamedTuple):
    """Views in a plan and operands in a kernel. Bag n ends where bag n + 1 starts, or at `total`."""

    offsets: Any
    entries: Any  # of `offsets`
    number: Any  # of bags
    total: Any
    weights: Any
    padding: Any
    complete: bool  # ids outside every bag are bad ones
    levels: int = 0  # of pieces that are ready
    makes_pieces: bool = False  # this launch's bags are the pieces of the next level
    # Where bad ids show only as kernels run: for each level, which pieces are ready and have none.
    sound: tuple[Any, ...] = ()

    def for_kernel(self, operand: Callable[[View], Operand]) -> Bags:
        views = {name: getattr(self, name) for name in ("offsets", "weights", "padding")}
        given: dict[str, Any] = {name: operand(view) for name, view in views.items() if view}
        given |= {name: Number(getattr(self, name)) for name in ("entries", "number", "total")}
        return self._replace(sound=tuple(map(operand, self.sound)), **given)

    def boundary(self, k: Emitter, index: Value) -> Value:
        inside = primitive("minimum", index, self.entries - 1)
        (offset,) = Cursor.start([self.offsets]).moved(0, inside).offsets
        return select(
            index < self.entries, k.read_one(self.offsets, offset).astype(INT64), self.total
        )

    def span(self, k: Emitter, bag: Value) -> Span:
        start, end = (
            self._piece(k, bag)
            if self.makes_pieces
            else (self.boundary(k, bag + n) for n in (0, 1))
        )
        good = (start >= 0) & (start <= end) & (end <= self.total)
        if not self.complete:  # there the ids before the first bag are the bad ones, not the bag
            good &= (bag != 0) | (start == 0)
        start, end = (select(good, edge, 0).astype(bag.dtype) for edge in (start, end))
        levels, first, count = [], start, end - start
        for level in range(self.levels + 1):
            above = (first + (BRANCHES - 1)) // BRANCHES
            whole = primitive("maximum", (first + count) // BRANCHES - above, 0) * int(
                level < self.levels
            )
            levels.append(
                Items(first, count - whole * BRANCHES, above * BRANCHES - first, whole * BRANCHES)
            )
            first, count = above, whole
        return Span(start, end - start, good, levels)

    def _piece(self, k: Emitter, piece: Value) -> tuple[Value, Value]:
        """Its ids, or none unless one bag holds them all."""
        size = BRANCHES ** (self.levels + 1)
        start = piece * size
        search = k.variable(start * 0, start * 0 + self.entries)
        halvings = (self.entries.astype(FLOAT32).view(INT32) >> 23) - 126  # log2, rounded up
        with k.loop(0, halvings):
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
        inside = (following > 0) & (following <= self.number)
        inside &= self.boundary(k, following) >= start + size
        return start, select(inside, start + size, start)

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
    lookup = Lookup(ids, table.shape[0], tuple(view.strides[0] for view in table.views))
    pieces: list[list[View]] = []

    def launch(
        bags: Bags, finish: Bound, operands: Sequence[View], outputs: Sequence[View]
    ) -> None:
        *ready, operands, outputs = (
            [*map(table.in_blocks, group)] for group in (*pieces, operands, outputs)
        )
        rows = [view.removed(0).inserted(0, outputs[0].shape[0]) for view in table.views]
        bags = bags._replace(levels=len(ready))
        job.backend.combine_bags(
            job,
            Bagging(
                statistic, finish, rows, table.decoding, lookup, bags, ready, operands, outputs
            ),
        )

    longest = bags.total if bags.offsets.kind == "memory" else bags.offsets.strides[0]
    for size in (BRANCHES**level for level in range(1, _MOST_LEVELS + 1)):
        if longest >= _WORTH_A_LEVEL * size:
            states = [
                job.scratch((bags.total // size, output.shape[1]), part.dtype)
                for part in statistic.identity
            ]
            if job.indexed and not bags.complete:
                bags = bags._replace(sound=(*bags.sound, job.scratch((bags.total // size,), BOOL)))
            launch(bags._replace(makes_pieces=True, complete=False), bound(_unfinished), [], states)
            pieces.append(states)
    launch(bags, finish, operands, [output])
