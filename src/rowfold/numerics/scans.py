"""Monoids that only scans need."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rowfold.numerics.accumulators import Accumulator, Element, State, tree
from rowfold.numerics.monoids import MULTIPLY
from rowfold.numerics.products import ScaledProduct, times_power_of_two
from rowfold.scalars.casts import cast
from rowfold.scalars.complexes import choose, flatten, unflatten
from rowfold.scalars.values import Scalar, fma, select
from rowfold.support.dtypes import FLOAT32, UINT8, DType, real_part


@dataclass(frozen=True)
class Affine(Accumulator):
    """Maps h to slope * h + offset; once `reset`, to the offset alone, whatever h was.

    An element is b, a, then reset if there is one, then the initial state and the position. A state
    is the offset, the slope as a state of `slopes`, then whether there was a reset.
    """

    dtype: DType
    resets: bool  # elements have a reset flag
    initial_at: bool  # elements end with the initial state and their position
    guarded: bool = True  # see `ScaledProduct`

    @property
    def slopes(self) -> Any:
        if self.dtype.kind in "fc":
            return ScaledProduct.of(self.dtype, self.guarded)
        return MULTIPLY.fold((self.dtype,), self.dtype).accumulator

    @property
    def commutative(self) -> bool:
        return False

    @property
    def identity(self) -> tuple[Any, ...]:
        return flatten([self.dtype.type(0), *self.slopes.identity, *[UINT8.type(0)] * self.resets])

    @property
    def tuning_size(self) -> int:
        return 2 * self.slopes.tuning_size + self.resets

    @property
    def absorbs_small_terms(self) -> bool:
        return real_part(self.dtype) == FLOAT32

    def offset(self, state: State, *_: Scalar) -> tuple[Scalar, ...]:
        return unflatten(state, [self.dtype])

    def _split(self, state: State) -> tuple[Scalar, State, State]:
        """The offset, the slope's state and the reset flag."""
        start, stop = 1 + (self.dtype.kind == "c"), len(state) - self.resets
        return self.offset(state)[0], state[start:stop], state[stop:]

    @property
    def _guards_zero(self) -> bool:
        """Whether a state of 0 stays 0 under an infinite slope."""
        return self.guarded and self.dtype.kind in "fc"

    def _stepped(self, h: Scalar, slope: Scalar, offset: Scalar) -> Scalar:
        mapped = fma(h, slope, offset) if self.dtype.kind == "f" else h * slope + offset
        return choose(h == 0, offset, mapped) if self._guards_zero else mapped

    def _step(self, element: Element) -> tuple[Scalar, Scalar, State]:
        """Its slope, its offset and its reset flag."""
        values = element.values
        b, slope = (cast(value, self.dtype) for value in values[:2])
        offset = choose(slope != slope, slope, b) if self._guards_zero else b  # NaN must still show
        if self.initial_at:
            initial, position = values[-2:]
            opening = self._stepped(cast(initial, self.dtype), slope, offset)
            offset = choose(position == 0, opening, offset)
        flags = tuple(element.keep(v.astype(UINT8), 0) for v in values[2 : 2 + self.resets])
        offset = choose(values[2], b, offset) if self.resets else offset
        if element.valid is None:
            return slope, offset, flags
        return choose(element.valid, slope, 1), choose(element.valid, offset, 0), flags

    def _after(self, h: Scalar, slope: Scalar, offset: Scalar, reset: State) -> Scalar:
        h = self._stepped(h, slope, offset)
        return choose(reset[0] != 0, offset, h) if self.resets else h

    def reduce_tile(self, tile: Sequence[Element]) -> State:
        (_, h, _), *later = steps = [self._step(element) for element in tile]
        for step in later:
            h = self._after(h, *step)
        slope = self.slopes.reduce_tile([Element((slope,)) for slope, _, _ in steps])
        flags = zip(*(flags for _, _, flags in steps), strict=True)
        return flatten([h, *slope, *(tree(operator.or_, column) for column in flags)])

    def advance(self, prefix: State, element: Element) -> State:
        h, slope, flags = self._split(prefix)
        return flatten([self._after(h, *self._step(element)), *slope, *flags])

    def _combined(self, left: State, right: State, multiply: Callable[..., State]) -> State:
        (h, before, was_reset), (offset, slope, is_reset) = map(self._split, (left, right))
        factor = slope[0]
        if self.dtype.kind in "fc":
            factor, exponent = self.slopes.split(slope)
            scaled = times_power_of_two(h, exponent)
            # The compiler sees that a few unguarded slopes have no exponent, and drops the scaling.
            h = scaled if self.guarded else choose(exponent == 0, h, scaled)
        h = self._after(h, factor, offset, is_reset)
        return flatten([h, *multiply(before, slope), *map(operator.or_, was_reset, is_reset)])

    def combine(self, left: State, right: State) -> State:
        return self._combined(left, right, self.slopes.combine)

    def combine_few(self, left: State, right: State) -> State:
        return self._combined(left, right, self.slopes.combine_few)


@dataclass(frozen=True)
class Restarted(Accumulator):
    """Forgets all that came before an element whose last value is true. A state ends with that flag."""

    inner: Accumulator

    @property
    def commutative(self) -> bool:
        return False

    @property
    def identity(self) -> tuple[Any, ...]:
        return *self.inner.identity, UINT8.type(0)

    @property
    def tuning_size(self) -> int:
        return self.inner.tuning_size + 1

    @property
    def absorbs_small_terms(self) -> bool:
        return self.inner.absorbs_small_terms

    def _lifted(self, element: Element) -> State:
        own = self.inner.reduce_tile([Element(element.values[:-1], element.valid)])
        return *own, element.keep(element.values[-1].astype(UINT8), 0)

    def reduce_tile(self, tile: Sequence[Element]) -> State:
        return tree(self.combine, [*map(self._lifted, tile)])

    def combine(self, left: State, right: State) -> State:
        pairs = zip(right[:-1], self.inner.combine(left[:-1], right[:-1]), strict=True)
        return *(select(right[-1] != 0, own, both) for own, both in pairs), left[-1] | right[-1]

    def for_long_runs(self) -> Accumulator:
        return Restarted(self.inner.for_long_runs())
