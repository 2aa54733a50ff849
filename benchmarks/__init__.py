"""Speed and memory, measured beside other loaders. Run with `make bench`."""
