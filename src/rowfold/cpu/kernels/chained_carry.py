"""How the chunks of one scan hand their state on: in order, each task waiting for the one before."""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor
from rowfold.cpu.codegen import atomics
from rowfold.cpu.codegen.emitter import LANES
from rowfold.cpu.codegen.memory import Cpu, Stack
from rowfold.cpu.kernels.tasks import operands
from rowfold.numerics.accumulators import Accumulator
from rowfold.planning.elementwise import clear
from rowfold.planning.job import Job
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import INT64


class ChainedCarry(NamedTuple):
    """For each row or panel: how many chunks are totalled, and their state."""

    done: Operand
    states: tuple[Operand, ...]
    lines: Any

    def exchange(
        self,
        k: Cpu,
        task: Value,
        chunk: Value,
        accumulator: Accumulator,
        totals: Stack,
        count: Scalar,
    ) -> None:
        """Replace the chunk's own `totals` by the state before it."""
        line = primitive("rem", task, self.lines)
        (offset,) = Cursor.start([self.done]).moved(0, line).offsets
        address = self.done.base + k.index(offset) * 8
        with k.as_long_as(lambda: atomics.load(k, address) != chunk):
            atomics.give_way(k)
        with k.loop(0, count) as vector:
            place = Cursor.start(self.states).at([line, vector * LANES])
            pairs = zip(k.identity(accumulator), place.read(k, -1)[0], strict=True)
            before = tuple(select(chunk == 0, nothing, stored) for nothing, stored in pairs)
            place.write(k, -1, [accumulator.combine(before, totals[vector])])
            totals[vector] = before
        atomics.store(k, address, chunk + 1)


def plan_chained_carry(
    job: Job, accumulator: Accumulator, lines: int, columns: int
) -> ChainedCarry:
    done = job.scratch((lines, 8), INT64).sliced(1, 0, 1)  # a cache line each
    clear(job, done)
    states = [
        job.scratch((lines, max(columns, LANES)), part.dtype) for part in accumulator.identity
    ]
    return ChainedCarry(operands([done], -1)[0], operands(states, -1), Number(lines))
