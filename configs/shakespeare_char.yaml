# The shortest way to validation loss 1.4697, nanoGPT's published A100 result.
dataset: shakespeare_char
out_dir: out/shakespeare_char

n_layer: 4
n_head: 4
n_embd: 128
block_size: 256
batch_size: 12
max_iters: 1000
decay_fraction: 0.9

eval_interval: 250
