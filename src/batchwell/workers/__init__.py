"""Making batches, in worker processes or in the trainer."""
