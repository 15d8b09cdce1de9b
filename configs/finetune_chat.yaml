# A small chat model, fine-tuned with LoRA in its own chat template. Add --dataset=my.jsonl.
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8

# Sized for a few dozen chats on two cores. On a GPU, raise batch_size. With much more data, lower epochs.
batch_size: 4
epochs: 5
eval_iters: 4
final_eval_tokens: 4096
