"""Chooses how the body of a kernel runs: in one launch, or in stages."""

from collections.abc import Sequence

from rowfold.numerics.bodies import Body
from rowfold.planning.job import Job
from rowfold.planning.stages import in_stages
from rowfold.planning.views import Shape, View


def plan_body(
    job: Job, body: Body, loads: Sequence[View], outputs: Sequence[View], axes: Shape
) -> None:
    """All views have one shape, of which `axes` make up a row. The first load leads the layout.

    An output that is stored once for a row has stride 0 along `axes`.
    """
    in_stages(job, body, loads, outputs, axes)
