# A head of the default kind, from prompts that the model writes itself. No data files are needed.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart
dtype: bfloat16  # Of distillation and training. Faster on Xeons with AMX and AMD CPUs with AVX-512 BF16.

data:
  answer_tokens: 80000
  max_new_tokens: 128
  max_length: 384
  validation_prompts: 32
  shard_prompts: 240
  batch_size: 32

head:
  kind: specformer-plus
  depth: 4
  vocabulary: 4096

train:
  epochs: 2
  batch_size: 4
  learning_rate: 1.5e-3
  validate_every: 100
  cache_gb: 2
