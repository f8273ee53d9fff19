"""Plans a norm: one fused kernel where a row stays in cache, otherwise a reduction and a map."""

import math
from collections.abc import Sequence

from rowfold.formulas.norms import Factors, Pass
from rowfold.formulas.statistics import Element, Prepared, State
from rowfold.formulas.tracing import bound
from rowfold.formulas.values import Value
from rowfold.planning.backend import Normalization
from rowfold.planning.gather import gather
from rowfold.planning.job import Job
from rowfold.planning.reduce import LONGEST_LANE_STEP, arrange, has_short_runs, reduce
from rowfold.planning.views import Shape, View, number


def fuses(job: Job, x: View, axes: Shape) -> bool:
    """Decided by the layout of a row and never by the number of rows, so that bits repeat."""
    (lead,), kept = arrange([x], axes)
    scattered = has_short_runs(lead, kept) and math.prod(lead.shape[kept:-1]) >= 16
    count = math.prod(lead.shape[kept:])
    along_memory = abs(lead.strides[-1]) <= LONGEST_LANE_STEP
    return along_memory and not scattered and count <= job.backend.longest_fused_row


def normalize(
    job: Job,
    formulas: Pass,
    eps: View,
    inputs: Sequence[View],
    outputs: Sequence[View],
    axes: Shape,
) -> None:
    x = inputs[0]
    if x.size == 0:
        return
    if fuses(job, x, axes):
        views, kept = arrange([*inputs, *outputs], axes)
        work = Normalization(formulas, eps, views[: len(inputs)], views[len(inputs) :], kept)
        job.backend.normalize(job, work)
        return
    factors = measure(job, formulas, eps, inputs, axes)
    gather(job, bound(_apply, formulas, len(factors)), [*factors, *inputs], outputs)


def measure(job: Job, formulas: Pass, eps: View, inputs: Sequence[View], axes: Shape) -> list[View]:
    """The `Factors` of every row, in scratch memory."""
    x = inputs[0]
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    factors = [job.scratch(shape, formulas.dtype, x) for _ in Factors._fields]
    statistic = Prepared(formulas.norm.statistic(formulas.dtype), bound(_subject, formulas))
    count = number(math.prod(x.shape[axis] for axis in axes))
    measured = inputs[: formulas.measured]
    reduce(job, statistic, measured, axes, bound(_factors, formulas), [count, eps], factors, True)
    return factors


def _factors(formulas: Pass, state: State, count: Value, eps: Value) -> Factors:
    return formulas.norm.factors_of(state, count.astype(formulas.dtype), eps)


def _apply(formulas: Pass, count: int, *values: Value) -> tuple[Value, ...]:
    return formulas.apply(values[:count], values[count:])


def _subject(formulas: Pass, element: Element) -> Element:
    return Element((formulas.subject(element.values),), element.valid)
