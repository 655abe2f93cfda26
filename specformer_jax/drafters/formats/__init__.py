"""Heads as they are stored."""
