"""What a twin is, and the tables of them. The library is asked what it would accept and return."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rowfold.fusion.arrays import (
    TracedArray,
    arranged,
    converted,
    overwritten,
    refused,
    reshape,
    weakened,
)
from rowfold.fusion.dialects import NUMPY, TORCH, Dialect, Sample, is_weak, nested, within
from rowfold.fusion.trace import StandIn, Trace, fixed, is_number
from rowfold.planning.views import Shape
from rowfold.support.dtypes import DType, as_dtype

# The libraries' keywords, and what the implementations call them.
_KEYWORDS = {
    **dict.fromkeys(("input", "self", "a", "array", "arr", "x1", "tensors", "arrays"), "x"),
    **dict.fromkeys(("other", "exponent", "x2", "b"), "y"),
    **dict.fromkeys(("dim", "dims"), "axis"),
    **dict.fromkeys(("min", "a_min"), "low"),
    **dict.fromkeys(("max", "a_max"), "high"),
    **dict.fromkeys(("index", "indices"), "ids"),
    "keepdim": "keepdims", "ddof": "correction", "p": "ord", "shifts": "shift", "fill_value": "value",
}  # fmt: skip
_WITHOUT_EFFECT = ("_stacklevel", "non_blocking")


@dataclass
class Request:
    """A call of a library's `function`, with stand-ins for all of its arrays."""

    name: str
    function: Callable[..., Any]
    dialect: Dialect
    trace: Trace
    args: tuple[Any, ...]
    options: dict[str, Any]

    def _on_samples(self, shape_for: Callable[[Shape], Shape], number: Any) -> Any:
        """What the library returns for arrays of ones, or the error that it raises."""

        def sample(value: Any) -> Any:
            if isinstance(value, TracedArray):
                return Sample(shape_for(value.shape), value._dtype, value._is_weak)
            return number(value) if isinstance(value, StandIn) else value

        return self.dialect.called(self.function, *nested(sample, (self.args, self.options)))

    def as_view(self, shape_for: Callable[[Shape], Shape] = tuple) -> Any:
        """The result of a function that reads no values, and so costs nothing at any size."""
        given = self.args, self.options
        if len(within(given, TracedArray)) > 1 and not self.name.endswith(("_as`", "result_type")):
            raise refused(f"{self.name} with sizes or positions that an array holds")
        if {"F", "A", "K"} & {text.upper() for text in within(given, str)}:
            raise refused(f"{self.name} with `order=`")
        return self._on_samples(shape_for, fixed)

    @cached_property
    def likeness(self) -> Any:
        """A result with the right types. Those do not depend on sizes, or on numbers' values."""
        return self._on_samples(lambda shape: tuple(min(n, 1) for n in shape), lambda n: n._value)

    @property
    def dtype(self) -> DType:
        """Of the result, or of the first one."""
        like = self.likeness[0] if isinstance(self.likeness, tuple) else self.likeness
        dtype = as_dtype(like.dtype, self.name)
        given = within((self.args, self.options), TracedArray)
        self.trace.note_promotion(self.dialect, [x._dtype for x in given], dtype)
        return dtype

    def typed(self, result: Any) -> Any:
        """With the library's dtypes, and in its kind of tuple."""
        if not isinstance(result, tuple):
            return weakened(converted(result, self.dtype), is_weak(self.likeness))
        pairs = zip(result, self.likeness, strict=True)
        return type(self.likeness)([converted(y, like.dtype) for y, like in pairs])


class Twin(NamedTuple):
    """`implementation` takes the request, then the arguments by keyword."""

    implementation: Callable[..., Any]
    positional: tuple[str, ...]  # names, in the library's order; "..." for any more
    keywords: frozenset[str]  # those that it knows

    def __call__(self, request: Request) -> Any:
        arguments = self._arguments(request)
        in_place = arguments.pop("inplace", False)
        result = self.implementation(request, **arguments)
        if in_place and result is not arguments["x"]:
            return overwritten(arguments["x"], result, f"{request.name} with inplace=True")
        return _laid_out(request, result, arguments.get("x"))

    def _arguments(self, request: Request) -> dict[str, Any]:
        is_open = "..." in self.positional
        if len(request.args) > len(self.positional) and not is_open:
            raise refused(f"{request.name} with {len(request.args)} positional arguments")
        arguments = {}
        for given, value in (
            *zip(self.positional, request.args, strict=False),
            *request.options.items(),
        ):
            name = given if given in self.keywords else _KEYWORDS.get(given, given)
            if name in self.keywords or name == "inplace":
                arguments[name] = value
            elif value is None or name in _WITHOUT_EFFECT:
                continue
            elif name == "memory_format" or (name == "order" and value == "C"):
                continue  # see `_laid_out`
            elif not is_open or name in ("out", "copy"):
                raise refused(f"{request.name} with `{given}=`")
        return arguments


def _laid_out(request: Request, result: Any, x: Any) -> Any:
    """In the memory order that the call's `order=` or `memory_format=` asks for."""
    layout = str(request.options.get("memory_format") or request.options.get("order"))
    if layout in ("None", "torch.preserve_format") or "reshape" in request.name:
        return result
    order = [*range(result.ndim)]
    if "channels_last" in layout:
        request.likeness  # noqa: B018  (checks the number of axes)
        order.append(order.pop(1))
    if result is not x:
        return arranged(result, order)
    return reshape(arranged(reshape(x, x.shape), order), x.shape)  # it may share memory with `x`


# By name. One without a dot stands for the function, and for the method, that has it.
TWINS: dict[Dialect, dict[str, Twin]] = {NUMPY: {}, TORCH: {}}


def define(
    implementation: Callable[..., Any],
    positional: str,
    *,
    both: str = "",
    numpy: str = "",
    torch: str = "",
    keywords: Any = None,
) -> None:
    """`positional` and the libraries' names are separated by spaces."""
    if keywords is None:
        parameters = [*inspect.signature(implementation).parameters.values()]
        keywords = [p.name for p in parameters[1:] if p.kind is not p.POSITIONAL_ONLY]
    twin = Twin(implementation, tuple(positional.split()), frozenset(keywords))
    for dialect, names in ((NUMPY, numpy), (TORCH, torch)):
        TWINS[dialect] |= dict.fromkeys(f"{both} {names}".split(), twin)


def twin(positional: str, **names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(implementation: Callable[..., Any]) -> Callable[..., Any]:
        define(implementation, positional, **names)
        return implementation

    return decorate


def as_array(request: Request, value: Any) -> TracedArray:
    """For an argument that may be a list or a number."""
    if isinstance(value, TracedArray):
        return value
    return (
        request.trace.array([value]).reshape(()) if is_number(value) else request.trace.array(value)
    )
