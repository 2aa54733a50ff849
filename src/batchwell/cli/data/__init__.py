"""The commands that take stored data, and no code of the user: `inspect`, `verify` and `rechunk`."""
