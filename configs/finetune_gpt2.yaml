# GPT-2 on plain text. Add --dataset=my.txt for your own, and --lora_rank=8 to train only LoRA adapters.
init_from: gpt2
dataset: shakespeare_char  # the text; it is tokenized as the model expects

# Sized for a few minutes on two cores. On a GPU, raise batch_size, and set --epochs=3.
block_size: 256
batch_size: 2
max_iters: 40
eval_interval: 20
eval_iters: 8
final_eval_tokens: 4096
