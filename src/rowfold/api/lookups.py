"""Row lookups in dense and quantized tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rowfold.api.docstrings import ArrayT, Numbers, Post, public
from rowfold.operations.bags import EMBEDDING_BAG, GET_ROWS_BACKWARD
from rowfold.operations.lookup import DEQUANTIZE, GET_ROWS
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.calls import call

_ARGUMENTS = {
    "table": "An array, or a `QuantizedTensor`, whose rows come as float32.",
    "ids": "Integers of any type, from 0 to the number of rows. A bad one raises IndexError; if it "
    "is already on a GPU, later, from `synchronize`.",
    "padding_idx": "An id that counts for nothing.",
}


@public(_ARGUMENTS)
def get_rows(
    table: ArrayT | Numbers | QuantizedTensor,
    ids: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """Rows of a table, of shape `ids.shape + (width,)`.

    A table (..., rows, width) with ids (..., n) looks each batch up in its own slice.

    Example:
        >>> rf.get_rows(np.array([[1.0, 2.0], [3.0, 4.0]]), [1])
        array([[3., 4.]])
    """
    return call(
        GET_ROWS, table=table, ids=ids, out=out, out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


@public(_ARGUMENTS)
def dequantize(
    table: ArrayT | Numbers | QuantizedTensor,
    *,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """All the values of a table, of any rank.

    Example:
        >>> block = np.uint8([0, 60, *range(32)])  # a float16 scale of 1, then 32 codes
        >>> rf.dequantize(rf.QuantizedTensor(block, "Q8_0"))[:3]
        array([0., 1., 2.], dtype=float32)
    """
    return call(DEQUANTIZE, table=table, out=out, out_dtype=out_dtype, post=post, operands=operands)


@public(_ARGUMENTS)
def embedding_bag(
    table: ArrayT | Numbers | QuantizedTensor,
    ids: Any,
    offsets: Any = None,
    *,
    mode: str = "sum",
    weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> ArrayT:
    """Each bag's rows combined, of shape (bags, width). An empty bag gives zeros.

    Args:
        ids: A matrix with a bag in each row, a list of lists, or a vector that `offsets` cut up.
        offsets: Where each bag starts, rising from 0.
        mode: "sum", "mean" or "max".
        weights: Shaped like `ids`. They scale the rows of a sum.
        include_last_offset: The last offset is where the last bag ends.

    Example:
        >>> rf.embedding_bag(np.array([[1.0, 2.0], [3.0, 4.0]]), [[0, 1]], mode="mean")
        array([[2., 3.]])
    """
    return call(
        EMBEDDING_BAG, table=table, ids=ids, offsets=offsets, mode=mode, weights=weights,
        include_last_offset=include_last_offset, padding_idx=padding_idx, out=out,
        out_dtype=out_dtype, post=post, operands=operands,
    )  # fmt: skip


@public(_ARGUMENTS)
def get_rows_backward(
    grad: ArrayT | Numbers,
    ids: Any,
    num_rows: int,
    *,
    padding_idx: int | None = None,
    out: Any = None,
    out_dtype: Any = None,
) -> ArrayT:
    """The gradient of a table, (num_rows, width): for each id, the sum of its rows of `grad`.

    Args:
        grad: The gradient of the rows that were looked up.
        num_rows: Of the table.

    Example:
        >>> rf.get_rows_backward([[1.0], [2.0]], [1, 1], 2).ravel()
        array([0., 3.])
    """
    return call(
        GET_ROWS_BACKWARD, grad=grad, ids=ids, num_rows=num_rows, padding_idx=padding_idx, out=out,
        out_dtype=out_dtype,
    )  # fmt: skip
