# The shortest way to validation loss 1.88, nanoGPT's published CPU result.
dataset: shakespeare_char
out_dir: out/shakespeare_char_fast

n_layer: 2
n_head: 2
n_embd: 64
mlp_width: 128
block_size: 64
rope_theta: 100

batch_size: 24
max_iters: 225
learning_rate: 0.05
head_lr_scale: 0.4
beta1: 0.5
weight_decay: 0
decay_fraction: 0.55

eval_interval: 225
eval_iters: 2
