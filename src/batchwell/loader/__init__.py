"""`DataLoader`, `Mix`, their options and their statistics."""
