"""Getting finished jobs one after another: from a pool of workers, or in this process."""
