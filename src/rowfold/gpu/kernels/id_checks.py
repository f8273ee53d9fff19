"""The alarm that a bad id raises: a flag in host memory, which a later call finds set.

A kernel that loads from virtual views ends by checking their ids, a few in each of its first blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, operand
from rowfold.codegen.emitter import Cursor, Vector
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.gpu.kernels.indexing import IndexSpace, index_space
from rowfold.planning.job import Job
from rowfold.planning.views import regroup
from rowfold.planning.work import Lookup
from rowfold.scalars.values import Scalar, Value, convert
from rowfold.support.dtypes import INT32


def alarm_of(job: Job) -> Number:
    return Number(job.backend.driver.alarm_address, wide=True)  # type: ignore[attr-defined]


def raise_alarm(k: GpuEmitter, alarm: Value, where: Value, status: Scalar = 1) -> None:
    k.store(Vector(alarm, INT32, 0, 0), [convert(k, status, INT32)], where)


class IdCheck(NamedTuple):
    ids: Operand
    space: IndexSpace
    rows: Any  # in the table
    threads: Any  # in the launch, or as many as there are ids
    alarm: Any

    @staticmethod
    def of(job: Job, lookup: Lookup, threads: int) -> IdCheck:
        (ids,), _ = regroup([lookup.ids], range(len(lookup.ids.shape)))
        return IdCheck(
            ids=operand(ids, -1, ()),
            space=index_space(ids.shape),
            rows=Number(lookup.rows, wide=True),
            threads=Number(min(threads, ids.size)),
            alarm=alarm_of(job),
        )


def with_id_checks(
    k: GpuEmitter,
    skeleton: Callable[..., None],
    arguments: Sequence[Any],
    checks: Sequence[IdCheck],
) -> None:
    skeleton(k, *arguments)
    for check in checks:
        with k.loop(k.block * k.threads, check.space.total, check.threads) as first:
            place = check.space.indices(k, check.space.clamped(first + k.thread))
            (offset,) = Cursor.start([check.ids]).at(place).offsets
            raise_alarm(k, check.alarm, k.splat(~k.checked_id(check.ids, offset, check.rows)[1]))
