"""How many threads the CPU kernels use."""

import operator
import os
from contextvars import ContextVar

MOST_THREADS = 1024


def _default_threads() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


threads = min(_default_threads(), MOST_THREADS)
forked = False
# Set in the tasks of another scheduler, whose workers already fill the cores.
works_alone = ContextVar("works_alone", default=False)


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def get_num_threads() -> int:
    """The most threads that one call uses, the caller's included.

    Example:
        >>> rf.get_num_threads() >= 1
        True
    """
    return threads


def set_num_threads(n: int) -> None:
    """Use at most `n` threads in each call from now on. Results do not depend on it.

    Example:
        >>> before = rf.get_num_threads()
        >>> rf.set_num_threads(1)
        >>> rf.get_num_threads()
        1
        >>> rf.set_num_threads(before)
    """
    global threads
    if not 1 <= operator.index(n) <= MOST_THREADS:
        raise ValueError(f"n: got {n}, expected 1 to {MOST_THREADS} threads")
    threads = operator.index(n)
