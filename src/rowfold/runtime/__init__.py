"""Arrays in and out: the libraries that they come from, and the path of one call."""
