"""The dot kernel: a table's rows times a few vectors.

A thread group takes a few rows and a few vectors, and walks along them. In each round a thread loads
its share of the vectors once for all rows, and decodes its share of each row once for all vectors,
with the scales taken out of the sums. At the end the group adds up its lanes, and each lane finishes
and stores one result. Neighbouring groups take the same rows for further vectors, from the cache.
Vectors of 16-bit floats are multiplied on tensor cores, where a GPU has them. Codes can be far larger
than their values, so a sum that comes out infinite or NaN is made again from whole values.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, product, repeat
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor, Vector, is_fixed, vectors_of
from rowfold.codegen.tables import along_row, any_operand
from rowfold.gpu.codegen import tensor_cores
from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.tensor_cores import PairDecoder
from rowfold.gpu.codegen.thread_groups import GpuEmitter, ThreadGroups
from rowfold.gpu.kernels.indexing import IndexSpace, index_space
from rowfold.gpu.kernels.launch import operands, submit, vector_width_of
from rowfold.gpu.tuning import WARP
from rowfold.gpu.tuning import dots as tuning
from rowfold.numerics.accumulators import State, total_of
from rowfold.numerics.factors import factored
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div
from rowfold.planning.virtual import fields_of
from rowfold.planning.work import Dots
from rowfold.scalars.tracing import Function
from rowfold.scalars.values import Scalar, Value, fma, primitive, select
from rowfold.support.dtypes import (
    FLOAT16,
    FLOAT32,
    UINT16,
    UINT32,
    DType,
    is_bfloat16,
    signed,
)


class DotParams(NamedTuple):
    table: Operand
    vectors: Operand
    finish: Function
    operands: tuple[Operand, ...]
    output: Operand
    dtype: DType
    space: IndexSpace  # of thread groups: outer axes, rows, vectors
    vector_count: Any
    row_count: Any
    shares: Any  # in a row
    edge_alignment: int  # see `CodeDecoder`
    config: tuning.DotConfig


def plan(job: Job, work: Dots) -> None:
    *outer, vectors, rows, width = work.table.shape
    lead = fields_of(work.table)[0] if work.table.access else work.table
    driver = job.backend.driver  # type: ignore[attr-defined]
    config = tuning.config(work, vector_width_of(lead, -1), driver)
    # On tensor cores, it is blocks that are numbered.
    together = config.groups.count if config.on_tensor_cores else 1
    space = index_space(
        (*outer, ceil_div(rows, config.rows * together), ceil_div(vectors, config.vectors))
    )
    (table,) = operands([work.table], -1, config.vector_width)
    if work.decoding:
        table = any_operand(work.table, -1, (1,), widest_word=WIDEST_ACCESS)
    params = DotParams(
        table=table,
        vectors=operands([work.vectors], -1, config.vector_width)[0],
        finish=work.finish,
        operands=operands(work.operands, -1, 1),
        output=operands([work.output], -1, 1)[0],
        dtype=work.dtype,
        space=space,
        vector_count=Number(vectors),
        row_count=Number(rows),
        shares=Number(width // config.share),
        edge_alignment=_edge_alignment(work),
        config=config,
    )
    # The number of products is no index, so it must not make the kernel count in 64 bits.
    views = [work.table.sliced(len(outer), 0, 1), work.vectors.sliced(len(outer) + 1, 0, 1)]
    views += [view.removed(len(outer) + 2) for view in (work.output, *work.operands)]
    blocks = ceil_div(space.total.value * together, config.groups.count)
    submit(job, dots, blocks, config.groups.threads, views, params)


def _edge_alignment(work: Dots) -> int:
    """Of the addresses at which the planes of a quantized table begin and end."""
    if (decoding := work.decoding) is None:
        return 1
    (_, *planes), lookup, edges = fields_of(work.table), work.table.access.lookup, []
    blocks = work.table.access.fields[0].shape[-1] // decoding.format.values
    for n, size in enumerate(decoding.plane_bytes):
        first, end = planes[n].reach  # of the rows' first bytes
        last_id = (lookup.rows - 1) * lookup.steps[n] if lookup else 0
        first, last = first + min(last_id, 0), end - 1 + max(last_id, 0)
        edges += [planes[n].alignment, first, last + blocks * size]
    return math.gcd(WIDEST_ACCESS, *edges)


def _row_start(k: GpuEmitter, operand: Operand, at: Cursor) -> tuple[Cursor, Value | None]:
    """The memory at the first column of a product, and whether the row's id is good."""
    if (table := operand.table) is None:
        return at, None
    (offset,) = at.offsets
    row, good = k.row_of(table, offset, None)
    if table.decoding is None:
        return along_row(operand, row), good
    return table.block(row, k.index(offset[0]))[0], good


def _runs(factors: Sequence[Value]) -> Iterator[slice]:
    """Of neighbouring places that have the same factor."""
    for _, run in groupby(range(len(factors)), key=lambda place: factors[place].ref):
        places = list(run)
        yield slice(places[0], places[-1] + 1)


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = fma(a, b, total)
    return total


def _words(k: GpuEmitter, vector: Vector, mask: Value | None = None) -> list[Value]:
    """Neighbouring 16-bit values, two to a word; zeros outside the mask."""
    if vector.alignment >= 4:
        words = vector._replace(dtype=UINT32, offset=vector.offset >> 1, width=vector.width // 2)
        return k.load(words, mask, zeros=True)
    halves = [v.astype(UINT32) for v in k.load(vector._replace(dtype=UINT16), mask, zeros=True)]
    return [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]


def _share(k: GpuEmitter, work: DotParams, cursor: Cursor, column: Value) -> list[Value]:
    """This thread's values of a vector or a dense row."""
    (operand,), width, values = cursor.operands, work.config.vector_width, list[Value]()
    for gap in work.config.gaps:
        (place,), step = cursor.moved(-1, column + gap).offsets, operand.strides[-1]
        if is_bfloat16(operand.dtype) and is_fixed(step, 1) and operand.alignment >= 4:
            # A pair widens in two instructions as a word, and in three as two halves.
            words = _words(k, vectors_of(operand, place, 1, width)[0])
            values += [half.view(FLOAT32) for w in words for half in (w << 16, w & 0xFFFF0000)]
        else:
            values += k.read(operand, place, step, None, vector_width=width)
    return [value.astype(work.dtype) for value in values]


def _decoder(k: GpuEmitter, work: DotParams, row: Cursor, column: Value) -> PairDecoder:
    table = work.table.table
    format = factored(table.decoding.format)
    return PairDecoder(
        k,
        table.decoding._replace(format=format),
        *table.block(row, column),
        vector_width=work.config.vector_width,
        edge_alignment=work.edge_alignment,
        spares_loads=work.config.on_tensor_cores,
        gaps=work.config.gaps,
        books=dict(zip(format.codebooks, table.codebooks, strict=True)),
    )


def _factors(k: GpuEmitter, work: DotParams, row: Cursor, column: Value) -> list[list[Value]]:
    """This thread's codes, their scales, and any offsets."""
    decoder, format = _decoder(k, work, row, column), factored(work.table.table.decoding.format)
    return [[v.astype(work.dtype) for v in decoder.values(n)] for n in format.formula.outputs]


def _plain_terms(
    k: GpuEmitter, work: DotParams, rows: Sequence[Cursor], vectors: Sequence[Cursor], column: Value
) -> list[Value]:
    """This thread's share of each row's product with each vector."""
    xs, table = [_share(k, work, vector, column) for vector in vectors], work.table.table
    if not (table and table.decoding):
        return [_dot(own, x) for own in [_share(k, work, row, column) for row in rows] for x in xs]
    terms = []
    for row in rows:
        codes, scales, *offsets = _factors(k, work, row, column)
        for x in xs:
            pairs = [(scales[run.start], _dot(codes[run], x[run])) for run in _runs(scales)]
            pairs += [(own[run.start], total_of(x[run])) for own in offsets for run in _runs(own)]
            terms.append(_dot(*zip(*pairs, strict=True)))
    return terms


def _tensor_core_terms(
    k: GpuEmitter, work: DotParams, rows: Sequence[Cursor], vectors: Sequence[Cursor], column: Value
) -> list[Value]:
    """The same, where each of `vectors` stands for two."""
    config, dtype = work.config, work.vectors.dtype
    holds, xs = tensor_cores.vector_held(k)[1], []
    for (operand,), (offset,) in vectors:
        places = (offset + column + gap for gap in config.gaps)
        parts = (vectors_of(operand, place, 1, config.vector_width)[0] for place in places)
        xs.append([word for part in parts for word in _words(k, part, holds)])
    decoders = [_decoder(k, work, row, column) for row in rows]
    ones = [[tensor_cores.twice(k, 1, dtype)] * len(xs[0])] * len(rows)
    codes = [decoder.pairs(dtype) for decoder in decoders]
    pairs = defaultdict(list)  # of a factor and a sum, for each row and vector
    _, *factor_nodes = factored(work.table.table.decoding.format).formula.outputs
    for number, left in zip(factor_nodes, (codes, ones), strict=False):
        factors = [decoder.values(number) for decoder in decoders]
        for run, (n, x) in product(_runs(factors[0]), enumerate(xs)):
            words = slice(run.start // 2, run.stop // 2)
            sums = tensor_cores.products(k, dtype, [own[words] for own in left], x[words])
            for (row, which), total in zip(product(range(len(rows)), (0, 1)), sums, strict=True):
                pairs[row, 2 * n + which].append((factors[row][run.start], total))
    results = product(range(len(rows)), range(config.vectors))
    return [_dot(*zip(*pairs[place], strict=True)) for place in results]


def _whole_terms(
    k: GpuEmitter, work: DotParams, row: Cursor, vector: Cursor, column: Value
) -> list[Value]:
    """This thread's share of one product, with the scales left inside the sum."""
    factors = zip(*_factors(k, work, row, column), strict=True)
    values = [total_of([code * scale, *offset]) for code, scale, *offset in factors]
    return [_dot(values, _share(k, work, vector, column))]


def _first_column(config: tuning.DotConfig, share: Value) -> Value:
    """Where a thread's vectors lie a gap apart, neighbouring threads fill that gap."""
    beside = config.gaps[1] // config.vector_width if config.gaps[1:] else 1
    return share // beside * (beside * config.share) + share % beside * config.vector_width


def _sums_along_row(
    k: GpuEmitter,
    work: DotParams,
    lane: Value,
    count: int,
    terms_at: Callable[[Value], list[Value]],
) -> State:
    """This thread's part of `count` sums, given their terms at a column."""
    config, bits = work.config, signed(work.dtype.itemsize)
    sums = k.variable(*[k.splat(k.constant(0, work.dtype))] * count)
    with k.loop(0, work.shares, config.groups.size) as first:
        terms = terms_at(_first_column(config, primitive("minimum", first + lane, work.shares - 1)))
        # By bits: behind a select, the compiler would hold back the loads of the scales.
        live = ((first + lane - work.shares) >> 8 * k.index_type.itemsize - 1).astype(bits)
        pairs = zip(sums.get(), terms, strict=True)
        sums.set([old + (term.view(bits) & live).view(work.dtype) for old, term in pairs])
    return sums.get()


def _mended(k: GpuEmitter, sums: State, again: Callable[[Value], Value]) -> State:
    """With `again(n)` for each sum n that is not finite. One copy of that code serves them all."""
    mended = k.variable(*sums)
    with k.when(k.any(total_of([each * 0 for each in sums]) != 0)), k.loop(0, len(sums)) as n:
        new, old = again(n), enumerate(mended.get())
        mended.set([select((n == place) & (each * 0 != 0), new, each) for place, each in old])
    return mended.get()


def _group_totals(k: GpuEmitter, groups: ThreadGroups, sums: State) -> State:
    added = k.group_reduce(groups, sums, lambda a, b: tuple(map(operator.add, a, b)))
    return k.group_broadcast(groups, added)


def _chosen(index: Value, values: Sequence[Value]) -> Value:
    chosen = values[0]
    for n, other in enumerate(values[1:], 1):
        chosen = select(index == n, other, chosen)
    return chosen


def dots(k: GpuEmitter, work: DotParams) -> None:
    config, groups, table = work.config, work.config.groups, work.table.table
    if config.on_tensor_cores:  # a block's groups then share their vectors
        (group, lane), number = tensor_cores.quad_and_lane(k), k.block
        *outer, rows_before, vectors_before = work.space.indices(k, number)
        rows_before = rows_before * groups.count + group
        held = [n + tensor_cores.vector_held(k)[0] for n in range(0, config.vectors, 2)]
    else:
        group, lane = k.group_and_lane(groups)
        number, held = k.block * groups.count + group, [*map(k.index, range(config.vectors))]
        *outer, rows_before, vectors_before = work.space.indices(k, work.space.clamped(number))
    first_row, first_vector = rows_before * config.rows, vectors_before * config.vectors

    def cursor(operand: Operand, axis: int, index: Value, count: Value) -> Cursor:
        """Those past the end repeat the last, so that no load needs a mask."""
        return Cursor.start([operand]).at(outer).moved(axis, primitive("minimum", index, count - 1))

    def row_at(n: Scalar) -> tuple[Cursor, Value | None]:
        return _row_start(k, work.table, cursor(work.table, -2, first_row + n, work.row_count))

    vectors = [cursor(work.vectors, -3, first_vector + n, work.vector_count) for n in held]
    rows, good_ids = zip(*map(row_at, range(config.rows)), strict=True)
    terms_at = _tensor_core_terms if config.on_tensor_cores else _plain_terms
    count = config.rows * config.vectors
    sums = _sums_along_row(k, work, lane, count, partial(terms_at, k, work, rows, vectors))

    def from_whole_values(n: Value) -> Value:
        row, _ = row_at(n // config.vectors)
        vector = cursor(work.vectors, -3, first_vector + n % config.vectors, work.vector_count)
        return _sums_along_row(k, work, lane, 1, partial(_whole_terms, k, work, row, vector))[0]

    if table and table.decoding and work.vectors.dtype != FLOAT16:
        sums = _mended(k, sums, from_whole_values)

    # On tensor cores a group is one quad of each warp. Each lane of a quad takes its results first.
    near = ThreadGroups.of_rows(tensor_cores.QUAD, k.threads) if config.on_tensor_cores else groups
    totals = _group_totals(k, near, sums)
    if table and table.ids:
        sound = (good for good in good_ids for _ in range(config.vectors))
        totals = tuple(map(select, sound, totals, repeat(k.filler(work.dtype))))
    starts = range(0, len(totals), near.size)
    own = tuple(_chosen(lane % near.size, totals[start : start + near.size]) for start in starts)
    if config.on_tensor_cores:
        own = _group_totals(k, ThreadGroups.of_columns(k.threads // WARP, WARP), own)
    for start, total in zip(starts, own, strict=True):
        row = first_row + primitive("quot", start + lane, config.vectors)
        vector = first_vector + primitive("rem", start + lane, config.vectors)
        exists = (number < work.space.total) & (lane < min(near.size, len(totals) - start))
        exists &= (row < work.row_count) & (vector < work.vector_count)
        (extras,) = Cursor.start(work.operands).at([*outer, vector, row]).read(k, -1, exists)
        results = work.finish(total, *extras)
        Cursor.start([work.output]).at([*outer, vector, row]).write(k, -1, [results], exists)
