"""The code that tells whether a trace holds for another call, and finds that call's further inputs.

It is written as Python source while the function is traced, since it runs on every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rowfold.runtime.libraries import LIBRARIES, Deferred, Redirect
from rowfold.support.source import Source, listed

# Of the function and the leaves of its arguments: the further inputs, or None.
Binder = Callable[[Any, Sequence[Any]], list[Any] | None]


def layout_of(value: Any) -> Any:
    """As a library reads an array or number, but also of one that another module must serve."""
    try:
        return LIBRARIES[type(value)].read(value)[0]
    except Redirect:
        return type(value), tuple(value.shape), value.dtype, getattr(value, "weak_type", False)
    except ValueError:
        if not is_wide(value):
            raise
        return "wide"


def is_wide(value: Any) -> bool:
    """Whether it is an integer that no slot can hold. A program can read it only as a float."""
    return type(value) is int and not -(2**63) <= value < 2**64


class Guards(Source):
    """The traced function is `function`."""

    def __init__(self) -> None:
        super().__init__()
        self.reusable = True  # until the function is seen to depend on what no guard can check
        self.constants["layout_of"] = layout_of
        self._layouts: dict[str, int] = {}  # the line that requires each

    def is_constant(self, name: str) -> bool:
        return name in self.constants

    def require_layout(self, name: str, value: Any) -> None:
        try:
            if name not in self._layouts:
                self.require_equal(f"layout_of({name})", layout_of(value))
                self._layouts[name] = len(self.lines) - 1
        except Deferred:
            self.reusable = False

    def binder(self, inputs: Sequence[str], checks_inputs: bool = True) -> Binder:
        """Each of `inputs` is a constant, or has a required layout that a shortcut checks itself."""
        skipped = () if checks_inputs else {self._layouts.get(name) for name in inputs}
        lines = (f" {line}" for n, line in enumerate(self.lines) if n not in skipped)
        source = Source()
        source.constants = self.constants
        # Whatever fails here fails again in a new trace, and there it is the user's own line.
        source.lines = ["try:", *lines, f" return [{listed(inputs)}]", "except Exception: pass"]
        return source.function(["function", "leaves"], "None")
