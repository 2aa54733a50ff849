"""Other libraries as batchwell needs them: optional ones, compiled loops, generators, private names."""
