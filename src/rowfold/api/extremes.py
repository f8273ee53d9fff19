"""Minima, maxima and their indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rowfold.api.docstrings import (
    REDUCTION_ARGUMENTS,
    ArrayT,
    Axes,
    Numbers,
    Post,
    changes_dtype,
    public,
)
from rowfold.graph import slopes
from rowfold.numerics import monoids
from rowfold.numerics import reductions as recipes
from rowfold.operations.reduction import Reduction
from rowfold.runtime.calls import call
from rowfold.scalars.tracing import bound

MIN = Reduction(
    "min",
    bound(recipes.of_operator, monoids.MINIMUM),
    slopes.OF_EXTREME,
    bound(recipes.extreme_and_share, False, False),
)


@public(REDUCTION_ARGUMENTS)
def min(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The smallest element; NaN if any is.

    Example:
        >>> rf.min([[1, 2], [3, 4]], axis=1)
        array([1, 3])
    """
    return call(
        MIN, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


MAX = Reduction(
    "max",
    bound(recipes.of_operator, monoids.MAXIMUM),
    slopes.OF_EXTREME,
    bound(recipes.extreme_and_share, True, False),
)


@public(REDUCTION_ARGUMENTS)
def max(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The largest element; NaN if any is.

    Example:
        >>> rf.max([[1, 2], [3, 4]], axis=1)
        array([2, 4])
    """
    return call(
        MAX, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


NANMIN = Reduction(
    "nanmin",
    bound(recipes.extreme_number, False),
    slopes.OF_EXTREME,
    bound(recipes.extreme_and_share, False, True),
    skips_nan=True,
)


@public(REDUCTION_ARGUMENTS)
def nanmin(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The smallest element that is not NaN.

    Example:
        >>> rf.nanmin([[1, np.nan], [3, 4]], axis=1)
        array([1., 3.])
    """
    return call(
        NANMIN, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


NANMAX = Reduction(
    "nanmax",
    bound(recipes.extreme_number, True),
    slopes.OF_EXTREME,
    bound(recipes.extreme_and_share, True, True),
    skips_nan=True,
)


@public(REDUCTION_ARGUMENTS)
def nanmax(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The largest element that is not NaN.

    Example:
        >>> rf.nanmax([[1, np.nan], [3, 4]], axis=1)
        array([1., 4.])
    """
    return call(
        NANMAX, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


ARGMIN = Reduction("argmin", bound(recipes.position, False))


@changes_dtype
@public(REDUCTION_ARGUMENTS)
def argmin(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The first index of `min`; -1 where a mask leaves nothing.

    Args:
        axis: One axis, or None for the index in C order.

    Example:
        >>> rf.argmin([[2, 1], [3, 3]], axis=1)
        array([1, 0])
    """
    return call(
        ARGMIN, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


ARGMAX = Reduction("argmax", bound(recipes.position, True))


@changes_dtype
@public(REDUCTION_ARGUMENTS)
def argmax(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The first index of `max`; -1 where a mask leaves nothing.

    Args:
        axis: One axis, or None for the index in C order.

    Example:
        >>> rf.argmax([[1, 2], [3, 3]], axis=1)
        array([1, 0])
    """
    return call(
        ARGMAX, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


NANARGMIN = Reduction("nanargmin", ARGMIN.recipe, skips_nan=True)


@changes_dtype
@public(REDUCTION_ARGUMENTS)
def nanargmin(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The first index of `nanmin`; -1 where all is NaN or a mask leaves nothing.

    Args:
        axis: One axis, or None for the index in C order.

    Example:
        >>> rf.nanargmin([[np.nan, 1], [np.nan, np.nan]], axis=1)
        array([ 1, -1])
    """
    return call(
        NANARGMIN, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


NANARGMAX = Reduction("nanargmax", ARGMAX.recipe, skips_nan=True)


@changes_dtype
@public(REDUCTION_ARGUMENTS)
def nanargmax(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The first index of `nanmax`; -1 where all is NaN or a mask leaves nothing.

    Args:
        axis: One axis, or None for the index in C order.

    Example:
        >>> rf.nanargmax([[np.nan, 1], [np.nan, np.nan]], axis=1)
        array([ 1, -1])
    """
    return call(
        NANARGMAX, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip
