"""Sums, products, means and counts."""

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
from rowfold.operations.dot import VECDOT
from rowfold.operations.reduction import Reduction
from rowfold.runtime.calls import call
from rowfold.scalars.tracing import bound

SUM = Reduction("sum", bound(recipes.of_operator, monoids.ADD), slopes.OF_SUM)


@public(REDUCTION_ARGUMENTS)
def sum(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The sum; of integers, in 64 bits.

    Example:
        >>> rf.sum([[1, 2], [3, 4]], axis=0)
        array([4, 6])
    """
    return call(
        SUM, x=x, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


NANSUM = Reduction("nansum", SUM.recipe, slopes.OF_SUM, skips_nan=True)


@public(REDUCTION_ARGUMENTS)
def nansum(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The sum of what is not NaN.

    Example:
        >>> rf.nansum([[1, np.nan], [3, 4]], axis=1)
        array([1., 7.])
    """
    return call(
        NANSUM, x=x, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


MEAN = Reduction("mean", recipes.mean, slopes.OF_MEAN)


@public(REDUCTION_ARGUMENTS)
def mean(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The mean; of integers, as float64.

    Example:
        >>> rf.mean([[1, 2], [3, 4]], axis=1)
        array([1.5, 3.5])
    """
    return call(
        MEAN, x=x, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


NANMEAN = Reduction("nanmean", recipes.mean, slopes.OF_MEAN, skips_nan=True)


@public(REDUCTION_ARGUMENTS)
def nanmean(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The mean of what is not NaN.

    Example:
        >>> rf.nanmean([[1, np.nan], [3, 4]], axis=1)
        array([1. , 3.5])
    """
    return call(
        NANMEAN, x=x, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


PROD = Reduction("prod", bound(recipes.of_operator, monoids.MULTIPLY), slopes.OF_PRODUCT)


@public(REDUCTION_ARGUMENTS)
def prod(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The product; of integers, in 64 bits.

    Example:
        >>> rf.prod([[1, 2], [3, 4]], axis=1)
        array([ 2, 12])
    """
    return call(
        PROD, x=x, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


NANPROD = Reduction("nanprod", PROD.recipe, slopes.OF_PRODUCT, skips_nan=True)


@public(REDUCTION_ARGUMENTS)
def nanprod(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The product of what is not NaN.

    Example:
        >>> rf.nanprod([[2, np.nan], [3, 4]], axis=1)
        array([ 2., 12.])
    """
    return call(
        NANPROD, x=x, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


@public(REDUCTION_ARGUMENTS)
def vecdot(
    a: ArrayT | Numbers,
    b: Any,
    axis: int = -1,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The sum of conj(a) * b, in the type that NumPy promotes the two to.

    Args:
        a: An array or a list. The result has its library and device.
        b: It has the length of `a` along `axis`. Their other axes broadcast.
        axis: The axis along which the vectors lie, counted in each array by itself.

    Example:
        >>> rf.vecdot([[1, 2], [3, 4]], [10, 1])
        array([12, 34])
    """
    return call(
        VECDOT, a=a, b=b, axis=axis, dtype=dtype, keepdims=keepdims, out=out, out_dtype=out_dtype,
        post=post, operands=operands,
    )  # fmt: skip


LOGSUMEXP = Reduction(
    "logsumexp",
    bound(recipes.of_operator, monoids.LOGADDEXP),
    slopes.OF_LOGSUMEXP,
    recipes.logsumexp_and_state,
)


@public(REDUCTION_ARGUMENTS)
def logsumexp(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """log(sum(exp(x))), which does not overflow.

    Example:
        >>> rf.logsumexp([[1000.0, 1000.0]], axis=1).round(3)
        array([1000.693])
    """
    return call(
        LOGSUMEXP, x=x, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


ANY = Reduction("any", bound(recipes.of_operator, monoids.LOGICAL_OR))


@changes_dtype
@public(REDUCTION_ARGUMENTS)
def any(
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
    """Whether any element is not zero.

    Example:
        >>> rf.any([[0, 0], [0, 4]], axis=1)
        array([False,  True])
    """
    return call(
        ANY, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


ALL = Reduction("all", bound(recipes.of_operator, monoids.LOGICAL_AND))


@changes_dtype
@public(REDUCTION_ARGUMENTS)
def all(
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
    """Whether no element is zero.

    Example:
        >>> rf.all([[1, 2], [0, 4]], axis=1)
        array([ True, False])
    """
    return call(
        ALL, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip


COUNT_NONZERO = Reduction("count_nonzero", recipes.count_nonzero)


@changes_dtype
@public(REDUCTION_ARGUMENTS)
def count_nonzero(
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
    """How many elements are not zero.

    Example:
        >>> rf.count_nonzero([[1, 2], [0, 4]], axis=1)
        array([2, 1])
    """
    return call(
        COUNT_NONZERO, x=x, axis=axis, keepdims=keepdims, where=where, out=out, out_dtype=out_dtype,
        post=post, operands=operands, dtype=None,
    )  # fmt: skip
