"""How a launch and its operands are described."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Launch, Operand, launch
from rowfold.codegen.tables import any_operand
from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.kernels.id_checks import IdCheck, with_id_checks
from rowfold.gpu.kernels.read_ahead import Stream, reading_ahead
from rowfold.planning.job import Job
from rowfold.planning.views import View
from rowfold.planning.virtual import fields_of
from rowfold.planning.work import Lookup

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
    views: Sequence[View],
    *arguments: Any,
    extra_reach: int = 0,
    registers: int | None = None,
    streams: Sequence[Stream] = (),
) -> None:
    """Add a launch of `skeleton(k, *arguments)`. `views` decide whether it counts in 64 bits.

    `extra_reach` is how far a lookup may move beyond them, in elements.
    """

    def extent(view: View) -> int:
        if view.access:
            return max(map(extent, fields_of(view))) + 2 * lookup_reach(view.access.lookup)
        reach = max(map(abs, view.reach)) + extra_reach
        return max(view.size, reach * (2 if view.dtype.kind == "c" else 1))

    lookups = dict.fromkeys(v.access.lookup for v in views if v.access and v.access.lookup)
    # A kernel's own scratch memory, such as a scan's tile status, lies after that of earlier ones.
    extents = [*map(extent, views), *(extent(lookup.ids) for lookup in lookups), job.scratch_bytes]
    wide = max(extents) > _NARROW_LIMIT
    if streams:
        skeleton, arguments = reading_ahead, (skeleton, arguments, streams)
    if lookups:
        checks = tuple(IdCheck.of(job, lookup, blocks * threads) for lookup in lookups)
        wide |= blocks * threads > _NARROW_LIMIT
        skeleton, arguments = with_id_checks, (skeleton, arguments, checks)
    job.steps.append(
        Step(
            launch=launch(skeleton, *arguments),
            blocks=blocks,
            threads=threads,
            wide=wide,
            registers=registers,
        )
    )


def lookup_reach(lookup: Lookup | None) -> int:
    return 0 if lookup is None else lookup.rows * max(map(abs, lookup.steps))


def access_bytes(view: View, vector_width: int) -> int:
    """That one instruction moves of an aligned vector."""
    return min(WIDEST_ACCESS, vector_width * view.dtype.itemsize)


def operands(views: Iterable[View], vector_axis: int, vector_width: int) -> tuple[Operand, ...]:
    """For a kernel that moves vectors of `vector_width` elements along `vector_axis`."""
    return tuple(
        any_operand(view, vector_axis, (1, -1), access_bytes(view, vector_width)) for view in views
    )


def vector_width_of(lead: View, vector_axis: int, *lengths: int) -> int:
    """How many neighbours a thread takes: one wide access of `lead`, if they divide the lengths.

    Addresses play no part, so they cannot change the order in which a row is combined.
    """
    if abs(lead.strides[vector_axis]) != 1:
        return 1
    return math.gcd(WIDEST_ACCESS // lead.dtype.itemsize, lead.shape[vector_axis], *lengths)
