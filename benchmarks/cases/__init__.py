"""What each job computes, in rowfold and in every peer. A new operation only adds a case here."""

from benchmarks.cases import along_axis, norms, programs, rows  # noqa: F401  (they register cases)
from benchmarks.cases.common import FAMILIES, build

__all__ = ["FAMILIES", "build"]
