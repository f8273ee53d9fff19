"""The reductions that are more than an operator, each as a function from a `Request` to a `Fold`.

Their `finish` also gets the number of elements reduced and the call's scalar (correction or eps).
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from rowfold.numerics import elementary
from rowfold.numerics.accumulators import Accumulator, Both, Element, Prepared, Product, State, Sums
from rowfold.numerics.math import expand, isnan, maximum, pow, sqrt
from rowfold.numerics.monoids import (
    ADD,
    LOGADDEXP,
    MAXIMUM,
    MINIMUM,
    ArgExtreme,
    Fold,
    Monoid,
    Ties,
    floating_type,
    simple,
)
from rowfold.numerics.scaled import Powers, ScaledWelford, WholePowers, unscaled
from rowfold.scalars.casts import cast
from rowfold.scalars.complexes import choose, flatten, hypot, unflatten
from rowfold.scalars.tracing import Bound, bound
from rowfold.scalars.values import Scalar, Value, select
from rowfold.support.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    DType,
    computed,
    is_float8,
    real_part,
)


class Request(NamedTuple):
    dtype: DType
    chosen: DType | None  # the caller's dtype=
    selective: bool  # a mask or NaN may rule elements out, so they must be counted
    length: int
    lp: Any = None  # the `Lp` of a vector norm

    @property
    def floating(self) -> DType:
        return floating_type(self.dtype) if self.chosen is None else self.chosen

    @property
    def index_type(self) -> DType:
        return INT32 if self.length < 2**30 else INT64


def _ignoring_extras(finish: Bound, state: State, *extras: Value) -> tuple[Scalar, ...]:
    return finish(state)


def plain(fold: Fold) -> Fold:
    unguarded = fold.unguarded and plain(fold.unguarded)
    return fold._replace(finish=bound(_ignoring_extras, fold.finish), unguarded=unguarded)


def of_operator(op: Monoid, request: Request) -> Fold:
    return plain(_narrowed(op.fold((request.dtype,), request.chosen), request))


def _narrowed(fold: Fold, request: Request) -> Fold:
    """Sums of small integers keep their state in 32 bits where that is certain to hold them."""
    (elements,) = fold.elements
    fits = elements.kind in "biu" and request.length < 2**31 >> 8 * elements.itemsize
    if not (fits and isinstance(fold.accumulator, Sums) and elements.itemsize < 4):
        return fold
    return fold._replace(accumulator=replace(fold.accumulator, dtypes=(INT32,)))


def _changed(function: Bound, element: Element) -> Element:
    return Element((function(element.values[0]),), element.valid)


def mapping(function: Any, accumulator: Accumulator, *fixed: Any) -> Accumulator:
    """`accumulator` of `function(*fixed, x)`."""
    return Prepared(accumulator, bound(_changed, bound(function, *fixed)))


def _one(x: Scalar) -> Value:
    return x.scope.constant(True, BOOL)


def counting(dtype: DType) -> Accumulator:
    return mapping(_one, ADD.fold((dtype,), dtype).accumulator)


_HEADROOM = 2.0**48  # more than any count of elements


class _GuardedSums(Sums):
    """Each sum is followed by a copy that is scaled down, and serves where the plain one overflows."""

    @property
    def tuning_size(self) -> int:
        return len(self.dtypes) // 2


def _plain_and_scaled(x: Scalar, *_: Value) -> tuple[Any, ...]:
    down = x.scope.constant(1 / _HEADROOM, real_part(x.dtype))
    return tuple(term for part in flatten([x]) for term in (part, Product(part, down)))


def _guarded_mean(sums: State, count: Value) -> State:
    def mean(plain: Value, scaled: Value) -> Value:
        fits = abs(plain) < math.inf
        total, divisor = select(fits, plain, scaled), count.astype(plain.dtype)
        quotient = total.scope.call(elementary.tame_quotient, total, divisor)
        quotient = select(abs(total) < math.inf, quotient, total)
        return select(fits, quotient, quotient * _HEADROOM)

    return tuple(map(mean, sums[::2], sums[1::2]))


def _halves(x: Value, *_: Value) -> tuple[Value, Value]:
    return (x >> 32).astype(INT64), (x & 0xFFFFFFFF).astype(INT64)


def _mean_of_halves(sums: State, count: Value) -> State:
    carry, low = _halves(sums[1])
    return (((sums[0] + carry).astype(FLOAT64) * 2.0**32 + low) / count,)


def _plain_mean(sums: State, count: Value) -> State:
    wide = (total if total.dtype.kind == "f" else total.astype(FLOAT64) for total in sums)
    return tuple(total / count.astype(total.dtype) for total in wide)


def _mean(divide: Bound, dtype: DType, counted: bool, state: State, count: Value, *_: Value) -> Any:
    parts = divide(state[:-1], state[-1]) if counted else divide(state, count)
    return (cast(unflatten(parts, [dtype])[0], computed(dtype)),)


def mean(request: Request) -> Fold:
    """Integers add up exactly, as integers. Floats may add up to more than their type holds."""
    dtype, exact = request.floating, request.chosen is None and request.dtype.kind in "biu"
    wide = request.dtype.itemsize == 8
    exact &= not wide or request.length < 2**31
    fold = _narrowed(ADD.fold((request.dtype,), None if exact else dtype), request)

    def of(sums: Accumulator, divide: Any) -> Fold:
        accumulator = Both(sums, counting(request.index_type)) if request.selective else sums
        finish = bound(_mean, bound(divide), dtype, request.selective)
        return Fold(accumulator, finish, fold.elements, (dtype,))

    if exact and wide:
        return of(Sums(bound(_halves), (INT64, INT64)), _mean_of_halves)
    unguarded = of(fold.accumulator, _plain_mean)
    small = any(each == FLOAT16 or is_float8(each) for each in (dtype, request.dtype))
    if exact or computed(dtype).kind not in "fc" or small:
        return unguarded
    dtypes = tuple(part.dtype for part in fold.accumulator.identity) * 2
    guarded = of(_GuardedSums(bound(_plain_and_scaled), dtypes), _guarded_mean)
    return guarded._replace(unguarded=unguarded, exceptions=("overflow",))


def count_nonzero(request: Request) -> Fold:
    fold = plain(ADD.fold((BOOL,), request.index_type))
    return fold._replace(elements=(BOOL,), results=(INT64,))


def _part(which: int, x: Scalar) -> Value:
    return flatten([x])[which]


def _variance(
    root: bool, skips_nan: bool, state: State, _: Value, correction: Value
) -> tuple[Value]:
    parts = []
    for start in range(0, len(state), 5):
        count, exponent, _, _, squares = state[start : start + 5]
        freedom = count - correction.astype(count.dtype)
        defined = (freedom > 0) & (count > 0) if skips_nan else count > 0
        scaled = select(defined, squares / maximum(freedom, 0), math.nan)
        parts.append(unscaled(sqrt(scaled) if root else unscaled(scaled, exponent), exponent))
    return (parts[0] if len(parts) == 1 else hypot(*parts) if root else parts[0] + parts[1],)


def _head_and_tail(element: Element) -> Element:
    """A 64-bit integer as the nearest float64, and what that leaves out."""
    high, low = (half.astype(FLOAT64) for half in _halves(element.values[0]))
    head = high * 2.0**32 + low
    return Element((head, (high * 2.0**32 - head) + low), element.valid)


def variance(root: bool, skips_nan: bool, request: Request) -> Fold:
    """The variance, or with `root` the standard deviation."""
    dtype = request.floating
    if dtype.kind in "biu":
        raise TypeError(f"dtype: got {dtype}, expected a floating-point type")
    accumulator: Accumulator = ScaledWelford(real_part(computed(dtype)))
    finish = bound(_variance, root, skips_nan)
    if request.chosen is None and request.dtype.kind in "iu" and request.dtype.itemsize == 8:
        accumulator = Prepared(ScaledWelford(FLOAT64, in_two_parts=True), bound(_head_and_tail))
        return Fold(accumulator, finish, (request.dtype,), (dtype,))
    if dtype.kind == "c":
        accumulator = Both(mapping(_part, accumulator, 0), mapping(_part, accumulator, 1))
    return Fold(accumulator, finish, (dtype,), (real_part(dtype),))


def _with_mean(finish: Bound, state: State, *extras: Value) -> tuple[Value, ...]:
    _, exponent, head, tail, _ = state
    mean = unscaled(head.astype(FLOAT64) + tail.astype(FLOAT64), exponent)
    return *finish(state, *extras), mean


def variance_and_mean(root: bool, skips_nan: bool, request: Request) -> Fold:
    """For the gradient. The mean is in float64, since the spread may be tiny beside it."""
    fold = variance(root, skips_nan, request)
    return fold._replace(finish=bound(_with_mean, fold.finish), results=(*fold.results, FLOAT64))


def _with_state(finish: Bound, state: State, *_: Value) -> tuple[Value, ...]:
    return *finish(state), state[0], 1 / state[1]


def logsumexp_and_state(request: Request) -> Fold:
    """For the gradient, which the rounded result would spoil: the largest, and 1 over the total."""
    fold = LOGADDEXP.fold((request.dtype,), request.chosen)
    kept = (computed(fold.results[0]),) * 2
    return fold._replace(finish=bound(_with_state, fold.finish), results=fold.results + kept)


def _with_share(skips_nan: bool, state: State, *_: Value) -> tuple[Value, Value]:
    best, ties = state
    return select(ties == 0, math.nan, best) if skips_nan else best, 1 / ties.astype(best.dtype)


def extreme_and_share(largest: bool, skips_nan: bool, request: Request) -> Fold:
    """For the gradient, which equal elements share: also 1 over their number."""
    dtype = computed(request.dtype)
    ties, finish = Ties(dtype, request.index_type, largest), bound(_with_share, skips_nan)
    return Fold(ties, finish, (request.dtype,), (request.dtype, dtype), needs_elements=True)


def extreme_size_and_share(request: Request) -> Fold:
    fold = extreme_and_share(request.lp.p > 0, False, request)
    return fold._replace(accumulator=mapping(abs, fold.accumulator), needs_elements=False)


def _index(nowhere: int, state: State, *_: Value) -> tuple[Value]:
    return (select(state[-1] == nowhere, -1, state[-1]),)


def position(largest: bool, request: Request) -> Fold:
    dtype = UINT8 if request.dtype == BOOL else computed(request.dtype)
    arg_extreme = ArgExtreme(dtype, request.index_type, largest, last=False)
    return Fold(
        arg_extreme, bound(_index, int(arg_extreme.identity[-1])), (request.dtype,), (INT64,), True
    )


def _larger_number(a: Scalar, b: Scalar) -> Scalar:
    return choose((b > a) | isnan(a), b, a)


def _smaller_number(a: Scalar, b: Scalar) -> Scalar:
    return choose((b < a) | isnan(a), b, a)


def extreme_number(largest: bool, request: Request) -> Fold:
    if request.dtype.kind in "biu":
        return of_operator(MAXIMUM if largest else MINIMUM, request)
    fold = simple(_larger_number if largest else _smaller_number, math.nan, request.dtype)
    return plain(fold)._replace(needs_elements=True)


class Lp(NamedTuple):
    """With S the sum of abs(x) ** p: max(S, eps) or S + eps, then the p-th root if `root`."""

    p: float
    eps_mode: str | None  # None where eps is 0
    root: bool

    def with_eps(self, total: Value, eps: Value) -> Value:
        if self.eps_mode is None:
            return total
        return maximum(total, eps) if self.eps_mode == "max" else total + eps

    def rooted(self, total: Value) -> Value:
        return total if self.p == 1 else sqrt(total) if self.p == 2 else pow(total, 1 / self.p)

    def root_of_scaled(self, total: Value) -> Value:
        """Where rows are short, a general power would take longer than their elements."""
        if self.p == 3:
            return elementary.cube_root(total)
        return sqrt(sqrt(total)) if self.p == 4 else self.rooted(total)


def _small_power(p: float, x: Scalar) -> Value:
    if p in (0, 1):
        return abs(x) if p else (x != 0).astype(real_part(x.dtype))
    return expand(elementary.exp, p * expand(elementary.log, abs(x)))


def _unscaled_norm(lp: Lp, state: State, _: Value, eps: Value) -> tuple[Value]:
    total = lp.with_eps(state[0], eps)
    return (lp.rooted(total) if lp.root and 0 < lp.p < 1 else total,)


def _scaled_norm(lp: Lp, accumulator: Any, state: State, _: Value, eps: Value) -> tuple[Value]:
    state = (state[0], state[1].astype(accumulator.dtype))
    if lp.root and lp.eps_mode == "add":  # eps is one more element's term
        extra = lp.rooted(eps.astype(FLOAT64)).astype(accumulator.dtype)
        state = accumulator.combine(state, accumulator.reduce_tile([Element((extra,))]))
    whole = isinstance(accumulator, WholePowers)
    if not lp.root:
        total = (
            accumulator.rescaled(state, state[1], int(lp.p))
            if whole
            else state[1] * pow(state[0], lp.p)
        )
        return (lp.with_eps(total, eps),)
    root = lp.root_of_scaled(state[1])
    norm = accumulator.rescaled(state, root) if whole else state[0] * root
    if lp.eps_mode == "max":
        norm = maximum(norm, lp.rooted(eps.astype(FLOAT64)).astype(norm.dtype))
    return (norm,)


def vector_norm(request: Request) -> Fold:
    lp, elements = request.lp, floating_type(request.dtype)
    dtype, p = real_part(computed(elements)), lp.p
    if math.isinf(p):
        extreme = simple(maximum, 0, dtype) if p > 0 else MINIMUM.fold((dtype,), None)
        accumulator, finish = mapping(abs, extreme.accumulator), bound(_unscaled_norm, lp)
    elif p <= 1:  # these sums cannot overflow before the result does
        sums = ADD.fold((dtype,), None).accumulator
        accumulator, finish = mapping(_small_power, sums, p), bound(_unscaled_norm, lp)
    else:
        scaled = WholePowers(dtype, dtype, int(p)) if p in (2, 3, 4) else Powers(dtype, dtype, p)
        accumulator = scaled if p == 2 else mapping(abs, scaled)
        finish = bound(_scaled_norm, lp, scaled)
    return Fold(
        accumulator,
        finish,
        (elements,),
        (real_part(elements),),
        p == -math.inf,
        batch_invariant=True,
    )
