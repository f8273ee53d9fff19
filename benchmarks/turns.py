"""Prepares measurements in parallel, each in a process of its own, and then takes them one at a time."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress


def _one(ready, lock, patience, prepare, *args):
    try:
        measure = prepare(*args)
    finally:
        with suppress(threading.BrokenBarrierError):
            ready.wait(patience)
    with lock:
        return measure()


def in_turns(jobs, patience=None):
    """Each job and its result or error, as they come. A job is a function and its arguments.

    It returns the function that measures. None waits over `patience` seconds for the others.
    """
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        shared = manager.Barrier(len(jobs)), manager.Lock(), patience
        futures = {pool.submit(_one, *shared, *job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.exception() or future.result()
