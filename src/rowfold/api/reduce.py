"""A reduction by any operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rowfold.api import extremes, sums
from rowfold.api.docstrings import REDUCTION_ARGUMENTS, ArrayT, Axes, Numbers, Post, public
from rowfold.graph import slopes
from rowfold.numerics import monoids
from rowfold.numerics import reductions as recipes
from rowfold.numerics.monoids import Monoid, Operator
from rowfold.operations.reduction import MonoidReduction, Reduction
from rowfold.runtime.calls import call
from rowfold.scalars.tracing import bound

_BY_OPERATOR = {
    "add": sums.SUM,
    "multiply": sums.PROD,
    "logaddexp": sums.LOGSUMEXP,
    "logical_and": sums.ALL,
    "logical_or": sums.ANY,
    "minimum": extremes.MIN,
    "maximum": extremes.MAX,
    "hypot": Reduction("hypot", bound(recipes.of_operator, monoids.HYPOT), slopes.OF_HYPOT),
} | {
    op.name: Reduction(op.name, bound(recipes.of_operator, op))
    for op in (monoids.BITWISE_AND, monoids.BITWISE_OR, monoids.BITWISE_XOR)
}
_BY_MONOID = MonoidReduction("reduce")


@public(REDUCTION_ARGUMENTS)
def reduce(
    x: ArrayT | Numbers,
    op: Monoid,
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
    """Combine elements with an operator.

    Args:
        op: One of `rowfold.ops`, or a `Monoid`. Where its identity is a tuple, so are `x`, `out` and
            the result.

    Example:
        >>> rf.reduce([[12, 10]], rf.ops.bitwise_and, axis=1)
        array([8])
    """
    operation = _BY_OPERATOR[op.name] if isinstance(op, Operator) else _BY_MONOID
    return call(
        operation, x=x, op=op, axis=axis, dtype=dtype, keepdims=keepdims, where=where, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip
