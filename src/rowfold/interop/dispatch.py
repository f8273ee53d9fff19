"""The door of every public function. Calls that plain kernels cannot serve are handed on here."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

from rowfold.interop.libraries import Redirect

Function = TypeVar("Function", bound=Callable[..., Any])


def public(function: Function, name: str | None = None, doc: str | None = None) -> Function:
    """`name` and `doc` are for functions that a factory makes."""
    if name is not None:
        function.__name__ = function.__qualname__ = name
        function.__doc__ = doc

    @wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Redirect as redirect:
            module = redirect.module
        return import_module(module).handle(entry, args, kwargs)

    return entry  # type: ignore[return-value]
