"""Arrays that are nested in arguments and results."""

from collections.abc import Callable
from typing import Any


def map_arrays(convert: Callable[[Any], Any], wanted: Callable[[Any], bool], tree: Any) -> Any:
    """`tree` with the `wanted` arrays converted, in tuples, lists, dicts and quantized tensors."""
    if type(tree) in (tuple, list):
        return type(tree)(map_arrays(convert, wanted, item) for item in tree)
    if type(tree) is dict:
        return {key: map_arrays(convert, wanted, item) for key, item in tree.items()}
    if hasattr(tree, "with_data"):
        return tree.with_data(map_arrays(convert, wanted, tree.data))
    return convert(tree) if wanted(tree) else tree


def arrays_in(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []

    def note(value: Any) -> Any:
        found.append(value)
        return value

    map_arrays(note, lambda value: isinstance(value, kind), tree)
    return found
