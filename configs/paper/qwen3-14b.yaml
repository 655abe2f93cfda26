extends: qwen3-4b.yaml
model: Qwen/Qwen3-14B
output_dir: runs/paper/qwen3-14b
mesh: model=8
data: {corpus: runs/paper/corpus-qwen3-14b}
