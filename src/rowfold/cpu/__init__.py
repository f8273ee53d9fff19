"""The CPU back end: skeletons emit LLVM vectors, which Numba compiles, caches and calls."""
