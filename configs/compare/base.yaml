# One budget for every head in this folder: the same corpus, optimiser and draft vocabulary.
# Train from the other files here, not from this one.
extends: ../shipped-head-start.yaml
output_dir: runs/compare/base

data:
  corpus: runs/compare/corpus
  answer_tokens: 400000

train:
  # Heads with the same hidden states read one another's batches.
  cache_dir: runs/compare/cache
  cache_gb: 20
