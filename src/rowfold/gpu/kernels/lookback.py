"""Lookback: how a tile of a scan learns the state before it, in an order that timing cannot change.

The usual decoupled lookback combines whatever happens to be ready, so its rounding varies from call
to call. Here the grouping is fixed. Tiles form runs, with as many as a thread group has lanes. Each
publishes its total in `tile_status`, and each lane waits for one earlier tile of the run. The last of
a run publishes the state after it instead, which the next run reads along with its own totals. So a
tile waits once, and only one tile in a run waits for a chain.

A link of that chain takes about as long as memory needs for a few megabytes. Where a run holds less,
or where rounding errors would pile up along the chain, runs form runs in turn, and only the top level is
chained.

A block must wait only for blocks that are running. NVIDIA starts them in the order of their numbers,
which its own scan in CUB relies on too. Elsewhere they take tickets, at up to 10% more time.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, numbers
from rowfold.gpu.codegen.thread_groups import GpuEmitter, ThreadGroups
from rowfold.gpu.kernels.launch import operands
from rowfold.gpu.kernels.states import StateArray
from rowfold.gpu.tuning.scan import lookback_levels
from rowfold.numerics.accumulators import State, tree
from rowfold.planning.elementwise import clear
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div
from rowfold.scalars.values import Value, primitive, select
from rowfold.support.dtypes import BOOL, INT32, UINT32, UINT64, DType, unsigned

# Each word carries 32 bits of state beside its own flag, so words need no order among themselves.
_READY = 1 << 32
_HEADER = 2  # words before the states: the ticket counter, padded to 16 bytes


def _packed(state: State) -> list[Value]:
    words = []
    for part in state:
        bits = (part if part.dtype == BOOL else part.view(unsigned(part.dtype.itemsize))).astype(
            UINT64
        )
        words += [bits & 0xFFFFFFFF, bits >> 32] if part.dtype.itemsize == 8 else [bits]
    return [word | _READY for word in words]


def _unpacked(words: State, dtypes: list[DType]) -> State:
    halves, state = (word & 0xFFFFFFFF for word in words), []
    for dtype in dtypes:
        bits = next(halves) | next(halves) << 32 if dtype.itemsize == 8 else next(halves)
        state.append(
            bits != 0 if dtype == BOOL else bits.astype(unsigned(dtype.itemsize)).view(dtype)
        )
    return tuple(state)


class Lookback(NamedTuple):
    """`tile_status` holds the ticket counter, then words by place in the state, node and sequence."""

    tile_status: Operand
    blocks: Any  # side by side across the sequences, for each tile along the axis
    level_starts: tuple[Any, ...]  # the first node of each level of the tree, from the tiles up
    sequences: Any  # that have a state in each node
    plane: Any  # from one word of a state to the next

    def own_tile(self, k: GpuEmitter) -> tuple[Value, Value]:
        """This block's tile along the axis, and its place across the sequences."""
        number = k.block
        if not k.is_nvidia:
            counter = k.pointer(self.tile_status.base, INT32, 2 * self.tile_status.offset)
            number = k.take_ticket(counter)
        tile = primitive("quot", number, self.blocks)
        return tile, number - tile * self.blocks

    def _pointer(self, k: GpuEmitter, word: int, node: Value, sequence: Value) -> str:
        offset = self.tile_status.offset + _HEADER + word * self.plane
        offset = offset + node * self.sequences + sequence
        return k.splat(k.pointer(self.tile_status.base, UINT64, offset)).ref

    def _publish(
        self,
        k: GpuEmitter,
        groups: ThreadGroups,
        *,
        node: Value,
        sequence: Value,
        state: State,
        mask: Value,
    ) -> None:
        """The last lane's `state`."""
        flags = k.splat(mask & (k.group_and_lane(groups)[1] == groups.size - 1)).ref
        for n, word in enumerate(_packed(state)):
            pointer = self._pointer(k, n, node, sequence)
            k.line(f"tl.atomic_xchg({pointer}, {word.ref}, {flags}, sem='relaxed')")

    def _receive(
        self, k: GpuEmitter, *, node: Value, sequence: Value, identity: State, mask: Value
    ) -> State:
        """Each lane's `node`, once it is published; the identity outside the mask."""
        words = range(len(_packed(identity)))
        pointers = [self._pointer(k, n, node, sequence) for n in words]
        found = _unpacked(_wait_for(k, pointers, k.splat(mask)), [part.dtype for part in identity])
        return tuple(select(mask, a, b) for a, b in zip(found, identity, strict=True))

    def exchange(
        self,
        k: GpuEmitter,
        *,
        array: StateArray,
        groups: ThreadGroups,
        tile: Value,
        sequence: Value,
        total: State,
    ) -> State:
        """Publish this tile's `total`, which the last lane holds, and return the state before it."""
        publish = partial(self._publish, k, groups, sequence=sequence)
        receive = partial(self._receive, k, sequence=sequence, identity=array.identity(k))
        lane, ends_node, parts = k.index(k.group_and_lane(groups)[1]), k.constant(True, BOOL), []
        for start in self.level_starts:
            # Here `tile` is this tile's ancestor at this level, and `total` is that node's so far.
            earlier, is_top = tile % groups.size, start is self.level_starts[-1]
            ends_run = ends_node & (earlier == groups.size - 1)
            publish(node=start + tile, state=total, mask=ends_node & ~ends_run)
            other = tile - earlier + lane - int(is_top)
            found = receive(node=start + other, mask=(other >= 0) & (other < tile))
            parts.append(array.tree_total(k, groups, found))
            total = array.combine(parts[-1], total)
            if is_top:
                publish(node=start + tile, state=total, mask=ends_run)
            ends_node, tile = ends_run, tile // groups.size
        return reduce(array.combine, parts[::-1])


def _wait_for(k: GpuEmitter, pointers: list[str], wanted: Value) -> State:
    """Spin until every wanted word in the block is ready."""
    words = k.variable(*[k.splat(k.constant(0, UINT64))] * len(pointers))
    waiting = k.variable(k.constant(True, BOOL))
    # For AMD, Triton before 3.9 drops `volatile`, and the loop could spin on a cached word.
    fresh = "volatile=True" if k.is_nvidia else "cache_modifier='.cv'"
    with k.repeat_while(waiting):
        loads = (f"tl.load({pointer}, {wanted.ref}, {_READY}, {fresh})" for pointer in pointers)
        seen = [k.let(UINT64, load) for load in loads]
        words.set(seen)
        waiting.set([k.any((tree(lambda a, b: a & b, seen) >> 32).astype(UINT32) == 0)])
    return words.get()


def plan_lookback(
    job: Job,
    array: StateArray,
    *,
    sequences: int,
    tiles: int,
    tile_bytes: int,
    groups: ThreadGroups,
) -> Lookback:
    """`tile_bytes` are moved for one tile of all sequences."""
    starts, nodes = [], 0
    for _ in range(lookback_levels(tiles, tile_bytes, groups.size)):
        starts.append(nodes)
        nodes, tiles = nodes + tiles, ceil_div(tiles, groups.size)
    words = array.copies * sum(ceil_div(part.itemsize, 4) for part in array.accumulator.identity)
    plane = nodes * sequences
    tile_status = job.scratch((_HEADER + ceil_div(words * plane, 2) * 2,), UINT64)
    clear(job, tile_status)  # on every launch, so that a CUDA graph can be replayed
    return Lookback(
        tile_status=operands([tile_status], 0, 1)[0],
        blocks=Number(ceil_div(sequences, groups.count)),
        sequences=Number(sequences),
        level_starts=numbers(starts),
        plane=Number(plane),
    )
