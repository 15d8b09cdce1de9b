# GPT-2-size pretraining on FineWeb, aimed at the public mark of 3.28. For GPUs:
#   torchrun --standalone --nproc_per_node=8 train.py configs/gpt2_124m.yaml
dataset: fineweb_gpt2_2b  # enough for 3,623 steps; fineweb_gpt2 has five times as much
out_dir: out/gpt2_124m

size: gpt2
n_head: 6

# 512 rows of 1,024 tokens a step, on any number of GPUs that divides 512; 1.9 billion tokens in all.
batch_size: 32
gradient_accumulation_steps: 16

# ESTIMATES: this has never been trained to the end. They follow the tuned Muon baseline of modded-nanogpt's optimizer
# track, which takes 3,250 steps. Its model has squared ReLU and a logit soft cap, so ours is given a tenth more.
max_iters: 3600
learning_rate: 0.025
embedding_lr_scale: 28  # 0.7
head_lr_scale: 0.16  # 0.004
weight_decay: 0.05
beta1: 0.8
decay_fraction: 0.7

eval_interval: 250
eval_iters: 32
# The very tokens that the mark is measured on.
final_eval_tokens: 10485760
final_eval_from: start
