"""What all GPU skeletons share: how a launch is described, and indices without division."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Launch, Number, Operand, launch, operand
from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import Gpu, ThreadGroups
from rowfold.numerics.accumulators import Accumulator, Element, State
from rowfold.planning.job import Job
from rowfold.planning.views import Shape, View
from rowfold.scalars.values import Value, primitive, select
from rowfold.support.dtypes import INT32, INT64, UINT32

_NARROW_LIMIT = 2**31 - 2**22  # masked threads count a little past the end


class Step(NamedTuple):
    launch: Launch
    blocks: int
    threads: int
    wide: bool  # counts in 64 bits
    registers: int | None  # the most for each thread


def submit(
    job: Job,
    skeleton: Callable[..., None],
    blocks: int,
    threads: int,
    views: Iterable[View],
    *arguments: Any,
    extra_reach: int = 0,
    registers: int | None = None,
) -> None:
    def extent(view: View) -> int:
        reach = max(map(abs, view.reach)) + extra_reach
        return max(view.size, reach * (2 if view.dtype.kind == "c" else 1))

    wide = max(map(extent, views)) > _NARROW_LIMIT
    job.steps.append(Step(launch(skeleton, *arguments), blocks, threads, wide, registers))


def operands(views: Iterable[View], lane_axis: int, run: int) -> tuple[Operand, ...]:
    return tuple(
        operand(view, lane_axis, (1, -1), min(WIDEST_ACCESS, run * view.dtype.itemsize))
        for view in views
    )


def run_length(lead: View, lane_axis: int, *lengths: int) -> int:
    """How many neighbours a thread takes: one wide access of `lead`, if they divide the lengths.

    Addresses play no part, so they cannot change the order in which a row is combined.
    """
    if abs(lead.strides[lane_axis]) != 1:
        return 1
    return math.gcd(WIDEST_ACCESS // lead.dtype.itemsize, lead.shape[lane_axis], *lengths)


class Divisor(NamedTuple):
    size: Any
    magic: Any
    shift: Any


def divisor(size: int) -> Divisor:
    size = max(size, 1)
    shift = (size - 1).bit_length()
    magic = (2**32 * (2**shift - size) // size + 1) % 2**32
    return Divisor(Number(size), Number(magic - (magic >> 31 << 32)), Number(shift))


class Space(NamedTuple):
    """A grid of runs, numbered in C order."""

    total: Any
    inner: tuple[Divisor, ...]  # every size but the first
    run: int

    def indices(self, k: Gpu, flat: Value) -> list[Value]:
        """Of the first element of run number `flat`."""
        indices = []
        for size, magic, shift in reversed(self.inner):
            if k.index_type == INT64:
                outer = primitive("quot", flat, size)
            else:
                high = k.pure(
                    UINT32, f"tl.umulhi({flat.view(UINT32).ref}, {magic.view(UINT32).ref})"
                )
                outer = k.apply("shr", UINT32, high + flat.view(UINT32), shift.view(UINT32)).view(
                    INT32
                )
            indices.append(flat - outer * size)
            flat = outer
        indices = [flat, *reversed(indices)]
        return [*indices[:-1], indices[-1] * self.run]

    def clamped(self, flat: Value) -> Value:
        """Surplus threads repeat the last run, so that their loads need no mask."""
        return primitive("minimum", flat, self.total - 1)


def space(shape: Shape, run: int = 1) -> Space:
    sizes = (*shape[:-1], shape[-1] // run)
    return Space(Number(math.prod(sizes)), tuple(map(divisor, sizes[1:])), run)


def flattened(states: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
    return tuple(value for state in states for value in state)


def picked(index: Value, states: Sequence[State]) -> State:
    """`states[index]` for each thread's own index; the first where that is out of range."""
    chosen, *others = states
    for n, other in enumerate(others, 1):
        chosen = tuple(select(index == n, a, b) for a, b in zip(other, chosen, strict=True))
    return chosen


class StateArray(NamedTuple):
    """The states that one thread holds for the places of a run, laid end to end."""

    accumulator: Accumulator
    copies: int

    def identity(self, k: Gpu) -> State:
        return k.identity(self.accumulator) * self.copies

    def split(self, state: State) -> list[State]:
        size = len(state) // self.copies
        return [state[start : start + size] for start in range(0, len(state), size)]

    def reduce_tile(self, runs: Sequence[Sequence[Element]]) -> State:
        return flattened([self.accumulator.reduce_tile(tile) for tile in zip(*runs, strict=True)])

    def combine(self, left: State, right: State) -> State:
        return flattened(list(map(self.accumulator.combine, self.split(left), self.split(right))))

    def combine_few(self, left: State, right: State) -> State:
        return flattened([*map(self.accumulator.combine_few, self.split(left), self.split(right))])

    def advance(self, prefix: State, run: Sequence[Element]) -> State:
        return flattened([*map(self.accumulator.advance, self.split(prefix), run)])

    def team_total(self, k: Gpu, teams: ThreadGroups, state: State) -> State:
        """For every member."""
        if self.accumulator.commutative and teams.size > 1:
            return k.group_broadcast(teams, k.group_reduce(teams, state, self.combine))
        return k.from_last(teams, k.team_scan(teams, state, self.combine))
