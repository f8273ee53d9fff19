"""`linear` under autograd. A quantized table is kept as its bytes, and decoded again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.frameworks.pytorch.autograd.common import converted, incoming, tensors, working_type
from rowfold.graph.operation import Arguments, Operation
from rowfold.operations.linear import TRANSPOSED_LINEAR
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.calls import call


def _table(data: Tensor, encoding: tuple[str, str] | None) -> Any:
    return data if encoding is None else QuantizedTensor(data, encoding[0], layout=encoding[1])


def _times(x: Tensor, table: Any, dtype: torch.dtype) -> Tensor:
    return call(TRANSPOSED_LINEAR, x=x, table=table, bias=None, out=None, out_dtype=dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, data: Any, bias: Tensor | None, encoding: Any, out_dtype: Any
    ) -> Tensor:
        needs_x, needs_table, *_ = ctx.needs_input_grad
        is_tensor = isinstance(data, Tensor)  # the bytes of a file stay mapped, and are not copied
        ctx.save_for_backward(x if needs_table else None, data if needs_x and is_tensor else None)
        ctx.mapped, ctx.encoding = None if is_tensor else data, encoding
        ctx.dtypes = [None if each is None else each.dtype for each in (x, data, bias)]
        y = rf.linear(x, _table(data, encoding), bias, out_dtype=out_dtype)
        if y.is_complex():
            raise NotImplementedError("derivatives of complex functions are not provided")
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad, (x, data) = incoming(grad), ctx.saved_tensors
        needs_x, needs_table, needs_bias, *_ = ctx.needs_input_grad
        of_x, of_table, of_bias = ctx.dtypes
        if grad.dtype != of_x:
            grad = converted(grad, working_type(of_x))
        dx = dtable = dbias = None
        flat = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
        if needs_x:
            dx = _times(grad, _table(ctx.mapped if data is None else data, ctx.encoding), of_x)
        if needs_table:
            dtable = _times(flat.T, x.reshape(flat.shape[0], x.shape[-1]), of_table)
        if needs_bias:
            dbias = rf.sum(flat, 0, out_dtype=of_bias)
        return dx, dtable, dbias, None, None


def differentiable(operation: Operation, arguments: Arguments) -> Tensor:
    x, table, bias, out_dtype = (arguments[n] for n in ("x", "table", "bias", "out_dtype"))
    if isinstance(table, QuantizedTensor):
        x, bias = tensors(x, bias)
        return _Linear.apply(x, table.data, bias, (table.format, table.layout), out_dtype)
    return _Linear.apply(*tensors(x, table, bias), None, out_dtype)
