"""From a flat number to an index along each axis. Division is slow, so it multiplies instead."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.planning.views import Shape
from rowfold.scalars.values import Value, primitive
from rowfold.support.dtypes import INT32, INT64, UINT32


class Divisor(NamedTuple):
    """For 32 bits, `n // size` is `(umulhi(n, magic) + n) >> shift`."""

    size: Any
    magic: Any
    shift: Any


def divisor(size: int) -> Divisor:
    size = max(size, 1)
    shift = (size - 1).bit_length()
    magic = (2**32 * (2**shift - size) // size + 1) % 2**32
    return Divisor(Number(size), Number(magic - (magic >> 31 << 32)), Number(shift))


class IndexSpace(NamedTuple):
    """A grid of vectors, numbered in C order."""

    total: Any  # how many vectors
    inner: tuple[Any, ...]  # a `Divisor` for every size but the first; None for a known size of 1
    vector_width: int  # along the last axis

    def indices(self, k: GpuEmitter, flat: Value) -> list[Value]:
        """Of the first element of vector number `flat`."""
        indices: list[Any] = []
        for axis in reversed(self.inner):
            if axis is None:
                indices.append(0)
                continue
            size, magic, shift = axis
            if k.index_type == INT64:
                outer = primitive("quot", flat, size)
            else:
                high = k.pure(
                    UINT32, f"tl.umulhi({flat.view(UINT32).ref}, {magic.view(UINT32).ref})"
                )
                outer = k.apply("shr", UINT32, high + flat.view(UINT32), shift.view(UINT32)).view(
                    INT32
                )
            indices.append(flat - outer * size)
            flat = outer
        indices = [flat, *reversed(indices)]
        return [*indices[:-1], indices[-1] * self.vector_width]

    def clamped(self, flat: Value) -> Value:
        """Surplus threads repeat the last vector, so that their loads need no mask."""
        return primitive("minimum", flat, self.total - 1)


def index_space(shape: Shape, vector_width: int = 1) -> IndexSpace:
    sizes = (*shape[:-1], shape[-1] // vector_width)
    return IndexSpace(Number(math.prod(sizes)), tuple(map(divisor, sizes[1:])), vector_width)
