"""Times rowfold beside its peers and the copy floor: `python -m benchmarks --help`."""
