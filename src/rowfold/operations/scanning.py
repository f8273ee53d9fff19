"""Scans as expressions, and their derivatives.

A scan is a chain of steps, each from the state before and one element. Its gradient is a recurrence the
other way, whose factors are the slopes of those steps in the state. So a rule only has to give the two
slopes of one step, from the element and from an exclusive scan for the state before it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rowfold.graph import derivatives
from rowfold.numerics import bodies, monoids
from rowfold.numerics import math as m
from rowfold.numerics.accumulators import Element, Prepared, State, Swapped
from rowfold.numerics.monoids import Fold, Operator
from rowfold.numerics.scans import Affine, Restarted
from rowfold.operations.members import collective_of, element_casts, finished
from rowfold.operations.pulls import added, each_element, masked, refuse_complex, typed
from rowfold.planning import expressions as e
from rowfold.planning.expressions import Collective, Expression
from rowfold.planning.job import Job
from rowfold.planning.reduce import unfinished
from rowfold.planning.views import Shape, number, positions
from rowfold.scalars.casts import cast
from rowfold.scalars.complexes import choose, hypot
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar, Value, select
from rowfold.support.dtypes import BOOL, FLOAT64, DType, computed


class Way(NamedTuple):
    """How a scan runs. Its masks broadcast to the elements."""

    axis: int
    reverse: bool = False
    exclusive: bool = False
    where: Expression | None = None  # an element that it leaves out counts as the identity
    restarts: Expression | None = None  # the elements that nothing before them reaches


# From the job, the elements, the way and the results' gradients, to the elements' gradients.
Rule = Callable[[Job, Sequence[Expression], Way, Sequence[Any]], Sequence[Any]]


def scanned(
    job: Job, fold: Fold, inputs: Sequence[Expression], way: Way, rule: Rule | None
) -> list[Expression]:
    results = raw_scan(job, fold, inputs, way, rule)
    if not (way.exclusive and way.restarts):
        return results
    pairs = zip(identity_of(fold, ()), results, strict=True)
    return [each_element(choose, [way.restarts, start, y], y.dtype) for start, y in pairs]


def identity_of(fold: Fold, shape: Shape) -> list[Expression]:
    anything = e.load(number(0).broadcast(shape))
    return [
        e.mapped(bound(_of_nothing, fold, n), [anything], d) for n, d in enumerate(fold.results)
    ]


def _of_nothing(fold: Fold, number: int, anything: Value) -> tuple[Any]:
    identity = tuple(anything.scope.constant(p, p.dtype) for p in fold.accumulator.identity)
    return (finished(fold, identity)[number],)


def raw_scan(
    job: Job, fold: Fold, inputs: Sequence[Expression], way: Way, rule: Rule | None
) -> list[Expression]:
    """An exclusive one still gives an element that restarts the state before it."""
    accumulator, finish = fold.accumulator, bound(finished, fold)
    accumulator = (
        Swapped(accumulator) if way.reverse and not accumulator.commutative else accumulator
    )
    prepare = bound(_prepare, element_casts(fold, inputs), way.where is not None)
    accumulator = Prepared(accumulator, prepare)
    if way.restarts:
        accumulator, finish = Restarted(accumulator), bound(_without_flag, finish)
    derivative = partial(_derivative, rule, way.where is not None, way.restarts is not None)
    step = bodies.Scan(
        (), (), accumulator, finish, way.reverse, way.exclusive, derivative=derivative
    )
    elements = [*inputs, *filter(None, (way.where, way.restarts))]
    return collective_of(job)(step, elements, (), (way.axis,), fold.results, inputs[0].order)


def _prepare(dtypes: tuple[DType, ...], is_masked: bool, element: Element) -> Element:
    values, valid = element
    if is_masked:
        valid = values[-1] if valid is None else valid & values[-1]
    return Element(tuple(map(cast, values, dtypes)), valid)


def _without_flag(finish: Any, state: State) -> Any:
    return finish(state[:-1])


def _way_of(whole: Any, where: Any = None, restarts: Any = None) -> Way:
    return Way(whole.axes[0], whole.step.reverse, whole.step.exclusive, where, restarts)


def _derivative(
    rule: Any, is_masked: bool, restarts: bool, job: Job, whole: Collective, grads: Any
) -> Any:
    inputs = [*whole.inputs]
    flags, where = inputs.pop() if restarts else None, inputs.pop() if is_masked else None
    found = rule(job, inputs, _way_of(whole, where, flags), grads)
    return [dx and e.broadcast(masked(where, dx), whole.domain) for dx in found]


def through_last(
    job: Job, rule: Rule, inputs: Sequence[Expression], where: Any, axes: Shape, grads: Any
) -> list[Any]:
    """The gradients of a reduction's elements, whose results are the last ones of a scan."""
    shape = inputs[0].shape
    order = (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
    turned, kept = tuple(shape[axis] for axis in order), len(shape) - len(axes)
    flat = (*turned[:kept], math.prod(turned[kept:]))

    def flattened(x: Expression) -> Expression:
        return e.reshaped(e.transposed(e.broadcast(x, shape), order), flat)

    ends = [e.load(positions(flat, [kept])), e.load(number(flat[-1] - 1))]
    is_last, mask = each_element(operator.eq, ends, BOOL), where and flattened(where)
    pulls = [grad and masked(is_last, e.reshaped(grad, (*flat[:-1], 1))) for grad in grads]
    found = rule(job, [*map(flattened, inputs)], Way(kept, where=mask), pulls)
    back = tuple(map(order.index, range(len(shape))))
    return [
        dx and e.transposed(e.reshaped(e.broadcast(masked(mask, dx), flat), turned), back)
        for dx in found
    ]


def recurrence(
    job: Job, a: Expression, b: Expression, initial: Expression | None, way: Way, dtype: DType
) -> Expression:
    """`initial` has length 1 along the axis. An element that restarts takes no account of it."""
    inputs = [b, e.broadcast(a, b.shape, "a"), *filter(None, [way.restarts])]
    if initial is not None:
        steps = positions(b.shape, [way.axis])
        inputs += [initial, e.load(steps.flipped(way.axis) if way.reverse else steps)]
    exceptions = ("overflow", "underflow", "invalid")  # 0 * inf is invalid
    guarded = dtype.kind in "iu" or not job.tries_unguarded(*exceptions)
    affine = Affine(computed(dtype), way.restarts is not None, initial is not None, guarded)
    finish = bound(Affine.offset, affine)
    step = bodies.Scan(
        (), (), affine, finish, way.reverse, way.exclusive, derivative=_of_recurrence
    )
    return collective_of(job)(step, inputs, (), (way.axis,), [dtype], b.order)[0]


def either(*masks: Expression | None) -> Any:
    given = [mask for mask in masks if mask]
    return each_element(operator.or_, given, BOOL) if given[1:] else next(iter(given), None)


def reaching(
    job: Job, way: Way, grad: Expression, slope: Any = None, cuts: Expression | None = None
) -> Expression:
    """All the gradient of each state, which holds the one before `slope` times, or not after `cuts`."""
    dtype, adding = computed(grad.dtype), monoids.ADD.fold((computed(grad.dtype),), None)
    cuts = either(cuts and masked(way.where, cuts, False), way.restarts)
    if slope is None and cuts is None:
        back = Way(way.axis, not way.reverse, way.exclusive)
        return raw_scan(job, adding, [grad], back, _of_sum)[0]
    # What a state passes back is scanned, so no factor has to move to its neighbour's place.
    slope, passed = slope and masked(way.where, slope, 1), grad
    if not way.exclusive:
        passed = each_element(
            partial(passed_back, job.is_final), [grad, slope or 1, cuts or False], dtype
        )
    back = Way(way.axis, not way.reverse, exclusive=True, restarts=cuts)
    if slope is None:
        (later,) = raw_scan(job, adding, [passed], back, _of_sum)
    else:
        later = recurrence(job, slope, passed, None, back, dtype)
    return later if way.exclusive else added(grad, later)


def passed_back(is_final: bool, grad: Scalar, slope: Scalar, is_cut: Scalar) -> Scalar:
    share = derivatives.unless_zero(grad, grad * slope, is_final)
    return share if is_cut is False else choose(is_cut, 0, share)


def _conjugate(x: Expression) -> Expression:
    return each_element(lambda z: z.conjugate(), [x], x.dtype) if x.dtype.kind == "c" else x


def _of_recurrence(job: Job, whole: Any, grads: Any) -> list[Any]:
    (b, a, *rest), affine, (dtype,) = whole.inputs, whole.step.accumulator, whole.dtypes
    way, initial = _way_of(whole, restarts=rest[0] if affine.resets else None), None
    db = reaching(job, way, grads[0], _conjugate(a))
    times, opening = partial(passed_back, job.is_final), []
    if affine.initial_at:
        initial, is_first = rest[-2], each_element(lambda step: step == 0, rest[-1:], BOOL)
        share = each_element(times, [db, _conjugate(a), way.restarts or False], db.dtype)
        opening = [*[None] * affine.resets, masked(is_first, share)]
    before = recurrence(job, a, b, initial, way._replace(exclusive=True), dtype)
    if initial is not None:
        before = each_element(choose, [is_first, initial, before], db.dtype)
    da = each_element(times, [db, _conjugate(before), way.restarts or False], db.dtype)
    return [db, da, *opening]


def _of_sum(job: Job, inputs: Sequence[Expression], way: Way, grads: Any) -> list[Any]:
    return [reaching(job, way, grads[0])]


def _before(job: Job, op: Operator, x: Expression, way: Way) -> Expression:
    return scanned(job, op.fold((x.dtype,), None), [x], way._replace(exclusive=True), RULES[op])[0]


def _chained(job: Job, way: Way, grad: Expression, carried: Any, own: Expression) -> list[Any]:
    """In float64, as the factors after an element may overflow where those before make up for it.

    And many slopes just below 1 would each round to it.
    """
    total = reaching(job, way, typed(grad, FLOAT64), carried)
    return [
        each_element(partial(passed_back, job.is_final), [own, total, False], computed(grad.dtype))
    ]


def _of_product(job: Job, inputs: Sequence[Expression], way: Way, grads: Any) -> list[Any]:
    refuse_complex(*inputs, *grads)
    x = typed(inputs[0], computed(grads[0].dtype))
    return _chained(job, way, grads[0], x, _before(job, monoids.MULTIPLY, x, way))


def _share_of_length(part: Value, other: Value) -> Value:
    part, other = part.astype(FLOAT64), other.astype(FLOAT64)
    return select((part == 0) & (other == 0), 0, part / hypot(part, other))


def _of_length(job: Job, inputs: Sequence[Expression], way: Way, grads: Any) -> list[Any]:
    pair = _before(job, monoids.HYPOT, inputs[0], way), inputs[0]
    slopes = (each_element(_share_of_length, each, FLOAT64) for each in (pair, pair[::-1]))
    return _chained(job, way, grads[0], *slopes)


def _share_of_exponentials(is_own: bool, x: Value, largest: Value, total: Value) -> Value:
    """Only the smaller of the two shares needs a division, and the other is 1 less it."""
    leads = x > largest
    ratio = select(x == -math.inf, 0, m.exp(select(leads, largest - x, x - largest)))
    own, carried = select(leads, 1, ratio), select(leads, total * ratio, total)
    is_smaller = own < carried
    small = select(ratio == 0, 0, select(is_smaller, own, carried) / (own + carried))
    small, is_small = small.astype(FLOAT64), is_smaller | (x == -math.inf)
    return select(is_small == is_own, small, 1 - small)


def _running_exponentials(job: Job, x: Expression, way: Way, dtype: DType) -> list[Expression]:
    """The largest so far and the total beside it, which their logarithm would round away."""
    fold = monoids.LOGADDEXP.fold((dtype,), None)
    fold = fold._replace(finish=bound(unfinished), results=(dtype, dtype))
    return scanned(job, fold, [x], way, _of_exponentials)


def _of_exponentials(job: Job, inputs: Sequence[Expression], way: Way, grads: Any) -> list[Any]:
    if (grad := grads[1]) is None:  # the largest only sets the unit
        return []
    _, total = _running_exponentials(job, inputs[0], way, grad.dtype)
    return _of_logarithm(job, inputs, way, [each_element(operator.mul, [grad, total], grad.dtype)])


def _of_logarithm(job: Job, inputs: Sequence[Expression], way: Way, grads: Any) -> list[Any]:
    x, dtype = inputs[0], computed(grads[0].dtype)
    args = [x, *_running_exponentials(job, x, way._replace(exclusive=True), dtype)]
    slopes = (
        each_element(partial(_share_of_exponentials, own), args, FLOAT64) for own in (False, True)
    )
    return _chained(job, way, grads[0], *slopes)


def _of_extreme(
    op: Operator, job: Job, inputs: Sequence[Expression], way: Way, grads: Any
) -> list[Any]:
    """The latest of equal elements gets the gradient, as in `torch.cummax`."""
    refuse_complex(x := inputs[0])
    beats = operator.ge if op is monoids.MAXIMUM else operator.le
    leads = each_element(lambda a, b: beats(a, b) | (a != a), [x, _before(job, op, x, way)], BOOL)
    return [masked(leads, reaching(job, way, grads[0], cuts=leads))]


RULES: dict[Any, Rule] = {
    monoids.ADD: _of_sum,
    monoids.MULTIPLY: _of_product,
    monoids.HYPOT: _of_length,
    monoids.LOGADDEXP: _of_logarithm,
    monoids.MAXIMUM: partial(_of_extreme, monoids.MAXIMUM),
    monoids.MINIMUM: partial(_of_extreme, monoids.MINIMUM),
}
