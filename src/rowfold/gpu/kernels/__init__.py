"""The skeletons, each with the function that launches it."""
