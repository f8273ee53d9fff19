"""A reduction or scan whose axes are cut into parts (ranks' shards, or Dask's chunks), as several jobs.

One job reduces a part to a state, and the caller gathers the states. Another may merge some of those
into one. In the last, a reduction merges what is left and finishes. A scan merges the states of the
earlier parts into a carry, and scans its own part on from there.

The operation is lowered on arrays of the whole size, so counts and indices come out right. Only here,
at the reduction or scan itself, are they cut down to the part that is held.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
from rowfold.planning.job import Job
from rowfold.planning.reduce import unfinished
from rowfold.planning.subsets import Subsets
from rowfold.planning.views import Shape, positions
from rowfold.scalars.complexes import choose
from rowfold.scalars.tracing import Function, bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import DType


class Span(NamedTuple):
    """The part of an axis that is held."""

    axis: int  # counted from the end, so that it holds for what broadcasts too
    start: int
    stop: int
    size: int


def _states(
    accumulator: Accumulator, elements: Sequence[Expression], axes: Shape
) -> list[Expression]:
    dtypes = [part.dtype for part in accumulator.identity]
    return collective(Reduce((), (), accumulator, bound(unfinished)), elements, (), axes, dtypes)


def _merged(accumulator: Accumulator, gathered: Sequence[Expression]) -> list[Expression]:
    return [reshaped(x, x.shape[1:]) for x in _states(Merged(accumulator), gathered, (0,))]


def _opening(
    finish: Function, number: int, y: Scalar, place: Scalar, *carry: Scalar
) -> tuple[Scalar]:
    """An exclusive scan leaves its first element out, and with it the carry that that one holds."""
    return (choose(place == 0, finish(carry)[number], y),)


@dataclass
class Stage:
    """It fills `states`: with the held part's, or with the `gathered` ones merged into one."""

    spans: Sequence[Span]
    gathered: Sequence[Expression]  # each number of the state, with a first axis for the parts
    # The held part's place among the gathered ones. None if those are just the ones that a scan
    # passes before it, in that order.
    rank: int | None
    states: list[Expression] = field(default_factory=list)

    def held(self, x: Expression) -> Expression:
        for axis, start, stop, _ in self.spans:
            x = sliced(x, len(x.shape) + axis, start, stop)
        return x

    def _own(self, elements: Sequence[Expression]) -> list[Expression]:
        return [self.held(broadcast(x, elements[0].shape)) for x in elements]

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
        own = self._own(elements)
        if isinstance(step, Scan):
            return self._scan(step, own, axes, dtypes, order)
        if self.gathered:
            return self._finished(step, operands, dtypes)
        self.states = _states(step.accumulator.for_long_runs(), own, axes)
        return collective(step, own, operands, axes, dtypes)

    def by_subset(
        self,
        subsets: Subsets,
        job: Job,
        step: Reduce,
        elements: Sequence[Expression],
        operands: Sequence[Expression],
        dtypes: Sequence[DType],
    ) -> list[Expression]:
        """In place of `subsets.reduce`. Each subset has a state."""
        if self.gathered:
            return self._finished(step, operands, dtypes)
        (span,), own = self.spans, self._own(elements)
        part, accumulator = subsets.part(span.start, span.stop), step.accumulator.for_long_runs()
        keeping = Reduce((), (), accumulator, bound(unfinished))
        self.states = part.reduce(job, keeping, own, (), [x.dtype for x in accumulator.identity])
        return part.reduce(job, step, own, operands, dtypes)

    def _finished(
        self, step: Reduce, operands: Sequence[Expression], dtypes: Sequence[DType]
    ) -> list[Expression]:
        accumulator = step.accumulator.for_long_runs()
        self.states = _merged(accumulator, self.gathered)
        merging = Reduce((), (), Merged(accumulator), step.finish)
        results = collective(merging, self.gathered, operands, (0,), dtypes)
        return [reshaped(result, result.shape[1:]) for result in results]

    def _scan(
        self,
        step: Scan,
        own: list[Expression],
        axes: Shape,
        dtypes: Sequence[DType],
        order: Shape | None,
    ) -> list[Expression]:
        def in_order(x: Expression, axis: int) -> Expression:
            return flipped(x, axis) if step.reverse else x

        (axis,), earlier = axes, self.gathered
        if not earlier:
            self.states = _states(step.accumulator, [in_order(x, axis) for x in own], axes)
            return collective(step, own, (), axes, dtypes, order)
        if self.rank is not None:
            before = earlier[0].shape[0] - 1 - self.rank if step.reverse else self.rank
            earlier = [sliced(in_order(x, 0), 0, 0, before) for x in earlier]
        self.states = carry = _merged(step.accumulator, earlier)
        places = in_order(load(positions(own[0].shape, axes)), axis)
        resumed = replace(step, accumulator=Resumed(step.accumulator))
        results = collective(resumed, [*own, *carry, places], (), axes, dtypes, order)
        if not step.exclusive:
            return results
        return [
            mapped(bound(_opening, step.finish, n), [y, places, *carry], y.dtype)
            for n, y in enumerate(results)
        ]
