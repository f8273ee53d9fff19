"""The normalize skeleton: a team holds its row in registers, or reads it again from cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, Slot
from rowfold.codegen.emitter import Cursor, Variable, is_fixed, stacked
from rowfold.gpu import tuning
from rowfold.gpu.codegen.thread_groups import Gpu, ThreadGroups
from rowfold.gpu.kernels.blocks import (
    Space,
    StateArray,
    flattened,
    operands,
    run_length,
    space,
    submit,
)
from rowfold.gpu.tuning import normalize as holds
from rowfold.numerics.accumulators import Element, State, Sums
from rowfold.numerics.norms import MOST_TRIES, Pass, Rescale
from rowfold.planning.elementwise import unchanged
from rowfold.planning.job import Job
from rowfold.planning.reduce import LONGEST_LANE_STEP
from rowfold.planning.views import View, ceil_div, power_of_two_below, regroup
from rowfold.planning.work import Normalization
from rowfold.scalars.complexes import choose
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import FLOAT64, DType


class NormalizeParams(NamedTuple):
    formulas: Pass
    eps: Operand
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    factors: tuple[Operand, ...]
    row_sums: tuple[Operand, ...]  # in place of column sums, where a row is one line
    parts: tuple[Operand, ...]  # of the column sums, one row for each team
    stack: tuple[Any, ...]
    rows: Space
    row: Space
    teams: ThreadGroups
    loads: int
    whole_loads: int | None  # how many need no mask; None if the row does not fit in registers
    rereads: bool
    team_count: Any
    stretch: Any  # where runs may straddle two stretches of a row, their length
    summed: DType


def _is_flat(view: View, kept: int) -> bool:
    return regroup([view], range(kept, len(view.shape)))[1] == (1,)


def _by_flat_index(views: Sequence[View], kept: int, run: int) -> tuple[Operand, ...]:
    """With two more axes: the index in the whole row, which serves a flat row alone, and the lanes."""

    def one(view: View) -> Operand:
        rank, flat = len(view.shape), _is_flat(view, kept)
        if flat:
            view = view.with_axes(kept, rank - 1, (), ())
        (operand,) = operands([view], -1, run)
        *outer, step = operand.strides
        last = (*(0,) * (rank - kept), step) if flat else (step, 0)
        return operand._replace(strides=(*outer, *last, step))

    return tuple(map(one, views))


def _may_straddle(work: Normalization) -> bool:
    """Whether only per-stretch parameters tell a row's stretches apart."""
    measured, others = work.inputs[: work.formulas.measured], work.inputs[work.formulas.measured :]
    flat = all(_is_flat(view, work.kept) for view in (*measured, *work.outputs))
    return flat and all(view.strides[-1] == 0 for view in others)


def _run_length(work: Normalization) -> int:
    x, run = work.inputs[0], run_length(work.inputs[0], -1)
    if not _may_straddle(work):
        return run
    (merged,), _ = regroup([x], range(work.kept, len(x.shape)))
    return max(run, min(run_length(merged, -1), power_of_two_below(x.shape[-1])))


def _hold(work: Normalization, runs: int, run: int, column_sums: int) -> holds.RowConfig:
    x, formulas = work.inputs[0], work.formulas
    if abs(x.strides[-1]) > LONGEST_LANE_STEP:
        return holds.of_columns(runs, x.dtype.itemsize, formulas)
    if column_sums:
        return holds.with_column_sums(runs, run, x.dtype.itemsize, column_sums)
    parameters = sum(view.strides[-1] != 0 for view in work.inputs[formulas.measured :])
    return holds.of_rows(runs, run, x.dtype.itemsize, formulas, parameters)


def plan(job: Job, work: Normalization) -> list[View]:
    x, run, formulas = work.inputs[0], _run_length(work), work.formulas
    kept, row = x.shape[: work.kept], x.shape[work.kept :]
    runs, straddles = math.prod(row) // run, row[-1] % run != 0
    column_sums = formulas.column_sums - len(work.line_sums)
    teams, loads, registers, rereads = hold = _hold(work, runs, run, column_sums)
    blocks, threads = ceil_div(math.prod(kept), teams.count), teams.threads
    terms = holds.float32_terms(runs * run, column_sums, x.dtype.itemsize)
    summed = formulas.dtype if terms else FLOAT64
    if column_sums:
        processors = job.backend.driver.processors  # type: ignore[attr-defined]
        wanted = holds.summing_blocks(hold, run, column_sums * summed.itemsize, processors)
        fewest = 1 if summed == FLOAT64 else ceil_div(blocks, terms)
        blocks = max(min(ceil_div(blocks, 4), wanted), fewest)
    parts = [job.scratch((blocks * teams.count, *row), formulas.dtype) for _ in range(column_sums)]
    whole_loads = runs // teams.size if runs <= teams.size * loads else None
    brief = x.size <= tuning.FEW_ELEMENTS and not formulas.extra_sums
    if formulas.norm.varying_width and brief and whole_loads is not None:
        # Idle loads leave the bits as they are, so one kernel serves all rows of this team.
        loads, whole_loads, registers = holds.most_loads(loads, run), 0, None
        straddles = run > 1 and len(row) > 1 and _may_straddle(work)
    arguments = NormalizeParams(
        formulas, operands([work.eps], 0, 1)[0], _by_flat_index(work.inputs, work.kept, run),
        _by_flat_index(work.outputs, work.kept, run), operands(work.factors, -1, 1),
        operands(work.line_sums, -1, 1), _by_flat_index(parts, 1, run),
        tuple(map(Slot, work.stack)), space(kept),
        space(row)._replace(total=Number(runs), run=run), teams, loads,
        whole_loads, rereads, Number(blocks * teams.count) if parts else None,
        Number(row[-1]) if straddles else None, summed,
    )  # fmt: skip
    views = [*work.inputs, *work.outputs]
    submit(job, normalize, blocks, threads, views, arguments, registers=registers)
    return parts


class _Share(NamedTuple):
    """One of a thread's runs in a row."""

    first: Value  # the flat index of its first element
    mask: Value | None

    def indices(self, k: Gpu, row: Space, lane: int = 0) -> list[Value]:
        return [*row._replace(run=1).indices(k, self.first + lane), self.first + lane]


class _Piece(NamedTuple):
    share: _Share
    cursor: Cursor
    measured: list[tuple[Any, ...]]


def _shares(
    k: Gpu, work: NormalizeParams, base: Scalar = 0, whole: bool = False
) -> Iterator[_Share]:
    _, rank = k.place_in(work.teams)
    for load in range(work.loads):
        flat = k.index(rank) + base + load * work.teams.size
        yield _Share(
            flat * k.run, None if whole or load < (work.whole_loads or 0) else flat < work.row.total
        )


def _parameters(k: Gpu, work: NormalizeParams, row: Cursor, share: _Share) -> list[tuple[Any, ...]]:
    """The inputs that are not measured, for each element of a run."""
    cursor, axis = row.part(work.formulas.measured, len(work.inputs)), len(work.rows.inner) + 1
    *_, inner, _ = indices = share.indices(k, work.row)
    values = cursor.at(indices, axis).read(k, -1, share.mask)
    if work.stretch is None:
        return values
    beyond = cursor.at(share.indices(k, work.row, k.run - 1), axis).read(k, -1, share.mask)[0]
    left = work.stretch - inner
    return [
        tuple(
            own if own.weak else choose(left > lane, own, other)
            for own, other in zip(mine, beyond, strict=True)
        )
        for lane, mine in enumerate(values)
    ]


def _prefetch(k: Gpu, work: NormalizeParams, own: Value) -> None:
    """A block that takes many rows has too few loads in flight, so it asks for the next row early."""
    varying = [
        o
        for o in work.inputs[: work.formulas.measured]
        if not all(is_fixed(s, 0) for s in o.strides[: len(work.rows.inner) + 1])
    ]
    place = work.rows.indices(k, work.rows.clamped(own))
    for share in _shares(k, work):
        inside = share._replace(
            first=primitive("minimum", share.first, (work.row.total - 1) * k.run)
        )
        k.prefetch(Cursor.start(varying).at([*place, *inside.indices(k, work.row)]))


def normalize(k: Gpu, work: NormalizeParams) -> None:
    k.run = work.row.run
    own = k.block * work.teams.count + k.place_in(work.teams)[0]
    if not work.parts:
        _normalize_row(k, work, own, None)
        return
    count = work.loads * k.run * len(work.parts)
    totals = k.variable(*[k.splat(k.constant(0, work.summed))] * count)
    with k.loop(0, work.rows.total - k.block * work.teams.count, work.team_count) as first:
        _normalize_row(k, work, first + own, totals)
    sums = iter(totals.get())
    for share in _shares(k, work):
        results = [[next(sums) for _ in work.parts] for _ in range(k.run)]
        Cursor.start(work.parts).at([own, *share.indices(k, work.row)]).write(
            k, -1, results, share.mask
        )


def _normalize_row(k: Gpu, work: NormalizeParams, own: Value, totals: Variable | None) -> None:
    formulas, teams, exists = work.formulas, work.teams, own < work.rows.total
    sums, place = formulas.sums(long=False), work.rows.indices(k, work.rows.clamped(own))
    row = Cursor.start([*stacked(work.inputs, work.stack, place[0]), *work.outputs]).at(place)

    def read(base: Scalar, whole: bool = False) -> list[_Piece]:
        cursors = [
            (s, row.at(s.indices(k, work.row), len(place))) for s in _shares(k, work, base, whole)
        ]
        return [_Piece(s, c, c.part(0, formulas.measured).read(k, -1, s.mask)) for s, c in cursors]

    held = None if work.whole_loads is None or work.rereads else read(0)
    if totals is not None:
        _prefetch(
            k, work, select(own + work.team_count < work.rows.total, own + work.team_count, own)
        )

    def sweep(visit: Callable[[list[_Piece]], None], eviction: str) -> None:
        if work.whole_loads is not None:
            return visit(held or read(0))
        step = teams.size * work.loads
        bulk = work.row.total - primitive("rem", work.row.total, step)
        for start, stop, whole in ((0, bulk, True), (bulk, work.row.total, False)):
            with k.loop(start, stop, step) as base:
                k.eviction = eviction
                pieces = read(base, whole)
                k.eviction = ""
                visit(pieces)

    def measure(rescale: Rescale) -> tuple[State, Value]:
        mine = rescale if rescale.scale is None else k.group_broadcast(teams, rescale)
        state = k.variable(*k.identity(sums))

        def absorb(pieces: list[_Piece]) -> None:
            tile = [
                Element((*values, *mine), p.share.mask) for p in pieces for values in p.measured
            ]
            state.set(sums.combine(state.get(), sums.reduce_tile(tile)))

        sweep(absorb, "evict_last")
        measures = k.group_reduce(teams, state.get(), sums.combine)
        finalized = formulas.finalize(rescale, measures, work.row.total * k.run, k.scalar(work.eps))
        values = (*finalized.rescale, *finalized.coefficients)
        each = (k.pure(v.dtype, f"tl.broadcast_to({v.ref}, ({teams.count},))") for v in values)
        return tuple(each), k.any(finalized.again)

    found, must_retry = measure(Rescale())
    latest, again, tries = k.variable(*found), k.variable(must_retry), k.variable(k.index(1))
    with k.repeat_while(again):
        found, must_retry = measure(Rescale(*latest.get()[:2]))
        latest.set(found)
        tries.set([tries.get()[0] + 1])
        again.set([must_retry & (tries.get()[0] < MOST_TRIES)])
    coefficients = k.group_broadcast(teams, latest.get()[2:])
    leads = exists & (k.place_in(teams)[1] == 0)
    Cursor.start(work.factors).at(place).write(k, -1, [coefficients], leads)
    adding = Sums(bound(unchanged), (FLOAT64,) * len(work.row_sums))
    row_sums = k.variable(*k.identity(adding))

    def apply(pieces: list[_Piece]) -> None:
        inputs, terms, together = len(work.inputs), [], holds.parameter_loads(k.run)
        for first in range(0, len(pieces), together):  # no load can move above a store
            batch = pieces[first : first + together]
            others = [_parameters(k, work, row, piece.share) for piece in batch]
            for ((_, mask), cursor, measured), rest in zip(batch, others, strict=True):
                both = zip(measured, rest, strict=True)
                results = [formulas.apply(coefficients, (*own, *other)) for own, other in both]
                cursor.part(inputs).write(k, -1, results, exists if mask is None else exists & mask)
                terms += [Element(result[len(work.outputs) :], mask) for result in results]
        if totals is not None:
            pairs = zip(totals.get(), flattened([term.values for term in terms]), strict=True)
            totals.set([a + (select(exists, b, 0) if teams.count > 1 else b) for a, b in pairs])
        elif work.row_sums:
            row_sums.set(adding.combine(row_sums.get(), adding.reduce_tile(terms)))

    sweep(apply, "evict_first")
    if work.row_sums:
        found = StateArray(adding, 1).team_total(k, teams, row_sums.get())
        Cursor.start(work.row_sums).at(place).write(k, -1, [found], leads)
