"""Keeps the values of the real arrays that a body uses, since its kernels run after it has ended.

An array is copied where that is cheap. Otherwise a change to it is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from rowfold.fusion.dialects import JAX, TORCH, Dialect
from rowfold.fusion.guards import layout_of
from rowfold.runtime.libraries import Deferred, is_lazy

_MOST_COPIED_BYTES = 1 << 18  # on every call; this many take less time than tracing one operation


def state_of(array: Any) -> Hashable:
    """Equal for as long as the array holds the same values, as far as that is cheap to tell."""
    dialect = Dialect.of(array)
    if dialect is TORCH and not array.is_inference():
        return array._version
    if dialect is JAX or not _has_memory(array) or array.nbytes > _MOST_COPIED_BYTES:
        return None
    return (array.shape, array.tobytes()) if isinstance(array, np.ndarray) else object()


def _has_memory(array: Any) -> bool:
    try:
        layout_of(array)
    except Deferred:
        return False
    return True


def _bases_below(array: np.ndarray) -> int:
    return 1 + _bases_below(array.base) if isinstance(array.base, np.ndarray) else 0


class Constants:
    def __init__(self) -> None:
        self._versions: list[tuple[Any, Hashable]] = []
        self._locked: list[np.ndarray] = []

    def kept(self, array: Any) -> Any:
        """A copy, or `array` itself, which is then watched until `release`."""
        dialect = Dialect.of(array)
        if dialect is JAX:
            return array
        if is_lazy(array):
            return array.copy()
        if _has_memory(array) and array.nbytes <= _MOST_COPIED_BYTES:
            if dialect is not TORCH:
                return array.copy(order="K")
            with sys.modules["torch"].enable_grad():  # the copy also serves uses after a `no_grad`
                return array.clone()
        if isinstance(array, np.ndarray):
            self._lock(array)
        elif dialect is TORCH:
            self._versions.append((array, state_of(array)))
        return array

    def _lock(self, array: Any) -> None:
        if isinstance(array, np.ndarray) and array.flags.writeable:
            with suppress(ValueError):
                array.flags.writeable = True  # raises for one that could not be unlocked again
                array.flags.writeable = False
                self._locked.append(array)
        if isinstance(array.base, np.ndarray):
            self._lock(array.base)

    def release(self, error: BaseException | None) -> None:
        """Raises if the body changed a watched array, or ended with `error` as it tried to."""
        for array in sorted(self._locked, key=_bases_below):
            array.flags.writeable = True  # a view can be only once its base is
        tried = self._locked and isinstance(error, ValueError) and "read-only" in str(error)
        if tried or any(state_of(array) != state for array, state in self._versions):
            raise TypeError(
                "changing a large array after using it cannot be part of a fused function; "
                "use a copy of it, or change it outside"
            ) from error
