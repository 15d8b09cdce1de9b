# A small run of fixed size, with no download: the source of Python's standard library.
# About a minute on two cores.
dataset: python_stdlib
out_dir: out/quickstart

n_layer: 2
n_head: 3
n_embd: 96
block_size: 128
batching: stream
max_iters: 900
eval_interval: 150
log_interval: 50
