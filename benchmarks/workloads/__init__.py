"""One module per family of rows. Each lists its rows in `WORKLOADS`."""
