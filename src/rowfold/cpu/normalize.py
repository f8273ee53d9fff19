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
    submit,
)
from rowfold.formulas.norms import MOST_GUESSES, Guess, Pass, Settled
from rowfold.formulas.values import Value
from rowfold.planning.arguments import Number, Operand, numbers
from rowfold.planning.backend import Normalization
from rowfold.planning.emitter import Cursor, is_fixed
from rowfold.planning.job import Job

_GROUP_ELEMENTS = 2048


class Arguments(NamedTuple):
    formulas: Pass
    long: bool
    eps: Operand
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    lengths: tuple[Any, ...]
    width: Any


def plan(job: Job, work: Normalization) -> None:
    shape = work.inputs[0].shape
    width = math.prod(shape[work.kept :])
    arguments = Arguments(
        work.formulas, is_long_run(width // 4, False), operands([work.eps], 0)[0],
        operands(work.inputs, -1), operands(work.outputs, -1),
        numbers(shape[work.kept :]), Number(width),
    )  # fmt: skip
    rows = min(max(1, _GROUP_ELEMENTS // width), LANES)
    row_bytes = width * bytes_per_element([*work.inputs, *work.outputs])
    submit(job, normalize_rows, shape[: work.kept], rows, row_bytes, arguments)


def normalize_rows(k: Cpu, task: Value, tiling: Tiling, work: Arguments) -> None:
    formulas, across = work.formulas, len(tiling.sizes) - 1
    axis = across + len(work.lengths)
    sums = formulas.sums(work.long)
    states, guesses = RowStates(k, sums), Stack(k, [formulas.dtype] * 2, 1)

    with each_piece(k, task, tiling) as (indices, count):
        group = Cursor.start([*work.inputs, *work.outputs]).at(indices)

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

        with k.loop(0, count) as row:
            own = coefficients.lane(row)
            with each_position(k, group.moved(across, row), across + 1, work.lengths[:-1]) as line:

                def apply(starts: list[Value], mask: Value | None) -> None:
                    places = [line.moved(axis, start) for start in starts]
                    for place in places:
                        _prefetch(k, place.part(0, formulas.measured).moved(across, count), axis)
                    inputs = [p.part(0, len(work.inputs)).read(k, axis, mask)[0] for p in places]
                    for place, values in zip(places, inputs, strict=True):
                        results = formulas.apply(own, values)
                        place.part(len(work.inputs)).write(k, axis, [results], mask)

                along(k, work.lengths[-1], 2, apply)


def _prefetch(k: Cpu, cursor: Cursor, axis: int) -> None:
    """Reading the next rows while these are written keeps memory busy in both directions."""
    for operand, offset in zip(cursor.operands, cursor.offsets, strict=True):
        if operand.kind == "memory" and is_fixed(operand.strides[axis], 1):
            k.prefetch(operand.base, offset * operand.dtype.itemsize)
