"""The row kernel: a thread group makes several passes over its row.

A row is all the elements that are reduced or scanned together; `row_places.py` says which of them a
lane takes. In a pass, each lane computes its elements and reduces them, and the group merges the
lanes' states. Every lane then finishes those into row values, such as a mean, for the next pass.

A round is as many vectors as the group loads at once. A row that fits in one round stays in registers,
so memory is read once. What stays is the last value that later passes share, such as x + skip in place
of both, so no map is computed twice. A longer row is streamed in each pass, after the first from the
L2 cache.

A gradient also needs sums down the columns, for its weight and bias. Then each group loops over many
rows, keeps its sums in registers, and writes them at the end as one row of `parts`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, Slot
from rowfold.codegen.emitter import Cursor, Variable, is_fixed, stacked
from rowfold.codegen.rows import RowWalk, Values, accumulator_of
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.gpu.kernels.indexing import IndexSpace, index_space
from rowfold.gpu.kernels.launch import access_bytes, submit
from rowfold.gpu.kernels.read_ahead import streams_of
from rowfold.gpu.kernels.row_layouts import layout_of
from rowfold.gpu.kernels.row_places import Place, RowLayout, by_flat_index
from rowfold.gpu.kernels.states import StateArray, flattened
from rowfold.gpu.tuning import rows as row_tuning
from rowfold.numerics.accumulators import Accumulator, Element, State, Sums, tree
from rowfold.numerics.bodies import Scan
from rowfold.numerics.passes import KEEP_ALL, KEEP_NONE, Pass, Schedule
from rowfold.planning.elementwise import unchanged
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div
from rowfold.planning.work import Rows
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import FLOAT64, DType

_FEWEST_SUMMED_ROWS = 4  # for each group, since it leaves a whole row of partial column sums


class RowParams(NamedTuple):
    schedule: Schedule
    loads: tuple[Operand, ...]
    outputs: tuple[Operand, ...]  # the body's further outputs are terms of the sums below
    parts: tuple[Operand, ...]  # of the column sums, one row for each group
    segment_sums: tuple[
        Operand, ...
    ]  # in place of column sums, where a row has one weight throughout
    stack: tuple[Any, ...]  # for many arrays in one launch: their addresses, along the first axis
    rows: IndexSpace  # the kept axes
    layout: RowLayout
    group_count: Any  # for each sample, if each takes many rows
    sample_rows: Any  # if there are several samples, each with column sums of its own
    sum_dtype: DType  # of the column sums


def plan(job: Job, work: Rows) -> list[View]:
    """Returns the partial column sums, if any, for a later launch to add up."""
    x, body, schedule, sums = work.lead, work.body, work.schedule(KEEP_ALL), work.column_sums
    kept, row = x.shape[: work.kept], x.shape[work.kept :]
    layout, config = layout_of(work, schedule)
    groups, grain = layout.groups, layout.grain
    if config.rereads or layout.unmasked_loads is None:
        schedule = work.schedule(KEEP_NONE)

    sample_rows = math.prod(kept) // work.samples
    blocks, sum_dtype, parts = ceil_div(sample_rows, groups.count), FLOAT64, []
    if sums:  # few blocks leave few parts, but a float32 sum may take only `terms` rows
        dtype = body.dtypes[body.outputs[-1]]
        terms = row_tuning.float32_terms(math.prod(row), sums, x.dtype.itemsize)
        sum_dtype = dtype if terms else FLOAT64
        processors = job.backend.driver.processors  # type: ignore[attr-defined]
        wanted = row_tuning.summing_blocks(config, grain, sums * sum_dtype.itemsize, processors)
        fewest = 1 if sum_dtype == FLOAT64 else ceil_div(blocks, terms)
        blocks = min(ceil_div(blocks, _FEWEST_SUMMED_ROWS), wanted // work.samples)
        blocks = work.samples * max(blocks, fewest)
        parts = [job.scratch((blocks * groups.count, *row), dtype) for _ in range(sums)]

    def operand(view: View, is_row_value: bool = True) -> Operand:
        own = by_flat_index(view, work.kept, 1 if is_row_value else grain)
        is_realigned = layout.realigned_length and view.kind == "memory" and view.strides[-1]
        return own._replace(alignment=access_bytes(view, grain)) if is_realigned else own

    params = RowParams(
        schedule=schedule,
        loads=tuple(operand(view, n in body.row_loads) for n, view in enumerate(work.loads)),
        outputs=tuple(map(operand, work.outputs, body.row_outputs)),
        parts=tuple(by_flat_index(view, 1, grain) for view in parts),
        segment_sums=tuple(map(operand, work.segment_sums)),
        stack=tuple(map(Slot, work.stack)),
        rows=index_space(kept),
        layout=layout,
        group_count=Number(blocks * groups.count // work.samples) if parts else None,
        sample_rows=Number(sample_rows) if work.samples > 1 else None,
        sum_dtype=sum_dtype,
    )
    views = [*work.loads, *work.outputs]
    is_held = schedule.keeps_all and not sums and not work.stack
    reads_ahead = is_held and row_tuning.reads_ahead(x, grain, groups)
    streams = streams_of(work.loads, blocks, row_tuning.AHEAD_BYTES) if reads_ahead else ()
    submit(
        job,
        rows,
        blocks,
        groups.threads,
        views,
        params,
        registers=config.registers,
        streams=streams,
    )
    return parts


def rows(k: GpuEmitter, params: RowParams) -> None:
    layout, groups = params.layout, params.layout.groups
    group = k.block * groups.count + k.group_and_lane(groups)[0]
    if not params.parts:
        _Row(k, params, group, params.rows.total, None).walk()
        return
    # A lane meets the same columns in every row, so their sums stay in its registers.
    count = layout.loads * layout.row.vector_width * len(params.parts)
    column_sums = k.variable(*[k.splat(k.constant(0, params.sum_dtype))] * count)
    shift, end = k.index(0), params.rows.total
    if params.sample_rows is not None:
        sample = primitive("quot", k.block * groups.count, params.group_count)
        shift = sample * (params.sample_rows - params.group_count)
        end = (sample + 1) * params.sample_rows
    with k.loop(shift, end - k.block * groups.count, params.group_count) as first:
        row = _Row(k, params, first + group, end, column_sums)
        row.prefetch_next()
        row.walk()
    sums = iter(column_sums.get())
    for place in layout.places(k):
        results = [[next(sums) for _ in params.parts] for _ in range(layout.row.vector_width)]
        layout.write(k, Cursor.start(params.parts).at([group]), place, results)


def _moves(operand: Operand) -> bool:
    """Through memory, along the row."""
    return operand.kind == "memory" and not is_fixed(operand.strides[-1], 0)


class _Vector(NamedTuple):
    place: Place
    values: list[Values]  # for each element


class _Row(RowWalk):
    """One lane's part in row `number`. Making it loads the row, if that is to stay in registers.

    `RowWalk.run` calls `sweep` for each pass. A sweep's totals have one value for each group, and
    `to_lanes` hands them to all its lanes.
    """

    def __init__(
        self,
        k: GpuEmitter,
        params: RowParams,
        number: Value,
        end: Any,
        column_sums: Variable | None,
    ) -> None:
        super().__init__(k, params.schedule, params.layout.width)
        self.k, self.params, self.number, self.column_sums = k, params, number, column_sums
        self.groups = params.layout.groups
        # Surplus groups read the last row again, and write nothing.
        self.exists = number < end
        self.is_first_lane = self.exists & (k.group_and_lane(self.groups)[1] == 0)
        self.indices = params.rows.indices(k, params.rows.clamped(number))
        self.loads = Cursor.start(stacked(params.loads, params.stack, self.indices[0])).at(
            self.indices
        )
        self.outputs = Cursor.start(params.outputs).at(self.indices)
        self.data = self.schedule.passes[0].loads  # later loads are mostly weights and biases
        offsets = (offset for own, offset in zip(*self.loads, strict=True) if _moves(own))
        self.layout = params.layout.starting_at(k.index(next(offsets, 0)))
        self.held = self._loaded(self._places(), self.data) if self.schedule.keeps_all else None

    def _places(self) -> list[Place]:
        """Of a row that takes one round."""
        return self.layout.places(self.k) + self.layout.edges(self.k)

    def walk(self) -> None:
        operands, offsets = self.loads
        self.run({n: self.k.read_one(operands[n], offsets[n]) for n in sorted(self.body.row_loads)})

    def store_row_value(self, place: int, value: Scalar) -> None:
        self.outputs.picked([place]).write(self.k, -1, [[value]], self.is_first_lane)

    def any_row(self, flags: Value) -> Value:
        return self.k.any(flags)  # control flow is the same for the whole block

    def for_each_row(self, value: Value) -> Value:
        return self.k.pure(value.dtype, f"tl.broadcast_to({value.ref}, ({self.groups.count},))")

    def to_lanes(self, totals: Sequence[Value]) -> State:
        return self.k.group_broadcast(self.groups, totals)

    def to_rows(self, number: int, value: Value) -> Value:
        sources = self.body.maps_for([number], ())[1]
        if all(n < self.body.loads and self.params.loads[n].kind == "scalar" for n in sources):
            return value
        return self._of_any_lane((value,))[0]

    def _of_any_lane(self, state: State) -> State:
        """One for each group, of a state that all its lanes have."""
        return self.k.group_reduce(self.groups, state, lambda left, right: left)

    def sweep(self, one: Pass, row_values: Values) -> State:
        k, params = self.k, self.params
        accumulator = accumulator_of(one) if one.reductions else None
        state = k.variable(*k.identity(accumulator) if accumulator else ())
        carries = {step: k.variable(*k.identity(step.accumulator)) for step in one.scans}
        summed = [self.body.outputs[n] for n in one.stores if n >= len(params.outputs)]
        adding = Sums(bound(unchanged), (FLOAT64,) * len(params.segment_sums))
        segment_sums = k.variable(*k.identity(adding))

        def scan(step: Scan, elements: list[Element]) -> list[State]:
            return self._scanned(step, elements, carries[step])

        def visit(vectors: list[_Vector]) -> None:
            # The compiler moves no load above a store, so several vectors' weights are loaded first.
            together = row_tuning.parameter_loads(self.layout.row.vector_width)
            together = len(vectors) if carries else together
            elements = []
            for first in range(0, len(vectors), together):
                elements += self._computed(one, vectors[first : first + together], row_values, scan)
            if accumulator:
                state.set(accumulator.combine(state.get(), self._reduced(accumulator, elements)))
            terms = [Element(tuple(values[n] for n in summed), valid) for values, valid in elements]
            if summed and self.column_sums is not None:
                self._add_to_columns(self.column_sums, terms)
            elif summed:
                segment_sums.set(adding.combine(segment_sums.get(), adding.reduce_tile(terms)))

        self._each_round(one, visit)
        if summed and params.segment_sums:
            totals = StateArray(adding, 1).group_total(k, self.groups, segment_sums.get())
            Cursor.start(params.segment_sums).at(self.indices).write(
                k, -1, [totals], self.is_first_lane
            )
        if accumulator is None:
            return ()
        if accumulator.commutative:
            return k.group_reduce(self.groups, state.get(), accumulator.combine)
        return self._of_any_lane(state.get())

    def _each_round(self, one: Pass, visit: Callable[[list[_Vector]], None]) -> None:
        k, layout, data = self.k, self.layout, [n for n in one.loads if n in self.data]
        if layout.unmasked_loads is not None:
            return visit(self.held or self._loaded(self._places(), data))
        eviction = "evict_first" if one is self.schedule.passes[-1] else "evict_last"
        step = self.groups.size * layout.loads
        bulk = layout.whole_vectors - primitive("rem", layout.whole_vectors, step)
        if edges := layout.edges(k):
            visit(self._loaded(edges, data))
        for start, stop, unmasked in ((0, bulk, True), (bulk, layout.row.total, False)):
            with k.loop(start, stop, step) as base:
                visit(self._loaded(layout.places(k, base, unmasked), data, eviction))

    def _loaded(
        self, places: Sequence[Place], numbers: Sequence[int], eviction: str = ""
    ) -> list[_Vector]:
        cursor = self.loads.picked(numbers)
        if self.layout.dealt_length is not None:  # dealing one vector out holds up the next load
            self.layout.prefetch(self.k, cursor, places[1:])
        reads = (self.layout.read(self.k, cursor, place, eviction) for place in places)
        return [
            _Vector(place, [dict(zip(numbers, own, strict=True)) for own in read])
            for place, read in zip(places, reads, strict=True)
        ]

    def _computed(
        self, one: Pass, vectors: Sequence[_Vector], row_values: Values, scan: Any
    ) -> list[Element]:
        """Load the weights of a few vectors, run the pass's steps, and store its outputs."""
        places = [vector.place for vector in vectors]
        parameters = self._loaded(places, [n for n in one.loads if n not in self.data])
        owns = [own for vector in vectors for own in vector.values]
        others = [own for vector in parameters for own in vector.values]
        every = [row_values | own | other for own, other in zip(owns, others, strict=True)]
        valid = [flag for place in places for flag in self.layout.valid(place)]
        elements = list(map(Element, every, valid))  # type: ignore[arg-type]
        self.compute(one, elements, scan)
        for own, values in zip(owns, every, strict=True):
            own.update({n: values[n] for n in one.kept})
        stores = [n for n in one.stores if n < len(self.params.outputs)]
        remaining = iter(every)
        for place in places if stores else ():
            vector = islice(remaining, place.width)
            results = [[values[self.body.outputs[n]] for n in stores] for values in vector]
            self.layout.write(self.k, self.outputs.picked(stores), place, results, self.exists)
        return elements

    def _runs(self, elements: Sequence[Element]) -> list[Sequence[Element]]:
        length = self.layout.run_length
        return [elements[first : first + length] for first in range(0, len(elements), length)]

    def _reduced(self, accumulator: Accumulator, elements: Sequence[Element]) -> State:
        """The state of this lane's elements; if their order matters, of the whole round."""
        if accumulator.commutative:
            return accumulator.reduce_tile(elements)
        states = list(map(accumulator.reduce_tile, self._runs(elements)))
        array = StateArray(accumulator, len(states))
        totals = array.group_total(self.k, self.groups, flattened(states))
        return tree(accumulator.combine, array.split(totals))

    def _scanned(self, step: Scan, elements: Sequence[Element], carry: Variable) -> list[State]:
        """Each run is scanned in its lane, and the runs of all loads across the lanes at once."""
        k, accumulator, combine = self.k, step.accumulator, step.accumulator.combine
        # What lies past the end reaches only results past the end, so elements need no mask.
        runs = [
            list(accumulate((accumulator.reduce_tile([Element(e.values)]) for e in run), combine))
            for run in self._runs(elements)
        ]
        array, totals = StateArray(accumulator, len(runs)), flattened([run[-1] for run in runs])
        before, through = k.group_prefixes(self.groups, totals, array.combine, array.identity(k))
        is_whole = self.layout.unmasked_loads is not None  # then nothing follows the last load
        through = through[: len(through) - is_whole * len(accumulator.identity)]
        ends = k.from_last_lane(self.groups, through) if through else ()
        states: list[State] = []
        for run, earlier in zip(runs, array.split(before), strict=True):
            start = combine(carry.get(), earlier)
            scanned = [combine(start, state) for state in run]
            states += [start, *scanned[:-1]] if step.exclusive else scanned
            if ends:
                carry.set(combine(carry.get(), ends[: len(start)]))
                ends = ends[len(start) :]
        return states

    def _add_to_columns(self, sums: Variable, terms: Sequence[Element]) -> None:
        may_be_surplus = self.groups.count > 1
        pairs = zip(sums.get(), flattened([term.values for term in terms]), strict=True)
        sums.set([a + (select(self.exists, b, 0) if may_be_surplus else b) for a, b in pairs])

    def prefetch_next(self) -> None:
        """A group that takes many rows has too few loads in flight, so it asks for its next early."""
        k, params, layout = self.k, self.params, self.layout
        following = self.number + params.group_count
        following = select(following < params.rows.total, following, self.number)
        varying = [
            operand
            for operand in (params.loads[n] for n in self.data)
            if not all(is_fixed(stride, 0) for stride in operand.strides[: len(self.indices)])
        ]
        indices = params.rows.indices(k, params.rows.clamped(following))
        layout.prefetch(k, Cursor.start(varying).at(indices), layout.places(k))
