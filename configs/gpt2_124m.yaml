# GPT-2-size pretraining on FineWeb, aimed at the public target of a 3.28 validation loss. For GPUs:
#   torchrun --standalone --nproc_per_node=8 train.py configs/gpt2_124m.yaml
# It downloads 4 GB. Its 1.6e18 FLOPs would take about 70 minutes on one H100 at 40% MFU, or 9 minutes on eight.
dataset: fineweb_gpt2_2b  # enough for 3,623 steps; fineweb_gpt2 has five times as much
out_dir: out/gpt2_124m

size: gpt2
n_head: 6

# 512 rows of 1,024 tokens a step, on any number of GPUs that divides 512; 1.9 billion tokens in all.
# On a 16 GB GPU, add --batch_size=8 --gradient_accumulation_steps=64.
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
# The target is measured on exactly these tokens: the start of the validation shard.
final_eval_tokens: 10485760
final_eval_from: start
