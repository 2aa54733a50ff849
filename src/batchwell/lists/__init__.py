"""Text files that list samples by name, with or without labels."""
