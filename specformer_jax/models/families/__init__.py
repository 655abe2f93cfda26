"""From a model's `config.json` to its architecture. What we cannot run exactly is refused."""
