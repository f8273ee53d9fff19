"""Products of a table's rows with a few vectors, and the kernel bodies that amount to one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rowfold.numerics.accumulators import Element, Prepared, Sums
from rowfold.numerics.bodies import Body, Map, Reduce
from rowfold.planning.elementwise import elementwise
from rowfold.planning.job import Job
from rowfold.planning.views import Shape, View, regroup
from rowfold.planning.virtual import fields_of
from rowfold.planning.work import Dots
from rowfold.scalars.tracing import Formula, Tracer, bound
from rowfold.scalars.values import Scalar, Value

# The reduce kernel gives short rows a lane each, and cuts long ones into chunks.
_WIDTHS = range(32, (1 << 16) + 1)
_LEAST_REUSE = 4  # rows for each vector, if the vectors must be computed and stored first


class DotLimits(NamedTuple):
    """Up to how many vectors a device's dot kernel beats the array library, and what that gets."""

    quantized_vectors: int
    dense_vectors: int
    panel_bytes: int  # of decoded rows
    multiplies_halves: bool  # 16-bit floats are multiplied faster than float32


def plan_dots(job: Job, work: Dots) -> None:
    """For views of one shape, whose other axes may come in any order and number."""
    views = [work.table, work.vectors, work.output, *work.operands]
    *kept, last = range(len(work.table.shape))
    of_vectors = [axis for axis in kept if not work.table.strides[axis]]
    of_rows = [a for a in kept if a not in of_vectors and not work.vectors.strides[a]]
    of_both = [axis for axis in kept if axis not in of_vectors + of_rows]
    views, (outer, vectors, _, _) = regroup(views, of_both, of_vectors, of_rows, [last])
    *order, row, last = range(len(views[0].shape))
    order.append(order.pop(outer + vectors - 1))
    views = regroup(views, order[:-1], order[-1:], [row], [last])[0]
    table, x, output, *operands = views
    job.backend.dots(job, work._replace(table=table, vectors=x, output=output, operands=operands))


def as_dots(
    job: Job, body: Body, loads: Sequence[View], outputs: Sequence[View], axes: Shape
) -> Dots | None:
    """If all that the body reduces is looked-up or decoded rows times something else."""
    steps = [step for step in body.steps if not isinstance(step, Map)]
    tables = [n for n, view in enumerate(loads) if view.access and n not in body.row_loads]
    if len(steps) != 1 or len(tables) != 1 or len(axes) != 1 or body.row_outputs != (True,):
        return None
    (step,), (table,), (axis,) = steps, tables, axes
    if not isinstance(step, Reduce) or not _has_whole_rows(loads[table], axis):
        return None
    others = tuple(n for n in body.maps_for(step.args, ())[1] if n != table)
    if (factor := _other_factor(body, step, table, others, loads)) is None:
        return None
    vectors = _vectors(job, factor, [loads[n] for n in others])
    if vectors is None:
        return None
    extras = tuple(
        n for n in body.maps_for((*body.outputs, *step.operands), ())[1] if n < len(loads)
    )
    views = [loads[table], vectors, *outputs, *(loads[n] for n in extras)]
    rows, vectors, output, *operands = (_to_end(view, axis) for view in views)
    finish = bound(_finish, body, step, extras)
    return Dots(rows, vectors, finish, operands, output, factor.dtypes[0])


def _to_end(view: View, axis: int) -> View:
    end = len(view.shape)
    return view.with_axes(end, end, (view.shape[axis],), (view.strides[axis],)).removed(axis)


def _has_whole_rows(table: View, axis: int) -> bool:
    """Whether `axis` runs along the table's rows, and over whole blocks."""
    (lead, *others), decoding, width = fields_of(table), table.access.decoding, table.shape[axis]
    if lead.strides[axis] != 1 or any(field.strides[axis] for field in others):
        return False
    starts = (lead.offset, width, *lead.removed(axis).strides)
    in_blocks = decoding is None or not any(start % decoding.format.values for start in starts)
    return in_blocks and width in _WIDTHS and table.size > 0 and table.dtype.kind in "fV"


def _other_factor(
    body: Body, step: Reduce, table: int, others: Sequence[int], loads: Sequence[View]
) -> Formula | None:
    """What multiplies the table in each term of a plain sum, as a formula of the `others`."""
    sums = step.accumulator.inner if isinstance(step.accumulator, Prepared) else None
    if not isinstance(sums, Sums) or [d.kind for d in sums.dtypes] != ["f"] or not others:
        return None
    tracer = Tracer()
    inputs = {n: tracer.input(body.dtypes[n], loads[n].weak) for n in (*others, table)}
    (term,) = step.accumulator.reduce_tile([Element(body.evaluate(step.args, inputs))])
    nodes, of_table = [*tracer.nodes], {inputs[table].ref}
    for number, node in enumerate(nodes):
        of_table.update([number] if of_table.intersection(node.args) else [])
    if nodes[term.ref].op != "mul":
        return None
    other, own = sorted(nodes[term.ref].args, key=of_table.__contains__)
    if nodes[own].op == "cast" and nodes[own].dtype.itemsize > body.dtypes[table].itemsize:
        (own,) = nodes[own].args
    if own != inputs[table].ref or other in of_table:
        return None
    return tracer.finish([Value(tracer, term.dtype, other)])


def _vectors(job: Job, factor: Formula, loads: Sequence[View]) -> View | None:
    """The values of `factor` in memory."""
    node, shape = factor.nodes[factor.outputs[0]], loads[0].shape
    if node.op == "input" and len(loads) == 1 and loads[0].kind == "memory":
        return loads[0]
    repeated = [axis for axis in range(len(shape)) if not any(v.strides[axis] for v in loads)]
    size = loads[0].size
    for axis in repeated:
        loads = [view.sliced(axis, 0, 1) for view in loads]
    if loads[0].size * _LEAST_REUSE > size:
        return None
    stored = job.scratch(loads[0].shape, factor.dtypes[0])
    elementwise(job, bound(_without_table, factor), inputs=loads, outputs=[stored])
    return stored.broadcast(shape)


def _without_table(factor: Formula, *others: Scalar) -> tuple[Scalar, ...]:
    """Any value will do for the last input, the table, since the result does not depend on it."""
    return factor(*others, others[0].scope.constant(0, factor.dtypes[0]))


def _finish(
    body: Body, step: Reduce, extras: Sequence[int], total: Value, *values: Scalar
) -> tuple[Scalar, ...]:
    known = dict(zip(extras, values, strict=True))
    results = step.finish((total,), *body.evaluate(step.operands, known))
    return body.evaluate(body.outputs, known | dict(zip(step.results, results, strict=True)))
