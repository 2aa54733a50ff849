"""Carrying out a plan on the CPU, one picture at a time."""
