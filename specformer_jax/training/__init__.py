"""The training of a head."""
