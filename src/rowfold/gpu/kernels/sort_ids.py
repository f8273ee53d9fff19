"""Sorts a few ids in one launch, by counting for each how many come before it.

The items are the ids, and then one boundary for each row of the table. A warp takes a few items. Its
lanes stride through all the ids, counting those that sort earlier, and add their counts up. An id's
count is its place in the order, and a boundary's is where its row's ids start. The work is quadratic.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor
from rowfold.codegen.segments import bounded_label
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.gpu.kernels.launch import operands, submit
from rowfold.gpu.kernels.states import picked
from rowfold.gpu.tuning import TINY_GROUPS
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div
from rowfold.scalars.values import Value, select

_ITEMS = 8  # for each thread group, which share the loads of the ids
_LOADS = 4  # ids in flight for each lane


class SortParams(NamedTuple):
    ids: Operand
    sorted: Operand  # the ids' positions in order, then where each row's start
    count: Any  # of the ids
    rows: Any  # of the table


def plan(job: Job, ids: View, rows: int, both: View) -> None:
    items, groups = ids.size + rows + 1, TINY_GROUPS
    source, target = operands([ids, both], 0, 1)
    params = SortParams(ids=source, sorted=target, count=Number(ids.size), rows=Number(rows))
    submit(
        job, sort_ids, ceil_div(items, groups.count * _ITEMS), groups.threads, [ids, both], params
    )


def sort_ids(k: GpuEmitter, work: SortParams) -> None:
    groups, count = TINY_GROUPS, work.count
    group, lane = k.group_and_lane(groups)

    def key(position: Value, row: Value) -> Value:
        """Rises with the id, and then with its position. Bad ids stay just outside the range."""
        (number,) = Cursor.start([work.ids]).moved(0, position).read(k, 0, position < count)[0]
        return select(
            position < count, bounded_label(number, work.rows) * count + position, row * count
        )

    first = (k.block * groups.count + group) * _ITEMS
    keys = [key(first + n, first + n - count) for n in range(_ITEMS)]
    earlier = k.variable(*[k.splat(k.index(0))] * _ITEMS)
    with k.loop(0, count, groups.size * _LOADS) as base:
        others = [key(base + lane + n * groups.size, work.rows + 1) for n in range(_LOADS)]
        counts = zip(earlier.get(), keys, strict=True)
        earlier.set([sum((k.index(key < own) for key in others), before) for before, own in counts])
    totals = k.group_reduce(groups, earlier.get(), lambda a, b: tuple(map(operator.add, a, b)))
    item = first + lane
    (place,) = picked(lane, [(total,) for total in k.group_broadcast(groups, totals)])
    target = Cursor.start([work.sorted]).moved(0, select(item < count, place, item))
    exists = (lane < _ITEMS) & (item <= count + work.rows)
    target.write(k, 0, [[select(item < count, item, place)]], exists)
