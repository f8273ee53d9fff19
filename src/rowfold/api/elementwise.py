"""Casts, and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rowfold.api.docstrings import ArrayT, Axes, Numbers, Post, changes_dtype, public
from rowfold.operations.elementwise import ASTYPE
from rowfold.operations.softmax import LOG_SOFTMAX, SOFTMAX
from rowfold.runtime.calls import call

_SOFTMAX_ARGUMENTS = {
    "axis": "The axis along which the shares add up to 1, a tuple of them, or None for all.",
    "where": "A mask that broadcasts to `x`. The elements that it leaves out have no share.",
}


@changes_dtype
@public({"dtype": "The result's type: a NumPy or PyTorch dtype, or its name."})
def astype(x: ArrayT | Numbers, dtype: Any) -> ArrayT:
    """A new array of `dtype`, as from NumPy's `astype`.

    A float beyond the range of an integer or 8-bit float type saturates, and NaN gives integer 0.

    Example:
        >>> rf.astype([-1.9, 300.0, float("nan")], "int8")
        array([ -1, 127,   0], dtype=int8)
    """
    return call(ASTYPE, x=x, dtype=dtype)


@public(_SOFTMAX_ARGUMENTS)
def softmax(
    x: ArrayT | Numbers,
    axis: Axes = -1,
    *,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """exp(x) / sum(exp(x)), which is right at any offset.

    A row of -inf gives NaN. An element that `where` leaves out gives 0, also when none is left.

    Example:
        >>> rf.softmax([1000.0, 1000.0, 5.0], where=[True, True, False])
        array([0.5, 0.5, 0. ])
    """
    return call(
        SOFTMAX, x=x, axis=axis, where=where, out=out, out_dtype=out_dtype, post=post,
        operands=operands,
    )  # fmt: skip


@public(_SOFTMAX_ARGUMENTS)
def log_softmax(
    x: ArrayT | Numbers,
    axis: Axes = -1,
    *,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """x - logsumexp(x), which is right at any offset.

    A row of -inf gives NaN. An element that `where` leaves out gives -inf, also when none is left.

    Example:
        >>> rf.log_softmax([1e30, 1e30]).round(3)
        array([-0.693, -0.693])
    """
    return call(
        LOG_SOFTMAX, x=x, axis=axis, where=where, out=out, out_dtype=out_dtype, post=post,
        operands=operands,
    )  # fmt: skip
