"""Each kind of operation: the checks of its arguments, its result types, and the work it plans."""
