"""Runs a job's steps, sharing their tasks with a pool of workers that never hold the GIL.

Tasks are cut by shape alone, so results do not depend on who runs them. The caller works too, and
waits only for tasks that have begun: a worker that wakes late or never costs nothing. A second
caller that finds the pool busy works alone.

Calls on PyTorch tensors borrow PyTorch's OpenMP threads instead. Those spin between its operations,
and a second pool would only fight them for the cores.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from rowfold import settings
from rowfold.cpu.atomics import (
    acquire,
    call_for_int,
    call_task,
    exchange,
    fetch_add,
    give_way,
    load,
    pause,
    release,
    store,
)
from rowfold.cpu.compiler import compiled

# Byte offsets on the board that threads share, grouped by cache line.
_BUSY, _THREADS, _PARALLEL, _MOST_THREADS, _THREAD_NUMBER, _JOIN = 0, 8, 16, 24, 32, 40
_TICKET, _KERNEL, _SLOTS, _NUMBERS, _TEAM, _QUEUES = 128, 136, 144, 152, 160, 168
_INSIDE, _STATUS = 256, 264
_SEATS, _SEAT = 384, 128
# Within each thread's seat.
_NEXT, _END, _ASLEEP, _LOCK = 0, 8, 64, 72

_EAGER = 512  # pauses before a waiting thread starts to offer its core to others
_PAUSES = 32  # between offers
_PATIENCE = 2048  # pauses before a worker sleeps: about 0.1 ms


@register_jitable
def _drain(board: int, seat: int) -> None:
    """Run tasks from this thread's own queue, then from the others."""
    kernel, slots, numbers = load(board + _KERNEL), load(board + _SLOTS), load(board + _NUMBERS)
    queues = load(board + _QUEUES)
    for turn in range(queues):
        queue = board + _SEATS + (seat + turn) % queues * _SEAT
        end = load(queue + _END)
        while load(queue + _NEXT) < end:
            task = fetch_add(queue + _NEXT, 1)
            if task < end and call_task(kernel, slots, numbers, task):
                store(board + _STATUS, 1)


@register_jitable
def _post(board: int, step: int, slots: int, team: int) -> None:
    tasks, in_order = load(step + 8), load(step + 24)
    queues = 1 if in_order else team
    for seat in range(queues):
        store(board + _SEATS + seat * _SEAT + _NEXT, tasks * seat // queues)
        store(board + _SEATS + seat * _SEAT + _END, tasks * (seat + 1) // queues)
    store(board + _KERNEL, load(step))
    store(board + _SLOTS, slots)
    store(board + _NUMBERS, step + 40)
    store(board + _TEAM, team)
    store(board + _QUEUES, queues)


@register_jitable
def _with_own_workers(board: int, team: int) -> None:
    fetch_add(board + _TICKET, 1)  # odd while workers may join
    for seat in range(1, team):
        place = board + _SEATS + seat * _SEAT
        if load(place + _ASLEEP) and exchange(place + _ASLEEP, 0):
            release(load(place + _LOCK))
    _drain(board, 0)
    fetch_add(board + _TICKET, 1)
    spins = 0
    while load(board + _INSIDE):
        spins += 1
        pause()
        if spins > _EAGER and spins % _PAUSES == 0:
            give_way()


def _join(board: int) -> None:
    seat = call_for_int(load(board + _THREAD_NUMBER))
    if seat < load(board + _TEAM):
        _drain(board, seat)


def _run(board: int, call: int, slot_count: int, borrows: int) -> int:
    """`call` holds the slots, then the steps, then a zero.

    A step is its kernel, task count, most threads worth using, whether tasks must start in order,
    and a count of the numbers that follow.
    """
    step = call + 8 * slot_count
    while load(step):
        team = min(load(step + 16), load(board + _THREADS))
        status = 0
        if team > 1 and not exchange(board + _BUSY, 1):
            _post(board, step, call, team)
            if (
                borrows
                and load(board + _PARALLEL)
                and call_for_int(load(board + _MOST_THREADS)) >= team
            ):
                # A team of the default size, since OpenMP ends the threads that a smaller one omits.
                call_task(load(board + _PARALLEL), load(board + _JOIN), board, 0, 0)
            else:
                _with_own_workers(board, team)
            if load(board + _STATUS):
                status = exchange(board + _STATUS, 0)
            store(board + _BUSY, 0)
        else:
            for task in range(load(step + 8)):
                status |= call_task(load(step), call, step + 40, task)
        if status:
            return status
        step += 40 + 8 * load(step + 32)
    return 0


def _serve(board: int, seat: int) -> int:
    place = board + _SEATS + seat * _SEAT
    served = idle = 0
    while True:
        ticket = load(board + _TICKET)
        if ticket & 1 and ticket != served:
            served = ticket
            fetch_add(board + _INSIDE, 1)
            if load(board + _TICKET) == ticket and seat < load(board + _TEAM):
                _drain(board, seat)
                idle = 0
            fetch_add(board + _INSIDE, -1)
        idle += 1
        pause()
        if idle > _EAGER and idle % _PAUSES == 0:
            give_way()
        if idle > _PATIENCE:
            exchange(place + _ASLEEP, 1)
            # Work posted just before that flag went up would not wake this thread.
            if load(board + _TICKET) == ticket or not exchange(place + _ASLEEP, 0):
                acquire(load(place + _LOCK))
            idle = 0


def _entry_point(function: Any, arguments: int) -> Any:
    signature = numba.int64(*[numba.int64] * arguments)

    def compile_(function: Any, cache: bool) -> Any:
        return numba.njit(nogil=True, cache=cache, error_model="numpy")(function).compile(signature)

    return compiled(compile_, function)


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class Pool:
    def __init__(self) -> None:
        # Never freed: workers outlive the interpreter's clean-up.
        self._words = np.zeros((_SEATS + _SEAT * settings.MOST_THREADS + 128) // 8, np.int64)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))
        self._words = self._words[-self._words.ctypes.data % 128 // 8 :]
        self.board: int = self._words.ctypes.data
        self.run = _entry_point(_run, 4)
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self._words[:] = 0
        self._lock = threading.Lock()
        self._seated = 1
        self.threads = 0

    def borrow(self, openmp: Sequence[int]) -> None:
        """`openmp` holds the addresses of GOMP_parallel, omp_get_max_threads, omp_get_thread_num."""
        with self._lock:
            # OpenMP does not survive a fork.
            if not self._words[_PARALLEL // 8] and not settings.forked:
                self._join = compiled(
                    lambda f, cache: numba.cfunc(
                        numba.void(numba.int64), cache=cache, error_model="numpy"
                    )(f),
                    _join,
                )
                self._words[_JOIN // 8] = self._join.address
                self._words[[_MOST_THREADS // 8, _THREAD_NUMBER // 8]] = openmp[1:]
                self._words[_PARALLEL // 8] = openmp[0]

    def resize(self) -> None:
        """Follow `set_num_threads`. Surplus workers stay asleep."""
        with self._lock:
            wanted = settings.get_num_threads()
            serve = _entry_point(_serve, 2) if wanted > self._seated else None
            while self._seated < wanted:
                lock = _new_lock()
                _take_lock(lock, 1)
                self._words[(_SEATS + self._seated * _SEAT + _LOCK) // 8] = lock
                arguments = (self.board, self._seated)
                threading.Thread(target=serve, args=arguments, name="rowfold", daemon=True).start()
                self._seated += 1
            self._words[_THREADS // 8] = self.threads = wanted
