# GPT-2 on plain text. Add --dataset=my.txt for your own, and --lora_rank=8 to train adapters alone.
init_from: gpt2
dataset: shakespeare_char  # the text; it is tokenized as the model expects

block_size: 256
batch_size: 4
max_iters: 60
eval_interval: 20
eval_iters: 4
