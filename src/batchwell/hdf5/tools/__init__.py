"""The work behind the commands `inspect`, `verify` and `rechunk`."""
