"""The code that tells whether a trace holds for another call, and finds that call's further inputs.

It is written as Python source while the function is traced, since it runs on every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rowfold.runtime.libraries import LIBRARIES, Deferred, Redirect

# Of the function and the leaves of its arguments: the further inputs and their slots, or None.
Binder = Callable[[Any, Sequence[Any]], tuple[list[Any], list[int]] | None]


def layout_of(value: Any) -> tuple[Any, int]:
    """As a library reads an array or number, but also of one that another module must serve."""
    try:
        return LIBRARIES[type(value)].read(value)
    except Redirect:
        return (type(value), tuple(value.shape), value.dtype, getattr(value, "weak_type", False)), 0
    except ValueError:
        if not is_wide(value):
            raise
        return "wide", 0


def is_wide(value: Any) -> bool:
    """Whether it is an integer that no slot can hold. A program can read it only as a float."""
    return type(value) is int and not -(2**63) <= value < 2**64


class Guards:
    """Values go by the Python expressions that name them. The traced function is `function`."""

    def __init__(self) -> None:
        self.reusable = True  # until the function is seen to depend on what no guard can check
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"layout_of": layout_of, "Deferred": Deferred}
        self._slots: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def let(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def require_same(self, name: str, value: Any) -> None:
        self.require(f"{name} is {self.constant(value)}")

    def require_equal(self, name: str, value: Any) -> None:
        self.require(f"{name} == {self.constant(value)}")

    def require_layout(self, name: str, value: Any) -> None:
        if name not in self._slots:
            found = self.let(f"layout_of({name})")
            self._slots[name] = f"{found}[1]"
            try:
                self.require_equal(f"{found}[0]", layout_of(value)[0])
            except Deferred:
                self.reusable = False

    def binder(self, inputs: Sequence[str]) -> Binder:
        """Each of `inputs` is a constant, or has a required layout."""
        slots = [self._slots.get(n) or str(layout_of(self._constants[n])[1]) for n in inputs]
        lines = [*self._lines, f"return [{', '.join(inputs)}], [{', '.join(slots)}]"]
        # Whatever fails here fails again in a new trace, and there it is the user's own line.
        source = ["def bind(function, leaves):", " try:", *(f"  {line}" for line in lines)]
        exec("\n".join([*source, " except Exception:", "  return None"]), self._constants)
        return self._constants.pop("bind")
