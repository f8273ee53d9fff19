"""The normalize skeleton: a team holds its row in registers, or reads it again from cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rowfold.formulas.norms import MOST_GUESSES, Guess, Pass
from rowfold.formulas.statistics import Element, State
from rowfold.formulas.values import Scalar, Value
from rowfold.gpu import tuning
from rowfold.gpu.blocks import Space, operands, run_length, space, submit
from rowfold.gpu.memory import Gpu, Teams
from rowfold.planning.arguments import Operand
from rowfold.planning.backend import Normalization
from rowfold.planning.emitter import Cursor
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div


class Arguments(NamedTuple):
    formulas: Pass
    eps: Operand
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    rows: Space
    row: Space
    teams: Teams
    loads: int
    whole_loads: int | None  # how many need no mask; None if the row does not fit in registers


def plan(job: Job, work: Normalization) -> None:
    shape, run = work.inputs[0].shape, run_length(work.inputs[0], -1)
    rows, runs = math.prod(shape[: work.kept]), math.prod(shape[work.kept :]) // run
    teams, loads = tuning.norm_teams(runs, run, work.formulas.measured)
    fits = runs <= teams.columns * loads
    arguments = Arguments(
        work.formulas, operands([work.eps], 0, 1)[0], operands(work.inputs, -1, run),
        operands(work.outputs, -1, run), space(shape[: work.kept]), space(shape[work.kept :], run),
        teams, loads, runs // teams.columns if fits else None,
    )  # fmt: skip
    blocks, threads = ceil_div(rows, teams.rows), teams.rows * teams.columns
    submit(job, normalize, blocks, threads, [*work.inputs, *work.outputs], arguments)


class _Piece(NamedTuple):
    """One run of a thread's share of a row."""

    cursor: Cursor
    mask: Value | None
    measured: list[tuple[Any, ...]]


def normalize(k: Gpu, work: Arguments) -> None:
    formulas, teams, k.run = work.formulas, work.teams, work.row.run
    sums = formulas.sums(long=False)
    team, rank = k.place_in(teams)
    own = k.block * teams.rows + team
    place = work.rows.indices(k, work.rows.clamped(own))
    row = Cursor.start([*work.inputs, *work.outputs]).at(place)

    def read(base: Scalar) -> list[_Piece]:
        pieces = []
        for load in range(work.loads):
            flat = k.index(rank) + (base + load * teams.columns)
            mask = None if load < (work.whole_loads or 0) else flat < work.row.total
            cursor = row.at(work.row.indices(k, flat), len(place))
            pieces.append(_Piece(cursor, mask, cursor.part(0, formulas.measured).read(k, -1, mask)))
        return pieces

    held = None if work.whole_loads is None else read(0)

    def sweep(visit: Callable[[list[_Piece]], None], eviction: str) -> None:
        if held is not None:
            return visit(held)
        with k.loop(0, work.row.total, teams.columns * work.loads) as base:
            k.eviction = eviction
            pieces = read(base)
            k.eviction = ""
            return visit(pieces)

    def measure(guess: Guess) -> tuple[State, Value]:
        mine = guess if guess.scale is None else k.to_members(teams, guess)
        state = k.variable(*k.identity(sums))

        def absorb(pieces: list[_Piece]) -> None:
            tile = [Element((*values, *mine), p.mask) for p in pieces for values in p.measured]
            state.set(sums.combine(state.get(), sums.summarize(tile)))

        sweep(absorb, "evict_last")
        totals = k.team_totals(teams, state.get(), sums.combine)
        settled = formulas.settle(guess, totals, work.row.total * k.run, k.scalar(work.eps))
        values = (*settled.guess, *settled.coefficients)
        each = (k.pure(v.dtype, f"tl.broadcast_to({v.ref}, ({teams.rows},))") for v in values)
        return tuple(each), k.any(settled.again)

    found, unsettled = measure(Guess())
    latest, again, tries = k.variable(*found), k.variable(unsettled), k.variable(k.index(1))
    with k.repeat_while(again):
        found, unsettled = measure(Guess(*latest.get()[:2]))
        latest.set(found)
        tries.set([tries.get()[0] + 1])
        again.set([unsettled & (tries.get()[0] < MOST_GUESSES)])
    coefficients = k.to_members(teams, latest.get()[2:])

    def apply(pieces: list[_Piece]) -> None:
        inputs = len(work.inputs)
        others = [p.cursor.part(formulas.measured, inputs).read(k, -1, p.mask) for p in pieces]
        for (cursor, mask, measured), rest in zip(pieces, others, strict=True):
            pairs = zip(measured, rest, strict=True)
            results = [formulas.apply(coefficients, (*first, *second)) for first, second in pairs]
            exists = own < work.rows.total
            cursor.part(inputs).write(k, -1, results, exists if mask is None else exists & mask)

    sweep(apply, "evict_first")
