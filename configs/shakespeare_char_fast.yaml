# The shortest way to validation loss 1.88, nanoGPT's published CPU result. The rates are Muon's.
dataset: shakespeare_char
out_dir: out/shakespeare_char_fast

n_layer: 1
n_head: 4
n_embd: 64
mlp_width: 192
block_size: 64
rope_theta: 40

batch_size: 48
max_iters: 168
learning_rate: 0.065
head_lr_scale: 0.28
beta1: 0.55
beta2: 0.99
weight_decay: 0
decay_fraction: 0.6

eval_interval: 168
eval_iters: 1
