"""Programs that rowfold was not tuned on. Those written here form the set `held_out`."""
