extends: base.yaml
output_dir: runs/compare/dspark
head: {kind: dspark}
