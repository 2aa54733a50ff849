"""Where a loader stands, and that as saved state. No I/O."""
