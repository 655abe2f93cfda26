extends: base.yaml
output_dir: runs/compare/dflash
# Near the other heads' size. The published ones have five layers, on targets of 36.
head: {kind: dflash, layers: 2}
