"""Plans an embedding bag: rows of a table are looked up by id, and each bag of them is reduced.

One long bag must not hold up the rest. So earlier launches reduce each aligned piece of 32, 1024
and 32768 ids that lies inside one bag, and store its state. Each size is a level, built from the one
below. The last launch covers a bag with the largest pieces that fit, and single rows at its ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rowfold.numerics.accumulators import Accumulator, State
from rowfold.planning.job import Job
from rowfold.planning.tables import Table
from rowfold.planning.views import View
from rowfold.planning.work import BagReduction, Lookup
from rowfold.scalars.tracing import Bound, bound
from rowfold.scalars.values import Value
from rowfold.support.dtypes import BOOL

BRANCHES = 32  # ids in a piece of the first level, and pieces in one of the next
_MOST_LEVELS = 3
_WORTH_A_LEVEL = 4  # a level costs a launch, so a bag must be able to hold this many of its pieces


class Bags(NamedTuple):
    """Views in a plan and operands in a kernel. Bag n ends where bag n + 1 starts, or at `total`."""

    offsets: Any  # where each bag starts among the ids
    entries: Any  # of `offsets`
    number: Any  # of bags
    total: Any  # of ids
    weights: Any  # a factor for each id's row, or None
    padding: Any  # an id that counts for nothing, or None
    levels: int = 0  # of pieces that are ready
    makes_pieces: bool = False  # this launch's bags are the pieces of the next level
    # Where bad ids show only as kernels run: for each level, which pieces are ready and have none.
    sound: tuple[Any, ...] = ()


def _unfinished(state: State, length: Value) -> State:
    return state


def combine_bags(
    job: Job,
    accumulator: Accumulator,
    finish: Bound,
    table: Table,
    ids: View,
    bags: Bags,
    operands: Sequence[View],
    output: View,
) -> None:
    """`output` and `operands` are (bags, width). `finish` gets a state, a length, the operands."""
    lookup = Lookup(
        ids=ids, rows=table.shape[0], steps=tuple(view.strides[0] for view in table.views)
    )
    pieces: list[list[View]] = []

    def launch(
        bags: Bags, finish: Bound, operands: Sequence[View], outputs: Sequence[View]
    ) -> None:
        *ready, operands, outputs = (
            [*map(table.in_blocks, group)] for group in (*pieces, operands, outputs)
        )
        rows = [view.removed(0).inserted(0, outputs[0].shape[0]) for view in table.views]
        bags = bags._replace(levels=len(ready))
        job.backend.combine_bags(
            job,
            BagReduction(
                accumulator=accumulator,
                finish=finish,
                table=rows,
                decoding=table.decoding,
                lookup=lookup,
                bags=bags,
                pieces=ready,
                operands=operands,
                outputs=outputs,
            ),
        )

    # Offsets in memory cannot be read while planning, so one bag may hold every id.
    longest = bags.total if bags.offsets.kind == "memory" else bags.offsets.strides[0]
    for size in (BRANCHES**level for level in range(1, _MOST_LEVELS + 1)):
        if longest >= _WORTH_A_LEVEL * size:
            states = [
                job.scratch((bags.total // size, output.shape[1]), part.dtype)
                for part in accumulator.identity
            ]
            if job.indexed:
                bags = bags._replace(sound=(*bags.sound, job.scratch((bags.total // size,), BOOL)))
            launch(bags._replace(makes_pieces=True), bound(_unfinished), [], states)
            pieces.append(states)
    launch(bags, finish, operands, [output])
