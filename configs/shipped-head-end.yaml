# The last of the three stages, which gives the head that comes with the package. Its card, under
# specformer_jax/drafters/shipped, says where the files in prompts/ come from.
extends: shipped-head.yaml
output_dir: runs/shipped-end
seed: 2  # Other prompts than the earlier stages'.
quantization: int8-head

data:
  corpus: runs/corpus-135m-end
  sources:
    - {path: self, weight: 62}
    - {path: prompts/gsm8k_train.jsonl, weight: 26}
    - {path: prompts/gpteacher_code.json, weight: 7}
    - {path: prompts/gpteacher_roleplay.json, weight: 2}
    - {path: prompts/self_instruct.jsonl, weight: 3}
  answer_tokens: 1020000
  max_new_tokens: 144
  max_length: 512
  shard_prompts: 768
  batch_size: 96
  validation_prompts: 96

train:
  init_from: runs/shipped/head
  epochs: 2.45
  warmup: 0.057
  batch_size: 7
  pack_length: 1024
  slice_length: 192
  validate_every: 110
  checkpoint_every: 50
  cache_dir: runs/cache-135m-end
