# The shortest way to validation loss 1.88, nanoGPT's published CPU result.
dataset: shakespeare_char
out_dir: out/shakespeare_char_fast

size: tiny
batch_size: 24
max_iters: 125
learning_rate: 0.05
embedding_lr_scale: 4
head_lr_scale: 0.2
beta1: 0.5
weight_decay: 0
decay_fraction: 0.55

eval_interval: 125
eval_iters: 2
