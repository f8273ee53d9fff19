"""A reduction or scan whose axis is sharded over ranks, planned as two jobs on each rank.

The first job reduces this rank's shard to a state, and the caller gathers the states of all ranks.
In the second, a reduction merges them and finishes. A scan merges those of the earlier ranks into a
carry, and scans its own shard on from there.

The operation is lowered on arrays of the whole size, so counts and indices come out right. Only here,
at the reduction or scan itself, are they cut down to the part that this rank holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rowfold.numerics.accumulators import Accumulator, Merged, Resumed
from rowfold.numerics.bodies import Reduce, Scan
from rowfold.planning.expressions import (
    Expression,
    broadcast,
    collective,
    flipped,
    load,
    mapped,
    reshaped,
    sliced,
)
from rowfold.planning.reduce import unfinished
from rowfold.planning.views import Shape, positions
from rowfold.scalars.complexes import choose
from rowfold.scalars.tracing import Function, bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import DType


def _states(
    accumulator: Accumulator, elements: Sequence[Expression], axes: Shape
) -> list[Expression]:
    dtypes = [part.dtype for part in accumulator.identity]
    return collective(Reduce((), (), accumulator, bound(unfinished)), elements, (), axes, dtypes)


def _opening(
    finish: Function, number: int, y: Scalar, place: Scalar, *carry: Scalar
) -> tuple[Scalar]:
    """An exclusive scan leaves its first element out, and with it the carry that that one holds."""
    return (choose(place == 0, finish(carry)[number], y),)


@dataclass
class Stage:
    """The first has no `gathered` states, and fills `states`. The second has those of all ranks."""

    axis: int  # the sharded one
    start: int  # this rank holds start:stop of it
    stop: int
    rank: int
    gathered: Sequence[Expression]  # each part of the state, with a first axis for the ranks
    states: list[Expression] = field(default_factory=list)

    def held(self, x: Expression) -> Expression:
        return sliced(x, self.axis, self.start, self.stop)

    def collective(
        self,
        step: Any,
        elements: Sequence[Expression],
        operands: Sequence[Expression],
        axes: Shape,
        dtypes: Sequence[DType],
        order: Shape | None = None,
    ) -> list[Expression]:
        """In place of `expressions.collective`."""
        own = [self.held(broadcast(x, elements[0].shape)) for x in elements]
        if isinstance(step, Scan):
            return self._scan(step, own, dtypes, order)
        accumulator = step.accumulator.for_long_runs()
        self.states = _states(accumulator, own, axes)
        if not self.gathered:
            return collective(step, own, operands, axes, dtypes)
        merging = Reduce((), (), Merged(accumulator), step.finish)
        results = collective(merging, self.gathered, operands, (0,), dtypes)
        return [reshaped(result, result.shape[1:]) for result in results]

    def _scan(
        self, step: Scan, own: list[Expression], dtypes: Sequence[DType], order: Shape | None
    ) -> list[Expression]:
        def in_order(x: Expression, axis: int) -> Expression:
            return flipped(x, axis) if step.reverse else x

        axes = (self.axis,)
        self.states = _states(step.accumulator, [in_order(x, self.axis) for x in own], axes)
        if not self.gathered:
            return collective(step, own, (), axes, dtypes)
        before = self.gathered[0].shape[0] - 1 - self.rank if step.reverse else self.rank
        earlier = [sliced(in_order(x, 0), 0, 0, before) for x in self.gathered]
        carry = [reshaped(x, x.shape[1:]) for x in _states(Merged(step.accumulator), earlier, (0,))]
        places = in_order(load(positions(own[0].shape, axes)), self.axis)
        resumed = replace(step, accumulator=Resumed(step.accumulator))
        results = collective(resumed, [*own, *carry, places], (), axes, dtypes, order)
        if not step.exclusive:
            return results
        return [
            mapped(bound(_opening, step.finish, n), [y, places, *carry], y.dtype)
            for n, y in enumerate(results)
        ]
