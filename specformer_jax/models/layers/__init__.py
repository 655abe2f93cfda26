"""The layers that models and drafters are built from."""
