extends: base.yaml
output_dir: runs/compare/eagle3-copy
head: {kind: eagle3, centred: true, copy: true}
