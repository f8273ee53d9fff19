"""The normalize skeleton: measure a few rows, then map them while they are still in cache."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rowfold.cpu.emitter import LANES
from rowfold.cpu.memory import Cpu, Stack
from rowfold.cpu.reduce import RowStates, is_long_run, sweep_row
from rowfold.cpu.tasks import (
    Tiling,
    along,
    bytes_per_element,
    each_piece,
    each_position,
    operands,
    prefetch,
    submit,
)
from rowfold.dtypes import FLOAT64
from rowfold.formulas.norms import MOST_GUESSES, Guess, Pass, Settled
from rowfold.formulas.values import Value
from rowfold.planning.arguments import Number, Operand, Slot, numbers
from rowfold.planning.backend import Normalization
from rowfold.planning.emitter import Cursor, stacked
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div

_GROUP_ELEMENTS = 2048


class Arguments(NamedTuple):
    formulas: Pass
    long: bool
    eps: Operand
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    factors: tuple[Operand, ...]
    parts: tuple[Operand, ...]  # of the column sums, one row for each task
    stack: tuple[Any, ...]
    lengths: tuple[Any, ...]
    width: Any


def plan(job: Job, work: Normalization) -> list[View]:
    kept, row = work.inputs[0].shape[: work.kept], work.inputs[0].shape[work.kept :]
    width = math.prod(row)
    group = min(max(1, _GROUP_ELEMENTS // width), LANES)
    row_bytes = width * bytes_per_element([*work.inputs, *work.outputs])
    tasks = None
    if work.formulas.column_sums:
        groups = math.prod(kept[:-1]) * ceil_div(kept[-1], group)
        wanted = min(
            math.prod(kept) // (16 if width <= 8192 else 64), math.prod(kept) * row_bytes >> 18, 32
        )
        tasks = ceil_div(groups, ceil_div(groups, max(wanted, 1)))
    parts = [job.scratch((tasks or 0, *row), FLOAT64) for _ in range(work.formulas.column_sums)]
    arguments = Arguments(
        work.formulas, is_long_run(width // 4, False), operands([work.eps], 0)[0],
        operands(work.inputs, -1), operands(work.outputs, -1), operands(work.factors, work.kept - 1),
        operands(parts, -1), tuple(map(Slot, work.stack)), numbers(row), Number(width),
    )  # fmt: skip
    submit(job, normalize_rows, kept, group, row_bytes, arguments, tasks=tasks)
    return parts


def normalize_rows(k: Cpu, task: Value, tiling: Tiling, work: Arguments) -> None:
    formulas, across = work.formulas, len(tiling.sizes) - 1
    axis = across + len(work.lengths)
    sums = formulas.sums(work.long)
    states, guesses = RowStates(k, sums), Stack(k, [formulas.dtype] * 2, 1)

    inputs, outputs = len(work.inputs), len(work.outputs)
    parts = Cursor.start(work.parts).moved(0, task)
    if work.parts:
        # With the axes of the other operands, so that they all move together.
        lined_up = (
            part._replace(strides=(0,) * (across + 1) + part.strides[1:]) for part in work.parts
        )
        parts = Cursor(tuple(lined_up), parts.offsets)
        with k.loop(0, work.width) as column:
            for part, offset in zip(parts.operands, parts.offsets, strict=True):
                k.put(part.base, offset + column, k.constant(0, FLOAT64))

    with each_piece(k, task, tiling) as (indices, count):
        group = Cursor.start([*stacked(work.inputs, work.stack, indices[0]), *work.outputs]).at(
            indices
        )
        group = Cursor(group.operands + parts.operands, group.offsets + parts.offsets)

        def measure(guess: Guess) -> Settled:
            with k.loop(0, count) as row:
                cursor = group.part(0, formulas.measured).moved(across, row)
                own = guess if guess.scale is None else guesses.lane(row)
                states.rows[row] = sweep_row(k, sums, cursor, work.lengths, own)
            settled = formulas.settle(guess, states.merged(), work.width, k.scalar(work.eps))
            return settled._replace(again=k.any(settled.again & k.first_lanes(count)))

        settled = measure(Guess())
        coefficients = Stack(k, [value.dtype for value in settled.coefficients], 1)
        coefficients[0], guesses[0] = settled.coefficients, settled.guess
        again, tries = k.variable(settled.again), k.variable(k.index(1))
        with k.repeat_while(again):
            settled = measure(Guess(*guesses[0]))
            coefficients[0], guesses[0] = settled.coefficients, settled.guess
            tries.set([tries.get()[0] + 1])
            again.set([settled.again & (tries.get()[0] < MOST_GUESSES)])

        Cursor.start(work.factors).at(indices).write(
            k, across, [coefficients[0]], k.first_lanes(count)
        )
        with k.loop(0, count) as row:
            own = coefficients.lane(row)
            with each_position(k, group.moved(across, row), across + 1, work.lengths[:-1]) as line:

                def apply(starts: list[Value], mask: Value | None) -> None:
                    places = [line.moved(axis, start) for start in starts]
                    for place in places:
                        # Reading the next rows while these are written keeps memory busy.
                        prefetch(k, place.part(0, formulas.measured).moved(across, count), axis)
                    reads = [place.part(0, inputs).read(k, axis, mask)[0] for place in places]
                    for place, values in zip(places, reads, strict=True):
                        results = formulas.apply(own, values)
                        (totals,) = place.part(inputs + outputs).read(k, axis, mask)
                        totals = tuple(
                            a + b for a, b in zip(totals, results[outputs:], strict=True)
                        )
                        place.part(inputs).write(k, axis, [results[:outputs] + totals], mask)

                along(k, work.lengths[-1], 2, apply)
