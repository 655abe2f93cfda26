"""`specformer check`: tests and times this machine's devices, with random weights."""
