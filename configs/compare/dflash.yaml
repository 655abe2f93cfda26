extends: base.yaml
output_dir: runs/compare/dflash
head: {kind: dflash}
