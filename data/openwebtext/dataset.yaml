# OpenWebText (Gokaslan and Cohen, 2019). Needs pyarrow.
source: hf://datasets/Skylion007/openwebtext/plain_text/train-*.parquet
text_key: text
tokenizer: gpt2
val_fraction: 0.0005
