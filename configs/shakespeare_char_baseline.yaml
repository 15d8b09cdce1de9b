# nanoGPT's published CPU recipe, with our fast paths off. It is the benchmarks' baseline.
dataset: shakespeare_char
out_dir: out/shakespeare_char_baseline

arch: gpt2
n_layer: 4
n_head: 4
n_embd: 128
block_size: 64
bias: false
exact_gelu: true

batch_size: 12
max_iters: 2000
optimizer: adamw
learning_rate: 1e-3
schedule: cosine
min_lr: 1e-4
warmup_iters: 100
beta1: 0.9
beta2: 0.99
weight_decay: 0.1

eval_interval: 250
eval_iters: 20
dtype: float32
compile: false
plain_path: true
