"""What the row skeletons of both devices share: the order of the passes, and the work between them.

A device supplies `sweep`, which makes one pass along its rows. Here the states that come out of it are
finished into row values, norms are retried, and maps of row values are computed once for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from functools import reduce as fold_left
from typing import Any

from rowfold.codegen.emitter import Emitter
from rowfold.codegen.retries import measure_with_retries
from rowfold.numerics.accumulators import Accumulator, Both, Element, Prepared, State
from rowfold.numerics.bodies import Map, Measure, Reduce, Scan
from rowfold.numerics.norms import Finalized, Rescale
from rowfold.numerics.passes import Pass, Schedule
from rowfold.scalars.casts import stored
from rowfold.scalars.values import Scalar, Value

Values = dict[int, Scalar]  # by their numbers in the body


def accumulator_of(one: Pass, long: bool = False) -> Accumulator:
    """Of all the reductions in a pass, over elements whose values are `Values`."""
    each = [Prepared(_own(step), partial(_arguments, step)) for step in one.reductions]  # type: ignore[arg-type]
    together: Accumulator = fold_left(Both, each)  # type: ignore[arg-type]
    return together.for_long_runs() if long else together


def _own(step: Reduce | Measure) -> Accumulator:
    return step.sums if isinstance(step, Measure) else step.accumulator


def _rescale_keys(step: Measure) -> tuple[int, int]:
    """In a retry, the scale and the shift are two more row values."""
    return ~step.results[0], ~step.results[1]


def _arguments(step: Reduce | Measure | Scan, element: Element) -> Element:
    values: Any = element.values
    rescale = map(values.get, _rescale_keys(step)) if isinstance(step, Measure) else ()
    return Element((*(values[n] for n in step.args), *rescale), element.valid)


def _states(one: Pass, state: State) -> Iterator[tuple[Reduce | Measure, State]]:
    for step in one.reductions:
        size = len(_own(step).identity)
        yield step, state[:size]
        state = state[size:]


class RowWalk:
    """Emits a body for the rows that a device works on together.

    A sweep's totals have one value for each row. A device whose lanes hold row values in another
    form converts with `to_lanes` and `to_rows`.
    """

    def __init__(self, k: Emitter, schedule: Schedule, width: Value) -> None:
        self._k, self.schedule, self.body, self.width = k, schedule, schedule.body, width
        self._known: Values = {}

    def sweep(self, one: Pass, row_values: Values) -> State:
        """Emit a pass. Returns the state of its `accumulator_of` for each row, if it reduces."""
        raise NotImplementedError

    def store_row_value(self, place: int, value: Scalar) -> None:
        raise NotImplementedError

    def any_row(self, flags: Value) -> Value:
        raise NotImplementedError

    def for_each_row(self, value: Value) -> Value:
        """A total, or a constant in the form of one."""
        raise NotImplementedError

    def to_lanes(self, totals: Sequence[Value]) -> State:
        return tuple(totals)

    def to_rows(self, number: int, value: Value) -> Value:
        return value

    def run(self, row_loads: Values) -> None:
        self._learn(row_loads)
        for one in self.schedule.passes:
            totals = self.sweep(one, {n: self._known[n] for n in one.row_values})
            found = self._measured(one, totals) if one.retry else {}
            for step, state in _states(one, totals):
                if isinstance(step, Reduce):
                    operands = (self._known[n] for n in step.operands)
                    found |= self._typed(step, step.finish(self.to_lanes(state), *operands))
            self._learn(found)

    def compute(
        self,
        one: Pass,
        elements: Sequence[Element],
        scan: Callable[[Scan, list[Element]], Sequence[State]],
    ) -> None:
        """Add the results of a pass's steps to each element's `Values`."""
        every: list[Any] = [element.values for element in elements]
        for step in one.steps:
            if isinstance(step, Map):
                for values in every:
                    values.update(_mapped(step, values))
            else:
                states = scan(step, [_arguments(step, element) for element in elements])
                for values, state in zip(every, states, strict=True):
                    values.update(self._typed(step, step.finish(state)))

    def _typed(self, step: Reduce | Scan, results: Sequence[Scalar]) -> Values:
        """A state may be wider than its results."""
        pairs = zip(step.results, results, strict=True)
        return {n: stored(value, self.body.dtypes[n]) for n, value in pairs}

    def _learn(self, found: Values) -> None:
        """Take in new row values and all that follows from them, and store the outputs among them."""
        known, body = self._known, self.body
        before = set(known)
        known.update(found)
        for step in body.steps:
            is_new = isinstance(step, Map) and step.results[0] not in known
            if is_new and all(n in known for n in step.args):
                known.update(_mapped(step, known))  # type: ignore[arg-type]
        for place, n in enumerate(body.outputs):
            if body.row_outputs[place] and n in known and n not in before:
                self.store_row_value(place, known[n])

    def _measured(self, one: Pass, totals: State) -> Values:
        """The results of a pass's norms, from the totals of its first try."""
        retry = one.retry
        assert retry is not None
        measures = [step for step in one.reductions if isinstance(step, Measure)]
        eps = [self.to_rows(step.eps, self._known[step.eps]) for step in measures]

        def finalized(tried: Pass, totals: State, rescales: Sequence[Rescale]) -> list[Finalized]:
            states, outcomes = dict(_states(tried, totals)), []
            for step, rescale, own_eps in zip(measures, rescales, eps, strict=True):
                results, better, again = step.finalize(rescale, states[step], self.width, own_eps)
                better = Rescale(*map(self.for_each_row, better))
                outcomes.append(Finalized(tuple(map(self.for_each_row, results)), better, again))
            return outcomes

        def measure(rescales: Sequence[Rescale]) -> list[Finalized]:
            row_values = {n: self._known[n] for n in retry.row_values}
            for step, rescale in zip(measures, rescales, strict=True):
                row_values.update(zip(_rescale_keys(step), self.to_lanes(rescale), strict=True))
            return finalized(retry, self.sweep(retry, row_values), rescales)

        first = finalized(one, totals, [Rescale()] * len(measures))
        results = measure_with_retries(self._k, first, measure, self.any_row)
        return {
            n: value
            for step, own in zip(measures, results, strict=True)
            for n, value in zip(step.results, self.to_lanes(own), strict=True)
        }


def _mapped(step: Map, values: Values) -> Iterator[tuple[int, Scalar]]:
    return zip(step.results, step.function(*(values[n] for n in step.args)), strict=True)
