"""What the threads of a block exchange.

A thread group is the threads that share one row or sequence, and a lane is one of them. A group may
be smaller or larger than a warp; Triton picks shuffles or shared memory to suit.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rowfold.gpu.codegen.emitter import names
from rowfold.gpu.codegen.tables import TableEmitter
from rowfold.numerics.accumulators import State
from rowfold.planning.views import power_of_two_above
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import BOOL, INT32, signed

Combine = Callable[[State, State], State]


class ThreadGroups(NamedTuple):
    """The block's threads as a grid in C order, of which each row or each column is a group."""

    rows: int
    columns: int
    axis: int  # along which a group's lanes lie: 1 if they are neighbouring threads, else 0

    @staticmethod
    def of_rows(lanes: int, least_threads: int = 1) -> ThreadGroups:
        """Groups of neighbouring threads, as many as make a block of `least_threads`."""
        return ThreadGroups(rows=max(least_threads // lanes, 1), columns=lanes, axis=1)

    @staticmethod
    def of_columns(lanes: int, count: int) -> ThreadGroups:
        """Groups side by side: neighbouring threads are the same lane of neighbouring groups."""
        return ThreadGroups(rows=lanes, columns=count, axis=0)

    @property
    def size(self) -> int:
        """Lanes in a group."""
        return self[self.axis]

    @property
    def count(self) -> int:  # type: ignore[override]
        """Groups in a block."""
        return self[1 - self.axis]

    @property
    def threads(self) -> int:
        return self.rows * self.columns


def _as_words(state: State) -> State:
    return tuple(
        v.astype(INT32) if v.dtype == BOOL else v.view(signed(v.dtype.itemsize)) for v in state
    )


def _from_words(words: Sequence[Value], like: State) -> State:
    pairs = zip(words, like, strict=True)
    return tuple(w != 0 if v.dtype == BOOL else w.view(v.dtype) for w, v in pairs)


class GpuEmitter(TableEmitter):
    """All that a GPU kernel is written against: `TableEmitter`, and exchanges between threads."""

    def _collective(
        self, how: str, shape: tuple[int, ...], axis: int, state: State, combine: Combine
    ) -> State:
        dtypes, count = [value.dtype for value in state], len(state)
        function = self.function(
            f"combine_{self.name()}", dtypes * 2, lambda *both: combine(both[:count], both[count:])
        )
        tiles = [self.let(v.dtype, f"tl.reshape({self.splat(v).ref}, {shape})") for v in state]
        return self.let_many(dtypes, f"tl.{how}(({names(tiles)}), {axis}, {function})")

    def group_reduce(self, groups: ThreadGroups, state: State, combine: Combine) -> State:
        """One state for each group, for a commutative `combine`. `group_broadcast` hands them back."""
        return self._collective("reduce", groups[:2], groups.axis, state, combine)

    def group_broadcast(self, groups: ThreadGroups, totals: Sequence[Value]) -> State:
        def each(value: Value) -> Value:
            every = f"tl.broadcast_to({value.ref}, ({groups.count},))"
            grid = f"tl.broadcast_to(tl.expand_dims({every}, {groups.axis}), {groups[:2]})"
            return self.pure(value.dtype, f"tl.reshape({grid}, ({self.threads},))")

        return tuple(map(each, totals))

    def group_scan(self, groups: ThreadGroups, state: State, combine: Combine) -> State:
        """Each lane gets its own state combined with those of all before it, in order."""
        if groups.size == 1:
            return state
        scanned = self._collective("associative_scan", groups[:2], groups.axis, state, combine)
        return tuple(self.let(v.dtype, f"tl.reshape({v.ref}, ({self.threads},))") for v in scanned)

    def group_prefixes(
        self, groups: ThreadGroups, state: State, combine: Combine, identity: State
    ) -> tuple[State, State]:
        """What lies before each lane, without and with its own state."""
        size = len(state)

        def both(left: State, right: State) -> State:
            return combine(left[size:], right[:size]) + combine(left[size:], right[size:])

        scanned = self.group_scan(groups, identity + state, both)
        return scanned[:size], scanned[size:]

    def from_last_lane(self, groups: ThreadGroups, state: State) -> State:
        """The last lane's state, for every lane."""
        if groups.size == 1:
            return state
        is_last = self.group_and_lane(groups)[1] == groups.size - 1
        # `tl.gather` would make Triton change the layout of everything around it.
        alone = tuple(select(is_last, word, 0) for word in _as_words(state))
        shared = self.group_broadcast(
            groups, self.group_reduce(groups, alone, lambda a, b: tuple(map(operator.or_, a, b)))
        )
        return _from_words(shared, state)

    def from_partner(self, distance: int, state: State) -> State:
        """The state of the thread whose number differs in the one bit `distance`."""
        shape, words = (self.threads // (2 * distance), 2, distance), _as_words(state)
        pairs = self._collective(
            "reduce", shape, 1, words, lambda a, b: tuple(map(operator.xor, a, b))
        )
        spread = (f"tl.broadcast_to(tl.expand_dims({pair.ref}, 1), {shape})" for pair in pairs)
        others = [
            word ^ self.let(word.dtype, f"tl.reshape({both}, ({self.threads},))")
            for word, both in zip(words, spread, strict=True)
        ]
        return _from_words(others, state)

    def from_peers(self, distance: int, count: int, state: State) -> list[State]:
        """The states of the `count` threads, `distance` apart, of which this is one.

        All words of one type go through shared memory together, since each passage takes two barriers.
        """
        words, found = _as_words(state), dict[int, list[Value]]()
        for dtype in dict.fromkeys(word.dtype for word in words):
            places = [n for n, word in enumerate(words) if word.dtype == dtype]
            width = power_of_two_above(len(places))
            joined = self._joined([words[n] for n in (places * 2)[:width]]).ref
            outer = self.threads // (count * distance)
            tile = f"tl.reshape({joined}, {(outer, 1, count, distance, width)})"
            tile = f"tl.permute({tile}, (0, 1, 3, 2, 4))"
            tile = f"tl.broadcast_to({tile}, {(outer, count, distance, count, width)})"
            tile = f"tl.reshape({tile}, {(self.threads, count * width)})"
            columns = self._columns(self.let(dtype, tile), count * width)
            found |= {place: columns[n::width] for n, place in enumerate(places)}
        peers = zip(*(found[n] for n in range(len(words))), strict=True)
        return [_from_words(peer, state) for peer in peers]

    def group_and_lane(self, groups: ThreadGroups) -> tuple[Value, Value]:
        """This thread's group in the block, and its lane in that group."""
        row, column = self.thread // groups.columns, self.thread % groups.columns
        return (row, column) if groups.axis else (column, row)

    def block_max(self, values: Value) -> Value:
        """Over the whole block."""
        return self.let(values.dtype, f"tl.max({values.ref})")

    def block_sum(self, values: Value) -> Value:
        return self.let(values.dtype, f"tl.sum({values.ref})")

    def any(self, flags: Value) -> Value:
        return self.block_max(flags.astype(INT32)) != 0

    def barrier(self) -> None:
        self.line("tl.debug_barrier()")

    def take_ticket(self, counter: Value) -> Value:
        """This block's number in the order of starting, which its own number need not be."""
        return self.index(self.let(INT32, f"tl.atomic_add({counter.ref}, 1, sem='relaxed')"))

    def count_done(self, counter: Value) -> None:
        """Add 1. A block that has waited for the count sees all that this one wrote before."""
        self.barrier()
        self.line(f"tl.atomic_add({counter.ref}, 1, sem='release')")

    def wait_for_count(self, counter: Value, count: Value) -> None:
        waiting = self.variable(self.constant(True, BOOL))
        with self.repeat_while(waiting):
            seen = self.let(INT32, f"tl.atomic_add({counter.ref}, 0, sem='acquire')")
            waiting.set([self.index(seen) < count])
        self.barrier()
