"""The norm kernel: measure a few rows, then map them while they are still in cache.

A task takes rows in groups of up to `LANES`. It sums each row of a group with vectors along the row,
then gives each row one lane, so that the division and the root are done once for the group. A second
pass over each row applies those coefficients and prefetches the next group.

A gradient also needs sums down the columns, for its weight and bias. Each task adds its rows into a
float64 row of its own, and `plan` returns these parts for a later stage to add up.
"""

from __future__ import annotations

import math
from itertools import takewhile
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, Slot, numbers
from rowfold.codegen.emitter import Cursor, is_fixed, stacked
from rowfold.codegen.retries import measure_with_retries
from rowfold.cpu.codegen.emitter import LANES
from rowfold.cpu.codegen.memory import Cpu, Stack
from rowfold.cpu.kernels.reduce import RowStates, fold, sweep_row
from rowfold.cpu.kernels.tasks import (
    Tiling,
    along,
    bytes_per_element,
    each_piece,
    each_position,
    operands,
    prefetch,
    submit,
)
from rowfold.cpu.tuning import is_long_run
from rowfold.numerics.accumulators import Element, State, Sums
from rowfold.numerics.norms import Finalized, Pass, Rescale
from rowfold.planning.elementwise import unchanged
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div, dense_strides
from rowfold.planning.work import Normalization
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Value
from rowfold.support.dtypes import FLOAT64

_GROUP_ELEMENTS = 2048  # larger groups share more of the work after the sums, but take more cache
_MOST_SUMMING_TASKS = 32  # each leaves a row of partial sums for a later stage to add
_SUMMING_TASK_BYTES = 1 << 18  # the least that is worth such a row
_APART = 520  # a page between tasks' sums, or prefetchers take cache lines from the other thread


class NormalizeParams(NamedTuple):
    formulas: Pass
    long: bool  # rows are long enough to need the more careful sums
    eps: Operand
    inputs: tuple[Operand, ...]  # the first `formulas.measured` are summed; the rest are parameters
    outputs: tuple[Operand, ...]
    factors: tuple[Operand, ...]  # where to keep each row's coefficients, if anywhere
    parts: tuple[Operand, ...]  # of the column sums, one row for each task
    segment_sums: tuple[
        Operand, ...
    ]  # in place of column sums: their terms, summed along the last axis
    stack: tuple[Any, ...]  # addresses that the first input takes in turn, along the first axis
    lengths: tuple[Any, ...]  # of a row's axes
    width: Any  # elements in a row


def plan(job: Job, work: Normalization) -> list[View]:
    kept, row = work.inputs[0].shape[: work.kept], work.inputs[0].shape[work.kept :]
    width = math.prod(row)
    group = min(max(1, _GROUP_ELEMENTS // width), LANES)
    row_bytes = width * bytes_per_element([*work.inputs, *work.outputs])
    tasks, column_sums = None, work.formulas.column_sums - len(work.segment_sums)
    if column_sums:
        groups = math.prod(kept[:-1]) * ceil_div(kept[-1], group)
        rows, fewest_rows = math.prod(kept), 16 if width <= 8192 else 64  # for each task
        wanted = min(
            rows // fewest_rows, rows * row_bytes // _SUMMING_TASK_BYTES, _MOST_SUMMING_TASKS
        )
        tasks = ceil_div(groups, ceil_div(groups, max(wanted, 1)))
    padded = (job.scratch((tasks or 0, width + _APART), FLOAT64) for _ in range(column_sums))
    parts = [view.with_axes(1, 2, row, dense_strides(row)) for view in padded]
    arguments = NormalizeParams(
        formulas=work.formulas,
        long=is_long_run(width // 4, False),
        eps=operands([work.eps], 0)[0],
        inputs=operands(work.inputs, -1),
        outputs=operands(work.outputs, -1),
        factors=operands(work.factors, work.kept - 1),
        parts=operands([view.with_axes(1, 1, kept, (0,) * len(kept)) for view in parts], -1),
        segment_sums=operands(work.segment_sums, -1),
        stack=tuple(map(Slot, work.stack)),
        lengths=numbers(row),
        width=Number(width),
    )
    submit(job, normalize_rows, kept, group, row_bytes, arguments, tasks=tasks)
    return parts


class _Latest(NamedTuple):
    """The outcome of measuring a group, on the stack, with a lane for each row."""

    coefficients: Stack
    rescales: Stack

    def rescale(self) -> Rescale:
        return Rescale(*self.rescales[0])

    def update(self, outcome: Finalized) -> None:
        self.coefficients[0], self.rescales[0] = outcome.coefficients, outcome.rescale


def normalize_rows(k: Cpu, task: Value, tiling: Tiling, work: NormalizeParams) -> None:
    formulas, across = work.formulas, len(tiling.sizes) - 1
    sums = formulas.sums(work.long)
    states, rescales = RowStates(k, sums), Stack(k, [formulas.dtype] * 2, 1)

    starts = Cursor.start(work.parts).moved(0, task).offsets
    parts = Cursor(tuple(part._replace(strides=part.strides[1:]) for part in work.parts), starts)

    def clear(columns: list[Value], mask: Value | None) -> None:
        for part, start in zip(work.parts, starts, strict=True):
            k.write(part, start + columns[0], 1, [k.constant(0, FLOAT64)], mask)

    if work.parts:
        along(k, work.width, 1, clear)

    with each_piece(k, task, tiling) as (indices, count):
        inputs = stacked(work.inputs, work.stack, indices[0])
        group = Cursor.start([*inputs, *work.outputs, *work.segment_sums]).at(indices)
        group = Cursor.joined([group, parts])

        def measure(rescale: Rescale) -> Finalized:
            with k.loop(0, count) as row:
                cursor = group.part(0, formulas.measured).moved(across, row)
                own = rescale if rescale.scale is None else rescales.lane(row)
                states.rows[row] = sweep_row(k, sums, cursor, work.lengths, own)
            finalized = formulas.finalize(rescale, states.merged(), work.width, k.scalar(work.eps))
            return finalized._replace(again=k.any(finalized.again & k.first_lanes(count)))

        def keep(first: Finalized) -> _Latest:
            latest = _Latest(Stack(k, [value.dtype for value in first.coefficients], 1), rescales)
            latest.update(first)
            return latest

        coefficients = measure_with_retries(k, measure, keep).coefficients
        Cursor.start(work.factors).at(indices).write(
            k, across, [coefficients[0]], k.first_lanes(count)
        )
        with k.loop(0, count) as row:
            own = coefficients.lane(row)
            _map_row(k, work, group.moved(across, row), own, across, count)


def _map_row(
    k: Cpu, work: NormalizeParams, row: Cursor, own: State, across: int, ahead: Value
) -> None:
    """`row` has the inputs, the outputs, and then the parts or the line sums."""
    formulas, inputs, outputs = work.formulas, len(work.inputs), len(work.outputs)
    axis = across + len(work.lengths)
    adding = Sums(bound(unchanged), (FLOAT64,) * formulas.column_sums)
    # A line sum may cover several axes, the last ones along which its stride is 0.
    strides = work.segment_sums[0].strides[across + 1 : axis] if work.segment_sums else ()
    outer = len(work.lengths) - 1 - len([*takewhile(lambda s: is_fixed(s, 0), strides[::-1])])

    with each_position(k, row, across + 1, work.lengths[:outer]) as start:
        totals = k.variable(*k.identity(adding))
        with each_position(k, start, across + 1 + outer, work.lengths[outer:-1]) as line:

            def apply(starts: list[Value], mask: Value | None) -> None:
                places = [line.moved(axis, start) for start in starts]
                for place in places:
                    # Reading the next rows while these are written keeps memory busy.
                    prefetch(k, place.part(0, formulas.measured).moved(across, ahead), axis)
                reads = [place.part(0, inputs).read(k, axis, mask)[0] for place in places]
                terms = []
                for place, values in zip(places, reads, strict=True):
                    results = formulas.apply(own, values)
                    terms.append(Element(results[outputs:], mask))
                    place.part(inputs, inputs + outputs).write(k, axis, [results], mask)
                    if work.parts:
                        parts = place.part(inputs + outputs)
                        sums = adding.combine(parts.read(k, axis, mask)[0], results[outputs:])
                        parts.write(k, axis, [sums], mask)
                if work.segment_sums:
                    totals.set(adding.combine(totals.get(), adding.reduce_tile(terms)))

            along(k, work.lengths[-1], 2, apply)
        if work.segment_sums:
            total = totals.get()
            for _ in range(LANES.bit_length() - 1):
                total = fold(k, adding, total, total)
            start.part(inputs + outputs).write(k, axis, [total])
