"""Times rowfold beside its peers and the copy floor: `python -m benchmarks --help`."""

import os

# NumPy asks for huge pages by itself. Without them, PyTorch's time for a large result is mostly page
# faults. Every entry point imports this package before PyTorch, and child processes inherit it.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
