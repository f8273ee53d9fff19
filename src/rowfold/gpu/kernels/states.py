"""Several accumulator states in one thread, handled as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from rowfold.gpu.codegen.thread_groups import GpuEmitter, ThreadGroups
from rowfold.gpu.tuning import WARP
from rowfold.numerics.accumulators import Accumulator, Element, State
from rowfold.scalars.values import Value, select

_MOST_PEERS = 4  # whose states one thread combines; more would save exchanges between warps


def flattened(states: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
    return tuple(value for state in states for value in state)


def picked(index: Value, states: Sequence[State]) -> State:
    """`states[index]` for each thread's own index; the first where that is out of range."""
    chosen, *others = states
    for n, other in enumerate(others, 1):
        chosen = tuple(select(index == n, a, b) for a, b in zip(other, chosen, strict=True))
    return chosen


class _Swap(NamedTuple):
    own: Value  # which of the parts holds this lane
    earlier: list[State]  # what lies before each part but the first
    later: list[State]  # and after each but the last
    total: State


class StateArray(NamedTuple):
    """`copies` independent states of one thread, such as one for each column, laid end to end."""

    accumulator: Accumulator
    copies: int

    def identity(self, k: GpuEmitter) -> State:
        return k.identity(self.accumulator) * self.copies

    def split(self, state: State) -> list[State]:
        size = len(state) // self.copies
        return [state[start : start + size] for start in range(0, len(state), size)]

    def reduce_tile(self, vectors: Sequence[Sequence[Element]]) -> State:
        return flattened(
            [self.accumulator.reduce_tile(tile) for tile in zip(*vectors, strict=True)]
        )

    def combine(self, left: State, right: State) -> State:
        return flattened(list(map(self.accumulator.combine, self.split(left), self.split(right))))

    def combine_few(self, left: State, right: State) -> State:
        return flattened([*map(self.accumulator.combine_few, self.split(left), self.split(right))])

    def advance(self, prefix: State, vector: Sequence[Element]) -> State:
        return flattened([*map(self.accumulator.advance, self.split(prefix), vector)])

    def _swaps(self, k: GpuEmitter, groups: ThreadGroups, state: State) -> Iterator[_Swap]:
        """Ever larger parts of the group swap their totals."""
        combine, distance = self.combine, 1 if groups.axis else groups.columns
        end = distance * groups.size
        while distance < end:
            count = 2 if distance < WARP else min(end // distance, _MOST_PEERS)
            own = k.thread // distance % count
            if distance < WARP:
                other = k.from_partner(distance, state)
                earlier, later = [other], [other]
                state = combine(picked(own, [state, other]), picked(own, [other, state]))
            else:
                peers = k.from_peers(distance, count, state)
                *earlier, state = accumulate(peers, combine)
                later = [*accumulate(peers[:0:-1], lambda a, b: combine(b, a))][::-1]
            yield _Swap(own, earlier, later, state)
            distance *= count

    def group_sides(self, k: GpuEmitter, groups: ThreadGroups, state: State) -> tuple[State, State]:
        """What lies before each lane and what lies after it."""
        before = after = identity = self.identity(k)
        for n, (own, earlier, later, _) in enumerate(self._swaps(k, groups, state)):
            outside = picked(own, [identity, *earlier]), picked(own, [*later, identity])
            if n:
                outside = self.combine(outside[0], before), self.combine(after, outside[1])
            before, after = outside
        return before, after

    def tree_total(self, k: GpuEmitter, groups: ThreadGroups, state: State) -> State:
        """`group_total` in a balanced tree, so that no state is rounded once for every warp."""
        if self.accumulator.commutative or groups.size == 1:
            return self.group_total(k, groups, state)
        return [*self._swaps(k, groups, state)][-1].total

    def group_total(self, k: GpuEmitter, groups: ThreadGroups, state: State) -> State:
        """The states of all lanes combined in order, for every lane."""
        if self.accumulator.commutative and groups.size > 1:
            return k.group_broadcast(groups, k.group_reduce(groups, state, self.combine))
        return k.from_last_lane(groups, k.group_scan(groups, state, self.combine))
