"""Programs for `rf.fuse`. Each is written once, as a function of one of the `namespaces`."""

from benchmarks.programs import everyday, gradients, held_out, sample  # noqa: F401  (they register)
from benchmarks.programs.registry import PROGRAMS

__all__ = ["PROGRAMS"]
