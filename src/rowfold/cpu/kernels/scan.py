"""The scan skeleton: shuffles within a vector along rows, or a running state for each column.

A long axis is cut into chunks. A task first totals its chunk, which brings it into cache, takes the
state of all earlier chunks from the task before it, passes the new one on, and only then writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor
from rowfold.cpu.codegen.emitter import LANES, lesser
from rowfold.cpu.codegen.memory import Cpu, Stack
from rowfold.cpu.kernels.chained_carry import ChainedCarry, plan_chained_carry
from rowfold.cpu.kernels.reduce import panel_vectors, sweep_row
from rowfold.cpu.kernels.tasks import (
    TASK_BYTES,
    Tiling,
    along,
    bytes_per_element,
    each_piece,
    operands,
    submit,
)
from rowfold.numerics.accumulators import Accumulator, State, tree
from rowfold.planning.job import Job
from rowfold.planning.views import as_one_axis, ceil_div, power_of_two_above
from rowfold.planning.work import Scan
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Scalar, Value, convert, select
from rowfold.support.dtypes import FLOAT32, INT32

_ORDER = np.arange(LANES)
_PACKED = LANES // 2  # up to this many columns, several rows share a vector
_STRETCH = 128  # steps that are summed on their own, so that small terms are not lost
_ROWS_AT_ONCE = 4
_ENOUGH_TASKS = 32
_CHUNK_BYTES = (1 << 17, 1 << 21)  # the larger is a huge page, which one thread should fault in


class ScanParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    exclusive: bool
    length: Any
    chunk: Any
    chained_carry: ChainedCarry | None
    interleaved: int  # how many sequences alternate along a row
    span: (
        int  # of short sequences that follow each other in a row, a power of two above their length
    )
    period: Any  # that length, which is known only at run time unless it fills the lanes

    @property
    def rounds(self) -> bool:
        return self.accumulator.absorbs_small_terms

    def open(self, indices: Sequence[Value]) -> tuple[Cursor, Value]:
        """All operands at the start of the chunk, and its length."""
        start = indices[0] * self.chunk
        cursor = Cursor.start([*self.inputs, *self.outputs]).at([*indices[1:], start])
        return cursor, lesser(self.chunk, self.length - start)

    def lift(self, k: Cpu, cursor: Cursor, axis: int, mask: Value | None) -> State:
        elements = cursor.part(0, len(self.inputs)).elements(k, axis, mask)
        return tuple(map(k.splat, self.accumulator.reduce_tile(elements)))

    def write(self, k: Cpu, cursor: Cursor, axis: int, state: State, mask: Value | None) -> None:
        cursor.part(len(self.inputs)).write(k, axis, [self.finish(state)], mask)


def plan(job: Job, work: Scan) -> None:
    views, shape, by_columns = [*work.inputs, *work.outputs], work.inputs[0].shape, work.by_columns
    interleaved, period = 1, 0
    if by_columns and (packed := as_one_axis(views, -1, -2, _PACKED)):
        views, interleaved, by_columns = packed, shape[-2], False
    elif not by_columns and (packed := as_one_axis(views, -2, -1, LANES)):
        views, period = packed, shape[-1]
    *kept, length = views[0].shape
    cost = bytes_per_element(views)
    widest = panel_vectors(work.accumulator) // 2
    piece = (
        ceil_div(kept[-1], ceil_div(kept[-1], widest * LANES) * LANES) * LANES if by_columns else 1
    )
    lines = math.prod(kept[:-1]) * ceil_div(kept[-1], piece)

    step_bytes, grain = (
        piece * cost // 2,
        _ROWS_AT_ONCE if by_columns else 8 * _lanes_used(period or interleaved),
    )
    chunk_bytes = TASK_BYTES if period else int(np.clip(length * step_bytes // 16, *_CHUNK_BYTES))
    chunk = ceil_div(max(chunk_bytes // step_bytes, 256), grain) * grain
    chunks = (
        ceil_div(length, chunk) if period or (lines < _ENOUGH_TASKS and length > 2 * chunk) else 1
    )
    chunk = chunk if chunks > 1 else length
    chained_carry = (
        plan_chained_carry(job, work.accumulator, lines, piece)
        if chunks > 1 and not period
        else None
    )
    count, lane_axis = len(work.inputs), -2 if by_columns else -1
    arguments = ScanParams(
        work.accumulator, work.finish, operands(views[:count], lane_axis),
        operands(views[count:], lane_axis),
        work.exclusive, Number(length), Number(chunk), chained_carry, interleaved,
        period and power_of_two_above(period), Number(period) if period and LANES % period else period,
    )  # fmt: skip
    if not by_columns and chained_carry is None:
        piece = max(1, TASK_BYTES // (chunk * cost))
    skeleton = scan_columns if by_columns else scan_rows
    submit(
        job,
        skeleton,
        (chunks, *kept),
        piece,
        chunk * cost,
        arguments,
        in_order=chained_carry is not None,
    )


def _lanes_used(together: Scalar) -> Scalar:
    return LANES // together * together


class _Lanes:
    """Scans within one vector."""

    def __init__(self, k: Cpu, work: ScanParams) -> None:
        self._k, self._statistic, self._gap = k, work.accumulator, work.interleaved
        self.used = _lanes_used(work.period if work.span else work.interleaved)
        self._span, self._place = work.span or self.used, k.constant(_ORDER, INT32)
        if work.span:
            length = convert(k, work.period, FLOAT32)  # vectors cannot divide integers
            rows = ((self._place.astype(FLOAT32) + 0.5) / length).astype(INT32)
            self._place -= rows * length.astype(INT32)

    def _moved(self, state: State, picks: np.ndarray) -> State:
        return tuple(self._k.shuffle(part, part, picks) for part in state)

    def _beyond(self, shift: int, chosen: State, other: State) -> State:
        reached = self._place >= shift
        return tuple(select(reached, a, b) for a, b in zip(chosen, other, strict=True))

    def prefixes(self, *states: State) -> Sequence[State]:
        """Of several vectors, step by step together: each step waits long for the one before."""
        shift = self._gap
        while shift < self._span:
            earlier = [self._moved(state, (_ORDER - shift) % LANES) for state in states]
            combined = map(self._statistic.combine_few, earlier, states)
            states = tuple(
                self._beyond(shift, *pair) for pair in zip(combined, states, strict=True)
            )
            shift *= 2
        return states

    def delayed(self, prefixes: State, first: State) -> State:
        return self._beyond(self._gap, self._moved(prefixes, (_ORDER - self._gap) % LANES), first)

    def totals(self, prefixes: State) -> State:
        return self._moved(prefixes, self.used - self._gap + _ORDER % self._gap)


def scan_rows(k: Cpu, task: Value, tiling: Tiling, work: ScanParams) -> None:
    accumulator, lanes = work.accumulator, _Lanes(k, work)
    combine, few, nothing = accumulator.combine, accumulator.combine_few, k.identity(accumulator)
    unroll = 4 if accumulator.tuning_size <= 2 else 2

    def total_of_stretch(cursor: Cursor, count: Value) -> State:
        """In every lane, the total of that lane's sequence."""
        if work.interleaved == 1:
            spread = sweep_row(k, accumulator, cursor.part(0, len(work.inputs)), [count])
            return lanes.totals(*lanes.prefixes(spread))
        total = k.variable(*nothing)

        def absorb(starts: list[Value], mask: Value | None) -> None:
            states = [work.lift(k, cursor.moved(-1, start), -1, mask) for start in starts]
            states = states if accumulator.commutative else [lanes.totals(*lanes.prefixes(*states))]
            total.set(combine(total.get(), tree(combine, states)))

        along(k, count, 8 if accumulator.commutative else 1, absorb, lanes.used)
        return (
            lanes.totals(*lanes.prefixes(total.get())) if accumulator.commutative else total.get()
        )

    def before(cursor: Cursor, length: Value, chunk: Value) -> State:
        if work.chained_carry is None:
            return nothing
        total = k.variable(*nothing)
        with k.loop(0, length, _STRETCH * lanes.used) as first:
            count = lesser(_STRETCH * lanes.used, length - first)
            total.set(combine(total.get(), total_of_stretch(cursor.moved(-1, first), count)))
        held = Stack(k, [part.dtype for part in nothing], 1)
        held[0] = total.get()
        work.chained_carry.exchange(k, task, chunk, accumulator, held, 1)
        return held[0]

    with each_piece(k, task, tiling) as (indices, count), k.loop(0, count) as row:
        cursor, length = work.open([*indices[:-1], indices[-1] + row])
        base = k.variable(*before(cursor, length, indices[0]))
        two_levels = work.rounds and not work.span
        stretch = _STRETCH * lanes.used if two_levels else length
        with k.loop(0, length, stretch) as first:
            carry = k.variable(*nothing) if two_levels else base

            def emit(starts: list[Value], mask: Value | None) -> None:
                places = [cursor.moved(-1, first + start) for start in starts]
                scanned = lanes.prefixes(*(work.lift(k, place, -1, mask) for place in places))
                for n, (place, prefixes) in enumerate(zip(places, scanned, strict=True)):
                    state, earlier = prefixes, carry.get()
                    if not work.span:
                        upkeep = n % 2 or n == len(places) - 1  # it lengthens the carry's chain
                        carry.set((combine if upkeep else few)(earlier, lanes.totals(state)))
                        state = few(earlier, state)
                    state = lanes.delayed(state, earlier) if work.exclusive else state
                    work.write(k, place, -1, few(base.get(), state) if two_levels else state, mask)

            along(k, lesser(stretch, length - first), unroll, emit, lanes.used)
            if two_levels:
                base.set(combine(base.get(), carry.get()))


def scan_columns(k: Cpu, task: Value, tiling: Tiling, work: ScanParams) -> None:
    accumulator, nothing = work.accumulator, k.identity(work.accumulator)
    room = [part.dtype for part in nothing], panel_vectors(accumulator) // 2
    bases = Stack(k, *room)
    carries = Stack(k, *room) if work.rounds else bases

    with each_piece(k, task, tiling) as (indices, count):
        panel, length = work.open(indices)
        vectors = (count + (LANES - 1)) // LANES

        def sweep(visit: Callable[[Cursor, Value, State, Value | None], None] | None) -> None:
            """Advance `bases` over the chunk, showing `visit` the state for each place."""
            with k.loop(0, length, _STRETCH) as first:
                stop = lesser(first + _STRETCH, length)
                tiled = stop - (stop - first) % _ROWS_AT_ONCE
                for rows, top, bottom in ((_ROWS_AT_ONCE, first, tiled), (1, tiled, stop)):
                    with k.loop(top, bottom, rows) as row:

                        def advance(starts: list[Value], mask: Value | None) -> None:
                            vector, column = starts[0] // LANES, panel.moved(-2, starts[0])
                            places = [column.moved(-1, row + n) for n in range(rows)]  # noqa: B023
                            lifted = [work.lift(k, place, -2, mask) for place in places]
                            few = accumulator.combine_few
                            states = list(accumulate(lifted[:-1], few, initial=carries[vector]))
                            states.append(accumulator.combine(states[-1], lifted[-1]))
                            carries[vector] = states[-1]
                            for place, state in zip(
                                places, states[not work.exclusive :], strict=False
                            ):
                                if visit is not None:
                                    visit(place, vector, state, mask)

                        along(k, count, 1, advance)
                if work.rounds:
                    with k.loop(0, vectors) as vector:
                        bases[vector] = accumulator.combine(bases[vector], carries[vector])
                        carries[vector] = nothing

        def emit(place: Cursor, vector: Value, state: State, mask: Value | None) -> None:
            work.write(
                k,
                place,
                -2,
                accumulator.combine_few(bases[vector], state) if work.rounds else state,
                mask,
            )

        with k.loop(0, vectors) as vector:
            bases[vector] = carries[vector] = nothing
        if work.chained_carry is not None:
            sweep(None)
            work.chained_carry.exchange(k, task, indices[0], accumulator, bases, vectors)
        sweep(emit)
