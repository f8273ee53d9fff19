"""A fork waits until no other thread compiles or imports for rowfold.

The child would inherit their locks, and no thread to release them.
"""

import importlib
import logging  # noqa: F401  Its fork handler must be older than ours, so that it locks after ours.
import os
import sys
import threading
from contextlib import ExitStack, suppress
from operator import attrgetter
from types import ModuleType

lock = threading.RLock()

# In the order in which a compiling thread takes them. Any user of Numba may hold them.
_COMPILER_LOCKS = {
    "numba.core.compiler_lock": attrgetter("global_compiler_lock"),
    "llvmlite.binding.ffi": attrgetter("lib._lock"),
}
_held = ExitStack()


def import_module(name: str) -> ModuleType:
    with lock:
        return importlib.import_module(name)


def _take_locks() -> None:
    _held.enter_context(lock)
    for module, lock_of in _COMPILER_LOCKS.items():
        with suppress(KeyError, AttributeError):  # not imported yet
            _held.enter_context(lock_of(sys.modules[module]))


def _release_locks() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
