"""The door of every public function. Calls that plain kernels cannot serve are handed on here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

from rowfold.runtime.libraries import Redirect
from rowfold.support.forks import import_module

Function = TypeVar("Function", bound=Callable[..., Any])
ENTRIES: dict[str, Callable[..., Any]] = {}  # by name, which is all that a graph can hold


@cache
def _handler(module: str) -> Callable[..., Any]:
    return import_module(module).handle


def public(function: Function, name: str | None = None, doc: str | None = None) -> Function:
    """`name` and `doc` are for functions that a factory makes."""
    if name is not None:
        function.__name__ = function.__qualname__ = name
        function.__doc__ = doc
    own_name = function.__name__

    @wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from rowfold.frameworks.pytorch import dynamo

            return dynamo.handle(own_name, args, kwargs)
        try:
            return function(*args, **kwargs)
        except Redirect as redirect:
            module = redirect.module
        return _handler(module)(entry, args, kwargs)

    ENTRIES[own_name] = entry
    return entry  # type: ignore[return-value]


def map_arrays(convert: Callable[[Any], Any], wanted: Callable[[Any], bool], tree: Any) -> Any:
    """`tree` with the `wanted` arrays converted, in tuples, lists, dicts and quantized tensors."""
    if type(tree) in (tuple, list):
        return type(tree)(map_arrays(convert, wanted, item) for item in tree)
    if type(tree) is dict:
        return {key: map_arrays(convert, wanted, item) for key, item in tree.items()}
    if hasattr(tree, "with_data"):
        return tree.with_data(map_arrays(convert, wanted, tree.data))
    return convert(tree) if wanted(tree) else tree
