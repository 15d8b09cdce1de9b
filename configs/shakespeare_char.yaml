# The shortest way past validation loss 1.4697, nanoGPT's published A100 result. The rates are Muon's.
dataset: shakespeare_char
out_dir: out/shakespeare_char

n_layer: 4
n_head: 3
n_embd: 96
block_size: 256
rope_theta: 1000

batch_size: 14
max_iters: 1080
learning_rate: 0.04
embedding_lr_scale: 12
head_lr_scale: 0.09
beta1: 0.85
beta2: 0.98
weight_decay: 0.055
decay_fraction: 0.75

eval_interval: 270
eval_iters: 4
