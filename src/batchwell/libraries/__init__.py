"""How batchwell reaches other libraries: optional ones, compiled loops, and private names of torch."""
