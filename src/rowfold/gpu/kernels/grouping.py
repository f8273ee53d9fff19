"""Orders a few ids in one launch, by counting for each how many come before it."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor
from rowfold.gpu.codegen.thread_groups import Gpu
from rowfold.gpu.kernels.blocks import operands, picked, submit
from rowfold.gpu.tuning import TINY_TEAMS
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div
from rowfold.scalars.values import Value, primitive, select
from rowfold.support.dtypes import INT32, INT64

_ITEMS = 8  # for each team, which share the loads of the ids


class GroupingParams(NamedTuple):
    ids: Operand
    sorted: Operand  # the ids' positions in order, then where each row's start
    count: Any
    rows: Any


def plan(job: Job, ids: View, rows: int) -> tuple[View, View]:
    items, teams = ids.size + rows + 1, TINY_TEAMS
    both = job.scratch((items,), INT32)
    source, target = operands([ids, both], 0, 1)
    arguments = GroupingParams(source, target, Number(ids.size), Number(rows))
    submit(job, group, ceil_div(items, teams.count * _ITEMS), teams.threads, [ids, both], arguments)
    return both.sliced(0, 0, ids.size), both.sliced(0, ids.size, items)


def group(k: Gpu, work: GroupingParams) -> None:
    teams, count = TINY_TEAMS, work.count
    team, rank = k.place_in(teams)

    def key(position: Value, row: Value) -> Value:
        """Rises with the id, and then with its position. Bad ids stay just outside the range."""
        (number,) = Cursor.start([work.ids]).moved(0, position).read(k, 0, position < count)[0]
        bounded = primitive("minimum", primitive("maximum", number.astype(INT64), -1), work.rows)
        return select(position < count, k.index(bounded) * count + position, row * count)

    first = (k.block * teams.count + team) * _ITEMS
    keys = [key(first + n, first + n - count) for n in range(_ITEMS)]
    earlier = k.variable(*[k.splat(k.index(0))] * _ITEMS)
    with k.loop(0, count, teams.size * 4) as base:
        others = [key(base + rank + n * teams.size, work.rows + 1) for n in range(4)]
        counts = zip(earlier.get(), keys, strict=True)
        earlier.set([sum((k.index(key < own) for key in others), before) for before, own in counts])
    totals = k.group_reduce(teams, earlier.get(), lambda a, b: tuple(map(operator.add, a, b)))
    item = first + rank
    (place,) = picked(rank, [(total,) for total in k.group_broadcast(teams, totals)])
    target = Cursor.start([work.sorted]).moved(0, select(item < count, place, item))
    exists = (rank < _ITEMS) & (item <= count + work.rows)
    target.write(k, 0, [[select(item < count, item, place)]], exists)
