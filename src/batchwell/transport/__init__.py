"""A nested batch into shared memory in a worker, and out of it in the training process."""
