"""A reduction or scan whose axis is sharded over ranks, planned as two jobs on each rank.

The first job reduces this rank's shard to a state, and the caller gathers the states of all ranks.
In the second, a reduction merges them and finishes. A scan merges those of the earlier ranks into a
carry, and scans its own shard on from there.

The function's own planner runs on views of the whole size, so counts and indices come out right.
Only here, just before any kernel, are they cut down to the part that this rank holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from rowfold.numerics.accumulators import Accumulator, Merged, Resumed
from rowfold.planning.elementwise import elementwise
from rowfold.planning.job import Job
from rowfold.planning.reduce import reduce, unfinished
from rowfold.planning.scan import scan
from rowfold.planning.views import Shape, View, positions
from rowfold.scalars.tracing import Bound, bound
from rowfold.scalars.values import Value


@dataclass
class Stage:
    """The first has no `gathered` states, and fills `states`. The second has those of all ranks."""

    axis: int  # the sharded one
    start: int  # this rank holds start:stop of it
    stop: int
    rank: int
    gathered: Sequence[View]  # each part of the state, with a first axis for the ranks
    states: list[View] = field(default_factory=list)

    def _own(self, views: Sequence[View]) -> list[View]:
        return [view.sliced(self.axis, self.start, self.stop) for view in views]

    def _total(
        self, job: Job, accumulator: Accumulator, inputs: Sequence[View], axes: Shape
    ) -> None:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(inputs[0].shape))
        self.states = [job.new(shape, part.dtype) for part in accumulator.identity]
        reduce(
            job,
            accumulator,
            inputs=inputs,
            axes=axes,
            finish=bound(unfinished),
            operands=(),
            outputs=self.states,
        )

    def reduce(
        self,
        job: Job,
        accumulator: Accumulator,
        inputs: Sequence[View],
        axes: Shape,
        finish: Bound,
        operands: Sequence[View],
        outputs: Sequence[View],
    ) -> None:
        accumulator = accumulator.for_long_runs()
        if self.gathered:
            reduce(
                job,
                Merged(accumulator),
                inputs=self.gathered,
                axes=(0,),
                finish=finish,
                operands=operands,
                outputs=outputs,
            )
        else:
            self._total(job, accumulator, self._own(inputs), axes)

    def scan(
        self,
        job: Job,
        accumulator: Accumulator,
        finish: Bound,
        inputs: Sequence[View],
        outputs: Sequence[View],
        axis: int,
        backward: bool,
        exclusive: bool = False,
    ) -> None:
        inputs = self._own(inputs)
        shape = inputs[0].shape
        outputs = [
            job.resized(view, shape if self.gathered else (0,) * len(shape)) for view in outputs
        ]
        if backward:
            inputs, outputs = (
                [view.flipped(axis) for view in views] for views in (inputs, outputs)
            )
        if not self.gathered:
            self._total(job, accumulator, inputs, (axis,))
            return
        ranks = self.gathered[0].shape[0]
        before = ranks - 1 - self.rank if backward else self.rank
        earlier = [(v.flipped(0) if backward else v).sliced(0, 0, before) for v in self.gathered]
        carry = [job.scratch(view.shape[1:], view.dtype) for view in self.gathered]
        reduce(
            job,
            Merged(accumulator),
            inputs=earlier,
            axes=(0,),
            finish=bound(unfinished),
            operands=(),
            outputs=carry,
        )
        extras = [*(view.broadcast(shape) for view in carry), positions(shape, [axis])]
        scan(
            job,
            Resumed(accumulator),
            finish=finish,
            inputs=[*inputs, *extras],
            outputs=outputs,
            axis=axis,
            exclusive=exclusive,
        )
        if exclusive and shape[axis]:
            elementwise(
                job,
                bound(_finished, finish),
                inputs=carry,
                outputs=[view.sliced(axis, 0, 1) for view in outputs],
            )


def _finished(finish: Bound, *state: Value) -> tuple[Value, ...]:
    return finish(state)
