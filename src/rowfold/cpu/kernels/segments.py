"""The segment kernels on the CPU. A task takes one tile of the axis, and a row or a panel of columns.

`across_columns` gives each lane a column. A segment's rows pass through the panel's states on the
stack, a few at a time, while later rows are prefetched. The rows may be looked up in an order.

`along_rows` takes `LANES` segments at a time. Each short one gets a lane, and their elements are
transposed as they are loaded. A longer one is swept by all the lanes, which are then merged.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor, Fields, is_fixed
from rowfold.codegen.segments import KernelTiles, Span, Tile, clamped, entry, listed
from rowfold.cpu import tuning
from rowfold.cpu.codegen.emitter import LANES, lesser
from rowfold.cpu.codegen.memory import FIXED_STEPS, Stack
from rowfold.cpu.codegen.tables import Cpu
from rowfold.cpu.kernels.reduce import RowStates, sweep_row
from rowfold.cpu.kernels.tasks import (
    Tiling,
    along,
    bytes_per_element,
    each_piece,
    operands,
    prefetch,
    submit,
)
from rowfold.cpu.tuning import TILE
from rowfold.numerics.accumulators import Accumulator, Element, State
from rowfold.planning.job import Job
from rowfold.planning.segments import SegmentWork
from rowfold.planning.views import ceil_div
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import BOOL, INT32, INT64

# A tile's length trades the balance of tasks against the states that long segments store. The
# greatest keeps a float32 state from taking in too many others.
_TASKS = 256
_TILE_ROWS, _TILE_ELEMENTS = (256, 4096), (1 << 14, 1 << 16)
_RESULT_ELEMENTS = 4  # that take as long along a row as finding and finishing a segment
# Up to so many elements a segment gets one lane, if its state is one word and if it is more.
_LANE_LENGTHS = 48, 128
_AHEAD_ROW_BYTES = 8192  # of a panel's rows, which may lie anywhere
_SHORT_MEAN = 4  # rows in a segment
_AHEAD_BYTES = 2048  # of a row, for segments that have a lane each


class SegmentParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound
    inputs: tuple[Operand, ...]  # kept axes first
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    parts: tuple[Operand, ...]
    order: Operand | None
    tiles: KernelTiles
    merges: bool
    height: int  # rows that are reduced together
    ahead: Any  # rows from the one that is read to the one that is prefetched


def by_columns(work: SegmentWork) -> bool:
    if work.merges or work.order or work.decodes:
        return True
    return work.lies_across and work.width > max(FIXED_STEPS)


def _panel(work: SegmentWork) -> int:
    """Lanes that lie far apart each keep a cache line in use from one segment to the next."""
    if work.lies_across and work.lead.shape[-1] > _TILE_ROWS[1]:  # then tiles make enough tasks
        return min(work.width, tuning.panel_vectors(work.accumulator) * LANES)
    return tuning.reduce_panel_width(work.accumulator, work.width, not work.lies_across)


def _height(work: SegmentWork) -> int:
    """Rows past a segment's end are idle. A decoder is too large to repeat."""
    is_short = work.lead.shape[-1] < _SHORT_MEAN * work.outputs[0].shape[-1]
    return 1 if work.decodes else 2 if is_short and not work.merges else TILE


def tiling(work: SegmentWork) -> tuple[int, int]:
    weight, columns, (least, most) = _RESULT_ELEMENTS, 1, _TILE_ELEMENTS
    if by_columns(work):
        weight, columns, (least, most) = 1, min(_panel(work), work.width), _TILE_ROWS
    path = work.lead.shape[-1] + weight * work.outputs[0].shape[-1]
    return weight, min(max(path * work.rows // (columns * _TASKS), least), most)


def _looking(source: Operand, rows: int) -> Operand:
    """If ids along the axis pick its rows, it prefetches those so many `rows` ahead."""
    if not (source.table and source.table.ids and source.strides[-1]):
        return source
    step = source.strides[-1][-1]
    ids = source.table.ids._replace(ahead=Number(rows * getattr(step, "value", step)))
    return source._replace(table=source.table._replace(ids=ids))


def plan(job: Job, work: SegmentWork) -> None:
    tiles, across = work.tiles, by_columns(work)
    lane_axis, panel = (-2, _panel(work)) if across else (-1, 1)
    row_bytes = min(panel, work.width) * work.lead.dtype.itemsize
    ahead = max(ceil_div(_AHEAD_ROW_BYTES, max(row_bytes, 128)), 2 * TILE)
    params = SegmentParams(
        accumulator=work.accumulator,
        finish=work.finish,
        inputs=tuple(_looking(x, ahead) for x in operands(work.inputs, lane_axis)),
        operands=operands(work.operands, lane_axis),
        outputs=operands(work.outputs, lane_axis),
        parts=operands(work.parts, -2),
        order=work.order and listed(work.order),
        tiles=KernelTiles.of(tiles),
        merges=work.merges,
        height=_height(work),
        ahead=Number(ahead),
    )
    steps = (tiles.positions + tiles.segments) / tiles.number
    steps = 1 + tiles.number / tiles.segments if work.merges else steps
    submit(
        job,
        across_columns if across else along_rows,
        shape=(tiles.candidates if work.merges else tiles.number, *work.lead.shape[:-1]),
        piece=panel,
        cell_bytes=steps * bytes_per_element(work.inputs),
        params=params,
    )


def across_columns(k: Cpu, task: Value, tiling: Tiling, params: SegmentParams) -> None:
    accumulator, tiles, identity = params.accumulator, params.tiles, k.identity(params.accumulator)
    states = Stack(k, [part.dtype for part in identity], tuning.panel_vectors(accumulator))
    height = params.height

    def located(position: Value) -> Value:
        return position if params.order is None else k.index(entry(k, params.order, position))

    with each_piece(k, task, tiling) as ((number, *kept), count):
        inputs, extras, outputs, parts = (
            Cursor.start(group).at(kept)
            for group in (params.inputs, params.operands, params.outputs, params.parts)
        )

        def each_vector(body: Callable[[Value, Value | None], None]) -> None:
            along(k, count, 1, lambda starts, mask: body(starts[0], mask))

        def keep(start: Value, mask: Value | None, state: State) -> None:
            states[start // LANES] = state

        def absorb(first: Value, end: Value, then: Callable[..., None]) -> None:
            """Rows past the end repeat the last, and count for nothing."""
            steps = [first + n for n in range(height)]
            rows = [inputs.moved(-1, located(lesser(step, end - 1))) for step in steps]
            valid = [None, *(k.splat(step < end) for step in steps[1:])]
            later = [
                inputs.moved(-1, located(lesser(step + params.ahead, tiles.positions - 1)))
                for step in ([] if params.merges else steps)
            ]

            def vector(start: Value, mask: Value | None) -> None:
                for row in later:
                    prefetch(k, row.moved(-2, start), -2)
                values = (row.moved(-2, start).read(k, -2, mask)[0] for row in rows)
                tile = accumulator.reduce_tile(list(map(Element, values, valid)))
                then(start, mask, accumulator.combine(states[start // LANES], tile))

            each_vector(vector)

        def reduce(span: Span) -> None:
            def finish(start: Value, mask: Value | None, state: State) -> None:
                (extra,) = extras.at([start, span.segment], -2).read(k, -2, mask)
                states[start // LANES] = identity
                results = params.finish(state, *extra)
                outputs.at([start, span.segment], -2).write(k, -2, [results], mask)

            # Where segments are short, the last rows go straight to the results.
            is_direct = ~span.is_part & (span.end > span.start) & (height < TILE)
            last = select(is_direct, span.end - 1 - (span.end - 1 - span.start) % height, span.end)
            with k.loop(span.start, last, height) as first:
                absorb(first, span.end, keep)
            if height < TILE:
                with k.when(is_direct):
                    absorb(last, span.end, finish)
            with k.when(~span.is_part & ~is_direct):
                each_vector(lambda start, mask: finish(start, mask, states[start // LANES]))
            if params.parts:
                with k.when(span.is_part):
                    part = parts.moved(-1, tiles.part(k, number, span.segment))

                    def store(start: Value, mask: Value | None) -> None:
                        part.moved(-2, start).write(k, -2, [states[start // LANES]], mask)
                        states[start // LANES] = identity

                    each_vector(store)

        with k.loop(0, count, LANES) as start:
            states[start // LANES] = identity
        if params.merges:
            span = tiles.parts(k, number)
            with k.when(span.good):
                reduce(span)
        else:
            tile = tiles.tile(k, number)
            with k.loop(tile.first, tile.stop) as segment:
                reduce(tiles.span(k, tile, segment))


def _stretches(k: Cpu, source: Operand, offset: Any, starts: Value) -> Sequence[Any]:
    """`TILE` vectors, in which each lane runs on from its own start."""
    step = source.strides[-1]
    if is_fixed(step, 0):
        return k.read(source, offset, 0, None) * TILE
    if source.kind == "memory" and is_fixed(step, 1) and source.dtype.itemsize <= 8:
        offsets = [offset + k.index(k.lane(starts, lane)) for lane in range(LANES)]
        return k.read_stretches(source, offsets, TILE)
    # A mask and a step that is not fixed make it a gather, which takes an offset for each lane.
    first = Cursor((source,), (offset,)).moved(-1, k.index(starts))
    still, every = Fields([k.index(0)] * 2) if source.table else k.index(0), k.constant(True, BOOL)
    return [k.read(source, first.moved(-1, n).offsets[0], still, every)[0] for n in range(TILE)]


def _one_to_a_lane(
    k: Cpu, accumulator: Accumulator, row: Cursor, starts: Value, lengths: Value
) -> State:
    """Each lane may read up to `TILE` elements past its end."""
    state, left = k.variable(*k.identity(accumulator)), k.variable(lengths)
    with k.as_long_as(lambda: k.any(left.get()[0] > 0)):
        (rest,) = left.get()
        places = starts + lengths - select(rest > 0, rest, 0)
        columns = [_stretches(k, *pair, places) for pair in zip(*row, strict=True)]
        tile = [Element(values, rest > n) for n, values in enumerate(zip(*columns, strict=True))]
        state.set(accumulator.combine(state.get(), accumulator.reduce_tile(tile)))
        left.set([rest - TILE])
    return state.get()


def _edges(k: Cpu, tiles: KernelTiles, tile: Tile, first: Value) -> State:
    """Of `LANES` segments: their starts and ends within the tile, and which reach beyond it."""
    offsets = Cursor.start([tiles.offsets]).moved(0, first)
    zero = k.splat(k.constant(0, INT32))
    found, is_inner = (
        k.variable(zero, zero, zero != 0),
        (first > tile.first) & (first + LANES < tile.stop),
    )

    def read(mask: Value | None) -> list[Value]:
        return [offsets.moved(0, n).read(k, 0, mask)[0][0] for n in (0, 1)]

    with k.when(is_inner):
        found.set([*(x.astype(INT32) - tile.low.astype(INT32) for x in read(None)), zero != 0])
    with k.when(~is_inner):
        live = k.first_lanes(tile.stop - first)
        edges = [select(live, edge.astype(INT64), tile.low) for edge in read(live)]
        within = ((clamped(edge, tile.low, tile.high) - tile.low).astype(INT32) for edge in edges)
        found.set([*within, (edges[0] < tile.low) | (edges[1] > tile.high)])
    return found.get()


def along_rows(k: Cpu, task: Value, tiling: Tiling, params: SegmentParams) -> None:
    accumulator, tiles = params.accumulator, params.tiles
    swept, lane_length = RowStates(k, accumulator), _LANE_LENGTHS[accumulator.tuning_size > 1]

    def reduce(row: Cursor, tile: Tile, starts: Value, lengths: Value, count: Value) -> State:
        """`row` is at the tile's first position, from which `starts` count."""
        room = lesser(tiles.positions - tile.low, 2**30).astype(INT32) - TILE
        is_long = (lengths > lane_length) | ((starts + lengths > room) & (lengths > 0))
        idle = is_long | (lengths == 0)
        short = select(idle, lesser(room, 0), starts), select(idle, 0, lengths)
        state = k.variable(*_one_to_a_lane(k, accumulator, row, *short))
        with k.when(k.any(is_long)):
            with k.loop(0, count) as lane:
                start, length = (
                    k.index(k.lane(x, lane)) for x in (starts, select(is_long, lengths, 0))
                )
                swept.rows[lane] = sweep_row(k, accumulator, row.moved(-1, start), [length])
            pairs = zip(swept.merged(count), state.get(), strict=True)
            state.set([select(is_long, *pair) for pair in pairs])
        return state.get()

    with each_piece(k, task, tiling) as ((number, *kept), _):
        tile = tiles.tile(k, number)
        row = Cursor.start(params.inputs).at([*kept, tile.low])
        with k.loop(tile.first, tile.stop, LANES) as first:
            count = lesser(tile.stop - first, LANES)
            live = k.first_lanes(count)
            starts, ends, is_part = _edges(k, tiles, tile, first)
            for line in range(0, _AHEAD_BYTES // TILE, 64):
                prefetch(k, row.moved(-1, k.index(k.lane(starts, 0))), -1, _AHEAD_BYTES + line)
            state = reduce(row, tile, starts, ends - starts, count)
            if params.parts:
                with (
                    k.when(k.any(is_part)),
                    k.loop(0, count) as lane,
                    k.when(k.lane(is_part, lane)),
                ):
                    place = Cursor.start(params.parts).at(
                        [*kept, tiles.part(k, number, first + lane)]
                    )
                    for part, offset, value in zip(*place, state, strict=True):
                        k.write(part, offset, 0, [k.lane(value, lane)], None)
                live &= ~is_part
            (extra,) = Cursor.start(params.operands).at([*kept, first]).read(k, -1, live)
            results = params.finish(state, *extra)
            outputs, has_gaps = Cursor.start(params.outputs).at([*kept, first]), k.any(~live)
            for condition, mask in ((has_gaps, live), (~has_gaps, None)):  # masked stores are slow
                with k.when(condition):
                    outputs.write(k, -1, [results], mask)
