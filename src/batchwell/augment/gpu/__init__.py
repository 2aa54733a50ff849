"""Carrying out plans on a GPU: workers write a program for each batch, and the trainer runs it."""
