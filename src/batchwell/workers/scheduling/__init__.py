"""Which batch runs where and when, and what is tried again. No I/O."""
