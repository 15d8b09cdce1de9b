# The same sample of FineWeb as GPT-2 tokens, in Keller Jordan's shards (20 GB).
# Its validation shard is the one on which the public 3.28 target is measured.
source: hf://datasets/kjj0/fineweb10B-gpt2/fineweb_*.bin
bytes: 20700000000
tokenizer: gpt2
