"""The bottom layer: errors, the running sample, shared memory. It imports nothing else of ours."""
