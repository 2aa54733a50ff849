"""Reading an iterable dataset so that another process can go on from any batch."""
