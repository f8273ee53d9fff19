"""The loop in which a norm measures a row again until its sums can be trusted.

The first try sums the values as they are, which serves nearly every row. Where the squares overflow,
underflow or cancel, the norm's formulas propose a scale and a shift, and the row is summed under
those. Rows that are measured together are retried together; one that was fine keeps its rescale.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from rowfold.codegen.emitter import Emitter
from rowfold.numerics.norms import MOST_TRIES, Finalized, Rescale


class Latest(Protocol):
    """Where a kernel keeps the outcome of its latest try."""

    def rescale(self) -> Rescale: ...
    def update(self, outcome: Finalized) -> None: ...


Kept = TypeVar("Kept", bound=Latest)


def measure_with_retries(
    k: Emitter, measure: Callable[[Rescale], Finalized], keep: Callable[[Finalized], Kept]
) -> Kept:
    """`measure` emits one try, whose `again` is a single flag for all its rows.

    `keep` stores the first outcome. The first try is emitted apart, so that it pays for no rescale.
    """
    outcome = measure(Rescale())
    latest = keep(outcome)
    again, tries = k.variable(outcome.again), k.variable(k.index(1))
    with k.repeat_while(again):
        outcome = measure(latest.rescale())
        latest.update(outcome)
        tries.set([tries.get()[0] + 1])
        again.set([outcome.again & (tries.get()[0] < MOST_TRIES)])
    return latest
