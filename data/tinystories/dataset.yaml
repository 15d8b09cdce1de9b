# TinyStories (Eldan and Li, 2023). Needs pyarrow.
source: hf://datasets/roneneldan/TinyStories/data/train-*.parquet
val_dataset: hf://datasets/roneneldan/TinyStories/data/validation-*.parquet
text_key: text
tokenizer: bpe:4096
