"""Several accumulator states in one thread, handled as one."""

from __future__ import annotations

from collections.abc import Sequence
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

    def group_sides(self, k: GpuEmitter, groups: ThreadGroups, state: State) -> tuple[State, State]:
        """What lies before each lane and what lies after it. Ever larger parts swap their totals."""
        combine = self.combine
        before = after = identity = self.identity(k)
        distance = nearest = 1 if groups.axis else groups.columns
        while (left := nearest * groups.size // distance) > 1:
            count = 2 if distance < WARP else min(left, _MOST_PEERS)
            own = k.thread // distance % count
            if distance < WARP:
                other = k.from_partner(distance, state)
                earlier, later = [other], [other]
                state = combine(picked(own, [state, other]), picked(own, [other, state]))
            else:
                peers = k.from_peers(distance, count, state)
                *earlier, state = accumulate(peers, combine)
                later = [*accumulate(peers[:0:-1], lambda a, b: combine(b, a))][::-1]
            outside = picked(own, [identity, *earlier]), picked(own, [*later, identity])
            if distance > nearest:
                outside = combine(outside[0], before), combine(after, outside[1])
            (before, after), distance = outside, distance * count
        return before, after

    def group_total(self, k: GpuEmitter, groups: ThreadGroups, state: State) -> State:
        """The states of all lanes combined in order, for every lane."""
        if self.accumulator.commutative and groups.size > 1:
            return k.group_broadcast(groups, k.group_reduce(groups, state, self.combine))
        return k.from_last_lane(groups, k.group_scan(groups, state, self.combine))
