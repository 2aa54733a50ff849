"""`DataLoader`, `Mix`, the hand-over to the device, and statistics."""
