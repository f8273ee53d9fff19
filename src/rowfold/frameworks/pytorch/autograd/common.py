"""What all derivatives share: element-wise kernels, sums to a shape, and `post`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.graph import derivatives
from rowfold.graph.operation import Arguments
from rowfold.numerics.user_formulas import trace_post
from rowfold.operations.dot import repeated_axes
from rowfold.planning.views import same_shape
from rowfold.runtime.libraries import LIBRARIES, Scalars, as_numpy
from rowfold.runtime.lowering import type_after
from rowfold.runtime.torch_arrays import as_tensor, concrete, torch_type
from rowfold.scalars.tracing import Argument, Formula, bound
from rowfold.support.dtypes import as_dtype, computed

NO_POST: Arguments = {"out_dtype": None, "post": None, "operands": ()}
_READY = {Tensor, torch.nn.Parameter, type(None)}


def incoming(grad: Any) -> Any:
    """The gradient that a backward pass was handed, in memory that kernels can read."""
    if torch.is_grad_enabled():
        raise NotImplementedError("second derivatives (create_graph=True) are not provided")
    if grad is None:
        return None
    return grad.to_dense() if grad.is_sparse else grad.clone() if grad._is_zerotensor() else grad


def tensors(*values: Any, beside: Sequence[Any] = ()) -> list[Any]:
    """Each as a tensor or None, on the device of the first tensor among them or in `beside`.

    NumPy arrays are copied, since autograd cannot see them change.
    """
    if {*map(type, values)} <= _READY:
        return list(values)
    device = next(value.device for value in (*values, *beside) if isinstance(value, Tensor))
    return [
        v
        if v is None or isinstance(v, Tensor)
        else as_tensor(as_numpy(concrete(v), "array").copy(), device)
        for v in values
    ]


def tensors_and_numbers(*values: Any) -> list[Any]:
    """As `tensors`, but real numbers stay what they are, and so keep their weak types."""
    return [
        v if isinstance(LIBRARIES[type(v)], Scalars) else tensors(v, beside=values)[0]
        for v in values
    ]


def remember(ctx: Any, args: Sequence[Any]) -> None:
    """`save_for_backward`, for tensors and numbers."""
    ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
    ctx.numbers = [None if isinstance(arg, Tensor) else arg for arg in args]


def recalled(ctx: Any) -> tuple[Any, ...]:
    return tuple(n if t is None else t for t, n in zip(ctx.saved_tensors, ctx.numbers, strict=True))


def real_only(*values: Any) -> None:
    if any(isinstance(value, Tensor) and value.is_complex() for value in values):
        raise NotImplementedError("derivatives of complex functions are not provided")


def _is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if _is_float8(dtype) else torch.promote_types(dtype, torch.float32)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which for 8-bit floats would not saturate."""
    return rf.astype(x, dtype) if _is_float8(dtype) and x.dtype != dtype else x.to(dtype)


def mapped(formula: Callable[..., Any], dtype: torch.dtype, first: Tensor, *others: Any) -> Tensor:
    """`formula` of each element of `first` and of `others`, which broadcast to it."""
    return rf.dequantize(first, post=formula, operands=others, out_dtype=dtype)


def summed_to(grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of what was broadcast."""
    axes = repeated_axes(shape, grad.shape)
    if not axes and grad.dtype == dtype:
        return grad
    return rf.sum(grad, axes, out_dtype=dtype).reshape(shape)


class _Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, dtype: torch.dtype, *args: Any) -> Tensor:
        remember(ctx, args)
        ctx.formula = formula
        return mapped(bound(derivatives.value, formula), dtype, *args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad, args = incoming(grad), recalled(ctx)

        def of(which: int) -> Tensor:
            arg, formula = args[which], bound(derivatives.gradient, ctx.formula, which)
            dtype = arg.dtype if same_shape(arg.shape, grad.shape) else working_type(arg.dtype)
            return summed_to(mapped(formula, dtype, grad, *args), arg.shape, arg.dtype)

        return (
            None,
            None,
            *(of(n) if needed else None for n, needed in enumerate(ctx.needs_input_grad[2:])),
        )


def only_rounds(arguments: Arguments) -> bool:
    """Whether all that `finished` would do leaves the gradient as it is."""
    out_dtype, post, operands = (arguments[name] for name in NO_POST)
    stays_float = out_dtype is None or getattr(out_dtype, "is_floating_point", False)
    return post is None and not len(operands) and stays_float


def finished(y: Tensor, natural: torch.dtype, arguments: Arguments) -> Tensor:
    """`post` and the last cast, for a result that has not been rounded to its `natural` type yet."""
    out_dtype, post, operands = (arguments[name] for name in NO_POST)
    dtype = natural if out_dtype is None else torch_type(as_dtype(out_dtype, "out_dtype"))
    if post is None:
        if len(operands):
            raise ValueError("operands: given without post")
        return (
            converted(y, dtype)
            if dtype.is_floating_point or dtype.is_complex
            else rf.dequantize(y.detach(), out_dtype=dtype)
        )
    args = tensors_and_numbers(y, *operands)
    real_only(*args)
    views = [LIBRARIES[type(arg)].view(arg, 0, "operands") for arg in args]
    kinds = tuple(Argument(computed(v.dtype), v.weak) for v in views)
    formula, constants = (post, ()) if isinstance(post, Formula) else trace_post(post, kinds)[:2]
    if out_dtype is None:
        dtype = torch_type(type_after(as_dtype(natural, "x"), formula))
    if dtype.is_complex:
        raise NotImplementedError("derivatives of complex functions are not provided")
    with torch.set_grad_enabled(dtype.is_floating_point and formula.dtypes[0].kind == "f"):
        return _Post.apply(formula, dtype, *args, *constants)
