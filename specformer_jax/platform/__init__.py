"""This machine: its threads, limits and devices, and the programs compiled for it."""
