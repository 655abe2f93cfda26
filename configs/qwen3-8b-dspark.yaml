# A DSpark head of the public shape for Qwen3-8B, on a TPU v6e-8. It has not been run or tuned.
# The authors train for ten epochs, with 512 sequences a step.
model: Qwen/Qwen3-8B
output_dir: runs/qwen3-8b-dspark
dtype: bfloat16
mesh: model=4
template_options: {enable_thinking: false}

data:
  sources: ["hf:HuggingFaceH4/ultrachat_200k:train_sft"]
  answer_tokens: 100000000
  max_new_tokens: 1024
  max_length: 2048
  skip_bad: true
  validation_prompts: 64
  shard_prompts: 2048
  batch_size: 128

head:
  kind: dspark
  depth: 7
  layers: 5
  aux_layers: [2, 10, 18, 26, 34]
  mask_token: 151669
  markov_rank: 256

train:
  epochs: 2
  batch_size: 32
  pack_length: 2048
  slice_length: 128
  optimizer: adamw
  learning_rate: 6e-4
  warmup: 0.04
