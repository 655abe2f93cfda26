# The second of the shipped head's three stages, which gives the head of version 0.1.0. Train
# shipped-head-start.yaml before it, and shipped-head-end.yaml after.
extends: shipped-head-start.yaml
output_dir: runs/shipped
seed: 1  # Other prompts than the first stage's.

data:
  corpus: runs/corpus-135m
  answer_tokens: 1082000

head:
  max_drafts: 8

train:
  init_from: runs/shipped-start/head
  epochs: 1.6
  batch_size: 4
  weight_decay: 0.2
  validate_every: 200
  cache_dir: runs/cache-135m
  cache_gb: 20
