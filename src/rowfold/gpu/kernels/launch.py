"""How a launch and its operands are described."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Launch, Operand, launch, operand
from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.planning.job import Job
from rowfold.planning.views import View

_NARROW_LIMIT = 2**31 - 2**22  # masked threads count a little past the end


class Step(NamedTuple):
    """One launch in a job."""

    launch: Launch
    blocks: int
    threads: int
    wide: bool  # counts in 64 bits
    registers: int | None  # the most for each thread


def submit(
    job: Job,
    skeleton: Callable[..., None],
    blocks: int,
    threads: int,
    views: Iterable[View],
    *arguments: Any,
    extra_reach: int = 0,
    registers: int | None = None,
) -> None:
    """Add a launch of `skeleton(k, *arguments)`. `views` decide whether it counts in 64 bits.

    `extra_reach` is how far a lookup may move beyond them, in elements.
    """

    def extent(view: View) -> int:
        reach = max(map(abs, view.reach)) + extra_reach
        return max(view.size, reach * (2 if view.dtype.kind == "c" else 1))

    wide = max(map(extent, views)) > _NARROW_LIMIT
    job.steps.append(
        Step(
            launch=launch(skeleton, *arguments),
            blocks=blocks,
            threads=threads,
            wide=wide,
            registers=registers,
        )
    )


def operands(views: Iterable[View], vector_axis: int, vector_width: int) -> tuple[Operand, ...]:
    """For a kernel that moves vectors of `vector_width` elements along `vector_axis`."""
    return tuple(
        operand(view, vector_axis, (1, -1), min(WIDEST_ACCESS, vector_width * view.dtype.itemsize))
        for view in views
    )


def vector_width_of(lead: View, vector_axis: int, *lengths: int) -> int:
    """How many neighbours a thread takes: one wide access of `lead`, if they divide the lengths.

    Addresses play no part, so they cannot change the order in which a row is combined.
    """
    if abs(lead.strides[vector_axis]) != 1:
        return 1
    return math.gcd(WIDEST_ACCESS // lead.dtype.itemsize, lead.shape[vector_axis], *lengths)
