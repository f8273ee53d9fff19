"""The reduce skeleton: lanes run along each row, or across a panel of columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rowfold.codegen.arguments import Number, Operand, numbers
from rowfold.codegen.emitter import Cursor, is_fixed
from rowfold.cpu.codegen.emitter import LANES, lesser
from rowfold.cpu.codegen.memory import Cpu, Stack
from rowfold.cpu.kernels.tasks import (
    TASK_BYTES,
    Tiling,
    along,
    bytes_per_element,
    each_piece,
    each_position,
    operands,
    prefetch,
    submit,
)
from rowfold.numerics.accumulators import Accumulator, Element, Merged, State, tree
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div
from rowfold.planning.work import ChunkTail, Reduction
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Scalar, Value, primitive, select

TILE = 8  # vectors that are reduced together
_PANEL_STATE_BYTES = 1 << 14  # leaves most of the first-level cache to the input
_AHEAD = 4096  # bytes; hardware prefetchers stop at the end of a page
_TURNED_VECTORS = 2  # their rows stay in the first-level cache
_CHUNK = 1 << 15
_STRIP_BYTES = 1 << 14
_FOLDED_WIDTH = 4 * LANES  # narrower rows are read several at a time


def is_long_run(count: int, by_columns: bool) -> bool:
    return count > 8 * TILE * (1 if by_columns else LANES)


def _turns(view: View) -> bool:
    """Whether lanes that each take a row can load a stretch of it at once."""
    return view.kind == "memory" and view.dtype.itemsize <= 8 and view.strides[-1] == 1


def longest_lane_row(state_size: int, lead: View) -> int:
    """Elementwise elements is slow, but merging large states across lanes is slower."""
    if _turns(lead):
        return 2 * LANES - 1 if state_size == 1 else TILE * LANES - 1
    return 4 if state_size == 1 else 12 if state_size == 2 else 40


def chunk_length(work: Reduction) -> int:
    if not work.by_columns:
        return _CHUNK
    return (
        256 if work.batch_invariant else max(256, _CHUNK // max(work.shape[work.kept - 1], LANES))
    )


def folded_rows(work: Reduction) -> int:
    width = work.shape[work.kept - 1]
    return LANES * max(1, LANES // width) if width < _FOLDED_WIDTH and width % LANES else 0


class ReduceParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound
    inputs: tuple[Operand, ...]
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    lengths: tuple[Any, ...]
    chunk_tail: Any

    def lengths_at(self, indices: Sequence[Value]) -> list[Scalar]:
        if self.chunk_tail is None:
            return list(self.lengths)
        (start,) = Cursor.start([self.chunk_tail.start]).at(indices).offsets
        return [lesser(self.lengths[0], self.chunk_tail.end - start), *self.lengths[1:]]

    def store(self, k: Cpu, indices: Sequence[Value], state: State, mask: Value | None) -> None:
        axis = len(indices) - 1
        (extra,) = Cursor.start(self.operands).at(indices).read(k, axis, mask)
        Cursor.start(self.outputs).at(indices).write(k, axis, [self.finish(state, *extra)], mask)


def _has_idle_lanes(work: Reduction, axis: int) -> bool:
    """Along the last kept axis, where `axis` would fill them."""
    narrow = work.shape[work.kept - 1] <= LANES // 2 < work.shape[axis]
    return narrow and work.by_columns and work.count <= 4 * LANES


def plan(job: Job, work: Reduction) -> None:
    axis = work.result_axis
    if axis is None or not _has_idle_lanes(work, axis):
        return _plan_as_it_lies(job, work)
    # Lanes take a strip of that axis at a time, so that what they share is still in cache.
    size, step = work.shape[axis], abs(work.inputs[0].strides[axis]) * work.inputs[0].dtype.itemsize
    strip = min(max(_STRIP_BYTES // (LANES * max(step, 1)), 1) * LANES, size)
    whole = size - size % strip

    def part(view: View, start: int, stop: int) -> View:
        strips = view.sliced(axis, start, stop).split(axis, min(strip, stop - start))
        lanes = strips.shape[axis + 1 : axis + 2], strips.strides[axis + 1 : axis + 2]
        return strips.removed(axis + 1).with_axes(work.kept, work.kept, *lanes)

    for ends in [(0, whole), (whole, size)][: 1 + (whole < size)]:
        inputs, extras, outputs = (
            [part(view, *ends) for view in views]
            for views in (work.inputs, work.operands, work.outputs)
        )
        strips = work._replace(inputs=inputs, operands=extras, outputs=outputs, kept=work.kept + 1)
        _plan_as_it_lies(job, strips)


def _unrolls(work: Reduction) -> bool:
    """Whether a few rows are worth a kernel for their number."""
    lead, width = work.inputs[0], work.shape[work.kept - 1]
    if work.batch_invariant or (width > 1 and lead.strides[work.kept - 1] != 1):
        return True
    # A loop combines states once for each row, which shows only for many large ones.
    cheap = work.accumulator.tuning_size == 1 or width < _FOLDED_WIDTH or work.count == 1
    return not ((cheap and lead.size < _CHUNK) or isinstance(work.accumulator, Merged))


def _plan_as_it_lies(job: Job, work: Reduction) -> None:
    kept, across = work.shape[: work.kept], work.kept - 1
    lengths: tuple[Any, ...] = numbers(work.shape[work.kept :])
    inputs = operands(work.inputs, across if work.by_columns else -1)
    if work.by_columns and work.shape[-1] < TILE and work.chunk_tail is None:
        if _unrolls(work):
            lengths = (*lengths[:-1], work.shape[-1])
        elif work.shape[-1] == 1:  # a stride of 0 would be compiled in
            inputs = tuple(own._replace(strides=(*own.strides[:-1], Number())) for own in inputs)
    tiles = work.by_columns and work.shape[-1] >= TILE and work.chunk_tail is None
    # The states of a lone column lie together, but must merge as they would beside others.
    if turned := tiles and _turns(work.inputs[0]) and not isinstance(work.accumulator, Merged):
        inputs = tuple(
            own._replace(strides=(*own.strides[:-1], 1)) if _turns(view) else own
            for own, view in zip(inputs, work.inputs, strict=True)
        )
    arguments = ReduceParams(
        work.accumulator, work.finish, inputs,
        operands(work.operands, across), operands(work.outputs, across), lengths,
        work.chunk_tail and ChunkTail(operands([work.chunk_tail.start], across)[0], Number(work.chunk_tail.end)),
    )  # fmt: skip
    row_bytes = work.count * bytes_per_element(work.inputs) + 4
    if not work.by_columns:
        rows = min(max(1, TASK_BYTES // row_bytes), LANES)
        submit(job, reduce_rows, kept, rows, row_bytes, arguments)
        return
    widest = _TURNED_VECTORS if turned else panel_vectors(work.accumulator)
    vectors = ceil_div(kept[-1], LANES)
    panels = max(ceil_div(vectors, widest), min(2, vectors // 8))
    submit(job, reduce_columns, kept, ceil_div(vectors, panels) * LANES, row_bytes, arguments)


def panel_vectors(accumulator: Accumulator) -> int:
    state_bytes = LANES * sum(part.itemsize for part in accumulator.identity)
    return max(_TURNED_VECTORS, _PANEL_STATE_BYTES // state_bytes)


def fold(k: Cpu, accumulator: Accumulator, first: State, second: State) -> State:
    """Combine neighbouring lanes of two states, into the low and the high half of one."""
    pairs = [(k.splat(a), k.splat(b)) for a, b in zip(first, second, strict=True)]
    left, right = (
        tuple(k.shuffle(a, b, np.arange(side, 2 * LANES, 2)) for a, b in pairs) for side in (0, 1)
    )
    return accumulator.combine(left, right)


def _ahead_in_row(lead: Operand, lengths: Sequence[Scalar]) -> Scalar:
    """In bytes. What follows a short stretch belongs to later rows, which may be far off in time."""
    if len(lengths) == 1:
        return _AHEAD
    size = lead.dtype.itemsize
    stretches = primitive("quot", _AHEAD // size, lengths[-1] + 1) + 1
    soon = (lengths[-1] * size > 8 * _AHEAD) | (lengths[-2] <= 48)
    return select(soon, _AHEAD, stretches * lead.strides[-2] * size)


def sweep_row(
    k: Cpu,
    accumulator: Accumulator,
    cursor: Cursor,
    lengths: Sequence[Scalar],
    extra: tuple[Any, ...] = (),
) -> State:
    """A row's state, still spread over lanes. `extra` is appended to each element."""
    axis = len(cursor.operands[0].strides) - 1
    state, size = k.variable(*k.identity(accumulator)), cursor.operands[0].dtype.itemsize
    ahead = _ahead_in_row(cursor.operands[0], lengths)
    with each_position(k, cursor, axis + 1 - len(lengths), lengths[:-1]) as line:

        def absorb(starts: list[Value], mask: Value | None) -> None:
            for start in starts[:: max(4 // size, 1)]:
                prefetch(k, line.moved(axis, start), axis, ahead)
            reads = (line.moved(axis, start).read(k, axis, mask)[0] for start in starts)
            tile = [Element((*values, *extra), mask) for values in reads]
            if accumulator.commutative:
                state.set(accumulator.combine(state.get(), accumulator.reduce_tile(tile)))
                return
            states = [accumulator.reduce_tile([element]) for element in tile]
            summary = tree(lambda a, b: fold(k, accumulator, a, b), states)
            state.set(fold(k, accumulator, state.get(), summary))

        along(k, lengths[-1], TILE, absorb)
    return state.get()


class RowStates:
    """Collects the states of up to `LANES` rows, then merges all their lanes at once."""

    def __init__(self, k: Cpu, accumulator: Accumulator) -> None:
        self._k, self._statistic = k, accumulator
        self.rows = Stack(k, [part.dtype for part in accumulator.identity], LANES)
        with k.loop(0, LANES) as row:
            self.rows[row] = k.identity(accumulator)

    def merged(self) -> State:
        """Lane n holds the state of row n."""
        k, rows = self._k, self.rows
        if self._statistic.tuning_size == 1:
            return tree(
                lambda a, b: fold(k, self._statistic, a, b), [rows[n] for n in range(LANES)]
            )
        # One loop body in place of fifteen keeps compile time down for large states.
        queue = Stack(k, [part.dtype for part in self._statistic.identity], 2 * LANES)
        for row in range(LANES):
            queue[row] = rows[row]
        with k.loop(0, LANES - 1) as n:
            queue[LANES + n] = fold(k, self._statistic, queue[2 * n], queue[2 * n + 1])
        return queue[2 * LANES - 2]


def reduce_rows(k: Cpu, task: Value, tiling: Tiling, work: ReduceParams) -> None:
    states = RowStates(k, work.accumulator)
    with each_piece(k, task, tiling) as (indices, count):
        with k.loop(0, count) as row:
            place = [*indices[:-1], indices[-1] + row]
            cursor = Cursor.start(work.inputs).at(place)
            states.rows[row] = sweep_row(k, work.accumulator, cursor, work.lengths_at(place))
        work.store(k, indices, states.merged(), k.first_lanes(count))


def _read_down(
    k: Cpu, source: Operand, offset: Scalar, across: int, rows: int, mask: Value | None, rich: bool
) -> list[Any]:
    """One vector from each of `rows` rows. Plain sums, unlike `rich` ones, lose by prefetching."""
    step, gap = source.strides[across], source.strides[-1]
    if rows == TILE and is_fixed(gap, 1) and not is_fixed(step, 0):
        for lane in range(_TURNED_VECTORS * LANES, (_TURNED_VECTORS + 1) * LANES):
            k.prefetch(source.base, (offset + lane * step) * source.dtype.itemsize)
        return k.read_turned(source, offset, step, rows, mask)
    if rows == TILE and rich:
        for row in range(TILE, 2 * TILE):
            prefetch(k, Cursor((source,), (offset + row * gap,)), across)
    if mask is not None:  # narrow columns would wait for memory at every row
        for row in {0, rows // 2}:
            prefetch(k, Cursor((source,), (offset + row * gap,)), across, _AHEAD)
    return [k.read(source, offset + row * gap, step, mask)[0] for row in range(rows)]


def reduce_columns(k: Cpu, task: Value, tiling: Tiling, work: ReduceParams) -> None:
    accumulator, across = work.accumulator, len(tiling.sizes) - 1
    down, rich = across + len(work.lengths), accumulator.tuning_size > 1
    states = Stack(k, [part.dtype for part in accumulator.identity], panel_vectors(accumulator))

    def summary(cursor: Cursor, rows: int, mask: Value | None, seen: Value | None = None) -> State:
        """The first `seen` rows count for nothing."""
        columns = (
            _read_down(k, *pair, across, rows, mask, rich) for pair in zip(*cursor, strict=True)
        )
        # Lanes past the last column are never stored, so they need not be ruled out.
        valid = [None if seen is None else k.splat(seen <= row) for row in range(rows)]
        return accumulator.reduce_tile(list(map(Element, zip(*columns, strict=True), valid)))

    with each_piece(k, task, tiling) as (indices, count):
        panel, lengths = Cursor.start(work.inputs).at(indices), work.lengths_at(indices)
        whole = lengths[0] if len(lengths) == 1 and isinstance(lengths[0], int) else 0

        def absorb(cursor: Cursor, rows: int, seen: Value | None = None) -> None:
            def vector(starts: list[Value], mask: Value | None) -> None:
                tile = summary(cursor.moved(across, starts[0]), rows, mask, seen)
                states[starts[0] // LANES] = accumulator.combine(states[starts[0] // LANES], tile)

            along(k, count, 1, vector)

        def finish(starts: list[Value], mask: Value | None) -> None:
            (start,) = starts
            state = (
                summary(panel.moved(across, start), whole, mask)
                if whole
                else states[start // LANES]
            )
            work.store(k, [*indices[:-1], indices[-1] + start], state, mask)

        if not whole:
            with k.loop(0, count, LANES) as start:
                states[start // LANES] = k.identity(accumulator)
            with each_position(k, panel, across + 1, lengths[:-1]) as top:
                if isinstance(lengths[-1], int):
                    if lengths[-1]:
                        absorb(top, lengths[-1])
                else:
                    tiled = lengths[-1] - lengths[-1] % TILE
                    with k.loop(0, tiled, TILE) as row:
                        absorb(top.moved(down, row), TILE)
                    if is_fixed(work.inputs[0].strides[down], 1):
                        with k.when(tiled < lengths[-1]):  # a last tile that overlaps
                            last = lengths[-1] - TILE
                            absorb(top.moved(down, last), TILE, tiled - last)
                    else:
                        with k.loop(tiled, lengths[-1]) as row:
                            absorb(top.moved(down, row), 1)
        along(k, count, 1, finish)
