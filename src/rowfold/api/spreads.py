"""Variances, standard deviations and vector norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rowfold.api.docstrings import REDUCTION_ARGUMENTS, ArrayT, Axes, Numbers, Post, public
from rowfold.graph import slopes
from rowfold.numerics import reductions as recipes
from rowfold.operations.reduction import Variance, VectorNorm
from rowfold.runtime.calls import call
from rowfold.scalars.tracing import bound

VAR = Variance(
    "var",
    bound(recipes.variance, False, False),
    slopes.OF_VARIANCE,
    bound(recipes.variance_and_mean, False, False),
)


@public(REDUCTION_ARGUMENTS)
def var(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The variance, which does not cancel however large the mean.

    Example:
        >>> rf.var([[1, 5]], axis=1)
        array([4.])
    """
    return call(
        VAR, x=x, axis=axis, dtype=dtype, correction=correction, ddof=ddof, keepdims=keepdims,
        where=where, out=out, out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


STD = Variance(
    "std",
    bound(recipes.variance, True, False),
    slopes.OF_DEVIATION,
    bound(recipes.variance_and_mean, True, False),
)


@public(REDUCTION_ARGUMENTS)
def std(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The square root of `var`.

    Example:
        >>> rf.std([[1, 5]], axis=1)
        array([2.])
    """
    return call(
        STD, x=x, axis=axis, dtype=dtype, correction=correction, ddof=ddof, keepdims=keepdims,
        where=where, out=out, out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


NANVAR = Variance(
    "nanvar",
    bound(recipes.variance, False, True),
    slopes.OF_VARIANCE,
    bound(recipes.variance_and_mean, False, True),
    skips_nan=True,
)


@public(REDUCTION_ARGUMENTS)
def nanvar(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The variance of what is not NaN.

    Example:
        >>> rf.nanvar([[1, 5, np.nan]], axis=1)
        array([4.])
    """
    return call(
        NANVAR, x=x, axis=axis, dtype=dtype, correction=correction, ddof=ddof, keepdims=keepdims,
        where=where, out=out, out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


NANSTD = Variance(
    "nanstd",
    bound(recipes.variance, True, True),
    slopes.OF_DEVIATION,
    bound(recipes.variance_and_mean, True, True),
    skips_nan=True,
)


@public(REDUCTION_ARGUMENTS)
def nanstd(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    dtype: Any = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """The square root of `nanvar`.

    Example:
        >>> rf.nanstd([[1, 5, np.nan]], axis=1)
        array([2.])
    """
    return call(
        NANSTD, x=x, axis=axis, dtype=dtype, correction=correction, ddof=ddof, keepdims=keepdims,
        where=where, out=out, out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


VECTOR_NORM = VectorNorm("vector_norm", recipes.vector_norm, slopes.OF_VECTOR_NORM)


@public(REDUCTION_ARGUMENTS)
def vector_norm(
    x: ArrayT | Numbers,
    axis: Axes = None,
    *,
    ord: float = 2,
    eps: float = 0,
    eps_mode: str = "max",
    root: bool = True,
    keepdims: bool = False,
    where: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """With S the sum of abs(x) ** ord: max(S, eps) or S + eps, then the ord-th root.

    Args:
        ord: Any positive number. For 0, inf and -inf, S is the count of non-zeros, the largest or
            the smallest magnitude.
        eps: A floor under S, or a term added to it.
        eps_mode: "max" or "add".
        root: Whether to take the root.

    Example:
        >>> rf.vector_norm([[3.0, 4.0]], axis=1)
        array([5.])
    """
    return call(
        VECTOR_NORM, x=x, axis=axis, ord=ord, eps=eps, eps_mode=eps_mode, root=root,
        keepdims=keepdims, where=where, out=out, out_dtype=out_dtype, post=post, operands=operands,
        dtype=None,
    )  # fmt: skip
