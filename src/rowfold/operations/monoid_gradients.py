"""The derivative of a scan by a user's monoid, from the graph of its formula. See `scanning.py`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from rowfold.graph import derivatives
from rowfold.numerics import monoids
from rowfold.numerics.accumulators import total_of
from rowfold.numerics.monoids import Fold
from rowfold.operations.pulls import added, each_element, masked, refuse_complex, typed, zeros
from rowfold.operations.scanning import Way, passed_back, raw_scan, reaching, scanned
from rowfold.planning import expressions as e
from rowfold.planning.expressions import Expression
from rowfold.planning.job import Job
from rowfold.scalars.tracing import Tracer
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import DType


def of_monoid(
    fold: Fold, job: Job, inputs: Sequence[Expression], way: Way, grads: Any
) -> list[Any]:
    """The `Rule` of a user's monoid. With several members, the slope in the state is a matrix."""
    monoid: Any = fold.accumulator
    before = scanned(job, fold, inputs, way._replace(exclusive=True), partial(of_monoid, fold))
    refuse_complex(*before)
    size, shape = len(inputs), inputs[0].shape
    floats = [n for n, dtype in enumerate(monoid.dtypes) if dtype.kind == "f"]
    dtype = max((monoid.dtypes[n] for n in floats), key=lambda each: each.itemsize)
    members = [
        e.converted(x, own) if x.dtype != own else x
        for x, own in zip(inputs, fold.elements, strict=True)
    ]
    args = [*members, *before] if way.reverse else [*before, *members]
    of_state, of_element = (size, 0) if way.reverse else (0, size)

    def pulled(pulls: dict[int, Any], which: int) -> Expression:
        def share(*values: Scalar) -> Scalar:
            found = derivatives.gradients(
                monoid.function, values[:size], values[size:], job.is_final
            )
            return found[which]

        return each_element(share, [*(pulls.get(n, 0) for n in range(size)), *args], dtype)

    slopes = [[pulled({i: 1}, of_state + j) for i in floats] for j in floats]
    own = [typed(grads[n] or zeros(shape, dtype), dtype) for n in floats]
    if len(floats) == 1:
        totals = [reaching(job, way, own[0], slopes[0][0])]
    else:
        totals = _reaching_vectors(job, way, own, slopes)
    pulls = dict(zip(floats, totals, strict=True))
    return [pulled(pulls, of_element + n) if n in floats else None for n in range(size)]


def _dot(*values: Scalar) -> Scalar:
    half = len(values) // 2
    return total_of([*map(operator.mul, values[:half], values[half:])])


def _reaching_vectors(
    job: Job, way: Way, grads: Sequence[Expression], slopes: Sequence[Sequence[Expression]]
) -> list[Expression]:
    """As `reaching`, by a scan of affine maps."""
    size, dtype, shape = len(grads), grads[0].dtype, grads[0].shape
    rows = [
        [masked(way.where, slope, int(i == j)) for i, slope in enumerate(row)]
        for j, row in enumerate(slopes)
    ]
    passed = grads
    if not way.exclusive:
        passed = [each_element(_dot, [*row, *grads], dtype) for row in rows]
        passed = [
            each_element(partial(passed_back, False), [z, 1, way.restarts or False], dtype)
            for z in passed
        ]
    back = Way(way.axis, not way.reverse, exclusive=True, restarts=way.restarts)
    fold = _affine_maps(size, dtype, back.reverse)
    elements = [e.broadcast(x, shape) for x in (*passed, *(slope for row in rows for slope in row))]
    later = raw_scan(job, fold, elements, back, partial(of_monoid, fold))[:size]
    return later if way.exclusive else [*map(added, grads, later)]


def _affine_maps(size: int, dtype: DType, reverse: bool) -> Fold:
    """A state is a vector, and then the rows of the matrix by which the vector before it counts."""
    tracer, count = Tracer(), size + size * size
    sides = [[tracer.input(dtype) for _ in range(count)] for _ in range(2)]
    earlier, later = sides[::-1] if reverse else sides
    rows = [later[start : start + size] for start in range(size, count, size)]
    vector = [_dot(*row, *earlier[:size]) + own for row, own in zip(rows, later, strict=False)]
    matrix = [_dot(*row, *earlier[size + j :: size]) for row in rows for j in range(size)]
    identity = (*[0] * size, *(int(i == j) for i in range(size) for j in range(size)))
    dtypes = (dtype,) * count
    return monoids.users_fold(tracer.finish([*vector, *matrix]), identity, False, dtypes, dtypes)
