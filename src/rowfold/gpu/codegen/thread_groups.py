"""What the threads of a block exchange."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rowfold.gpu.codegen.emitter import names
from rowfold.gpu.codegen.memory import Memory
from rowfold.numerics.accumulators import State
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import BOOL, INT32, signed

Combine = Callable[[State, State], State]


class ThreadGroups(NamedTuple):
    """The block's threads as a grid, of which each row or each column works together."""

    rows: int
    columns: int
    axis: int  # along which the members of a team lie

    @staticmethod
    def of_rows(members: int, least_threads: int = 1) -> ThreadGroups:
        return ThreadGroups(max(least_threads // members, 1), members, 1)

    @property
    def size(self) -> int:
        return self[self.axis]

    @property
    def count(self) -> int:  # type: ignore[override]
        return self[1 - self.axis]

    @property
    def threads(self) -> int:
        return self.rows * self.columns


class Gpu(Memory):
    """All that a skeleton is written against."""

    def _collective(self, how: str, teams: ThreadGroups, state: State, combine: Combine) -> State:
        dtypes, count = [value.dtype for value in state], len(state)
        function = self.function(
            f"combine_{self.name()}", dtypes * 2, lambda *both: combine(both[:count], both[count:])
        )
        tiles = [self.let(v.dtype, f"tl.reshape({self.splat(v).ref}, {teams[:2]})") for v in state]
        return self.let_many(dtypes, f"tl.{how}(({names(tiles)}), {teams.axis}, {function})")

    def group_reduce(self, teams: ThreadGroups, state: State, combine: Combine) -> State:
        """One state for each team, for a commutative `combine`. `group_broadcast` hands them back."""
        return self._collective("reduce", teams, state, combine)

    def group_broadcast(self, teams: ThreadGroups, totals: Sequence[Value]) -> State:
        def each(value: Value) -> Value:
            every = f"tl.broadcast_to({value.ref}, ({teams.count},))"
            grid = f"tl.broadcast_to(tl.expand_dims({every}, {teams.axis}), {teams[:2]})"
            return self.pure(value.dtype, f"tl.reshape({grid}, ({self.threads},))")

        return tuple(map(each, totals))

    def team_scan(self, teams: ThreadGroups, state: State, combine: Combine) -> State:
        """Each member gets its own state combined with those of all before it, in order."""
        if teams.size == 1:
            return state
        scanned = self._collective("associative_scan", teams, state, combine)
        return tuple(self.let(v.dtype, f"tl.reshape({v.ref}, ({self.threads},))") for v in scanned)

    def team_prefixes(
        self, teams: ThreadGroups, state: State, combine: Combine, nothing: State
    ) -> tuple[State, State]:
        """What lies before each member, without and with its own state."""
        size = len(state)

        def both(left: State, right: State) -> State:
            return combine(left[size:], right[:size]) + combine(left[size:], right[size:])

        scanned = self.team_scan(teams, nothing + state, both)
        return scanned[:size], scanned[size:]

    def from_last(self, teams: ThreadGroups, state: State) -> State:
        """The last member's state, for every member."""
        if teams.size == 1:
            return state
        is_last = self.place_in(teams)[1] == teams.size - 1
        kinds = [INT32 if v.dtype == BOOL else signed(v.dtype.itemsize) for v in state]
        bits = [
            v.astype(kind) if v.dtype == BOOL else v.view(kind)
            for v, kind in zip(state, kinds, strict=True)
        ]
        # `tl.gather` would make Triton change the layout of everything around it.
        alone = tuple(select(is_last, word, 0) for word in bits)
        shared = self.group_broadcast(
            teams, self.group_reduce(teams, alone, lambda a, b: tuple(map(operator.or_, a, b)))
        )
        return tuple(
            w != 0 if v.dtype == BOOL else w.view(v.dtype)
            for w, v in zip(shared, state, strict=True)
        )

    def place_in(self, teams: ThreadGroups) -> tuple[Value, Value]:
        """This thread's team, and its rank among the members."""
        row, column = self.thread // teams.columns, self.thread % teams.columns
        return (row, column) if teams.axis else (column, row)

    def largest(self, values: Value) -> Value:
        """Over the whole block."""
        return self.let(values.dtype, f"tl.max({values.ref})")

    def any(self, flags: Value) -> Value:
        return self.largest(flags.astype(INT32)) != 0

    def barrier(self) -> None:
        self.line("tl.debug_barrier()")
