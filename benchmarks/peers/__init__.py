"""Other runtimes, given the same weights."""
