"""One file for each way to draft."""
