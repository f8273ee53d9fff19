"""Scans along any axis."""

from __future__ import annotations

from typing import Any

from rowfold.api.docstrings import ArrayT, Numbers, public
from rowfold.numerics import monoids
from rowfold.numerics.monoids import Monoid, Operator
from rowfold.operations.scan import MONOID_SCAN, RECURRENCE, SCAN
from rowfold.runtime.calls import call

_ARGUMENTS = {
    "axis": "One axis. It may be left out only for 1-D input.",
    "where": "A mask that broadcasts to `x`. An element that it leaves out counts as the identity.",
    "reverse": "Each result covers its element and all after it.",
    "exclusive": "Each result leaves its own element out, so the first is the identity.",
    "include_initial": "Give n + 1 results, with the identity first, or last in reverse.",
    "return_indices": "Also return where the extreme was last seen, as `torch.cummax` does.",
}


@public(_ARGUMENTS)
def scan(
    x: ArrayT | Numbers,
    op: Monoid,
    axis: int | None = None,
    *,
    where: Any = None,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> ArrayT:
    """Each element combined by an operator with all before it.

    Args:
        op: One of `rowfold.ops`, or a `Monoid`. Where its identity is a tuple, so are `x`, `out` and
            the result.

    Example:
        >>> rf.scan([1, 2, 4], rf.ops.bitwise_or)
        array([1, 3, 7])
    """
    operation = SCAN if isinstance(op, Operator) else MONOID_SCAN
    return call(
        operation, x=x, where=where, op=op, axis=axis, reverse=reverse, exclusive=exclusive,
        include_initial=include_initial, dtype=dtype, out=out, return_indices=False,
    )  # fmt: skip


@public(_ARGUMENTS)
def cumulative_sum(
    x: ArrayT | Numbers,
    axis: int | None = None,
    *,
    where: Any = None,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> ArrayT:
    """Running sums; of integers, in 64 bits.

    Example:
        >>> rf.cumulative_sum([1, 2, 3], exclusive=True)
        array([0, 1, 3])
    """
    return call(
        SCAN, x=x, where=where, axis=axis, reverse=reverse, exclusive=exclusive,
        include_initial=include_initial, dtype=dtype, out=out, op=monoids.ADD, return_indices=False,
    )  # fmt: skip


@public(_ARGUMENTS)
def cumulative_prod(
    x: ArrayT | Numbers,
    axis: int | None = None,
    *,
    where: Any = None,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> ArrayT:
    """Running products; of integers, in 64 bits.

    Example:
        >>> rf.cumulative_prod([1, 2, 3], reverse=True)
        array([6, 6, 3])
    """
    return call(
        SCAN, x=x, where=where, axis=axis, reverse=reverse, exclusive=exclusive,
        include_initial=include_initial, dtype=dtype, out=out, op=monoids.MULTIPLY,
        return_indices=False,
    )  # fmt: skip


@public(_ARGUMENTS)
def cumulative_logsumexp(
    x: ArrayT | Numbers,
    axis: int | None = None,
    *,
    where: Any = None,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> ArrayT:
    """Running log(sum(exp(x))).

    Example:
        >>> rf.cumulative_logsumexp([0.0, 0.0]).round(3)
        array([0.   , 0.693])
    """
    return call(
        SCAN, x=x, where=where, axis=axis, reverse=reverse, exclusive=exclusive,
        include_initial=include_initial, dtype=dtype, out=out, op=monoids.LOGADDEXP,
        return_indices=False,
    )  # fmt: skip


@public(_ARGUMENTS)
def cumulative_max(
    x: ArrayT | Numbers,
    axis: int | None = None,
    *,
    return_indices: bool = False,
    where: Any = None,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> ArrayT | Any:
    """The largest element so far.

    Example:
        >>> rf.cumulative_max([1, 3, 2], return_indices=True)
        (array([1, 3, 3]), array([0, 1, 1]))
    """
    return call(
        SCAN, x=x, where=where, axis=axis, return_indices=return_indices, reverse=reverse,
        exclusive=exclusive, include_initial=include_initial, dtype=dtype, out=out,
        op=monoids.MAXIMUM,
    )  # fmt: skip


@public(_ARGUMENTS)
def cumulative_min(
    x: ArrayT | Numbers,
    axis: int | None = None,
    *,
    return_indices: bool = False,
    where: Any = None,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> ArrayT | Any:
    """The smallest element so far.

    Example:
        >>> rf.cumulative_min([2, 3, 1])
        array([2, 2, 1])
    """
    return call(
        SCAN, x=x, where=where, axis=axis, return_indices=return_indices, reverse=reverse,
        exclusive=exclusive, include_initial=include_initial, dtype=dtype, out=out,
        op=monoids.MINIMUM,
    )  # fmt: skip


@public(_ARGUMENTS)
def linear_recurrence(
    a: Any,
    b: ArrayT | Numbers,
    axis: int | None = None,
    *,
    initial: Any = None,
    reset: Any = None,
    where: Any = None,
    reverse: bool = False,
    out: Any = None,
) -> ArrayT:
    """h[t] = a[t] h[t-1] + b[t].

    Args:
        a: The factors: a number, or an array that broadcasts to `b`.
        b: The terms. The result has their shape, library and device.
        initial: The state outside the sequence, 0 by default. It broadcasts to `b` less `axis`.
        reset: A mask that broadcasts to `b`. Where it holds, h[t] = b[t].
        where: A mask that broadcasts to `b`. Where it does not hold, h[t] = h[t-1].
        reverse: Compute h[t] = a[t] h[t+1] + b[t].

    Example:
        >>> rf.linear_recurrence(0.5, [4.0, 4.0, 4.0])
        array([4., 6., 7.])
    """
    return call(
        RECURRENCE, a=a, b=b, where=where, axis=axis, initial=initial, reset=reset, reverse=reverse,
        out=out,
    )  # fmt: skip
