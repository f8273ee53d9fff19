"""Monoids that only scans need."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from rowfold.dtypes import FLOAT64, UINT8, DType
from rowfold.formulas import elementary
from rowfold.formulas.casts import cast
from rowfold.formulas.complexes import choose, flatten, unflatten
from rowfold.formulas.math import expand
from rowfold.formulas.statistics import State, Statistic
from rowfold.formulas.tracing import Bound
from rowfold.formulas.values import Scalar, fma, select


@dataclass(frozen=True)
class Affine(Statistic):
    """Maps h to slope * h + offset; once `reset`, to the offset alone, whatever h was.

    An element is b, a, then reset if there is one, then the initial state and the position.
    """

    dtype: DType
    resets: bool
    initial_at: bool

    @property
    def commutative(self) -> bool:
        return False

    @property
    def identity(self) -> tuple[Any, ...]:
        return flatten([self.dtype.type(0), self.dtype.type(1), *[UINT8.type(0)] * self.resets])

    def members(self, state: State) -> tuple[Scalar, ...]:
        return unflatten(state, (self.dtype, self.dtype, *[UINT8] * self.resets))

    def lift(self, *values: Scalar) -> State:
        offset, slope = (cast(value, self.dtype) for value in values[:2])
        if self.initial_at:
            initial, position = values[-2:]
            opens = (position == 0) & ~values[2] if self.resets else position == 0
            offset = choose(opens, slope * cast(initial, self.dtype) + offset, offset)
        return flatten(
            [offset, slope, *(flag.astype(UINT8) for flag in values[2 : 2 + self.resets])]
        )

    def combine(self, left: State, right: State) -> State:
        (earlier, slope, *was_reset), (later, gain, *is_reset) = map(self.members, (left, right))
        if self.dtype.kind == "f":
            # A product of slopes may overflow where the state that it multiplies is still 0.
            offset = select(
                (earlier == 0) & (abs(gain) == math.inf), later, fma(earlier, gain, later)
            )
        else:
            offset = earlier * gain + later
        if not self.resets:
            return flatten([offset, slope * gain])
        offset = choose(is_reset[0] != 0, later, offset)
        return flatten([offset, slope * gain, was_reset[0] | is_reset[0]])

    def offset(self, state: State) -> tuple[Scalar]:
        return self.members(state)[:1]


def share_of_log(part: Scalar, whole: Scalar) -> Scalar:
    return select(part == -math.inf, 0, expand(elementary.decay, part - whole))


def share_of_length(part: Scalar, whole: Scalar) -> Scalar:
    return select(part == 0, 0, part / whole)


_NO_SHARE = 2  # more than any real one


@dataclass(frozen=True)
class Pull(Statistic):
    """Walks back over a scan whose result j moves with x[i] by share(x[i], y[j]) / total[j].

    An element is x, the result's gradient, y, and the total unless it is 1. A state is the gradient
    that has reached the latest y, that y, and the share of its own x in it.
    """

    dtype: DType
    share: Bound

    @property
    def commutative(self) -> bool:
        return False

    @property
    def identity(self) -> tuple[Any, ...]:
        return tuple(map(self.dtype.type, (0, 0, _NO_SHARE)))

    def lift(self, *values: Scalar) -> State:
        x, grad, y, *total = (cast(value, self.dtype) for value in values)
        return grad / total[0] if total else grad, y, self.share(x, y)

    def combine(self, left: State, right: State) -> State:
        pull = fma(left[0], self.share(right[1], left[1]), right[0])
        both = select(left[2] == _NO_SHARE, right[0], pull), *right[1:]
        return tuple(select(right[2] == _NO_SHARE, a, b) for a, b in zip(left, both, strict=True))

    def for_long_runs(self) -> Statistic:
        return replace(self, dtype=FLOAT64)

    def gradient(self, state: State) -> tuple[Scalar]:
        return (state[0] * state[2],)
