"""How a kernel finds the ids of a bag, and the pieces of it that earlier launches combined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor, Emitter
from rowfold.numerics.accumulators import Element
from rowfold.planning.bags import BRANCHES, Bags
from rowfold.planning.views import View
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import FLOAT32, INT32, INT64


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


class KernelBags(Bags):
    """With operands and numbers in place of views and sizes."""

    @staticmethod
    def of(bags: Bags, operand: Callable[[View], Operand]) -> KernelBags:
        views = {name: getattr(bags, name) for name in ("offsets", "weights", "padding")}
        given: dict[str, Any] = {name: operand(view) for name, view in views.items() if view}
        given |= {name: Number(getattr(bags, name)) for name in ("entries", "number", "total")}
        return KernelBags(*bags._replace(sound=tuple(map(operand, bags.sound)), **given))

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
