# The published head and settings (arXiv:2511.20340). The other files here extend this one.
# All are set for a TPU v6e-8. README.md has their memory and hours.
model: Qwen/Qwen3-4B
output_dir: runs/paper/qwen3-4b
mesh: model=2
template_options: {enable_thinking: false}

data:
  sources: ["hf:HuggingFaceH4/ultrachat_200k:train_sft"]
  corpus: runs/paper/corpus-qwen3-4b
  max_new_tokens: 1024
  max_length: 2048
  skip_bad: true
  validation_prompts: 512
  shard_prompts: 2048
  batch_size: 128

head:
  kind: specformer
  depth: 8

train:
  epochs: 2
  batch_size: 64
  optimizer: adamw
  adam_epsilon: 1e-2
  learning_rate: 5e-4
  final_learning_rate: 1e-5
  warmup: 0.05
