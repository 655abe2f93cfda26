"""What a run writes to its `output_dir`, but for the corpus and the head."""
