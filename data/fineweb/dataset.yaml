# The 10-billion-token sample of FineWeb (Penedo et al., 2024), as text. Needs pyarrow.
source: hf://datasets/HuggingFaceFW/fineweb/sample/10BT/*.parquet
text_key: text
tokenizer: gpt2
val_fraction: 0.001
