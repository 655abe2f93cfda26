extends: qwen3-4b.yaml
model: Qwen/Qwen3-8B
output_dir: runs/paper/qwen3-8b
mesh: model=4
data: {corpus: runs/paper/corpus-qwen3-8b}
