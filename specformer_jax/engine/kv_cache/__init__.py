"""The host's side of the paged cache: its size, and who holds which page."""
