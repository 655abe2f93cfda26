extends: base.yaml
output_dir: runs/compare/dspark
# Near the other heads' size. The published ones have five layers, on targets of 36.
head: {kind: dspark, layers: 2}
