"""From sources to batches: sources, splits, readers, tokenizer, prepare, token_files, packing and loader."""
