"""`batchwell check`: a test of a dataset or loader before training on it."""
