"""Plans a scan as one kernel, with the scanned axis last and the others merged where they can be.

A backward scan is a forward one over flipped views. Lanes run along the scanned axis or across it,
whichever has the smaller stride. Cutting a long axis is left to the back end.
"""

from collections.abc import Sequence

from rowfold.numerics.accumulators import Accumulator
from rowfold.planning.job import Job
from rowfold.planning.views import View, outermost_first, regroup
from rowfold.planning.work import ScanWork
from rowfold.scalars.tracing import Bound


def scan(
    job: Job,
    accumulator: Accumulator,
    finish: Bound,
    inputs: Sequence[View],
    outputs: Sequence[View],
    axis: int,
    backward: bool = False,
    exclusive: bool = False,
) -> None:
    """With `backward`, `combine` gets on its left what has the higher indices."""
    if job.skips(outputs[0]):
        return
    views = [*outputs, *inputs]
    kept = outermost_first(inputs[0], (a for a in range(len(views[0].shape)) if a != axis))
    if backward:
        # Short rows and narrow columns then still form one stretch of memory, read from its end.
        views = [view.flipped(axis) for view in views]
        for other in kept:
            views = [view.flipped(other) for view in views]
    views, _ = regroup(views, kept, [axis])
    count = len(outputs)
    across, along = map(abs, views[count].strides[-2:])
    by_columns = across != 0 and (across < along or along == 0)
    job.backend.scan(
        job,
        ScanWork(
            accumulator=accumulator,
            finish=finish,
            inputs=views[count:],
            outputs=views[:count],
            exclusive=exclusive,
            by_columns=by_columns,
        ),
    )
