# A small modern model on prompt/response records or chats. Add --dataset=my.jsonl.
init_from: HuggingFaceTB/SmolLM2-135M

block_size: 512
batch_size: 2
max_iters: 60
learning_rate: 2e-4
val_fraction: 0.05
eval_interval: 20
eval_iters: 4
