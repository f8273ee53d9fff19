"""Runs jobs in another process, so that one that crashes or hangs takes no other job with it."""

import multiprocessing
import os
import signal
import sys
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress

from benchmarks import timing


class Worker:
    def __init__(self, device, peers, seconds):
        self.device, self.peers, self.seconds, self.pool = device, peers, seconds, None

    def run(self, number, job, timed):
        """The job's record, which has an "error" in place of figures if it failed."""
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.pid = self.pool.submit(os.getpid).result()
        try:
            future = self.pool.submit(timing.run, number, job, self.device, self.peers, timed)
            return future.result(self.seconds)
        except Exception as error:
            traceback.print_exception(error, file=sys.stderr)
            if isinstance(error, TimeoutError | BrokenExecutor) or not self._recovers():
                self._kill()
            return job | {"error": repr(error)[:400]}

    def _recovers(self):
        """After a bad access, CUDA fails every later call of the process."""
        with suppress(Exception):
            self.pool.submit(timing.release_memory, self.device).result(self.seconds)
            return True
        return False

    def _kill(self):
        if self.pid in (child.pid for child in multiprocessing.active_children()):
            os.kill(self.pid, signal.SIGTERM)
        self.close()

    def close(self):
        if self.pool is not None:
            self.pool.shutdown()
            self.pool = None
