# Tuned to reach nanoGPT's published CPU validation loss, 1.88, quickly. The learning rates are Muon's.
dataset: shakespeare_char
out_dir: out/shakespeare_char_fast

arch: speedrun
n_layer: 1
n_head: 1
n_embd: 32
mlp_width: 64
block_size: 32
rope_theta: 40
ngram: 4
ngram_rows: 32768
ngram_dropout: 0

batch_size: 96
max_iters: 44
learning_rate: 0.065
head_lr_scale: 0.8
ngram_lr_scale: 6
beta1: 0.55
beta2: 0.99
weight_decay: 0
ngram_weight_decay: 0
decay_fraction: 0.4

eval_interval: 44
eval_iters: 1
