# Tuned to beat nanoGPT's published A100 validation loss, 1.4697, quickly. The learning rates are Muon's.
dataset: shakespeare_char
out_dir: out/shakespeare_char

arch: speedrun
n_layer: 2
n_head: 2
n_embd: 96
mlp_width: 192
block_size: 256
rope_theta: 1000
ngram_dropout: 0.1

batch_size: 16
max_iters: 660
learning_rate: 0.04
embedding_lr_scale: 12
head_lr_scale: 0.09
beta1: 0.85
beta2: 0.98
weight_decay: 0.055
ngram_weight_decay: 0.2
decay_fraction: 0.75

eval_interval: 165
eval_iters: 4
