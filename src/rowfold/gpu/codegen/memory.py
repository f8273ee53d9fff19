"""A thread's loads and stores, each as wide as alignment allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Operand
from rowfold.codegen.emitter import Cursor, Run, is_fixed
from rowfold.gpu.codegen.emitter import Statements, type_name
from rowfold.gpu.codegen.offsets import Parts
from rowfold.scalars.casts import stored
from rowfold.scalars.complexes import Complex, flatten
from rowfold.scalars.values import Scalar, Value, convert
from rowfold.support.dtypes import INT32, INT64, DType, real_part, unsigned

WIDEST_ACCESS = 16
# A block has 99 KB of shared memory on sm_86 and sm_89, and 64 KB on gfx942.
_NVIDIA_TILE_BYTES, _TILE_BYTES = 1 << 16, 1 << 15


class PrefixMask(NamedTuple):
    """A mask for the first `count` elements of a run. `count` is a multiple of `grain`."""

    count: Value  # type: ignore[assignment]
    grain: int


class Memory(Statements):
    run = 1  # how many neighbouring elements a thread reads or writes together
    eviction = ""  # a cache hint for loads

    @property
    def thread(self) -> Value:
        number = self.pure(INT32, f"tl.arange(0, {self.threads})")
        self.offsets.of_thread.add(number.ref)
        return number

    @property
    def block(self) -> Value:
        return self.index(self.pure(INT32, "tl.program_id(0)"))

    def lanes(self, offset: Scalar, step: Scalar, dtype: DType) -> list[Value]:
        if is_fixed(step, 0):
            return [convert(self, offset, dtype)] * self.run
        return [convert(self, offset + n * step, dtype) for n in range(self.run)]

    def pointer(self, base: Value, dtype: DType, offset: Scalar) -> Value:
        start = self.pure(INT64, f"{base.ref}.to(tl.pointer_type({type_name(dtype)}))")
        parts = self.offsets.split(offset) if isinstance(offset, Value) else Parts(distance=offset)
        terms = [part.ref for part in (parts.common, parts.own) if part is not None]
        terms += [f"{stride}.to(tl.int64) * {count}" for stride, count in parts.steps]
        for term in (*terms, *[str(parts.distance)] * bool(parts.distance)):
            start = self.pure(INT64, f"{start.ref} + {term}")
        return start

    def _accesses(
        self, run: Run, mask: Value | PrefixMask | None
    ) -> tuple[int, list[tuple[str, str]]]:
        """How many elements one access moves, and the pointers and mask of each, in memory order."""
        backward = is_fixed(run.step, -1)
        start = run.offset - (self.run - 1) if backward else run.offset
        first = self.splat(self.pointer(run.base, run.dtype, start)).ref
        step = _text(1 if backward else run.step)
        if step == "0":
            mask = mask.count > 0 if isinstance(mask, PrefixMask) else mask
            return 1, [(first, "None" if mask is None else self.splat(mask).ref)]
        vector = min(self.run, max(run.alignment // run.dtype.itemsize, 1)) if step == "1" else 1
        width = vector
        if isinstance(mask, PrefixMask):
            # Triton reads a wide tile in memory order and then deals it out, in shared memory.
            room = _NVIDIA_TILE_BYTES if self.is_nvidia else _TILE_BYTES
            width = min(self.run, room // (self.threads * run.dtype.itemsize))

        def flags(n: int) -> str:
            if not isinstance(mask, PrefixMask):
                return "None" if mask is None else self.splat(mask).ref + "[:, None]" * (width > 1)
            place = (
                f"tl.arange({n}, {n + width})[None, :] // {mask.grain}"
                if width > 1
                else n // mask.grain
            )
            place = f"{self.run // mask.grain - 1} - {place}" if backward else place
            return f"{place} < {self.splat(mask.count // mask.grain).ref}" + "[:, None]" * (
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

        accesses = [(pointers(n), flags(n)) for n in range(0, self.run, width)]
        if width > 1 and step != "1":  # only in a flat tile do neighbouring threads take neighbours
            flat = f"({self.threads * width},)"
            accesses = [
                (f"tl.reshape({a}, {flat})", f"tl.reshape({b}, {flat})") for a, b in accesses
            ]
        return width, accesses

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
        if isinstance(mask, PrefixMask):
            values = self._pinned(run, values)
        for n, (where, flags) in enumerate(accesses):
            tile = self._joined(values[n * width : (n + 1) * width])
            target = self.let(INT64, where).ref
            self.line(f"tl.store({target}, tl.reshape({tile.ref}, {target}.shape), {flags})")

    def read(self, operand: Operand, offset: Scalar, step: Scalar, mask: Any) -> list[Any]:
        if not self._in_pairs(operand, step):
            return super().read(operand, offset, step, mask)
        with self._as_reals(operand, offset, step, mask) as (run, mask):
            parts = self.load(run, mask)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [Complex(*pair[:: run.step]) for pair in pairs]

    def write(
        self, operand: Operand, offset: Scalar, step: Scalar, values: Sequence[Any], mask: Any
    ) -> None:
        if not self._in_pairs(operand, step):
            return super().write(operand, offset, step, values, mask)
        with self._as_reals(operand, offset, step, mask) as (run, mask):
            pairs = (flatten([stored(value, operand.dtype)])[:: run.step] for value in values)
            return self.store(run, [part for pair in pairs for part in pair], mask)

    def _in_pairs(self, operand: Operand, step: Scalar) -> bool:
        """Whether a run of complex numbers is one of twice as many real ones."""
        is_complex = operand.kind == "memory" and operand.dtype.kind == "c"
        return is_complex and (self.run == 1 or is_fixed(step, 1, -1))

    @contextmanager
    def _as_reals(
        self, operand: Operand, offset: Scalar, step: Scalar, mask: Any
    ) -> Iterator[tuple[Run, Any]]:
        backward, dtype = is_fixed(step, -1), real_part(operand.dtype)
        run = Run(
            operand.base,
            dtype,
            offset * 2 + int(backward),
            -1 if backward else 1,
            operand.alignment,
        )
        self.run *= 2
        yield (
            run,
            PrefixMask(mask.count * 2, mask.grain * 2) if isinstance(mask, PrefixMask) else mask,
        )
        self.run //= 2

    def _columns(self, tile: Value, width: int) -> list[Value]:
        if width == 1:
            return [tile]
        # Halves first: Triton then deals a tile out to the threads once, not piece by piece.
        halved = f"tl.permute(tl.reshape({tile.ref}, {(self.threads, 2, width // 2)}), (0, 2, 1))"
        if width == 2:
            halved = f"tl.reshape({tile.ref}, {(self.threads, 2)})"
        halves = self.let_many([tile.dtype] * 2, f"tl.split({halved})")
        return [value for half in halves for value in self._columns(half, width // 2)]

    def _pinned(self, run: Run, values: Sequence[Value]) -> list[Value]:
        """The same values, which Triton must leave in their thread until the whole tile is joined.

        Layouts spread forward from a load. This one never runs, and the compiler later drops it.
        """
        never, start = self.thread < 0, self.splat(self.pointer(run.base, run.dtype, 0))
        anchor = self.let(run.dtype, f"tl.load({start.ref}, {never.ref})")
        return [self.apply("where", run.dtype, never, anchor, value) for value in values]

    def _joined(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return self.splat(values[0])
        even, odd = self._joined(values[::2]), self._joined(values[1::2])
        return self.let(even.dtype, f"tl.join({even.ref}, {odd.ref})")

    def prefetch(self, cursor: Cursor) -> None:
        """Start bringing a sector of each operand into the L2 cache, where there is a hint for it."""
        for operand, offset in zip(cursor.operands, cursor.offsets, strict=True):
            if self.is_nvidia:
                address = self.splat(
                    operand.base + self.index(offset).astype(INT64) * operand.dtype.itemsize
                )
                hint = "'prefetch.global.L2 [$1];', '=r,l'"
                self.line(f"tl.inline_asm_elementwise({hint}, [{address.ref}], tl.int32, False, 1)")

    def both_masks(self, left: Value, ahead: Scalar) -> tuple[Value, Value]:
        """`left > ahead` in two forms, for a load and for its use.

        A thread has seven predicates, so loads that each kept theirs would go out seven at a time.
        """
        size = left.dtype.itemsize
        return left > ahead, ((ahead - left).view(unsigned(size)) >> (8 * size - 1)) != 0


def _text(number: Scalar) -> str:
    return number.ref if isinstance(number, Value) else str(number)
