"""Products with dense and quantized tables."""

from __future__ import annotations

from typing import Any

from rowfold.api.docstrings import ArrayT, Numbers, public
from rowfold.operations.linear import LINEAR
from rowfold.runtime.calls import call


@public({})
def linear(
    x: ArrayT | Numbers,
    table: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
) -> ArrayT:
    """`x @ table.T + bias` in the dtype of `x`, without a decoded copy of the whole table.

    Args:
        x: Floats of shape (..., width). They are not rounded to 8 bits.
        table: An array or a `QuantizedTensor`, of shape (rows, width).
        bias: One number for each row.

    Example:
        >>> rf.linear([1.0, 10.0], np.array([[1.0, 2.0], [3.0, 4.0]]))
        array([21., 43.])
    """
    return call(LINEAR, x=x, table=table, bias=bias, out=out, out_dtype=out_dtype)
