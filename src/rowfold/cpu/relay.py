"""How the chunks of one scan hand their state on: in order, each task waiting for the one before."""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.cpu import atomics
from rowfold.cpu.emitter import LANES
from rowfold.cpu.memory import Cpu, Stack
from rowfold.cpu.tasks import operands
from rowfold.dtypes import INT64
from rowfold.formulas.statistics import Statistic
from rowfold.formulas.values import Scalar, Value, primitive, select
from rowfold.planning.arguments import Number, Operand
from rowfold.planning.emitter import Cursor
from rowfold.planning.gather import clear
from rowfold.planning.job import Job


class Relay(NamedTuple):
    """For each row or panel: how many chunks are totalled, and their state."""

    done: Operand
    states: tuple[Operand, ...]
    lines: Any

    def exchange(
        self, k: Cpu, task: Value, chunk: Value, statistic: Statistic, totals: Stack, count: Scalar
    ) -> None:
        """Replace the chunk's own `totals` by the state before it."""
        line = primitive("rem", task, self.lines)
        (offset,) = Cursor.start([self.done]).moved(0, line).offsets
        address = self.done.base + k.index(offset) * 8
        with k.as_long_as(lambda: atomics.load(k, address) != chunk):
            atomics.give_way(k)
        with k.loop(0, count) as vector:
            place = Cursor.start(self.states).at([line, vector * LANES])
            pairs = zip(k.identity(statistic), place.read(k, -1)[0], strict=True)
            before = tuple(select(chunk == 0, nothing, stored) for nothing, stored in pairs)
            place.write(k, -1, [statistic.combine(before, totals[vector])])
            totals[vector] = before
        atomics.store(k, address, chunk + 1)


def plan_relay(job: Job, statistic: Statistic, lines: int, columns: int) -> Relay:
    done = job.scratch((lines, 8), INT64).sliced(1, 0, 1)  # a cache line each
    clear(job, done)
    states = [job.scratch((lines, max(columns, LANES)), part.dtype) for part in statistic.identity]
    return Relay(operands([done], -1)[0], operands(states, -1), Number(lines))
