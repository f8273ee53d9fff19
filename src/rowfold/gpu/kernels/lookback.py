"""How the tiles of one scan learn the state before them, in an order that timing cannot change.

Tiles form a tree with as many branches as a team has members. Each publishes its total; the last of
a group also publishes the group's, and so on up. A tile combines its earlier siblings at every
level, so no wait is longer than the tree is deep. Tiles are numbered by ticket as they start, so
one only ever waits for tiles that are already running.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, numbers
from rowfold.gpu.codegen.thread_groups import Gpu, ThreadGroups
from rowfold.gpu.kernels.blocks import StateArray, operands
from rowfold.numerics.accumulators import State, tree
from rowfold.planning.elementwise import clear
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import BOOL, INT32, UINT32, UINT64, DType, unsigned

# Each word carries 32 bits of state beside its own flag, so words need no order among themselves.
_READY = 1 << 32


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
    """`tile_status` holds the ticket counter, then words by place in the state, entry and line."""

    tile_status: Operand
    blocks: Any  # side by side, for each tile of the axis
    level_starts: tuple[Any, ...]
    plane: Any

    def take_ticket(self, k: Gpu) -> tuple[Value, Value]:
        """The tile along the axis, and the block across it."""
        counter = k.pointer(self.tile_status.base, INT32, 2 * self.tile_status.offset)
        ticket = k.index(k.let(INT32, f"tl.atomic_add({counter.ref}, 1, sem='relaxed')"))
        tile = primitive("quot", ticket, self.blocks)
        return tile, ticket - tile * self.blocks

    def _pointer(self, k: Gpu, teams: ThreadGroups, word: int, entry: Value, line: Value) -> str:
        offset = (
            self.tile_status.offset
            + 2
            + word * self.plane
            + entry * (self.blocks * teams.count)
            + line
        )
        return k.splat(k.pointer(self.tile_status.base, UINT64, offset)).ref

    def exchange(
        self,
        k: Gpu,
        several: StateArray,
        teams: ThreadGroups,
        tile: Scalar,
        line: Value,
        total: State,
    ) -> State:
        """The state before this tile. Only the last member's `total` counts."""
        nothing, (_, rank) = several.identity(k), k.place_in(teams)
        publishes, carry = rank == teams.size - 1, None
        for start in self.level_starts:
            words = _packed(total)
            for n, word in enumerate(words):
                pointer = self._pointer(k, teams, n, start + tile, line)
                k.line(
                    f"tl.atomic_xchg({pointer}, {word.ref}, {k.splat(publishes).ref}, sem='relaxed')"
                )
            earlier = tile % teams.size
            wanted = k.index(rank) < earlier
            pointers = [
                self._pointer(k, teams, n, start + tile - earlier + rank, line)
                for n in range(len(words))
            ]
            found = _unpacked(_wait_for(k, pointers, wanted), [part.dtype for part in nothing])
            found = tuple(select(wanted, a, b) for a, b in zip(found, nothing, strict=True))
            siblings = several.team_total(k, teams, found)
            carry = siblings if carry is None else several.combine(siblings, carry)
            total = several.combine(siblings, total)
            publishes, tile = publishes & (earlier == teams.size - 1), tile // teams.size
        assert carry is not None
        return carry


def _wait_for(k: Gpu, pointers: list[str], wanted: Value) -> State:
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
    job: Job, several: StateArray, blocks: int, tiles: int, teams: ThreadGroups
) -> Lookback:
    starts, entries = [], 0
    while tiles > 1:
        starts.append(entries)
        entries, tiles = entries + tiles, ceil_div(tiles, teams.size)
    words = several.copies * sum(
        ceil_div(part.itemsize, 4) for part in several.accumulator.identity
    )
    plane = entries * blocks * teams.count
    tile_status = job.scratch((2 + ceil_div(words * plane, 2) * 2,), UINT64)
    clear(job, tile_status)  # on every launch, so that a graph can be replayed
    return Lookback(
        operands([tile_status], 0, 1)[0], Number(blocks), numbers(starts), Number(plane)
    )
