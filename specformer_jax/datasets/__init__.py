"""Prompt files and data sets, read as records."""
