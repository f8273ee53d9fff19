"""Asks the L2 cache for the input of a block that will start later.

A block that reduces, exchanges and then stores has no loads in flight for much of its life, and few
such blocks fit on a multiprocessor. So each first asks for a later block's share of every large input,
in one instruction. Memory then streams steadily, and loads wait only for the cache. This assumes no
more than that blocks pass through their arrays at an even pace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Slot
from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.planning.views import View, ceil_div, spans_of
from rowfold.support.dtypes import INT32, INT64

_LONGEST = 1 << 19  # bytes in one request


class Stream(NamedTuple):
    base: Any
    first: Any  # the byte at which the first block's request starts
    share: Any  # bytes for each block
    blocks: Any  # whose requests lie within the array


def _is_read_once(view: View) -> bool:
    is_aligned = view.kind == "memory" and view.alignment >= WIDEST_ACCESS
    return is_aligned and view.distinct == view.size


def streams_of(views: Iterable[View], blocks: int, ahead_bytes: int) -> tuple[Stream, ...]:
    """Of the arrays that `views` cover without gaps. `ahead_bytes` is shared among them."""
    spans = [s for s in spans_of(filter(_is_read_once, views)) if s.held >= s.end - s.first]
    skipped = ahead_bytes * blocks // max(sum(span.end - span.first for span in spans), 1)
    streams = []
    for slot, first, end, _ in spans:
        first = ceil_div(first, WIDEST_ACCESS) * WIDEST_ACCESS
        share = ceil_div(end - first, blocks * WIDEST_ACCESS) * WIDEST_ACCESS
        if 0 < share <= _LONGEST:
            asking = Number((end - first) // share - skipped)
            start = Number(first + skipped * share, wide=True)
            streams.append(Stream(Slot(slot), start, Number(share), asking))
    return tuple(streams)


def reading_ahead(
    k: GpuEmitter,
    skeleton: Callable[..., None],
    arguments: Sequence[Any],
    streams: Sequence[Stream],
) -> None:
    for base, first, share, blocks in streams:
        start = base + first + k.block.astype(INT64) * share.astype(INT64)
        k.prefetch_range(start, share.astype(INT32), (k.thread == 0) & (k.block < blocks))
    k.barrier()  # or the compiler would put the requests off until the block's own loads are in
    skeleton(k, *arguments)
