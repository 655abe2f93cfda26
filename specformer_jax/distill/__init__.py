"""Self-distillation: prompts in, a corpus out."""
