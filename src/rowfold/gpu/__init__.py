"""The GPU back end: skeletons emit Triton, written from the view of a single thread."""
