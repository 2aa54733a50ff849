"""How batchwell reaches other libraries: optional ones, compiled loops, generators and private names of torch."""
