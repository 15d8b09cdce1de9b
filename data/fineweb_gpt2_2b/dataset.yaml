# The start of fineweb_gpt2: its validation shard, number 0, and the first 19 training shards. 2 billion tokens in all.
source: hf://datasets/kjj0/fineweb10B-gpt2/fineweb_*_0000[01]?.bin
bytes: 4000000000
tokenizer: gpt2
val_fraction: 0.05  # that shard's share, for a dry run
