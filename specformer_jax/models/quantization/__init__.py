"""Quantised checkpoints. Their matrices all become `ops.quantized.Quantized`."""
