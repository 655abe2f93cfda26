extends: base.yaml
output_dir: runs/compare/eagle3
head: {kind: eagle3, centred: true}
