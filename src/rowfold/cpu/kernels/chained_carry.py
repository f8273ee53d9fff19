"""How the chunks of a long scan pass their carry on, from task to task.

Each sequence (a row, or a panel of columns) has a counter and a running total in scratch memory. The
task for chunk n spins until the counter reads n, takes the total as its carry, adds its own chunk's
total, and stores n + 1. Tasks start in order, chunk by chunk, so the one it waits for is already
running. Totals always combine in the same order, whichever threads take the tasks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor
from rowfold.cpu.codegen import atomics
from rowfold.cpu.codegen.emitter import LANES
from rowfold.cpu.codegen.memory import Stack
from rowfold.cpu.codegen.tables import Cpu
from rowfold.cpu.kernels.tasks import operands
from rowfold.numerics.accumulators import Accumulator
from rowfold.planning.elementwise import clear
from rowfold.planning.job import Job
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import INT64


class ChainedCarry(NamedTuple):
    done: Operand  # for each sequence, how many chunks its total includes
    states: tuple[Operand, ...]  # for each sequence, that total
    sequences: Any  # how many; task = chunk * sequences + sequence

    def exchange(
        self,
        k: Cpu,
        *,
        task: Value,
        chunk: Value,
        accumulator: Accumulator,
        totals: Stack,
        vectors: Scalar,
    ) -> None:
        """Publish the chunk's own `totals`, and replace them by its carry."""
        sequence = primitive("rem", task, self.sequences)
        (offset,) = Cursor.start([self.done]).moved(0, sequence).offsets
        address = self.done.base + k.index(offset) * INT64.itemsize
        with k.as_long_as(lambda: atomics.load(k, address) != chunk):
            atomics.yield_thread(k)
        with k.loop(0, vectors) as vector:
            place = Cursor.start(self.states).at([sequence, vector * LANES])
            pairs = zip(k.identity(accumulator), place.read(k, -1)[0], strict=True)
            carry = tuple(select(chunk == 0, identity, stored) for identity, stored in pairs)
            place.write(k, -1, [accumulator.combine(carry, totals[vector])])
            totals[vector] = carry
        atomics.store(k, address, chunk + 1)


def plan_chained_carry(
    job: Job, accumulator: Accumulator, sequences: int, columns: int
) -> ChainedCarry:
    done = job.scratch((sequences, 8), INT64).sliced(1, 0, 1)  # a cache line each
    clear(job, done)
    states = [
        job.scratch((sequences, max(columns, LANES)), part.dtype) for part in accumulator.identity
    ]
    return ChainedCarry(
        done=operands([done], -1)[0], states=operands(states, -1), sequences=Number(sequences)
    )
