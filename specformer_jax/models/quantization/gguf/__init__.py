"""GGUF files. Only a model that is one imports these, since `gguf` is slow to import."""
