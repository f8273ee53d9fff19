"""Differentiates expressions, from the results back.

Maps and rearrangements have their rules here. A reduction, norm or scan brings its own, as the
`derivative` of its step: from the job, the `Collective` and the gradient of each result, to those of
its first inputs. Every rule is made of such expressions again, so this serves for any order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowfold.graph import derivatives
from rowfold.operations.pulls import added, each_element, is_inexact, padded, typed
from rowfold.operations.reduction import summed_to
from rowfold.planning import expressions as e
from rowfold.planning.elementwise import unchanged
from rowfold.planning.expressions import Expression
from rowfold.planning.job import Job
from rowfold.planning.rebuilding import made_from
from rowfold.scalars.tracing import Formula, Function, Tracer, bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import computed, real_part

Grads = Sequence[Expression | None]


def pulled_back(job: Job, results: Grads, grads: Grads, sources: Sequence[Expression]) -> list[Any]:
    """The gradient of each of `sources`; None if no result with a gradient depends on it."""
    between = made_from(results, sources)
    varying, totals = {*sources, *between}, dict[Expression, Expression]()
    of_results: dict[Expression, dict[int, Expression]] = defaultdict(dict)

    def receive(arrays: Grads, shares: Grads) -> None:
        for x, share in zip(arrays, shares, strict=False):
            if x and share and x in varying and is_inexact(x):
                totals[x] = added(totals.get(x), fitted(job, share, x))

    receive(results, grads)
    for x in reversed(between):
        if x in of_results:
            own = [of_results[x].get(n) for n in range(len(x.dtypes))]
            receive(x.inputs, x.step.derivative(job, x, own))
        elif x in totals and isinstance(x, e.Result):
            whole = of_results[x.inputs[0]]
            whole[x.number] = added(whole.get(x.number), totals[x])
        elif x in totals:
            receive(x.inputs, _of_inputs(job, x, totals[x], [arg in varying for arg in x.inputs]))
    return [totals.get(x) for x in sources]


def fitted(job: Job, grad: Expression, x: Expression) -> Expression:
    """With the shape of `x`, which may have been broadcast, and the type that it is computed in."""
    grad = summed_to(job, grad, x.shape)
    return grad if computed(grad.dtype) == computed(x.dtype) else typed(grad, computed(x.dtype))


def through_function(
    job: Job,
    function: Function,
    grad: Expression,
    args: Sequence[Expression],
    wanted: Sequence[bool],
) -> list[Any]:
    """The gradient of each argument that is `wanted` and has one, in the shape of the result."""
    tracer = Tracer()
    formula = (
        function
        if isinstance(function, Formula)
        else tracer.finish(function(*(tracer.input(computed(x.dtype)) for x in args)))
    )

    def of(which: int) -> Expression:
        def share(grad: Scalar, *values: Scalar) -> Scalar:
            return derivatives.gradients(formula, [grad], values, job.is_final)[which]

        dtype = np.promote_types(computed(args[which].dtype), real_part(formula.dtypes[0]))
        return e.broadcast(each_element(share, [grad, *args], dtype), grad.shape)

    return [of(n) if wanted[n] and is_inexact(x) else None for n, x in enumerate(args)]


def _of_inputs(job: Job, x: Expression, grad: Expression, wanted: Sequence[bool]) -> Grads:
    if isinstance(x, e.Mapped):
        if isinstance(x, e.Converted) or x.function == bound(unchanged):
            return [grad]
        return through_function(job, x.function, grad, x.inputs, wanted)
    if isinstance(x, e.Transposed):
        return [e.transposed(grad, tuple(map(x.axes.index, range(len(x.axes)))))]
    if isinstance(x, e.Sliced):
        return [_unsliced(x, grad)]
    if isinstance(x, e.Reshaped):
        return [e.reshaped(grad, x.inputs[0].shape)]
    if isinstance(x, e.Concatenated):
        return [e.sliced(grad, x.axis, start, stop) for _, start, stop in x.parts()]
    assert isinstance(x, e.Source)
    if x.derivative is not None:
        return x.derivative(job, x, grad)
    raise NotImplementedError(f"{x.name} has no derivative of this order")


def _unsliced(x: e.Sliced, grad: Expression) -> Expression:
    axis, full, count = x.axis, x.inputs[0].shape[x.axis], x.shape[x.axis]
    start, step = x.start, abs(x.step)
    if count == 0:
        return padded(grad, axis, 0, full)
    if x.step < 0:
        grad, start = e.flipped(grad, axis), start - (count - 1) * step
    if step > 1 and count > 1:  # zeros go between the elements
        before, after, lead = x.shape[:axis], x.shape[axis + 1 :], min(start, step - 1)
        grad = padded(
            e.reshaped(grad, (*before, count, 1, *after)), axis + 1, lead, step - 1 - lead
        )
        grad, start = e.reshaped(grad, (*before, count * step, *after)), start - lead
        grad = e.sliced(grad, axis, 0, min(count * step, full - start))
    return padded(grad, axis, start, full - start - grad.shape[axis])
