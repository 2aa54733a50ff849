"""A finished batch onto its device, one step ahead of the training loop."""
