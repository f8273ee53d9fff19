"""Cuts a body's arrays into panels, so that its later stages find their input in the cache.

A panel is whole rows that share no memory with others: one row where rows lie along memory, else one
sample, or a strip of its columns or channel groups. All panels have one layout, so the stages are
planned for a single one. The device runs that plan at each panel's addresses.

A device whose launches cost little gets batches instead: a few megabytes of whole rows or samples,
which all its threads take through every stage before the next batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rowfold.planning.reduce import SHORT_RUN, is_along_rows
from rowfold.planning.views import Shape, View, ceil_div, outermost_first, regroup

_FEWEST_BATCHES = 4  # a smaller input stays in the cache as it is
_MOST_BATCHES = 1024  # each is planned by itself


class PanelLimits(NamedTuple):
    """Where panels pay on a device."""

    least_bytes: int  # of a panel
    longest_row: int  # bytes, of a row along memory or of a strip
    strip_bytes: int  # wider samples are cut into strips of about this size
    least_width: int  # bytes of neighbouring columns in a strip
    least_length: int  # elements down a column


class Panels(NamedTuple):
    views: Sequence[View]  # of one panel; a view's slot is its place in this list
    starts: Sequence[View]  # the real slots, with one axis or more that count the panels
    bytes: int  # of the lead, in one panel

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.starts[0].size

    def is_private(self, number: int) -> bool:
        """Whether a view has an element of its own everywhere, as data has and weights have not."""
        both = self.views[number], self.starts[number]
        return all(view.kind == "memory" and view.distinct == view.size for view in both)


def cut_into_panels(
    lead: View, views: Sequence[View], axes: Shape, limits: PanelLimits, batch_invariant: bool
) -> list[Panels]:
    """By the layout of `lead`; empty where panels do not pay. A narrower last strip stands apart.

    For rows along memory this looks at one row only, so that its bits are the same in any batch.
    """
    views = [lead, *views]
    kept = [axis for axis, size in enumerate(lead.shape) if size > 1 and axis not in axes]
    if lead.kind != "memory" or not lead.size or any(view.access for view in views):
        return []
    if any(view.kind == "position" and view.strides[axis] for view in views for axis in kept):
        return []
    if is_along_rows(lead, axes) or _dense_run(lead, axes) >= SHORT_RUN:
        rows = _panels(views, kept)
        parts = [rows] if rows.bytes <= limits.longest_row else []
    elif batch_invariant and _dense_run(lead, axes) == 1:  # a column's bits would follow the width
        parts = []
    else:
        parts = _strips(views, axes, kept, limits)
    return parts if parts and parts[0].bytes >= limits.least_bytes else []


def cut_into_batches(
    lead: View, views: Sequence[View], axes: Shape, most_bytes: int
) -> list[Sequence[View]]:
    """Along the outermost axes of `lead`, as long as those are kept. With `most_bytes` 0, one batch."""
    total = lead.size * lead.dtype.itemsize
    if not (most_bytes and _FEWEST_BATCHES * most_bytes <= total <= _MOST_BATCHES * most_bytes):
        return [views]
    batches = [views]
    for axis in outermost_first(lead, (a for a, size in enumerate(lead.shape) if size > 1)):
        size = lead.shape[axis]
        if axis in axes:
            break
        total //= size
        step = ceil_div(size, ceil_div(size, max(most_bytes // total, 1)))
        batches = [
            [view.sliced(axis, start, min(start + step, size)) for view in batch]
            for batch in batches
            for start in range(0, size, step)
        ]
        if total <= most_bytes:
            return batches
    return [views]


def _dense_run(lead: View, axes: Sequence[int]) -> int:
    """How many neighbouring elements lie along `axes`."""
    run = 1
    for axis in reversed(outermost_first(lead, axes)):
        run *= lead.shape[axis] if abs(lead.strides[axis]) == run else 1
    return run


def _strips(
    views: Sequence[View], axes: Shape, kept: Sequence[int], limits: PanelLimits
) -> list[Panels]:
    """Of rows that lie side by side in the first view."""
    lead = views[0]
    top = max((abs(lead.strides[axis]) for axis in axes if lead.shape[axis] > 1), default=0)
    inner = outermost_first(lead, (axis for axis in kept if 0 < abs(lead.strides[axis]) < top))
    if not inner:
        return []
    outer, across = [axis for axis in kept if axis not in inner], inner[0]
    size, step = lead.shape[across], abs(lead.strides[across])
    length = math.prod(lead.shape[axis] for axis in axes if abs(lead.strides[axis]) > step)
    step_bytes = step * lead.dtype.itemsize
    if (
        _dense_run(lead, (*axes, *inner)) < size * step
        or size * step_bytes < limits.least_width
        or length < limits.least_length
    ):
        return []
    grain = limits.least_width // math.gcd(limits.least_width, step_bytes)
    width = max(limits.strip_bytes // (length * step_bytes * grain), 1) * grain
    if size < 2 * width:
        return [_panels(views, outer)]
    # A strip must stay in the cache, where one that splits cache lines takes twice the room.
    pitches = (lead.strides[axis] for axis in axes if abs(lead.strides[axis]) > step)
    if length * width * step_bytes > limits.longest_row or any(
        pitch * lead.dtype.itemsize % limits.least_width for pitch in pitches
    ):
        return []
    # Equal strips take one launch, so a somewhat narrower one is better than a remainder.
    width = next((w for w in range(width, ceil_div(width, 4) - 1, -grain) if size % w == 0), width)
    whole = size - size % width
    strips = [view.sliced(across, 0, whole).split(across, width) for view in views]
    counting = [*(axis + (axis > across) for axis in outer), across]
    rest = [view.sliced(across, whole, size) for view in views]
    parts = [_panels(strips, counting, without=across)]
    return parts + [_panels(rest, outer)] * (whole < size)


def _panels(views: Sequence[View], counting: Sequence[int], without: int | None = None) -> Panels:
    """One panel for each index of the `counting` axes, of which its views lose `without`.

    The first view is the lead, and is left out.
    """
    lead, *views = views
    starts, _ = regroup(views, outermost_first(lead, counting))
    panel = []
    for slot, (view, start) in enumerate(zip(views, starts, strict=True)):
        for axis in counting:
            view = view.with_axes(axis, axis + 1, (1,), (0,))
        alignment = math.gcd(view.alignment, *(s * view.dtype.itemsize for s in start.strides))
        view = view._replace(slot=slot, alignment=alignment)
        panel.append(view if without is None else view.removed(without))
    return Panels(views=panel, starts=starts, bytes=panel[0].size * lead.dtype.itemsize)
