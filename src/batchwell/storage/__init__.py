"""What all sources that read files have in common."""
