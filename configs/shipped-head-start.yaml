# The first of the shipped head's three stages. shipped-head.yaml goes on from it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/shipped-start
dtype: bfloat16  # Faster on Xeons with AMX and AMD CPUs with AVX-512 BF16.

data:
  sources:
    - {path: self, weight: 68}
    - {path: prompts/gsm8k_train.jsonl, weight: 14}
    - {path: prompts/gpteacher_code.json, weight: 11}
    - {path: prompts/gpteacher_roleplay.json, weight: 3}
    - {path: prompts/self_instruct.jsonl, weight: 4}
  answer_tokens: 400000
  max_new_tokens: 176
  max_length: 1024
  skip_bad: true
  validation_prompts: 128
  shard_prompts: 512
  batch_size: 48

head:
  kind: specformer-plus
  depth: 4
  vocabulary: 8192

train:
  epochs: 1
  batch_size: 2
  pack_length: 1024
  learning_rate: 1.5e-3
  checkpoint_every: 100
  validate_every: 100
