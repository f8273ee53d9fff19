"""The loop in which norms measure a row again until their sums can be trusted.

The first try sums the values as they are, which serves nearly every row. Where the squares overflow,
underflow or cancel, the norm's formulas propose a scale and a shift, and the row is summed under
those. Rows and norms that are measured together are retried together; one that was fine keeps its
rescale.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from rowfold.codegen.emitter import Emitter
from rowfold.numerics.accumulators import State, tree
from rowfold.numerics.norms import MOST_TRIES, Finalized, Rescale
from rowfold.scalars.values import Value


def measure_with_retries(
    k: Emitter,
    first: Sequence[Finalized],
    measure: Callable[[Sequence[Rescale]], Sequence[Finalized]],
    any_row: Callable[[Value], Value],
) -> list[State]:
    """The results of each norm. `measure` emits one more try of them all.

    The first try is emitted apart, so that it pays for no rescale.
    """

    def any_again(outcomes: Sequence[Finalized]) -> Value:
        return any_row(tree(operator.or_, [outcome.again for outcome in outcomes]))

    latest = [k.variable(*outcome.rescale, *outcome.results) for outcome in first]
    again, tries = k.variable(any_again(first)), k.variable(k.index(1))
    with k.repeat_while(again):
        outcomes = measure([Rescale(*own.get()[:2]) for own in latest])
        for own, outcome in zip(latest, outcomes, strict=True):
            own.set([*outcome.rescale, *outcome.results])
        tries.set([tries.get()[0] + 1])
        again.set([any_again(outcomes) & (tries.get()[0] < MOST_TRIES)])
    return [own.get()[2:] for own in latest]
