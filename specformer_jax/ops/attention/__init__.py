"""Attention over a paged cache. The CPU kernels have theirs in `ops/cpu/`."""
