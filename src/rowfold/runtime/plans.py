"""A job that is ready to run: its linked kernels, its allocations and its overlap checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from rowfold.planning.job import Job
from rowfold.planning.views import View
from rowfold.runtime.libraries import Array, Device, Library
from rowfold.runtime.options import integers_in


class Slice(NamedTuple):
    """A result that is one index of a buffer's first axis."""

    stack: View
    number: int


class Plan:
    def __init__(
        self,
        job: Job,
        views: Sequence[View | None],
        returned: Any,
        library: Library,
        device: Device,
        options: tuple[Any, ...],
    ) -> None:
        self.integers = integers_in(options)
        self.run = job.backend.link(job, library)
        self.allocators = [
            library.scratch(job.scratch_bytes, device)
            if view.slot == job.scratch_slot
            else library.allocator(view, device)
            for view in reversed(job.buffers)
        ]
        self.may_fail = bool(job.watched)
        self.pick = _picker(returned, library)
        self.outs = [out.slot for out in job.outs]
        self.hazards = [hazard for out in job.outs for hazard in _hazards(job, out, views)]

    def overlapping(self, slots: list[int]) -> int | None:
        """An argument that could be overwritten before it is read."""
        for out, slot, low, high, may_coincide in self.hazards:
            gap = slots[slot] - slots[out]
            if low < gap < high and not (may_coincide and gap == 0):
                return slot
        return None


def _hazards(job: Job, out: View, views: Sequence[View | None]) -> Iterator[tuple[int, ...]]:
    """For each other array, the range of distances from `out` at which the two share memory."""
    out_low, out_high = (end * out.dtype.itemsize for end in out.reach)
    for view in views:
        if (
            view is not None
            and view is not out
            and view.kind == "memory"
            and view.size
            and out.size
        ):
            low, high = (end * view.dtype.itemsize for end in view.reach)
            alike = view.shape == out.shape and view.dtype.itemsize == out.dtype.itemsize
            alike = alike and view.broadcast(view.shape).strides == out.broadcast(out.shape).strides
            safe = alike and view.slot in job.in_place and not job.watched  # a second try rereads
            yield out.slot, view.slot, out_low - high, out_high - low, safe


def _picker(returned: Any, library: Library) -> Callable[[list[Array]], Any]:
    if returned is None:
        return lambda arrays: None
    if isinstance(returned, list) and returned and isinstance(returned[0], Slice):
        stacks = {stack.slot for stack, _ in returned}

        def unstacked(arrays: list[Array]) -> list[Array]:
            slices = {slot: [*arrays[slot]] for slot in stacks}  # at once, which is faster
            return [slices[stack.slot][number] for stack, number in returned]

        return unstacked
    if not isinstance(returned, View):
        pickers, kind = [_picker(item, library) for item in returned], type(returned)
        return lambda arrays: kind([pick(arrays) for pick in pickers])
    slot = returned.slot
    finish = library.finisher(returned) if slot < 0 else None
    return itemgetter(slot) if finish is None else lambda arrays: finish(arrays[slot])
