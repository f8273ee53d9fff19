"""A thread's loads and stores, each as wide as alignment allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Operand
from rowfold.codegen.emitter import Cursor, Vector, is_fixed
from rowfold.gpu.codegen.emitter import TritonEmitter, names, type_name
from rowfold.gpu.codegen.offsets import Parts
from rowfold.scalars.casts import stored
from rowfold.scalars.complexes import Complex, flatten
from rowfold.scalars.values import Scalar, Value, convert
from rowfold.support.dtypes import INT32, INT64, DType, real_part, unsigned

WIDEST_ACCESS = 16  # bytes that one instruction moves for one thread
# A block has 99 KB of shared memory on sm_86 and sm_89, and 64 KB on gfx942.
_NVIDIA_TILE_BYTES, _TILE_BYTES = 1 << 16, 1 << 15


class PrefixMask(NamedTuple):
    """A mask for the first `count` elements of a vector. `count` is a multiple of `grain`."""

    count: Value  # type: ignore[assignment]
    grain: int


class MemoryEmitter(TritonEmitter):
    """Adds loads and stores, and the numbers of the thread and its block."""

    _stand_in: Value | None = None
    _evictions: Mapping[str, str] = {}

    @property
    def thread(self) -> Value:
        number = self.pure(INT32, f"tl.arange(0, {self.threads})")
        self.offsets.of_thread.add(number.ref)
        return number

    @property
    def block(self) -> Value:
        if self._stand_in is not None:
            return self._stand_in
        return self.index(self.pure(INT32, "tl.program_id(0)"))

    @contextmanager
    def as_block(self, number: Value, evictions: Mapping[str, str]) -> Iterator[None]:
        """Emit another kernel's block `number`, with cache hints for the addresses so named."""
        self._stand_in, self._evictions = number, evictions
        yield
        self._stand_in, self._evictions = None, {}

    def _cache_hint(self, vector: Vector) -> str:
        eviction = vector.eviction or self._evictions.get(vector.base.ref)
        return f", eviction_policy='{eviction}'" if eviction else ""

    def lanes(
        self, offset: Scalar, step: Scalar, dtype: DType, vector_width: int = 1
    ) -> list[Value]:
        if is_fixed(step, 0):
            return [convert(self, offset, dtype)] * vector_width
        return [convert(self, offset + n * step, dtype) for n in range(vector_width)]

    def pointer(self, base: Value, dtype: DType, offset: Scalar) -> Value:
        start = self.pure(INT64, f"{base.ref}.to(tl.pointer_type({type_name(dtype)}))")
        parts = self.offsets.split(offset) if isinstance(offset, Value) else Parts(distance=offset)
        terms = [part.ref for part in (parts.common, parts.own) if part is not None]
        terms += [f"{stride}.to(tl.int64) * {count}" for stride, count in parts.steps]
        for term in (*terms, *[str(parts.distance)] * bool(parts.distance)):
            start = self.pure(INT64, f"{start.ref} + {term}")
        return start

    def _accesses(
        self, vector: Vector, mask: Value | PrefixMask | None
    ) -> tuple[int, list[tuple[str, str]]]:
        """How many elements one access moves, and the pointers and mask of each, in memory order."""
        backward = is_fixed(vector.step, -1)
        start = vector.offset - (vector.width - 1) if backward else vector.offset
        first = self.splat(self.pointer(vector.base, vector.dtype, start)).ref
        step = _text(1 if backward else vector.step)
        if step == "0":
            mask = mask.count > 0 if isinstance(mask, PrefixMask) else mask
            return 1, [(first, "None" if mask is None else self.splat(mask).ref)]
        aligned = max(vector.alignment // vector.dtype.itemsize, 1)
        width = contiguous = min(vector.width, aligned) if step == "1" else 1
        if isinstance(mask, PrefixMask):
            # The block reads a tile in memory order, and Triton hands each thread its neighbouring
            # elements through shared memory.
            room = _NVIDIA_TILE_BYTES if self.is_nvidia else _TILE_BYTES
            width = min(vector.width, room // (self.threads * vector.dtype.itemsize))

        def flags(n: int) -> str:
            if not isinstance(mask, PrefixMask):
                return "None" if mask is None else self.splat(mask).ref + "[:, None]" * (width > 1)
            place = (
                f"tl.arange({n}, {n + width})[None, :] // {mask.grain}"
                if width > 1
                else n // mask.grain
            )
            place = f"{vector.width // mask.grain - 1} - {place}" if backward else place
            return f"{place} < {self.splat(mask.count // mask.grain).ref}" + "[:, None]" * (
                width > 1
            )

        def pointers(n: int) -> str:
            if width == 1:
                return f"{first} + {n} * {step}" if n else first
            tile = f"{first}[:, None] + tl.arange({n}, {n + width})[None, :] * {step}"
            return (
                f"tl.multiple_of({tile}, (1, {contiguous * vector.dtype.itemsize}))"
                if contiguous > 1
                else tile
            )

        accesses = [(pointers(n), flags(n)) for n in range(0, vector.width, width)]
        if width > 1 and step != "1":  # only in a flat tile do neighbouring threads take neighbours
            flat = f"({self.threads * width},)"
            accesses = [
                (f"tl.reshape({a}, {flat})", f"tl.reshape({b}, {flat})") for a, b in accesses
            ]
        return width, accesses

    def load(self, vector: Vector, mask: Any, zeros: bool = False) -> list[Value]:
        """What is masked is arbitrary, unless `zeros` are asked for."""
        width, accesses = self._accesses(vector, mask)
        hint = ", 0" * (zeros and mask is not None) + self._cache_hint(vector)
        tiles = [
            self.let(vector.dtype, f"tl.load({where}, {flags}{hint})") for where, flags in accesses
        ]
        values = [value for tile in tiles for value in self._columns(tile, width)]
        return (values[::-1] if is_fixed(vector.step, -1) else values) * (
            vector.width // len(values)
        )

    def store(self, vector: Vector, values: Sequence[Value], mask: Any) -> None:
        width, accesses = self._accesses(vector, mask)
        values = values[::-1] if is_fixed(vector.step, -1) else values
        if isinstance(mask, PrefixMask):
            values = self._pinned(vector, values)
        for n, (where, flags) in enumerate(accesses):
            tile = self._joined(values[n * width : (n + 1) * width])
            target = self.let(INT64, where).ref
            shaped = f"tl.reshape({tile.ref}, {target}.shape)"
            self.line(f"tl.store({target}, {shaped}, {flags}{self._cache_hint(vector)})")

    def read(
        self,
        operand: Operand,
        offset: Scalar,
        step: Scalar,
        mask: Any,
        *,
        vector_width: int = 1,
        eviction: str = "",
    ) -> list[Any]:
        if not _is_interleaved(operand, step, vector_width):
            return super().read(
                operand, offset, step, mask, vector_width=vector_width, eviction=eviction
            )
        reals, mask = _as_reals(operand, offset, step, mask, vector_width)
        parts = self.load(reals._replace(eviction=eviction), mask)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [Complex(*pair[:: reals.step]) for pair in pairs]

    def write(
        self, operand: Operand, offset: Scalar, step: Scalar, values: Sequence[Any], mask: Any
    ) -> None:
        if not _is_interleaved(operand, step, len(values)):
            return super().write(operand, offset, step, values, mask)
        reals, mask = _as_reals(operand, offset, step, mask, len(values))
        pairs = (flatten([stored(value, operand.dtype)])[:: reals.step] for value in values)
        return self.store(reals, [part for pair in pairs for part in pair], mask)

    def _columns(self, tile: Value, width: int) -> list[Value]:
        if width == 1:
            return [tile]
        # Halves first: Triton then distributes a tile to the threads once, not piece by piece.
        halved = f"tl.permute(tl.reshape({tile.ref}, {(self.threads, 2, width // 2)}), (0, 2, 1))"
        if width == 2:
            halved = f"tl.reshape({tile.ref}, {(self.threads, 2)})"
        halves = self.let_many([tile.dtype] * 2, f"tl.split({halved})")
        return [value for half in halves for value in self._columns(half, width // 2)]

    def _pinned(self, vector: Vector, values: Sequence[Value]) -> list[Value]:
        """The same values, which Triton must leave in their thread until the whole tile is joined.

        Layouts spread forward from a load. This one never executes, and the compiler later drops it.
        """
        never, start = self.thread < 0, self.splat(self.pointer(vector.base, vector.dtype, 0))
        anchor = self.let(vector.dtype, f"tl.load({start.ref}, {never.ref})")
        return [self.apply("where", vector.dtype, never, anchor, value) for value in values]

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

    def prefetch_range(self, address: Value, size: Value, mask: Value) -> None:
        """Into the L2 cache, from sm_90 on. Both numbers are multiples of 16 bytes."""
        if self.capability >= 90:
            code = "{.reg .pred p; setp.ne.u32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;}"
            given = names(map(self.splat, (address, size, mask.astype(INT32))))
            self.line(
                f"tl.inline_asm_elementwise('{code}', '=r,l,r,r', [{given}], tl.int32, False, 1)"
            )

    def both_masks(self, left: Value, ahead: Scalar) -> tuple[Value, Value]:
        """`left > ahead` in two forms, for a load and for its use.

        A thread has seven predicates, so loads that each kept theirs would go out seven at a time.
        """
        size = left.dtype.itemsize
        return left > ahead, ((ahead - left).view(unsigned(size)) >> (8 * size - 1)) != 0


def _is_interleaved(operand: Operand, step: Scalar, vector_width: int) -> bool:
    """Whether a vector of complex numbers is one of twice as many real ones."""
    is_complex = operand.kind == "memory" and operand.dtype.kind == "c"
    return is_complex and (vector_width == 1 or is_fixed(step, 1, -1))


def _as_reals(
    operand: Operand, offset: Scalar, step: Scalar, mask: Any, vector_width: int
) -> tuple[Vector, Any]:
    """That vector of real numbers, and its mask."""
    backward = is_fixed(step, -1)
    reals = Vector(
        base=operand.base,
        dtype=real_part(operand.dtype),
        offset=offset * 2 + int(backward),
        step=-1 if backward else 1,
        alignment=operand.alignment,
        width=2 * vector_width,
    )
    if isinstance(mask, PrefixMask):
        mask = PrefixMask(mask.count * 2, mask.grain * 2)
    return reals, mask


def _text(number: Scalar) -> str:
    return number.ref if isinstance(number, Value) else str(number)
