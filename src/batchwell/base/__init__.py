"""The bottom layer: errors, the running sample and what a dataset can offer the loader."""
