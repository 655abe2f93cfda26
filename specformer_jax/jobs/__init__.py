"""Decoding a whole input into rows, in a way that survives a kill."""
