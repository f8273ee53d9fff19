"""Plans a norm: one fused kernel where a row stays in cache, otherwise a reduction and a map.

A row is the elements that are normalized together. To measure it is to find its `Factors`: its mean
and scale. The fused kernel measures a row and maps it with one read from memory. The other way reads
x twice: a reduction stores every row's factors, and an elementwise pass applies them.
"""

import math
from collections.abc import Sequence

from rowfold.numerics.accumulators import Element, Prepared, State
from rowfold.numerics.norms import Factors, Pass
from rowfold.planning.elementwise import elementwise, unchanged
from rowfold.planning.job import Job
from rowfold.planning.reduce import LONGEST_LANE_STEP, SHORT_RUN, arrange, has_short_runs, reduce
from rowfold.planning.views import Shape, View, number, outermost_first
from rowfold.planning.work import Normalization
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Value

STACK_SIZE = 16  # separate arrays that one launch takes
_SCATTERED_RUNS = 16  # a row in this many short runs is read better by a reduction
_SPARSE = 16  # elements of x for each repeated coefficient, at the least, so that copies stay cheap


def fuses(job: Job, x: View, axes: Shape) -> bool:
    """Whether one kernel does it. Decided by a row's layout alone, so that bits repeat in any batch."""
    (lead,), kept = arrange([x], axes)
    scattered = has_short_runs(lead, kept) and math.prod(lead.shape[kept:-1]) >= _SCATTERED_RUNS
    if abs(lead.strides[-1]) > LONGEST_LANE_STEP:
        return row_size(x, axes) <= job.backend.longest_fused_column(x.dtype.itemsize)
    return not scattered and row_size(x, axes) <= job.backend.longest_fused_row


def row_size(x: View, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def normalize(
    job: Job,
    formulas: Pass,
    eps: View,
    inputs: Sequence[View],
    outputs: Sequence[View],
    axes: Shape,
    kept_factors: View | None = None,
) -> None:
    if job.skips(inputs[0]):
        return
    if fuses(job, inputs[0], axes):
        factors = (
            [view.broadcast(inputs[0].shape) for view in unstacked(kept_factors)]
            if kept_factors
            else []
        )
        views, kept = arrange([*inputs, *outputs, *factors], axes)
        count, end = len(inputs), len(inputs) + len(outputs)
        work = Normalization(
            formulas=formulas,
            eps=eps,
            inputs=views[:count],
            outputs=views[count:end],
            factors=views[end:],
            kept=kept,
        )
        job.backend.normalize(job, work)
    else:
        apply(
            job,
            formulas,
            coefficients=measure(
                job, formulas, eps=eps, inputs=inputs, axes=axes, into=kept_factors
            ),
            inputs=inputs,
            outputs=outputs,
        )


def normalize_stack(job: Job, formulas: Pass, eps: View, xs: Sequence[View], output: View) -> None:
    """Arrays of one layout over their last axis, into `output`, which has one more first axis."""
    axes = (len(xs[0].shape) - 1,)
    if output.size == 0 or not fuses(job, xs[0], axes):
        for x, target in zip(xs, unstacked(output), strict=True):
            normalize(job, formulas, eps=eps, inputs=[x], outputs=[target], axes=axes)
        return
    (x, one), kept = arrange([xs[0], output.removed(0)], axes)
    for start in range(0, len(xs), STACK_SIZE):
        slots = [view.slot for view in xs[start : start + STACK_SIZE]]
        target = one.with_axes(0, 0, (len(xs),), output.strides[:1]).sliced(
            0, start, start + len(slots)
        )
        stack = (*slots, *slots[:1] * (STACK_SIZE - len(slots)))
        work = Normalization(
            formulas=formulas,
            eps=eps,
            inputs=[x.inserted(0, len(slots))],
            outputs=[target],
            factors=(),
            kept=kept + 1,
            stack=stack,
        )
        job.backend.normalize(job, work)


def per_row(job: Job, formulas: Pass, x: View, axes: Shape, count: int) -> list[View]:
    """Scratch memory for `count` numbers of each row."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return [job.scratch(shape, formulas.dtype, x) for _ in range(count)]


def new_factors(job: Job, formulas: Pass, x: View, axes: Shape, in_segments: bool) -> View | None:
    """A result to keep the `Factors` in, where measuring again would cost a pass over memory.

    `in_segments` says that the parameters are constant along segments of a row, as in a group norm.
    """
    if job.skips(x):
        return None
    if fuses(job, x, axes) and not (
        in_segments and row_size(x, axes) > job.backend.longest_summed_row
    ):
        return None
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    like = x.with_axes(0, 0, (2,), (max(map(abs, x.strides)) + 1,))
    return job.new((len(Factors._fields), *shape), formulas.dtype, like)


def unstacked(view: View) -> list[View]:
    """One view for each index of the first axis."""
    return [view.sliced(0, n, n + 1).removed(0) for n in range(view.shape[0])]


def measure(
    job: Job,
    formulas: Pass,
    eps: View,
    inputs: Sequence[View],
    axes: Shape,
    into: View | None = None,
) -> list[View]:
    """The `Factors` of every row."""
    factors = (
        unstacked(into)
        if into
        else per_row(job, formulas, inputs[0], axes=axes, count=len(Factors._fields))
    )
    accumulator = Prepared(formulas.norm.accumulator(formulas.dtype), bound(_subject, formulas))
    extras, finish = [number(row_size(inputs[0], axes)), eps], bound(_factors, formulas)
    reduce(
        job,
        accumulator,
        inputs=inputs[: formulas.measured],
        axes=axes,
        finish=finish,
        operands=extras,
        outputs=factors,
        batch_invariant=True,
    )
    return factors


def repeat_innermost(job: Job, per_row: Sequence[View], x: View) -> list[View]:
    """Per-row values, copied out along a short innermost axis of x.

    That axis then merges with the next into long runs, which a broadcast along it would prevent.
    """
    *outer, inner = outermost_first(x, (a for a, size in enumerate(x.shape) if size > 1)) or [0]
    size = x.shape[inner]
    sources = [
        view
        for view in per_row
        if view.shape[inner] < size < SHORT_RUN and view.size * size * _SPARSE <= x.size
        if outer and view.shape[outer[-1]] > 1  # or else the two merge as they are
    ]
    copies = {v: job.scratch(v.sliced(inner, 0, size).shape, v.dtype, x) for v in sources}
    if copies:
        elementwise(job, bound(unchanged), inputs=list(copies), outputs=list(copies.values()))
    return [copies.get(view, view) for view in per_row]


def apply(
    job: Job,
    formulas: Pass,
    coefficients: Sequence[View],
    inputs: Sequence[View],
    outputs: Sequence[View],
) -> None:
    coefficients = repeat_innermost(job, coefficients, inputs[0])
    elementwise(
        job,
        bound(_applied, formulas, len(inputs)),
        inputs=[*inputs, *coefficients],
        outputs=outputs,
    )


def _factors(formulas: Pass, state: State, count: Value, eps: Value) -> Factors:
    return formulas.norm.factors_of(state, count.astype(formulas.dtype), eps)


def _applied(formulas: Pass, count: int, *values: Value) -> tuple[Value, ...]:
    return formulas.apply(values[count:], values[:count])


def _subject(formulas: Pass, element: Element) -> Element:
    return Element((formulas.subject(element.values),), element.valid)
