"""The reduce kernel: a thread group reduces each row, or each vector of neighbouring columns.

The group reads its row in rounds. In a round every lane issues several loads, reduces them in
registers and adds the result to its own state. At the end the lanes' states are combined, and `finish`
makes the results. Short rows go several to a group. Blocks exchange nothing: the planner cuts long
rows into chunks, and reduces the chunks' states in a further launch.

Loads are striped, with neighbouring vectors in neighbouring lanes, so that they coalesce. That
reorders the elements. So where the operator does not commute they are blocked, with neighbouring
vectors in one lane, and the group combines its lanes in order in every round. Down columns, it is
neighbouring groups that read neighbouring memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor, is_fixed
from rowfold.gpu import tuning
from rowfold.gpu.codegen.memory import WIDEST_ACCESS, PrefixMask
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.gpu.kernels.indexing import IndexSpace, index_space
from rowfold.gpu.kernels.launch import operands, submit, vector_width_of
from rowfold.gpu.kernels.states import StateArray, flattened, picked
from rowfold.gpu.tuning import panels as panel_tuning
from rowfold.gpu.tuning import reduce as reduce_tuning
from rowfold.numerics.accumulators import Accumulator, Element, Merged, State, tree
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div
from rowfold.planning.work import ChunkTail, ReduceWork
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import INT32


class Transposed(NamedTuple):
    """A group's rows are neighbours along this kept axis, as their results are in memory."""

    axis: int
    size: Any


class ReduceParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound  # from a state and `operands` to the outputs
    inputs: tuple[Operand, ...]
    operands: tuple[Operand, ...]  # one value for each result
    outputs: tuple[Operand, ...]
    kept: IndexSpace  # its vectors are wider than 1 only when reducing down columns
    reduced: IndexSpace  # its vectors are wider than 1 only where those of `kept` are not
    config: reduce_tuning.ReduceConfig
    transposed: Transposed | None
    chunk_tail: Any  # a `ChunkTail`, if rows are chunks of longer ones and the last may be short
    inner: Any  # elements for each index of the first reduced axis
    unaligned: Any  # if rows start anywhere but are read in aligned vectors, their length
    blocked: Any  # if elements are loaded one by one, how many neighbours a lane takes in its turn


def _column_vector_width(work: ReduceWork) -> int:
    return reduce_tuning.column_vector_width(work, vector_width_of(work.inputs[0], work.kept - 1))


def chunk_length(work: ReduceWork) -> int:
    return (
        reduce_tuning.column_chunk(work, _column_vector_width(work))
        if work.by_columns
        else reduce_tuning.ROW_CHUNK
    )


def realigns(work: ReduceWork) -> bool:
    """Whether to read rows in aligned vectors, which makes the order of combining follow addresses."""
    lead, *others = work.inputs
    if (
        work.batch_invariant
        or work.by_columns
        or not work.accumulator.commutative
        or lead.strides[-1] != 1
        or lead.kind == "table"
    ):
        return False
    end = work.chunk_tail.end if work.chunk_tail else 0
    edges = (lead.shape[-1], lead.offset, end, *lead.strides[:-1])
    access = math.gcd(lead.alignment, *(edge * lead.dtype.itemsize for edge in edges))
    return not any(view.is_array for view in others) and reduce_tuning.gains_from_realigning(
        work, access
    )


def _transposed(work: ReduceWork) -> Transposed | None:
    axis = work.result_axis
    if axis is None or not (work.accumulator.commutative and reduce_tuning.transposes(work, axis)):
        return None
    return Transposed(axis, Number(work.shape[axis]))


def _row_vector_width(work: ReduceWork) -> int:
    flat = len(work.shape) == work.kept + 1
    ends = [work.chunk_tail.end] if work.chunk_tail and flat else []
    return vector_width_of(work.inputs[0], -1, *ends)


def plan_tiles(job: Job, work: ReduceWork) -> None:
    """As a stage of the panel kernel."""
    lead, across, along, registers = work.inputs[0], 1, 1, None
    if not isinstance(work.accumulator, Merged):  # states are few, and are read one by one
        if work.by_columns and lead.strides[-1] != 1:
            most = max(panel_tuning.COLUMN_BYTES // lead.dtype.itemsize, 1)
            across = min(_column_vector_width(work), most)
        else:
            along = _row_vector_width(work)
        size = across * work.accumulator.tuning_size
        registers = panel_tuning.registers(work.inputs, across * along, work.kept, size)
    _submit(job, work, panel_tuning.tile_config(work, across * along), across, along, registers)


def plan(job: Job, work: ReduceWork) -> None:
    kept, reduced, lead = work.shape[: work.kept], work.shape[work.kept :], work.inputs[0]
    transposed, unaligned, blocked = _transposed(work), None, None
    across = along = 1  # vector widths: across the kept columns, and along the reduced row
    if work.by_columns:
        across = 1 if transposed else _column_vector_width(work)
        config = reduce_tuning.down_columns(work, across)
    elif len(reduced) == 1 and realigns(work):
        along, unaligned = WIDEST_ACCESS // lead.dtype.itemsize, Number(work.count)
        config = reduce_tuning.along_rows(work, along, realigned=True)
    elif not work.batch_invariant and tuning.is_tiny(math.prod(kept), work.count):
        config = reduce_tuning.TINY
    else:
        along = _row_vector_width(work)
        config = reduce_tuning.along_rows(work, along, realigned=False)
        if work.batch_invariant and len(work.inputs) == 1 and lead.size <= tuning.FEW_ELEMENTS:
            config, blocked, along = reduce_tuning.by_elements(config, along), Number(along), 1
    registers = reduce_tuning.registers(work, across)
    _submit(job, work, config, across, along, registers, transposed, unaligned, blocked)


def _submit(
    job: Job,
    work: ReduceWork,
    config: reduce_tuning.ReduceConfig,
    across: int,
    along: int,
    registers: int | None,
    transposed: Transposed | None = None,
    unaligned: Number | None = None,
    blocked: Number | None = None,
) -> None:
    kept, reduced = work.shape[: work.kept], work.shape[work.kept :]
    result_vectors = work.kept - 1, across
    inputs = operands(
        work.inputs, *(result_vectors if work.by_columns and along == 1 else (-1, along))
    )
    if unaligned:
        inputs = (inputs[0]._replace(alignment=WIDEST_ACCESS), *inputs[1:])
    if transposed:
        axis, result_vectors = transposed.axis, (transposed.axis, 1)
        held = max(config.loads, config.bulk_loads) * along
        config = config._replace(
            rows=reduce_tuning.transposed_rows(work, axis, held * config.groups.size)
        )
        kept = (*kept[:axis], ceil_div(kept[axis], config.rows), *kept[axis + 1 :])
    chunk_tail = None
    if work.chunk_tail:
        (start,) = operands([work.chunk_tail.start], work.kept - 1, 1)
        chunk_tail = ChunkTail(start=start, end=Number(work.chunk_tail.end))
    row = index_space(reduced, along)
    if work.by_columns and reduced[-1] == along > 1 and row.inner:  # a run is one vector
        row = row._replace(inner=(*row.inner[:-1], None))
    params = ReduceParams(
        accumulator=work.accumulator,
        finish=work.finish,
        inputs=inputs,
        operands=operands(work.operands, *result_vectors),
        outputs=operands(work.outputs, *result_vectors),
        kept=index_space(kept, across),
        reduced=row,
        config=config,
        transposed=transposed,
        chunk_tail=chunk_tail,
        inner=Number(math.prod(reduced[1:])),
        unaligned=unaligned,
        blocked=blocked,
    )
    blocks = ceil_div(
        params.kept.total.value, config.groups.count * (1 if transposed else config.rows)
    )
    views = [*work.inputs, *work.operands, *work.outputs]
    submit(job, reduce, blocks, config.groups.threads, views, params, registers=registers)


class _Row(NamedTuple):
    start: Cursor
    length: Value  # in vectors


def _whole_row(work: ReduceParams, place: list[Value]) -> tuple[Cursor, Value]:
    """Its start, and its length in elements."""
    count = (
        work.reduced.total * work.reduced.vector_width if work.unaligned is None else work.unaligned
    )
    if work.chunk_tail is not None:
        (first,) = Cursor.start([work.chunk_tail.start]).at(place).offsets
        count = primitive(
            "minimum", count, primitive("minimum", work.chunk_tail.end - first, count) * work.inner
        )
    return Cursor.start(work.inputs).at(place), count


def _without_edges(
    k: GpuEmitter, work: ReduceParams, start: Cursor, count: Value
) -> tuple[_Row, State]:
    """The aligned vectors of a row, and the state of what lies around them: an element to a lane."""
    lead, vector_width = start.operands[0], work.reduced.vector_width
    _, lane = k.group_and_lane(work.config.groups)
    position = (
        k.index((lead.base // lead.dtype.itemsize).astype(INT32) % vector_width) + start.offsets[0]
    )
    head = primitive("minimum", -position % vector_width, count)
    body = (count - head) // vector_width
    tail = head + body * vector_width + lane
    edges = start.moved(-1, lane).elements(k, -1, lane < head)
    edges += start.moved(-1, tail).elements(k, -1, tail < count)
    return _Row(start.moved(-1, head), body), work.accumulator.reduce_tile(edges)


def _thread_state(k: GpuEmitter, work: ReduceParams, places: list[list[Value]]) -> State:
    """Of this thread's share of each row."""
    config, groups, total = work.config, work.config.groups, work.reduced.total
    every = StateArray(work.accumulator, work.kept.vector_width * config.rows)
    whole, initial = [_whole_row(work, place) for place in places], every.identity(k)
    if work.unaligned is None:
        rows = [_Row(start, count // work.reduced.vector_width) for start, count in whole]
    else:
        rows, edges = map(list, zip(*(_without_edges(k, work, *row) for row in whole), strict=True))
        initial = tuple(map(k.splat, flattened(edges)))

    def one_round(base: Scalar, loads: int, unmasked_loads: int) -> State:
        state = flattened([_round_state(k, work, row, base, loads, unmasked_loads) for row in rows])
        return state if work.accumulator.commutative else k.group_scan(groups, state, every.combine)

    if config.unmasked_loads is not None:  # one round reads the whole row
        state = tuple(map(k.splat, one_round(0, config.loads, config.unmasked_loads)))
        return state if work.unaligned is None else every.combine(initial, state)
    running = k.variable(*initial)

    def absorb(start: Scalar, stop: Value, loads: int, unmasked_loads: int) -> None:
        with k.loop(start, stop, groups.size * loads) as base:
            running.set(every.combine(running.get(), one_round(base, loads, unmasked_loads)))

    bulk: Scalar = 0
    if config.bulk_loads:
        shortest = tree(functools.partial(primitive, "minimum"), [count for _, count in whole])
        if work.chunk_tail and groups.count > 1:
            shortest = -k.block_max(k.splat(-shortest))  # a scalar, if there is one chunk
        vectors = shortest // work.reduced.vector_width - int(work.unaligned is not None)
        bulk = primitive("maximum", vectors, 0) & -(groups.size * config.bulk_loads)
        absorb(0, bulk, config.bulk_loads, config.bulk_loads)
    absorb(bulk, total, config.loads, 0)
    return running.get()


def _round_state(
    k: GpuEmitter, work: ReduceParams, row: _Row, base: Scalar, loads: int, unmasked_loads: int
) -> State:
    """Of what this thread reads of one row in one round."""
    groups, in_order = work.config.groups, not work.accumulator.commutative
    kept = len(work.kept.inner) + 1  # how many axes
    # Loads coalesce best where neighbours go to neighbouring threads, but that reorders.
    apart = loads if in_order else 1 if work.blocked is None else work.blocked
    first = base + k.index(k.group_and_lane(groups)[1]) * apart
    if in_order and groups.axis and not work.reduced.inner:
        return _blocked_round_state(k, work, row, first, loads, unmasked_loads)
    vector_width = work.kept.vector_width * work.reduced.vector_width
    across = groups.axis == 0 and work.reduced.vector_width == 1  # a vector has several results
    vectors: list[list[Element]] = []
    for load in range(loads):
        ahead: Scalar = load * (1 if in_order else groups.size)
        if work.blocked is not None:  # load // blocked turns of the group, then load % blocked
            ahead -= (load & (work.blocked - 1)) * (groups.size - 1)
        fetched, valid = (
            (None, None) if load < unmasked_loads else k.both_masks(row.length - first, ahead)
        )
        cursor = row.start.at(work.reduced.indices(k, first + ahead), kept)
        # Unmasked, an operand that is the same all along the row is loaded only once.
        masks = [
            None if all(is_fixed(s, 0) for s in o.strides[kept:]) else fetched for o in work.inputs
        ]
        axis = kept - 1 if across else -1
        loaded = (
            cursor.part(n, n + 1).read(k, axis, mask, vector_width=vector_width)
            for n, mask in enumerate(masks)
        )
        elements = [Element(flattened(values), valid) for values in zip(*loaded, strict=True)]
        vectors += [elements] if across else [[element] for element in elements]
    array = StateArray(work.accumulator, work.kept.vector_width)
    size = work.config.tile * work.reduced.vector_width or len(vectors)
    tiles = [array.reduce_tile(vectors[n : n + size]) for n in range(0, len(vectors), size)]
    return functools.reduce(array.combine, tiles)


def _blocked_round_state(
    k: GpuEmitter, work: ReduceParams, row: _Row, first: Value, loads: int, unmasked_loads: int
) -> State:
    """Of a thread's neighbouring vectors, which the block loads as one tile in memory order."""
    vector_width, left = work.reduced.vector_width, row.length - first
    share, cursor = vector_width * loads, row.start.moved(-1, first * vector_width)
    mask = PrefixMask(k.index(share) if unmasked_loads else left * vector_width, vector_width)
    values = cursor.read(k, -1, mask, vector_width=share)
    masks = [None if load < unmasked_loads else left > load for load in range(loads)]
    return work.accumulator.reduce_tile(
        [Element(v, masks[n // vector_width]) for n, v in enumerate(values)]
    )


def _place(k: GpuEmitter, work: ReduceParams, number: Scalar) -> tuple[list[Value], Value]:
    """Of one of a group's rows; and how many rows exist from there on, if any."""
    groups, rows = work.config.groups, work.config.rows
    group = k.group_and_lane(groups)[0] if groups.count > 1 else 0
    flat = (k.block if work.transposed else k.block * rows + number) * groups.count + group
    place, left = work.kept.indices(k, work.kept.clamped(flat)), work.kept.total - flat
    if work.transposed:
        axis, size = work.transposed
        index = place[axis] * rows + number
        place[axis], left = primitive("minimum", index, size - 1), select(left > 0, size - index, 0)
    return place, left


def reduce(k: GpuEmitter, work: ReduceParams) -> None:
    groups, rows = work.config.groups, work.config.rows
    state = _thread_state(k, work, [_place(k, work, n)[0] for n in range(rows)])
    if work.accumulator.commutative:
        state = StateArray(work.accumulator, work.kept.vector_width * rows).group_total(
            k, groups, state
        )

    def finish(
        state: State, place: Sequence[Value], axis: int, mask: Value | PrefixMask, vector_width: int
    ) -> None:
        states = StateArray(work.accumulator, vector_width).split(state)
        extras = Cursor.start(work.operands).at(place)
        vectors = extras.read(
            k, axis, mask if isinstance(mask, PrefixMask) else None, vector_width=vector_width
        )
        results = [work.finish(s, *extra) for s, extra in zip(states, vectors, strict=True)]
        Cursor.start(work.outputs).at(place).write(k, axis, results, mask)

    if work.transposed and groups.size == 1:
        place, left = _place(k, work, 0)
        return finish(state, place, work.transposed.axis, PrefixMask(left, 1), rows)
    # The lanes share the group's rows out, from the last lane down, and finish them side by side.
    totals = StateArray(work.accumulator, rows).split(state)
    turn = groups.size - 1 - k.group_and_lane(groups)[1]
    for first in range(0, rows, groups.size):
        shared = totals[first : first + groups.size]
        mine = picked(turn, shared)
        place, left = _place(k, work, first + turn if len(shared) > 1 else first)
        finish(
            mine,
            place,
            len(place) - 1,
            (turn <= len(shared) - 1) & (left > 0),
            work.kept.vector_width,
        )
