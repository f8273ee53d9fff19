"""Products of vectors with a dense or quantized matrix."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar

from rowfold.graph.operation import Arguments, Node, Operation, Role
from rowfold.operations.lookup import DEQUANTIZE
from rowfold.operations.panel_products import PanelProduct
from rowfold.operations.reduction import summed
from rowfold.planning.dots import plan_dots
from rowfold.planning.elementwise import unchanged
from rowfold.planning.expressions import Expression, Load, Source, mapped, reshaped
from rowfold.planning.job import Job
from rowfold.planning.tables import Encoded, Table
from rowfold.planning.views import View
from rowfold.planning.work import Dots
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.devices import backend_for
from rowfold.runtime.jobs import common_place
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import as_dtype, computed


class Linear(Operation):
    """x @ table.T + bias."""

    roles: ClassVar = {"x": Role.DATA, "table": Role.TABLE, "bias": Role.WHOLE, "out": Role.OUT}
    options = ("out_dtype",)
    summed_axis = 1  # of the table

    def axes(self, arguments: Arguments, rank: int) -> tuple[int, ...]:
        return (rank - 1,)

    def checked(self, arguments: Arguments) -> Arguments:
        if arguments["table"] is None:
            raise TypeError("table: got None, expected an array")
        return arguments

    def lower(self, job: Job, x: Expression, table: Encoded, bias: Expression | None) -> Expression:
        self._check(x, table, bias)
        job.in_place.clear()  # every result reads all of its vector
        if self.summed_axis == 0 or (job.backend is not None and not _suits_dots(table)):
            y = self._as_reduction(job, x, table)
        else:
            shape = (*x.shape[:-1], table.shape[0])
            y = Source(shape, x.dtype, (table.data, x), None, self.name, partial(_plan, table))
        return y if bias is None else mapped(bound(_biased), [y, bias], x.dtype)

    def pulls_back(self, arguments: Arguments) -> bool:
        return False

    def _as_reduction(self, job: Job, x: Expression, table: Encoded) -> Expression:
        *batch, length = x.shape
        x = reshaped(x, (*batch, 1, length) if self.summed_axis else (*batch, length, 1))
        products = mapped(bound(_product), [x, DEQUANTIZE.lower(job, table)], x.dtype)
        return summed(job, products, (len(batch) + self.summed_axis,), keepdims=False)

    def by_library(self, arguments: Arguments) -> PanelProduct | None:
        x, table, bias = arguments["x"], arguments["table"], arguments["bias"]
        if isinstance(x, QuantizedTensor) or isinstance(bias, QuantizedTensor):
            return None  # the planner refuses them
        library, device = common_place(Node(self, arguments))
        limits, is_quantized = backend_for(device).dot_limits, isinstance(table, QuantizedTensor)
        most = limits.quantized_vectors if is_quantized else limits.dense_vectors
        if math.prod(x.shape[:-1]) <= (most if self.summed_axis else 0) or 0 in table.shape:
            return None
        self._check(x, table, bias)
        return PanelProduct(library, device, limits, self.summed_axis, arguments)

    def _check(self, x: Any, table: Any, bias: Any) -> None:
        """Of arrays or expressions."""
        if computed(as_dtype(x.dtype, "x")).kind != "f":
            raise TypeError(f"x: got dtype {x.dtype}, expected real floats")
        for name, array in (("table", table), ("bias", bias)):
            if hasattr(array, "dtype") and as_dtype(array.dtype, name).kind == "c":
                raise TypeError(f"{name}: got dtype {array.dtype}, expected real numbers")
        if len(table.shape) != 2:
            raise ValueError(f"table: got shape {tuple(table.shape)}, expected (rows, width)")
        length, count = table.shape[self.summed_axis], table.shape[1 - self.summed_axis]
        if not x.shape or x.shape[-1] != length:
            raise ValueError(
                f"x: got shape {tuple(x.shape)}, expected (..., {length}) for this table"
            )
        if bias is not None and (shape := tuple(getattr(bias, "shape", ()))) != (count,):
            raise ValueError(f"bias: got shape {shape}, expected ({count},) for this table")


class TransposedLinear(Linear):
    """x @ table, which is the gradient of a `Linear`."""

    summed_axis = 0


def _suits_dots(table: Encoded) -> bool:
    """A dense table whose rows do not lie along memory is better reduced across its columns."""
    data = table.data
    is_across = not table.format and isinstance(data, Load) and data.view.strides[1] != 1
    return table.shape[1] > 0 and not is_across


def _product(x: Scalar, weight: Scalar) -> tuple[Scalar]:
    return (x * weight.astype(x.dtype),)


def _biased(total: Scalar, bias: Scalar) -> tuple[Scalar]:
    return (total + bias.astype(total.dtype),)


def _plan(
    table: Encoded, job: Job, inputs: list[View], formula: Any, operands: list[View], result: View
) -> None:
    (data, x), last = inputs, len(result.shape)
    shape = (*result.shape, x.shape[-1])
    rows = Table.of(data, table.format, table.layout).virtual(job, None) if table.format else data
    output, *operands = (view.inserted(last, shape[-1]) for view in (result, *operands))
    vectors = x.inserted(last - 1).broadcast(shape)
    finish = formula or bound(unchanged)
    plan_dots(
        job, Dots(rows.broadcast(shape), vectors, finish, operands, output, computed(x.dtype))
    )


LINEAR, TRANSPOSED_LINEAR = Linear("linear"), TransposedLinear("linear.transposed")
