"""Cuts a graph of expressions into few kernels, and plans them.

Each output first gets a kernel of its own, and so does each cut that a kernel asks for. Then kernels
that read the same memory and do not wait for each other are merged, where one walk serves both.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter

from rowfold.planning import indexing
from rowfold.planning.expressions import (
    Collective,
    Concatenated,
    Converted,
    Expression,
    Load,
    Mapped,
    Reshaped,
    Source,
)
from rowfold.planning.fusion import Kernel, Target, fused
from rowfold.planning.indexing import Index, Irregular, NeedsSplit, axes_in
from rowfold.planning.job import Job
from rowfold.planning.kernels import arrays_read, plan_kernel
from rowfold.planning.views import View, dense_strides
from rowfold.support.dtypes import computed

_MOST_TRIES = 4  # ways to line one kernel up with another, and kernels to try that with


def plan_expressions(job: Job, outputs: Sequence[tuple[Expression, View]]) -> None:
    """Store each expression in its view."""
    if job.backend is None:
        return
    partition = _Partition(job, outputs)
    for kernel in partition.in_order(partition.merged(partition.separate())):
        why = sorted({partition.reasons[cut] for cut in kernel.makes})
        plan_kernel(job, kernel, partition.stored, why)


def _stores(x: Expression, view: View) -> Iterator[tuple[Expression, View]]:
    """What to store where, once a store has done the conversions, reshapes and concatenations."""
    if view.size == 0:
        return
    if (
        isinstance(x, Converted)
        and x.dtype == view.dtype
        and not isinstance(x.inputs[0], Converted)
    ):
        yield from _stores(x.inputs[0], view)
    elif isinstance(x, Reshaped) and (same := view.reshaped(x.inputs[0].shape)) is not None:
        yield from _stores(x.inputs[0], same)
    elif isinstance(x, Concatenated):
        for part, start, stop in x.parts():
            yield from _stores(part, view.sliced(x.axis, start, stop))
    else:
        yield x, view


class _Partition:
    def __init__(self, job: Job, outputs: Sequence[tuple[Expression, View]]) -> None:
        self.job, self.outputs = job, outputs
        self.stored: dict[Expression, View] = {}
        self.reasons: dict[Expression, str] = {}
        self._readers: dict[Expression, set[Expression]] = defaultdict(set)
        seen = [*{x: None for x, _ in outputs}]
        for x in seen:
            for arg in x.inputs:
                seen += [] if arg in self._readers else [arg]
                self._readers[arg].add(x)
        # For each expression, the row lengths of the collectives that reach it through no other.
        self._lengths: dict[Expression, frozenset[int]] = {}
        for x in sorted(seen, key=lambda x: x.serial):
            nearest = (
                [{x.length}] if isinstance(x, Collective) else map(self._lengths.get, x.inputs)
            )
            self._lengths[x] = frozenset().union(*nearest)

    def separate(self) -> list[Kernel]:
        """One for each store. A later cut may shorten an earlier kernel, so all are walked again."""
        starts = [Kernel.of(*s, frozenset()) for output in self.outputs for s in _stores(*output)]
        while True:
            cuts, kernels = len(self.stored), []
            for start in starts:
                while not isinstance(kernel := fused(start, self.stored), Kernel):
                    for x, reason in kernel.items():
                        starts += self._cut(self._cheapest(x, start), reason)
                kernels.append(kernel)
            if len(self.stored) == cuts:
                return self._needed(kernels)

    def _cheapest(self, x: Expression, reader: Kernel) -> Expression:
        """`x`, or a map of it that the kernel before the cut can do, and that takes no more memory."""
        best, size, lengths = x, x.size, self._lengths[x]
        while len(self._readers[x]) == 1 and not any(x is output for output, _ in self.outputs):
            (x,) = self._readers[x]
            alike = isinstance(x, Mapped | Reshaped) and (x.size, self._lengths[x]) == (
                size,
                lengths,
            )
            if not (alike and lengths) or x in self.stored or x is reader.targets[0].expression:
                break
            best = x if computed(x.dtype).itemsize <= computed(best.dtype).itemsize else best
        return best

    def _cut(self, x: Expression, reason: str) -> list[Kernel]:
        if x in self.stored:
            return []
        self.reasons[x], dtype = reason, computed(x.dtype)
        # Its memory is taken once it is known to be read.
        self.stored[x] = View(0, dtype, x.shape, dense_strides(x.shape, x.like))
        return [Kernel.of(*store, frozenset([x])) for store in _stores(x, self.stored[x])]

    def _needed(self, kernels: list[Kernel]) -> list[Kernel]:
        """Without those whose readers found a later cut, and with memory for the other cuts."""
        makers = _makers(kernels)
        needed, places = [n for n, kernel in enumerate(kernels) if not kernel.makes], {}
        for n in needed:
            for x in sorted(kernels[n].reads & self.stored.keys(), key=lambda x: x.serial):
                if x not in places:
                    places[x] = self.job.scratch(x.shape, self.stored[x].dtype, x.like)
                    needed += makers[x]
        self.stored |= places
        for kernel in (kernels[n] for n in needed if kernels[n].makes):
            (place,), (target,) = map(places.__getitem__, kernel.makes), kernel.targets
            view = target.view._replace(slot=place.slot, offset=place.offset + target.view.offset)
            kernel.targets = [target._replace(view=view)]
        return [kernels[n] for n in needed]

    def in_order(self, kernels: list[Kernel]) -> list[Kernel]:
        return [kernels[n] for n in TopologicalSorter(_waits(kernels)).static_order()]

    def merged(self, kernels: list[Kernel]) -> list[Kernel]:
        """Kernels as far from the start merge, since none of them waits for another."""
        waits, depths, levels = _waits(kernels), dict[int, int](), defaultdict(list)
        for n in TopologicalSorter(waits).static_order():
            depths[n] = 1 + max((depths[m] for m in waits[n]), default=0)
            levels[depths[n]].append(kernels[n])
        done: list[Kernel] = []
        for level in levels.values():
            hosts: list[Kernel] = []
            for guest in sorted(level, key=lambda k: (k.row is None, -math.prod(k.sizes))):
                near = [n for n, host in enumerate(hosts) if _arrays(host) & _arrays(guest)]
                tries = ((n, self._together(hosts[n], guest)) for n in near[-_MOST_TRIES:])
                n, both = next(((n, both) for n, both in tries if both), (len(hosts), guest))
                hosts[n : n + 1] = [both]
            done += hosts
        return done

    def _together(self, host: Kernel, guest: Kernel) -> Kernel | None:
        """If one kernel can do both, and then reads less."""
        if host.computed(Source) or guest.computed(Source):
            return None
        ((x, _, view),) = guest.targets
        apart = sum(len(arrays_read(kernel, self.stored)) for kernel in (host, guest))
        for index in _alignments(host, x):
            targets = [*host.targets, Target(x, index, view)]
            both = fused(
                replace(host, targets=targets, makes=host.makes | guest.makes), self.stored
            )
            if isinstance(both, Kernel) and len(arrays_read(both, self.stored)) < apart:
                return both
        return None


def _arrays(kernel: Kernel) -> set[object]:
    loads = (x for x in kernel.reads if not isinstance(x, Load) or x.view.kind == "memory")
    return {x.view.slot if isinstance(x, Load) else x for x in loads}


def _alignments(host: Kernel, x: Expression) -> list[Index]:
    """Indices that visit each element of `x` once: like something of its size in `host`."""
    everything = set(range(len(host.sizes)))
    spans = [everything, everything - set(host.row or ())]
    spans = [span for span in spans if math.prod(host.sizes[axis] for axis in span) == x.size]
    found: dict[Index, None] = {}
    for other, index in sorted(
        host.uses, key=lambda use: (use[0] is not x, use[0].shape != x.shape)
    ):
        if other.size == x.size and axes_in(index) in spans and len(found) < _MOST_TRIES:
            try:
                found[indexing.reshaped_from(index, other.shape, x.shape, host.sizes)] = None
            except (Irregular, NeedsSplit):
                continue
    return list(found)


def _makers(kernels: Sequence[Kernel]) -> dict[Expression, list[int]]:
    makers = defaultdict(list)
    for n, kernel in enumerate(kernels):
        for x in kernel.makes:
            makers[x].append(n)
    return makers


def _waits(kernels: Sequence[Kernel]) -> dict[int, set[int]]:
    makers = _makers(kernels)
    return {n: {m for x in k.reads for m in makers.get(x, ())} for n, k in enumerate(kernels)}
