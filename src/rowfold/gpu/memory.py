"""A thread's loads and stores, each as wide as alignment allows, and what threads exchange."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowfold.dtypes import BOOL, INT32, INT64, DType, signed
from rowfold.formulas.statistics import State
from rowfold.formulas.values import Scalar, Value, convert, select
from rowfold.gpu.emitter import Statements, names, type_name
from rowfold.planning.emitter import Cursor, Run, is_fixed

WIDEST_ACCESS = 16
Combine = Callable[[State, State], State]


class Teams(NamedTuple):
    """The block's threads as a grid, of which each row or each column works together."""

    rows: int
    columns: int
    axis: int  # along which the members of a team lie

    @property
    def size(self) -> int:
        return self[self.axis]

    @property
    def count(self) -> int:  # type: ignore[override]
        return self[1 - self.axis]


class Upto(NamedTuple):
    """A mask for the first `count` elements of a run. `count` is a multiple of `grain`."""

    count: Value  # type: ignore[assignment]
    grain: int


class Gpu(Statements):
    run = 1  # how many neighbouring elements a thread reads or writes together
    prefetches = False  # only NVIDIA's GPUs take the hint
    eviction = ""  # a cache hint for loads

    @property
    def thread(self) -> Value:
        return self.pure(INT32, f"tl.arange(0, {self.threads})")

    @property
    def block(self) -> Value:
        return self.index(self.pure(INT32, "tl.program_id(0)"))

    def lanes(self, offset: Scalar, step: Scalar, dtype: DType) -> list[Value]:
        if is_fixed(step, 0):
            return [convert(self, offset, dtype)] * self.run
        return [convert(self, offset + n * step, dtype) for n in range(self.run)]

    def pointer(self, base: Value, dtype: DType, offset: Scalar) -> Value:
        start = self.pure(INT64, f"{base.ref}.to(tl.pointer_type({type_name(dtype)}))")
        return start if is_fixed(offset, 0) else self.pure(INT64, f"{start.ref} + {_text(offset)}")

    def _accesses(self, run: Run, mask: Value | Upto | None) -> tuple[int, list[tuple[str, str]]]:
        """How many elements one access moves, and the pointers and mask of each, in memory order."""
        backward = is_fixed(run.step, -1)
        start = run.offset - (self.run - 1) if backward else run.offset
        first = self.spread(self.pointer(run.base, run.dtype, start)).ref
        step = _text(1 if backward else run.step)
        if step == "0":
            mask = mask.count > 0 if isinstance(mask, Upto) else mask
            return 1, [(first, "None" if mask is None else self.spread(mask).ref)]
        vector = min(self.run, max(run.alignment // run.dtype.itemsize, 1)) if step == "1" else 1
        width = vector
        if isinstance(mask, Upto):
            width = self.run  # Triton reads a wide tile in memory order and then deals it out

        def flags(n: int) -> str:
            if not isinstance(mask, Upto):
                return "None" if mask is None else self.spread(mask).ref + "[:, None]" * (width > 1)
            place = (
                f"tl.arange({n}, {n + width})[None, :] // {mask.grain}"
                if width > 1
                else n // mask.grain
            )
            place = f"{self.run // mask.grain - 1} - {place}" if backward else place
            return f"{place} < {self.spread(mask.count // mask.grain).ref}" + "[:, None]" * (
                width > 1
            )

        def pointers(n: int) -> str:
            if width == 1:
                return f"{first} + {n} * {step}" if n else first
            tile = f"{first}[:, None] + tl.arange({n}, {n + width})[None, :] * {step}"
            return (
                f"tl.multiple_of({tile}, (1, {vector * run.dtype.itemsize}))"
                if vector > 1
                else tile
            )

        return width, [(pointers(n), flags(n)) for n in range(0, self.run, width)]

    def load(self, run: Run, mask: Any) -> list[Value]:
        width, accesses = self._accesses(run, mask)
        hint = f", eviction_policy='{self.eviction}'" if self.eviction else ""
        tiles = [
            self.let(run.dtype, f"tl.load({where}, {flags}{hint})") for where, flags in accesses
        ]
        values = [value for tile in tiles for value in self._columns(tile, width)]
        return (values[::-1] if is_fixed(run.step, -1) else values) * (self.run // len(values))

    def store(self, run: Run, values: Sequence[Value], mask: Any) -> None:
        width, accesses = self._accesses(run, mask)
        values = values[::-1] if is_fixed(run.step, -1) else values
        for n, (where, flags) in enumerate(accesses):
            tile = self._joined(values[n * width : (n + 1) * width])
            shape = (self.threads, width) if width > 1 else (self.threads,)
            self.line(f"tl.store({where}, tl.reshape({tile.ref}, {shape}), {flags})")

    def _columns(self, tile: Value, width: int) -> list[Value]:
        if width == 1:
            return [tile]
        shape = (self.threads, width // 2, 2) if width > 2 else (self.threads, 2)
        halves = self.let_many([tile.dtype] * 2, f"tl.split(tl.reshape({tile.ref}, {shape}))")
        even, odd = (self._columns(half, width // 2) for half in halves)
        return [value for pair in zip(even, odd, strict=True) for value in pair]

    def _joined(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return self.spread(values[0])
        even, odd = self._joined(values[::2]), self._joined(values[1::2])
        return self.let(even.dtype, f"tl.join({even.ref}, {odd.ref})")

    def _collective(self, how: str, teams: Teams, state: State, combine: Combine) -> State:
        dtypes, count = [value.dtype for value in state], len(state)
        function = self.function(
            f"combine_{self.name()}", dtypes * 2, lambda *both: combine(both[:count], both[count:])
        )
        tiles = [self.let(v.dtype, f"tl.reshape({self.spread(v).ref}, {teams[:2]})") for v in state]
        return self.let_many(dtypes, f"tl.{how}(({names(tiles)}), {teams.axis}, {function})")

    def team_totals(self, teams: Teams, state: State, combine: Combine) -> State:
        """One state for each team, for a commutative `combine`. `to_members` hands them back."""
        return self._collective("reduce", teams, state, combine)

    def to_members(self, teams: Teams, totals: Sequence[Value]) -> State:
        def each(value: Value) -> Value:
            every = f"tl.broadcast_to({value.ref}, ({teams.count},))"
            grid = f"tl.broadcast_to(tl.expand_dims({every}, {teams.axis}), {teams[:2]})"
            return self.pure(value.dtype, f"tl.reshape({grid}, ({self.threads},))")

        return tuple(map(each, totals))

    def team_scan(self, teams: Teams, state: State, combine: Combine) -> State:
        """Each member gets its own state combined with those of all before it, in order."""
        if teams.size == 1:
            return state
        scanned = self._collective("associative_scan", teams, state, combine)
        return tuple(self.let(v.dtype, f"tl.reshape({v.ref}, ({self.threads},))") for v in scanned)

    def team_prefixes(
        self, teams: Teams, state: State, combine: Combine, nothing: State
    ) -> tuple[State, State]:
        """What lies before each member, without and with its own state."""
        size = len(state)

        def both(left: State, right: State) -> State:
            return combine(left[size:], right[:size]) + combine(left[size:], right[size:])

        scanned = self.team_scan(teams, nothing + state, both)
        return scanned[:size], scanned[size:]

    def from_last(self, teams: Teams, state: State) -> State:
        """The last member's state, for every member."""
        if teams.size == 1:
            return state
        is_last = self.place_in(teams)[1] == teams.size - 1
        kinds = [INT32 if v.dtype == BOOL else signed(v.dtype.itemsize) for v in state]
        bits = [
            v.astype(kind) if v.dtype == BOOL else v.view(kind)
            for v, kind in zip(state, kinds, strict=True)
        ]
        # `tl.gather` would make Triton change the layout of everything around it.
        alone = tuple(select(is_last, word, 0) for word in bits)
        shared = self.to_members(
            teams, self.team_totals(teams, alone, lambda a, b: tuple(map(operator.or_, a, b)))
        )
        return tuple(
            w != 0 if v.dtype == BOOL else w.view(v.dtype)
            for w, v in zip(shared, state, strict=True)
        )

    def prefetch(self, cursor: Cursor) -> None:
        """Start bringing a sector of each operand into the L2 cache, where there is a hint for it."""
        for operand, offset in zip(cursor.operands, cursor.offsets, strict=True):
            if self.prefetches:
                address = self.spread(
                    operand.base + self.index(offset).astype(INT64) * operand.dtype.itemsize
                )
                hint = "'prefetch.global.L2 [$1];', '=r,l'"
                self.line(f"tl.inline_asm_elementwise({hint}, [{address.ref}], tl.int32, False, 1)")

    def place_in(self, teams: Teams) -> tuple[Value, Value]:
        """This thread's team, and its rank among the members."""
        row, column = self.thread // teams.columns, self.thread % teams.columns
        return (row, column) if teams.axis else (column, row)

    def largest(self, values: Value) -> Value:
        """Over the whole block."""
        return self.let(values.dtype, f"tl.max({values.ref})")

    def any(self, flags: Value) -> Value:
        return self.largest(flags.astype(INT32)) != 0


def _text(number: Scalar) -> str:
    return number.ref if isinstance(number, Value) else str(number)
