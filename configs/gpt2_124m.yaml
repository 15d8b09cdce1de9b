# GPT-2-size pretraining on FineWeb, aimed at the public mark of 3.28. For GPUs:
#   torchrun --standalone --nproc_per_node=8 train.py configs/gpt2_124m.yaml
dataset: fineweb_gpt2
out_dir: out/gpt2_124m

size: gpt2
n_head: 6

# 512 rows of 1,024 tokens a step, on any number of GPUs that divides 512; 3.1 billion tokens in all.
batch_size: 32
gradient_accumulation_steps: 16
max_iters: 6000
learning_rate: 0.02
weight_decay: 0.025
beta1: 0.8

eval_interval: 250
eval_iters: 32
final_eval_tokens: 10485760  # as many as the mark is measured on
