# The shortest way to validation loss 1.4697, nanoGPT's published A100 result.
dataset: shakespeare_char
out_dir: out/shakespeare_char

n_layer: 4
n_head: 3
n_embd: 96
block_size: 256
rope_theta: 1000

batch_size: 12
max_iters: 1250
decay_fraction: 0.9

eval_interval: 250
eval_iters: 4
