# A head for a model of the paper's size, in about an hour of two CPU cores.
model: HuggingFaceTB/SmolLM3-3B
output_dir: runs/smollm3-3b
quantization: int8  # Of the whole run. Decoding with the head stays exact.
template_options: {enable_thinking: false}

data:
  sources:  # specformer fetch-prompts writes these files.
    - {path: self, weight: 40}
    - {path: prompts/gsm8k_train.jsonl, weight: 22}
    - {path: prompts/gpteacher_code.json, weight: 26}
    - {path: prompts/self_instruct.jsonl, weight: 12}
  answer_tokens: 100000
  max_new_tokens: 192
  max_length: 512
  skip_bad: true
  validation_prompts: 16
  shard_prompts: 128
  batch_size: 32

head:
  kind: specformer-plus
  depth: 4
  vocabulary: 4096
  mlp_width: 2048
  chooser_width: 1024
  max_drafts: 8

train:
  epochs: 2
  batch_size: 1
  pack_length: 1024
  slice_length: 192
  optimizer: adamw  # At this width, Muon's products would take twice as long as the gradients.
  learning_rate: 5e-4
  checkpoint_every: 40
  validate_every: 50
  cache_gb: 6
