# A small modern model on prompt/response records or chats. Add --dataset=my.jsonl.
init_from: HuggingFaceTB/SmolLM2-135M
learning_rate: 2e-4
val_fraction: 0.05

# Sized for a few minutes on two cores. On a GPU, raise batch_size, and set --epochs=3.
batch_size: 2
max_iters: 24
eval_interval: 12
eval_iters: 4
final_eval_tokens: 4096
