"""Lookback: how a tile of a scan learns the state before it, in an order that timing cannot change.

The usual decoupled lookback combines whatever happens to be ready, so its rounding varies from call
to call. Here the tiles are the leaves of a fixed tree, with as many branches as a thread group has
lanes. Each tile publishes its total in `tile_status`; the last child of a node also publishes the
node's, and so on up. A tile combines its earlier siblings at every level, so no chain of waits is
longer than the tree is deep. Blocks take their tiles by ticket as they start, so one only ever waits
for blocks that are already running.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, numbers
from rowfold.gpu.codegen.thread_groups import GpuEmitter, ThreadGroups
from rowfold.gpu.kernels.launch import operands
from rowfold.gpu.kernels.states import StateArray
from rowfold.numerics.accumulators import State, tree
from rowfold.planning.elementwise import clear
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div
from rowfold.scalars.values import Scalar, Value, primitive, select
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
    plane: Any  # from one word of a state to the next

    def take_ticket(self, k: GpuEmitter) -> tuple[Value, Value]:
        """This block's tile along the axis, and its place across the sequences."""
        counter = k.pointer(self.tile_status.base, INT32, 2 * self.tile_status.offset)
        ticket = k.take_ticket(counter)
        tile = primitive("quot", ticket, self.blocks)
        return tile, ticket - tile * self.blocks

    def _pointer(
        self, k: GpuEmitter, groups: ThreadGroups, word: int, node: Value, sequence: Value
    ) -> str:
        offset = (
            self.tile_status.offset
            + _HEADER
            + word * self.plane
            + node * (self.blocks * groups.count)
            + sequence
        )
        return k.splat(k.pointer(self.tile_status.base, UINT64, offset)).ref

    def exchange(
        self,
        k: GpuEmitter,
        *,
        array: StateArray,
        groups: ThreadGroups,
        tile: Scalar,
        sequence: Value,
        total: State,
    ) -> State:
        """Publish this tile's `total`, which the last lane holds, and return the state before it."""
        identity, (_, lane) = array.identity(k), k.group_and_lane(groups)
        publishes, carry = lane == groups.size - 1, None
        for start in self.level_starts:
            # Here `tile` is this tile's ancestor at this level, and `total` is that node's so far.
            words = _packed(total)
            for n, word in enumerate(words):
                pointer = self._pointer(k, groups, n, start + tile, sequence)
                k.line(
                    f"tl.atomic_xchg({pointer}, {word.ref}, {k.splat(publishes).ref}, sem='relaxed')"
                )
            # Lane n waits for sibling n, if that comes before this node.
            earlier = tile % groups.size
            wanted = k.index(lane) < earlier
            pointers = [
                self._pointer(k, groups, n, start + tile - earlier + lane, sequence)
                for n in range(len(words))
            ]
            found = _unpacked(_wait_for(k, pointers, wanted), [part.dtype for part in identity])
            found = tuple(select(wanted, a, b) for a, b in zip(found, identity, strict=True))
            siblings = array.group_total(k, groups, found)
            carry = siblings if carry is None else array.combine(siblings, carry)
            total = array.combine(siblings, total)
            # Only a last child knows its parent's total.
            publishes, tile = publishes & (earlier == groups.size - 1), tile // groups.size
        assert carry is not None
        return carry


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
    job: Job, array: StateArray, *, blocks: int, tiles: int, groups: ThreadGroups
) -> Lookback:
    starts, nodes = [], 0
    while tiles > 1:
        starts.append(nodes)
        nodes, tiles = nodes + tiles, ceil_div(tiles, groups.size)
    words = array.copies * sum(ceil_div(part.itemsize, 4) for part in array.accumulator.identity)
    plane = nodes * blocks * groups.count
    tile_status = job.scratch((_HEADER + ceil_div(words * plane, 2) * 2,), UINT64)
    clear(job, tile_status)  # on every launch, so that a CUDA graph can be replayed
    return Lookback(
        tile_status=operands([tile_status], 0, 1)[0],
        blocks=Number(blocks),
        level_starts=numbers(starts),
        plane=Number(plane),
    )
