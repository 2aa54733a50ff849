"""Positions to indices: shuffle, shard, budget and resume. Arithmetic only, with no I/O."""
