"""The norm kernel, for norms and their gradients: a thread group measures a row, then maps it.

A row is all the elements that are normalized together. Its vectors are striped over the group's lanes,
`loads` to each in a round, so that loads coalesce. To measure, each lane sums its elements, the group
adds those sums up, and the formulas finalize them into coefficients, such as the mean and the inverse
deviation. A row whose sums overflow, underflow or cancel is rescaled and measured again. To map, each
lane applies the coefficients and the parameters (weight, bias) to its elements, and stores them.

A row that fits in one round stays in registers between the two, so memory is read once. A longer row
is streamed twice, the second time from the L2 cache.

A gradient also needs sums down the columns, for its weight and bias. Then each group loops over many
rows, keeps its sums in registers, and writes them at the end as one row of `parts`.

A row may have several axes, such as channels and pixels in a group norm. A segment is its extent along
the last one. A vector may straddle two segments where only their parameters tell them apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, Slot
from rowfold.codegen.emitter import Cursor, Variable, is_fixed, stacked
from rowfold.codegen.retries import measure_with_retries
from rowfold.gpu import tuning
from rowfold.gpu.codegen.thread_groups import GpuEmitter, ThreadGroups
from rowfold.gpu.kernels.indexing import IndexSpace, index_space
from rowfold.gpu.kernels.launch import operands, submit, vector_width_of
from rowfold.gpu.kernels.states import StateArray, flattened
from rowfold.gpu.tuning import normalize as normalize_tuning
from rowfold.numerics.accumulators import Element, State, Sums
from rowfold.numerics.norms import Finalized, Pass, Rescale
from rowfold.planning.elementwise import unchanged
from rowfold.planning.job import Job
from rowfold.planning.reduce import LONGEST_LANE_STEP
from rowfold.planning.views import View, ceil_div, power_of_two_below, regroup
from rowfold.planning.work import Normalization
from rowfold.scalars.complexes import choose
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import FLOAT64, DType

_FEWEST_SUMMED_ROWS = 4  # for each group, since it leaves a whole row of partial column sums


class NormalizeParams(NamedTuple):
    formulas: Pass  # the norm or its gradient: what to sum, how to finalize, and what to write
    eps: Operand
    inputs: tuple[Operand, ...]  # the first `formulas.measured` are summed; the rest are parameters
    outputs: tuple[Operand, ...]
    factors: tuple[Operand, ...]  # where to keep each row's coefficients, if anywhere
    row_sums: tuple[Operand, ...]  # in place of column sums, where a row has one weight throughout
    parts: tuple[Operand, ...]  # of the column sums, one row for each group
    stack: tuple[Any, ...]  # addresses that the first input takes in turn, along the first axis
    rows: IndexSpace  # the kept axes
    row: IndexSpace  # the normalized axes, in vectors
    groups: ThreadGroups
    loads: int  # vectors for each lane, in one round
    unmasked_loads: int | None  # of those; None if the row takes several rounds
    rereads: bool  # a row that takes one round is loaded twice all the same, to spare registers
    group_count: Any  # in the whole launch, if each takes many rows
    segment_length: Any  # if a vector may straddle two segments
    sum_dtype: DType  # of the column sums


def _is_flat(view: View, kept: int) -> bool:
    """Whether the axes of a row merge into one."""
    return regroup([view], range(kept, len(view.shape)))[1] == (1,)


def _by_flat_index(views: Sequence[View], kept: int, vector_width: int) -> tuple[Operand, ...]:
    """Operands with two more axes: the flat index in the row, and the place in a vector.

    A flat operand moves by the flat index alone, which takes no division. The others ignore it.
    """

    def one(view: View) -> Operand:
        ndim, flat = len(view.shape), _is_flat(view, kept)
        if flat:
            view = view.with_axes(kept, ndim - 1, (), ())
        (operand,) = operands([view], -1, vector_width)
        *outer, step = operand.strides
        last = (*(0,) * (ndim - kept), step) if flat else (step, 0)
        return operand._replace(strides=(*outer, *last, step))

    return tuple(map(one, views))


def _may_straddle(work: Normalization) -> bool:
    """Whether the data is flat and each parameter is constant within a segment."""
    measured, others = work.inputs[: work.formulas.measured], work.inputs[work.formulas.measured :]
    flat = all(_is_flat(view, work.kept) for view in (*measured, *work.outputs))
    return flat and all(view.strides[-1] == 0 for view in others)


def _vector_width(work: Normalization) -> int:
    x = work.inputs[0]
    if not _may_straddle(work):
        return vector_width_of(x, -1)
    (merged,), _ = regroup([x], range(work.kept, len(x.shape)))
    straddling = min(vector_width_of(merged, -1), power_of_two_below(x.shape[-1]))
    return max(vector_width_of(x, -1), straddling)


def _config(
    work: Normalization, vectors: int, vector_width: int, column_sums: int
) -> normalize_tuning.RowConfig:
    x, formulas, itemsize = work.inputs[0], work.formulas, work.inputs[0].dtype.itemsize
    if abs(x.strides[-1]) > LONGEST_LANE_STEP:
        return normalize_tuning.of_columns(vectors, itemsize, formulas)
    if column_sums:
        return normalize_tuning.with_column_sums(vectors, vector_width, itemsize, column_sums)
    parameters = sum(view.strides[-1] != 0 for view in work.inputs[formulas.measured :])
    return normalize_tuning.of_rows(vectors, vector_width, itemsize, formulas, parameters)


def plan(job: Job, work: Normalization) -> list[View]:
    """Returns the partial column sums, if any, for a later launch to add up."""
    x, vector_width, formulas = work.inputs[0], _vector_width(work), work.formulas
    kept, row = x.shape[: work.kept], x.shape[work.kept :]
    vectors, straddles = math.prod(row) // vector_width, row[-1] % vector_width != 0
    column_sums = formulas.column_sums - len(work.segment_sums)
    config = _config(work, vectors, vector_width, column_sums)
    groups, loads, registers = config.groups, config.loads, config.registers

    blocks = ceil_div(math.prod(kept), groups.count)
    terms = normalize_tuning.float32_terms(vectors * vector_width, column_sums, x.dtype.itemsize)
    sum_dtype = formulas.dtype if terms else FLOAT64
    if column_sums:  # few blocks leave few parts, but a float32 sum may take only `terms` rows
        processors = job.backend.driver.processors  # type: ignore[attr-defined]
        sum_bytes = column_sums * sum_dtype.itemsize
        wanted = normalize_tuning.summing_blocks(config, vector_width, sum_bytes, processors)
        fewest = 1 if sum_dtype == FLOAT64 else ceil_div(blocks, terms)
        blocks = max(min(ceil_div(blocks, _FEWEST_SUMMED_ROWS), wanted), fewest)
    parts = [job.scratch((blocks * groups.count, *row), formulas.dtype) for _ in range(column_sums)]

    unmasked_loads = vectors // groups.size if vectors <= groups.size * loads else None
    brief = x.size <= tuning.FEW_ELEMENTS and not formulas.extra_sums
    if formulas.norm.varying_width and brief and unmasked_loads is not None:
        # To compile less, small jobs share one kernel for each group size, with spare loads and all
        # of them masked. A masked load adds zero to the sums, so the result has the same bits.
        loads, unmasked_loads, registers = normalize_tuning.most_loads(loads, vector_width), 0, None
        straddles = vector_width > 1 and len(row) > 1 and _may_straddle(work)

    params = NormalizeParams(
        formulas=formulas,
        eps=operands([work.eps], 0, 1)[0],
        inputs=_by_flat_index(work.inputs, work.kept, vector_width),
        outputs=_by_flat_index(work.outputs, work.kept, vector_width),
        factors=operands(work.factors, -1, 1),
        row_sums=operands(work.segment_sums, -1, 1),
        parts=_by_flat_index(parts, 1, vector_width),
        stack=tuple(map(Slot, work.stack)),
        rows=index_space(kept),
        row=index_space(row)._replace(total=Number(vectors), vector_width=vector_width),
        groups=groups,
        loads=loads,
        unmasked_loads=unmasked_loads,
        rereads=config.rereads,
        group_count=Number(blocks * groups.count) if parts else None,
        segment_length=Number(row[-1]) if straddles else None,
        sum_dtype=sum_dtype,
    )
    views = [*work.inputs, *work.outputs]
    submit(job, normalize, blocks, groups.threads, views, params, registers=registers)
    return parts


def normalize(k: GpuEmitter, work: NormalizeParams) -> None:
    group = k.block * work.groups.count + k.group_and_lane(work.groups)[0]
    if not work.parts:
        _Row(k, work, group).normalize(None)
        return
    # A lane meets the same columns in every row, so their sums stay in its registers.
    vector_width = work.row.vector_width
    count = work.loads * vector_width * len(work.parts)
    column_sums = k.variable(*[k.splat(k.constant(0, work.sum_dtype))] * count)
    with k.loop(0, work.rows.total - k.block * work.groups.count, work.group_count) as first:
        row = _Row(k, work, first + group)
        row.prefetch_next()
        row.normalize(column_sums)
    sums = iter(column_sums.get())
    for place in _places(k, work):
        results = [[next(sums) for _ in work.parts] for _ in range(vector_width)]
        cursor = Cursor.start(work.parts).at([group, *place.indices(k, work.row)])
        cursor.write(k, -1, results, place.mask)


class _Place(NamedTuple):
    """Where one of a lane's vectors lies in a row."""

    first: Value  # the flat index of its first element
    mask: Value | None  # whether it is inside the row; None if it surely is

    def indices(self, k: GpuEmitter, row: IndexSpace, element: int = 0) -> list[Value]:
        """Along each axis of the row, and then the flat index, as `_by_flat_index` expects."""
        by_elements = row._replace(vector_width=1)
        return [*by_elements.indices(k, self.first + element), self.first + element]


def _places(
    k: GpuEmitter, work: NormalizeParams, base: Scalar = 0, unmasked: bool = False
) -> Iterator[_Place]:
    """This lane's, in the round that starts at vector `base`."""
    _, lane = k.group_and_lane(work.groups)
    for load in range(work.loads):
        vector = k.index(lane) + base + load * work.groups.size
        inside = unmasked or load < (work.unmasked_loads or 0)
        yield _Place(vector * work.row.vector_width, None if inside else vector < work.row.total)


class _Loaded(NamedTuple):
    """One vector of the measured inputs, in registers."""

    place: _Place
    cursor: Cursor  # at that place in all inputs and outputs
    values: list[tuple[Any, ...]]  # for each element, of each measured input


class _Latest:
    """The outcome of measuring, in registers: the rescale, then the coefficients."""

    def __init__(self, k: GpuEmitter, first: Finalized) -> None:
        self._values = k.variable(*first.rescale, *first.coefficients)

    def update(self, outcome: Finalized) -> None:
        self._values.set([*outcome.rescale, *outcome.coefficients])

    def rescale(self) -> Rescale:
        return Rescale(*self._values.get()[:2])

    def coefficients(self) -> State:
        return self._values.get()[2:]


class _Row:
    """One lane's part in row `number`. Making it loads the row, if that is to stay in registers."""

    def __init__(self, k: GpuEmitter, work: NormalizeParams, number: Value) -> None:
        self.k, self.work, self.number = k, work, number
        # Surplus groups read the last row again, and write nothing.
        self.exists = number < work.rows.total
        self.indices = work.rows.indices(k, work.rows.clamped(number))
        inputs = stacked(work.inputs, work.stack, self.indices[0])
        self.start = Cursor.start([*inputs, *work.outputs]).at(self.indices)
        self.held = None if work.unmasked_loads is None or work.rereads else self._load_round()

    def normalize(self, column_sums: Variable | None) -> None:
        """Measure the row, then map it, adding to `column_sums` if there are any."""
        k, work = self.k, self.work
        latest = measure_with_retries(k, self._measure, lambda first: _Latest(k, first))
        coefficients = k.group_broadcast(work.groups, latest.coefficients())
        is_first_lane = self.exists & (k.group_and_lane(work.groups)[1] == 0)
        Cursor.start(work.factors).at(self.indices).write(k, -1, [coefficients], is_first_lane)
        adding = Sums(bound(unchanged), (FLOAT64,) * len(work.row_sums))
        row_sums = k.variable(*k.identity(adding))

        def map_round(vectors: list[_Loaded]) -> None:
            terms = self._map(vectors, coefficients)
            if column_sums is not None:
                pairs = zip(column_sums.get(), flattened([t.values for t in terms]), strict=True)
                may_be_surplus = work.groups.count > 1
                column_sums.set(
                    [a + (select(self.exists, b, 0) if may_be_surplus else b) for a, b in pairs]
                )
            elif work.row_sums:
                row_sums.set(adding.combine(row_sums.get(), adding.reduce_tile(terms)))

        self._each_round(map_round, eviction="evict_first")  # the row is not needed again
        if work.row_sums:
            totals = StateArray(adding, 1).group_total(k, work.groups, row_sums.get())
            Cursor.start(work.row_sums).at(self.indices).write(k, -1, [totals], is_first_lane)

    def _measure(self, rescale: Rescale) -> Finalized:
        """One try. `rescale` and the outcome have a value for each group, not for each lane."""
        k, work, groups = self.k, self.work, self.work.groups
        sums = work.formulas.sums(long=False)
        own = rescale if rescale.scale is None else k.group_broadcast(groups, rescale)
        state = k.variable(*k.identity(sums))

        def add_round(vectors: list[_Loaded]) -> None:
            tile = [Element((*values, *own), v.place.mask) for v in vectors for values in v.values]
            state.set(sums.combine(state.get(), sums.reduce_tile(tile)))

        def for_each_group(value: Value) -> Value:
            return k.pure(value.dtype, f"tl.broadcast_to({value.ref}, ({groups.count},))")

        self._each_round(add_round, eviction="evict_last")  # the map reads the row again
        totals = k.group_reduce(groups, state.get(), sums.combine)
        width = work.row.total * work.row.vector_width
        outcome = work.formulas.finalize(rescale, totals, width, k.scalar(work.eps))
        return Finalized(
            rescale=Rescale(*map(for_each_group, outcome.rescale)),
            coefficients=tuple(map(for_each_group, outcome.coefficients)),
            again=k.any(outcome.again),  # control flow is the same for the whole block
        )

    def _map(self, vectors: list[_Loaded], coefficients: State) -> list[Element]:
        """Write the outputs. Returns each element's terms of the column sums or row sums."""
        work, terms = self.work, []
        together = normalize_tuning.parameter_loads(work.row.vector_width)
        for first in range(0, len(vectors), together):
            # The compiler moves no load above a store, so a batch's parameters are loaded first.
            batch = vectors[first : first + together]
            parameters = [self._parameters(vector.place) for vector in batch]
            for (place, cursor, values), rest in zip(batch, parameters, strict=True):
                both = zip(values, rest, strict=True)
                results = [work.formulas.apply(coefficients, (*own, *other)) for own, other in both]
                mask = self.exists if place.mask is None else self.exists & place.mask
                cursor.part(len(work.inputs)).write(self.k, -1, results, mask)
                terms += [Element(result[len(work.outputs) :], place.mask) for result in results]
        return terms

    def _each_round(self, visit: Callable[[list[_Loaded]], None], eviction: str) -> None:
        """One pass over the row. `eviction` is the cache hint, if the row is streamed."""
        work = self.work
        if work.unmasked_loads is not None:
            return visit(self.held or self._load_round())
        step = work.groups.size * work.loads
        bulk = work.row.total - primitive("rem", work.row.total, step)
        for start, stop, unmasked in ((0, bulk, True), (bulk, work.row.total, False)):
            with self.k.loop(start, stop, step) as base:
                visit(self._load_round(base, unmasked, eviction))

    def _load_round(
        self, base: Scalar = 0, unmasked: bool = False, eviction: str = ""
    ) -> list[_Loaded]:
        k, work = self.k, self.work
        cursors = [
            (place, self.start.at(place.indices(k, work.row), len(self.indices)))
            for place in _places(k, work, base, unmasked)
        ]
        vectors = []
        for place, cursor in cursors:
            values = cursor.part(0, work.formulas.measured).read(
                k, -1, place.mask, vector_width=work.row.vector_width, eviction=eviction
            )
            vectors.append(_Loaded(place, cursor, values))
        return vectors

    def _parameters(self, place: _Place) -> list[tuple[Any, ...]]:
        """The inputs that are not measured, such as weight and bias, for each element of a vector."""
        k, work, vector_width = self.k, self.work, self.work.row.vector_width
        cursor = self.start.part(work.formulas.measured, len(work.inputs))

        def read(indices: list[Value]) -> list[tuple[Any, ...]]:
            moved = cursor.at(indices, len(self.indices))
            return moved.read(k, -1, place.mask, vector_width=vector_width)

        *_, in_segment, _ = indices = place.indices(k, work.row)
        values = read(indices)
        if work.segment_length is None:
            return values
        # Elements past the end of this segment take the parameters of the vector's last element.
        beyond = read(place.indices(k, work.row, vector_width - 1))[0]
        left = work.segment_length - in_segment
        return [
            tuple(
                own if own.weak else choose(left > element, own, other)
                for own, other in zip(mine, beyond, strict=True)
            )
            for element, mine in enumerate(values)
        ]

    def prefetch_next(self) -> None:
        """A group that takes many rows has too few loads in flight, so it asks for its next early."""
        k, work = self.k, self.work
        following = self.number + work.group_count
        following = select(following < work.rows.total, following, self.number)
        varying = [
            operand
            for operand in work.inputs[: work.formulas.measured]
            if not all(is_fixed(stride, 0) for stride in operand.strides[: len(self.indices)])
        ]
        indices = work.rows.indices(k, work.rows.clamped(following))
        for place in _places(k, work):
            last = (work.row.total - 1) * work.row.vector_width
            inside = place._replace(first=primitive("minimum", place.first, last))
            k.prefetch(Cursor.start(varying).at([*indices, *inside.indices(k, work.row)]))
