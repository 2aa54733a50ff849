"""Turning an exception, a death or a hang into a message and a report."""
