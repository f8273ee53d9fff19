"""Twins of elementwise functions."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from rowfold.fusion.arrays import TracedArray, check_integers, operate, refused
from rowfold.fusion.dialects import TORCH, within
from rowfold.fusion.numbers import with_wide_as_floats
from rowfold.fusion.twins.twin import TWINS, Request, define, twin
from rowfold.operations.elementwise import FUNCTIONS, apply
from rowfold.support.dtypes import float_info

# The operator for each name that either library has.
OPERATORS = {
    name: operator
    for operator, names in {
        "add": "add", "sub": "subtract sub", "mul": "multiply mul",
        "truediv": "divide true_divide div", "floordiv": "floor_divide", "mod": "remainder mod",
        "pow": "pow power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
        "lshift": "bitwise_left_shift left_shift", "rshift": "bitwise_right_shift right_shift",
        "lt": "less lt", "le": "less_equal le", "gt": "greater gt", "ge": "greater_equal ge",
        "eq": "equal eq", "ne": "not_equal ne",
    }.items()
    for name in names.split()
}  # fmt: skip
_NUMPY_ONLY = ("mod", "power", "left_shift", "right_shift", "equal")  # torch.equal gives one bool
_TORCH_ONLY = ("sub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne")

# Formulas whose name is that in the libraries. They take the libraries' arguments in their order.
_IN_BOTH = """abs ceil cos deg2rad exp exp2 expm1 floor fmax fmin hypot isfinite isinf isnan isneginf
    isposinf log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum
    minimum rad2deg reciprocal sin sqrt square tan tanh trunc erf xlogy"""
_IN_TORCH = """addcdiv addcmul celu elu frac gelu hardtanh leaky_relu lerp logsigmoid mish neg relu6
    rsqrt selu sigmoid silu softsign"""
# A formula, and its other names in NumPy and in PyTorch.
_RENAMED = {
    "abs": ("absolute fabs", "absolute"),
    "copy": ("positive", ""),
    "deg2rad": ("radians", ""),
    "erf": ("", "special.erf"),
    "exp2": ("", "special.exp2"),
    "expm1": ("", "special.expm1"),
    "invert": ("invert bitwise_not", "bitwise_not"),
    "log1p": ("", "special.log1p"),
    "neg": ("negative", "negative"),
    "rad2deg": ("degrees", ""),
    "round": ("rint", ""),
    "sigmoid": ("expit", "special.expit"),
    "sign": ("sign", ""),
    "sign_or_zero": ("", "sign"),
    "softplus_below": ("", "softplus"),
    "trunc": ("fix", "fix"),
    "xlogy": ("", "special.xlogy"),
}
_FOR_COMPLEX = """abs add_scaled addcdiv addcmul copy filled isfinite isinf isnan lerp logical_and
    logical_not logical_or logical_xor maximum minimum neg reciprocal square where"""


def formula(request: Request, name: str, /, *args: Any, **options: Any) -> TracedArray:
    """Computed in the type of the library's result, where that type can hold the arguments."""
    dtype = request.dtype
    has_complex = any(x._dtype.kind == "c" for x in within(args, TracedArray))
    if has_complex and name not in _FOR_COMPLEX.split():
        raise refused(f"{request.name} of complex numbers")
    narrows = dtype.kind == "b" or (has_complex and dtype.kind != "c")
    if dtype.kind in "iu":
        check_integers(name, (*args, *options.values()), dtype, wraps=False)
    args = with_wide_as_floats(args, dtype)
    options = dict(zip(options, with_wide_as_floats(options.values(), dtype), strict=True))
    return request.typed(apply(name, *args, common=None if narrows else dtype, **options))


def _in_order(name: str, parameters: list[str], request: Request, /, **given: Any) -> TracedArray:
    request.likeness  # noqa: B018  (raises for a missing argument)
    return formula(request, name, given.pop("x"), **{k: given[k] for k in parameters if k in given})


def _define_formula(name: str, parameters: str = "", **names: str) -> None:
    own = parameters.split() or ["x", *[*inspect.signature(FUNCTIONS[name]).parameters][1:]]
    define(partial(_in_order, name, own), " ".join([*own, "out"]), keywords=own, **names)


def _operator(name: str, request: Request, /, x: Any, y: Any) -> TracedArray:
    return request.typed(operate(name, x, y))


for _name, _symbol in OPERATORS.items():
    _library = "numpy" if _name in _NUMPY_ONLY else "torch" if _name in _TORCH_ONLY else "both"
    define(partial(_operator, _symbol), "x y out", **{_library: _name})
for _name in _IN_BOTH.split():
    _define_formula(_name, both=_name)
for _name in _IN_TORCH.split():
    _define_formula(_name, torch=_name)
for _name in ("relu", "hardsigmoid", "hardswish"):  # rowfold's take more
    _define_formula(_name, "x", torch=_name)
for _name, (_numpy, _torch) in _RENAMED.items():
    _define_formula(_name, numpy=_numpy, torch=_torch)


def _add(sign: int, request: Request, /, x: Any, y: Any, alpha: Any = None) -> TracedArray:
    if alpha is None:
        return _operator("add" if sign > 0 else "sub", request, x, y)
    return formula(request, "add_scaled", x, y, alpha if sign > 0 else -alpha)


define(partial(_add, 1), "x y", torch="add")
define(partial(_add, -1), "x y", torch="sub subtract")


@twin("x y", torch="div divide")
def _divide(request: Request, x: Any, y: Any, rounding_mode: str | None = None) -> TracedArray:
    if rounding_mode == "trunc":
        return formula(request, "divide_toward_zero", x, y)
    return _operator("floordiv" if rounding_mode else "truediv", request, x, y)


@twin("x decimals out", both="round", numpy="around")
def _round(request: Request, x: Any, decimals: int = 0) -> TracedArray:
    if decimals:
        raise refused(f"{request.name} with `decimals=`")
    return formula(request, "round", x)


@twin("x low high out", both="clip", torch="clamp")
def _clip(request: Request, x: Any, low: Any = None, high: Any = None) -> TracedArray:
    return formula(request, "clip", x, low, high)


define(_clip, "x low", torch="clamp_min")
define(_clip, "x high", torch="clamp_max")


@twin("condition x y", both="where")
def _where(request: Request, condition: Any, x: Any = None, y: Any = None) -> TracedArray:
    if x is None or y is None:
        raise refused(f"{request.name} with one argument")
    return formula(request, "where", condition, x, y)


define(_where, "x condition y", torch="Tensor.where")


@twin("x mask value", torch="masked_fill")
def _masked_fill(request: Request, x: Any, mask: Any, value: Any) -> TracedArray:
    return formula(request, "where", mask, value, x)


@twin("x nan posinf neginf", torch="nan_to_num")
def _nan_to_num(
    request: Request, x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> TracedArray:
    if request.dtype.kind in "biu":
        return formula(request, "copy", x)
    largest = float(float_info(request.dtype).max)
    pairs = (nan, 0.0), (posinf, largest), (neginf, -largest)
    return formula(request, "nan_to_num", x, *(usual if v is None else v for v, usual in pairs))


define(_nan_to_num, "x copy nan posinf neginf", numpy="nan_to_num")

IN_PLACE = frozenset(TWINS[TORCH].values())  # these also have a method that ends in "_"
