"""The functions and methods of NumPy and PyTorch that work on the stand-ins of a fused function.

This module is where the libraries' protocols lead; the others fill the tables.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from rowfold.fusion.arrays import TracedArray, operate, overwritten, refused, written_to_real_array
from rowfold.fusion.dialects import NUMPY, TORCH, Dialect, nested, within
from rowfold.fusion.twins import casts, elementwise, layers, reductions, shapes  # noqa: F401
from rowfold.fusion.twins.twin import TWINS, Request, Twin

# Where a name of the tables is looked up.
_MODULES = {
    NUMPY: ("numpy", "cupy", "scipy.special"),
    TORCH: ("torch", "torch.Tensor", "torch.nn.functional"),
}
_ADVICE = {
    f"np.{name}": f"use rf.{name}, which gives -1 where all is NaN and NumPy raises"
    for name in ("nanargmin", "nanargmax")
}


class MissingAttribute(TypeError, AttributeError):
    """As the latter, it lets `hasattr` answer."""


def _member(path: str) -> Any:
    """None if there is none. This imports nothing."""
    package, *names = path.split(".")
    found = sys.modules.get(package)
    for name in names:
        lazy = found is not None and not isinstance(found, type)
        found = getattr(found, "__dict__", {}).get(name) if lazy else getattr(found, name, None)
    return found


@cache
def _name_in_table(dialect: Dialect, function: Any) -> str | None:
    """A name with a dot comes first, since it says what differs from the function of that name."""
    names = sorted(TWINS[dialect], key=lambda name: "." not in name)
    paths = ((name, f"{module}.{name}") for name in names for module in _MODULES[dialect])
    return next((name for name, path in paths if _member(path) is function), None)


def _called(
    twin: Twin | None, name: str, function: Any, dialect: Dialect, args: Any, options: Any
) -> Any:
    if twin is None:
        raise refused(name, _ADVICE.get(name, ""))
    trace = within((args, options), TracedArray)[0]._trace

    def lifted(value: Any) -> Any:
        is_array = hasattr(type(value), "shape") and not isinstance(value, np.generic | np.dtype)
        return trace.array(value) if is_array else value

    args, options = nested(lifted, (args, options))
    if dialect is NUMPY and any(
        x._dialect is not NUMPY for x in within((args, options), TracedArray)
    ):
        raise refused(f"{name} of another library's array", "use that library's own, or rf.math")
    return twin(Request(name, function, dialect, trace, args, options))


def _function(dialect: Dialect, function: Any, name: str, args: Any, options: Any) -> Any:
    twin = TWINS[dialect].get(_name_in_table(dialect, function) or "")
    return _called(twin, name, function, dialect, args, options)


def _method(name: str, /, *args: Any, **options: Any) -> Any:
    dialect, label = args[0]._dialect, f"`.{name}`"
    table = TWINS[TORCH if dialect is TORCH else NUMPY]
    if name.endswith("_") and table.get(name[:-1]) in elementwise.IN_PLACE:
        return overwritten(args[0], _method(name[:-1], *args, **options), label)

    def function(x: Any, /, *args: Any, **options: Any) -> Any:
        found = getattr(x, name)
        return found(*args, **options) if callable(found) else found

    twin = table.get(f"{dialect.array_type.__name__}.{name}", table.get(name))
    return _called(twin, label, function, dialect, args, options)


def _attribute(x: TracedArray, name: str) -> Any:
    if name.startswith("_") or not hasattr(x._dialect.array_type, name):
        raise MissingAttribute(f"an array of {x._dialect.name} has no attribute `.{name}`")
    if callable(getattr(x._dialect.array_type, name)):
        return partial(_method, name, x)
    try:
        return _method(name, x)
    except TypeError as error:
        raise MissingAttribute(*error.args) from None


def _array_ufunc(x: TracedArray, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
    name = _name_in_table(NUMPY, ufunc)
    if any(isinstance(out, np.ndarray) for out in options.get("out", ())):
        raise written_to_real_array(f"an in-place operator, or np.{ufunc.__name__} with `out=`,")
    if method != "__call__":
        twin, label = TWINS[NUMPY].get(f"{name}.{method}"), f"np.{ufunc.__name__}.{method}"
        return _called(twin, label, getattr(ufunc, method), NUMPY, args, options)
    operator = elementwise.OPERATORS.get(name or "")
    if operator and not options and not isinstance(args[0], TracedArray):
        return operate(operator, *args)  # this is also how NumPy's own operators arrive
    return _function(NUMPY, ufunc, f"np.{ufunc.__name__}", args, options)


def _array_function(x: TracedArray, function: Any, types: Any, args: Any, options: Any) -> Any:
    name = f"{function.__module__}.{function.__name__}".replace("numpy.", "np.")
    return _function(NUMPY, function, name, args, options)


def _cupy_kernel(x: TracedArray, kernel: Any, *args: Any, **options: Any) -> Any:
    name = _name_in_table(NUMPY, kernel) or ""
    twin = TWINS[NUMPY].get(name)
    return _called(twin, kernel.name, getattr(np, name, None), NUMPY, args, options)


def _torch_function(function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
    name, options = function.__name__, options or {}
    if not args or getattr(TORCH.array_type, name, None) is not function:
        return _function(TORCH, function, f"torch's {name}", args, options)
    trace = within((args, options), TracedArray)[0]._trace
    x = trace.array(args[0])
    try:
        return getattr(x, name)(*args[1:], **options)
    except TypeError as error:
        # PyTorch takes this from an operator for NotImplemented, and `+=` would then go on as `+`.
        if name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            trace.refusal = error
        raise


_PROTOCOLS: dict[str, Callable[..., Any]] = {
    "__getattr__": _attribute,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__cupy_override_elementwise_kernel__": _cupy_kernel,
    "__torch_function__": classmethod(
        lambda _, *args, **options: _torch_function(*args, **options)
    ),  # type: ignore[dict-item]
}
for _name, _protocol in _PROTOCOLS.items():
    setattr(TracedArray, _name, _protocol)
