"""The C library: its sources, and in `bridge` the Python that they call. `lesioncap sdk` builds it."""
