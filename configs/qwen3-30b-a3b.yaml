# Qwen3-30B-A3B on two or more 80 GB GPUs. A starting point: it has never run.
model: Qwen/Qwen3-30B-A3B
output_dir: runs/qwen3-30b-a3b
dtype: bfloat16
mesh: model=2
# Stored with the head, so that decoding uses the mode that it learnt.
template_options: {enable_thinking: false}

data:
  sources: ["hf:HuggingFaceH4/ultrachat_200k:train_sft"]
  answer_tokens: 100000000
  max_new_tokens: 1024
  max_length: 2048
  skip_bad: true
  validation_prompts: 64
  shard_prompts: 2048
  # A step reads nearly all experts from about 40 sequences on, so more come almost free.
  batch_size: 192

head:
  kind: specformer-plus
  depth: 8
  vocabulary: 32768
  chooser_width: 1024

train:
  epochs: 2
  batch_size: 32
  pack_length: 2048
  slice_length: 512
  learning_rate: 5e-4
  checkpoint_every: 200
  validate_every: 200
