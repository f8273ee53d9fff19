"""Stand-ins for tensors, whose arithmetic builds a recipe step by step.

Each holds a dtype and a term: the input, its square, their mean, and so on up to a recipe. An
operation that is no such step raises, as does any question about a value, a size or a device.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn import functional

from rowfold.nn.recipes import LookupRecipe, NormRecipe
from rowfold.nn.serving import autocast_widens


class UnrecognizedError(Exception):
    """Its message completes the sentence "The layer was left alone, as ..."."""


def refuse(what: str) -> NoReturn:
    raise UnrecognizedError(f"its code {what}")


class Setting(NamedTuple):
    """The circumstances of one call."""

    input: torch.dtype
    weight: torch.dtype
    other: torch.dtype  # of a bias or a scale
    autocast: str | None  # the input's kind of device, if autocast is on there


@dataclass(frozen=True)
class Input:
    order: tuple[int, ...] | None = None
    centered_along: int | None = None


@dataclass(frozen=True)
class Mean:
    of: Input
    axis: int


@dataclass(frozen=True)
class Square:
    of: Input


@dataclass(frozen=True)
class MeanSquare:
    """(mean(of²) + eps) ** power"""

    of: Input
    axis: int
    eps: str | float | None = None
    power: float = 1.0


@dataclass(frozen=True)
class Parameter:
    name: str
    offset: float = 0.0
    trailing_axes: int = 0
    casts: tuple[torch.dtype, ...] = ()


@dataclass(frozen=True)
class ShapeOf:
    name: str


@dataclass(frozen=True)
class Number:
    name: str


class Opaque:
    """Has no answer where Python would make one up."""

    def _no_answer(self, *others: Any) -> NoReturn:
        refuse("depends on a value or a size")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _no_answer
    __hash__ = __iter__ = __format__ = __str__ = _no_answer


class StandIn(Opaque):
    def __init__(self, term: Any, dtype: torch.dtype | None, setting: Setting) -> None:
        self._term, self._dtype, self._setting = term, dtype, setting

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"uses .{name}")

    def _in_place(self, other: Any) -> NoReturn:
        refuse("changes a tensor in place")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _in_place

    def _then(self, operator: str, term: Any, other: Any = None) -> StandIn:
        """`term`, with the dtype that this operator of ATen gives."""
        if term is None:
            refuse(f"uses {operator.partition('.')[0]} in a way that is not known")
        dtype, device = self.dtype, self._setting.autocast
        if isinstance(other, StandIn) and not isinstance(other._term, Number):
            dtype = torch.promote_types(dtype, other.dtype)
        if device is not None and autocast_widens(operator, device):
            dtype = torch.promote_types(dtype, torch.float32)
        return StandIn(term, dtype, self._setting)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or refuse("goes on after scaling a lookup")

    @property
    def shape(self) -> StandIn:
        match self._term:
            case Parameter(name, trailing_axes=0):
                return StandIn(ShapeOf(name), None, self._setting)
        self._no_answer()

    def to(self, dtype: Any) -> StandIn:
        term, setting = self._term, self._setting
        harmless = {torch.float32, torch.float64, setting.input}
        if isinstance(term, NormRecipe | Parameter):
            harmless.add(setting.weight)
        if dtype not in harmless or not (dtype.is_floating_point and self.dtype.is_floating_point):
            refuse(f"casts to {dtype}")
        if isinstance(term, LookupRecipe) and dtype != self.dtype:
            refuse("casts the rows of a lookup")
        if isinstance(term, Parameter):
            term = replace(term, casts=(*term.casts, dtype))
        return StandIn(term, dtype, setting)

    def type_as(self, other: StandIn) -> StandIn:
        return self.to(other.dtype)

    def float(self) -> StandIn:
        return self.to(torch.float32)

    def __getitem__(self, index: Any) -> StandIn:
        match self._term, index:
            case Parameter(trailing_axes=0) as term, (first, *rest) if first == slice(None):
                if all(item is None for item in rest):
                    return self._then("slice.Tensor", replace(term, trailing_axes=len(rest)))
        refuse("indexes a tensor")

    def permute(self, *order: Any) -> StandIn:
        order = tuple(order[0]) if len(order) == 1 else order
        if sorted(order) == list(range(len(order))):
            match self._term:
                case Input(None, None):
                    return self._then("permute", Input(order))
                case NormRecipe(permute_before=tuple(), permute_after=None) as norm:
                    return self._then("permute", replace(norm, permute_after=order))
        return self._then("permute", None)

    def mean(self, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> StandIn:
        match self._term, axis if dim is None else dim, keepdim:
            case Input(centered_along=None) as x, int(along) | [int(along)], True:
                return self._then("mean.dim", Mean(x, along))
            case Square(x), int(along) | [int(along)], True if x.centered_along in (None, along):
                return self._then("mean.dim", MeanSquare(x, along))
        return self._then("mean", None)

    def var(self, dim: Any, unbiased: bool = True, keepdim: bool = False) -> StandIn:
        if unbiased:
            refuse("takes an unbiased variance")
        term = (self - self.mean(dim, keepdim)).square().mean(dim, keepdim)._term
        return self._then("var.dim", term)

    def _power(self, operator: str, exponent: Any) -> StandIn:
        match self._term, exponent:
            case Input() as x, 2:
                return self._then(operator, Square(x))
            case MeanSquare(power=1.0) as term, 0.5 | -0.5:
                return self._then(operator, replace(term, power=exponent))
        return self._then(operator, None)

    def pow(self, exponent: Any) -> StandIn:
        return self._power("pow.Tensor_Scalar", exponent)

    def square(self) -> StandIn:
        return self.pow(2)

    def sqrt(self) -> StandIn:
        return self._power("sqrt", 0.5)

    def rsqrt(self) -> StandIn:
        return self._power("rsqrt", -0.5)

    __pow__ = pow

    def __sub__(self, other: Any) -> StandIn:
        match self._term, _term(other):
            case Input() as x, Mean(of, axis) if of == x:
                return self._then("sub.Tensor", replace(x, centered_along=axis), other)
        return self._then("sub", None)

    def __truediv__(self, other: Any) -> StandIn:
        return self._then("div.Tensor", _normalized(self._term, _term(other), 0.5), other)

    def __add__(self, other: Any) -> StandIn:
        if isinstance(self._term, Number) and isinstance(other._term, MeanSquare):
            return other + self
        a, b = self._term, _term(other)
        return self._then("add.Tensor", _sum(a, b) or _sum(b, a), other)

    def __mul__(self, other: Any) -> StandIn:
        a, b = self._term, _term(other)
        if isinstance(a, LookupRecipe):
            return StandIn(_scaled(a, b, self.dtype), None, self._setting)
        if norm := _normalized(b, a, -0.5):  # the first factor has the first say on strides
            return self._then("mul.Tensor", replace(norm, strides="unknown"), other)
        return self._then("mul.Tensor", _product(a, b) or _product(b, a), other)

    __radd__, __rmul__ = __add__, __mul__


def _term(value: Any) -> Any:
    return value._term if isinstance(value, StandIn) else value


def _number(term: Any) -> str | float | None:
    if isinstance(term, Number):
        return term.name
    return float(term) if type(term) in (int, float) else None


def _normalized(x: Any, divisor: Any, power: float) -> NormRecipe | None:
    if isinstance(divisor, MeanSquare) and divisor.power == power and divisor.of == x:
        centered, eps = x.centered_along is not None, divisor.eps or 0.0
        return NormRecipe(centered, divisor.axis, eps, "input", permute_before=x.order)
    return None


def _sum(a: Any, b: Any) -> Any:
    match a, b:
        case MeanSquare(eps=None, power=1.0), _ if (eps := _number(b)) is not None:
            return replace(a, eps=eps)
        case Parameter(offset=0.0), int() | float():
            return replace(a, offset=float(b))
        case NormRecipe(weight=str(), bias=None, permute_after=None), Parameter(offset=0.0):
            return replace(a, bias=b.name) if a.trailing_axes == b.trailing_axes else None
    return None


def _product(a: Any, b: Any) -> Any:
    match a, b:
        case Input(), Input() if a == b:
            return Square(a)
        case NormRecipe(weight=None, permute_after=None), Parameter(name, offset, trailing_axes):
            return replace(a, weight=name, weight_offset=offset, trailing_axes=trailing_axes)
    return _normalized(a, b, -0.5)


def _scaled(lookup: LookupRecipe, factor: Any, dtype: torch.dtype) -> LookupRecipe:
    match factor:
        case Parameter(name, 0.0, 0, casts) if set(casts) <= {dtype}:
            return replace(lookup, scale=name, scale_kind="rounded tensor" if casts else "tensor")
    if (scale := _number(factor)) is None:
        refuse("multiplies a lookup by something other than a scale")
    return replace(lookup, scale=scale)


def _whole_norm(operator: str, x: StandIn, shape: Any, weight: Any, bias: Any, eps: Any) -> StandIn:
    match x._term, _term(shape), _term(weight), _number(_term(eps)):
        case Input(order, None), [int(width)], _, str() | float() as number:
            pass
        case Input(order, None), ShapeOf(a), Parameter(b), str() | float() as number if a == b:
            width = "weight"  # type: ignore[assignment]
        case _:
            refuse(f"calls {operator} in a way that is not known")
    centered = operator == "layer_norm"
    strides: Any = "contiguous" if centered else "unknown"
    norm = NormRecipe(centered, -1, number, strides, width, permute_before=order)
    y = x._then(operator, norm)
    y = y if weight is None else y * weight
    return x._then(operator, (y if bias is None else y + bias)._term)


def _layer_norm(
    input: StandIn, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> StandIn:
    return _whole_norm("layer_norm", input, normalized_shape, weight, bias, eps)


def _rms_norm(
    input: StandIn, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> StandIn:
    return _whole_norm("rms_norm", input, normalized_shape, weight, None, eps)


def _embedding(
    input: StandIn, weight: StandIn, padding_idx: int | None = None, max_norm: Any = None,
    norm_type: Any = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> StandIn:  # fmt: skip
    match input._term, weight._term, padding_idx, max_norm, scale_grad_by_freq, sparse:
        case Input(None, None), Parameter(name, 0.0, 0, ()), None | int(), None, False, False:
            if not input.dtype.is_floating_point and (padding_idx or 0) >= 0:
                return weight._then("embedding", LookupRecipe(name, padding_idx))
    refuse("calls embedding in a way that is not known")


FUNCTIONS: dict[Any, Callable[..., StandIn]] = {
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.embedding: _embedding,
    **{
        getattr(torch, name): getattr(StandIn, name)
        for name in ("mean", "var", "pow", "square", "sqrt", "rsqrt")
    },
}
