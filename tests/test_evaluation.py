import json
import math
from pathlib import Path

import pytest
import torch
from chat_models import chat, chat_folder
from helpers import PASSAGE, TINY, ok, prose, refused, stock_folder, write_records

from model import GPT
from steadygpt.convert.load import load_saved


@pytest.mark.parametrize("stride", [48, 7])
def test_eval_equals_a_plain_sliding_window(stride):
    theirs, ids = stock_folder("qwen3"), torch.tensor(list(PASSAGE.encode()))
    Path("my.txt").write_text(PASSAGE)
    losses = {}
    for first in range(0, len(ids) - 1, stride):
        window = ids[first : first + 49]
        log_p = theirs(window[None, :-1]).logits[0].log_softmax(-1)
        losses = {first + i: -log_p[i, target].item() for i, target in enumerate(window[1:])} | losses
    loss = sum(losses.values()) / len(losses)
    found = ok("eval", "--init_from=stock", "--dataset=my.txt", "--split=all", f"--stride={stride}").json
    expected = {"loss": loss, "perplexity": math.exp(loss), "bpb": loss / math.log(2), "tokens": len(ids) - 1}
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_window_may_exceed_the_context_unless_the_model_has_a_table_of_positions():
    theirs, ids = stock_folder("qwen3"), torch.tensor([list(PASSAGE.encode())])
    Path("my.txt").write_text(PASSAGE)
    command = ["eval", "--init_from=stock", "--dataset=my.txt", "--split=all"]
    result = ok(*command, "--block_size=400")
    assert result.json["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), rel=1e-5)
    assert "beyond the 48 tokens" in result.err and "block_size <= 16384" in refused(*command, "--block_size=16385")
    stock_folder("gpt2")
    assert "table of 48 positions" in refused(*command, "--block_size=49")


def test_bits_per_byte_count_bytes_and_not_characters(trained):
    found, val = ok("eval", f"--out_dir={trained}").json, prose()[int(len(prose()) * 0.9) + 1 :]
    assert found["bpb"] == pytest.approx(found["loss"] * len(val) / len(val.encode()) / math.log(2))


def test_tasks_equal_scoring_one_example_at_a_time(trained):
    source = load_saved(str(trained))
    model, lines = source.build(GPT).eval(), [line[:-1] for line in prose(60, 5).splitlines() if " " in line]

    def score(context, ending):
        ids, n = torch.tensor(source.tokenizer.encode(f"{context} {ending}"))[-33:].long(), len(ending) + 1
        log_p = model(ids[None, :-1])[0, -n:].log_softmax(-1)
        return log_p.gather(1, ids[-n:, None]).sum().item(), torch.equal(log_p.argmax(-1), ids[-n:])

    def task(name, records, *flags):
        Path("task.jsonl").write_text("\n".join(map(json.dumps, records)))
        return ok("eval", f"--out_dir={trained}", f"--task={name}", "--task_file=task.jsonl", *flags).json

    pairs = [line.rsplit(" ", 1) for line in lines]
    log_p, right = zip(*(score(*pair) for pair in pairs[:30]), strict=True)
    assert 0 < sum(right) < 30
    expected = {"accuracy": sum(right) / 30, "perplexity": math.exp(-sum(log_p) / 30), "examples": 30}
    assert task("lambada", [{"text": line} for line in lines], "--limit=30") == pytest.approx(expected, rel=1e-4)
    found = task("choices", [{"ctx": ctx, "endings": ["a", word + " the queen"], "label": "1"} for ctx, word in pairs])
    scores = [(score(ctx, "a")[0], score(ctx, word + " the queen")[0], len(word) + 10) for ctx, word in pairs]
    assert found["accuracy"] == sum(b > a for a, b, _ in scores) / len(pairs)
    assert found["accuracy_norm"] == sum(b / n > a for a, b, n in scores) / len(pairs) != found["accuracy"]
    assert "line 1: not a lambada example" in refused("eval", "--task=lambada", "--task_file=task.jsonl")


@pytest.mark.parametrize("label", [1.5, -1, 2, math.inf, None])
def test_a_label_that_is_not_the_index_of_an_ending_is_refused(label):
    Path("task.jsonl").write_text(json.dumps({"ctx": "the", "endings": ["king", "queen"], "label": label}))
    assert "line 1: not a choices example" in refused("eval", "--task=choices", "--task_file=task.jsonl")


@pytest.mark.parametrize("in_template", [True, False])
def test_choices_are_asked_in_a_chat_models_template(in_template):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, nats = chat_folder("llama"), 0
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    records = [{"ctx": "the king", "endings": ["went", "a boat"], "label": label} for label in (0, 1)]
    asked = tokenizer.apply_chat_template(chat("the king"), add_generation_prompt=True).input_ids
    prompt = asked if in_template else tokenizer("the king").input_ids
    for ending in records[0]["endings"]:
        ids = tokenizer(ending if in_template else f" {ending}", add_special_tokens=False).input_ids
        labels = torch.tensor([[-100] * len(prompt) + ids])
        nats += theirs(torch.tensor([prompt + ids]), labels=labels).loss.item() * len(ids)
    flags = [
        "--task=choices",
        f"--task_file={write_records('task.jsonl', records)}",
        *["--chat=false"] * (not in_template),
    ]
    assert math.log(ok("eval", f"--init_from={folder}", *flags).json["perplexity"]) == pytest.approx(nats / 2)


def test_exact_scores_the_first_line_of_a_plain_models_greedy_answer():
    Path("my.txt").write_text("one: a\ntwo: bb\n" * 200)
    ok("train", *TINY, "--dataset=my.txt", "--max_iters=40", "--eval_interval=40")
    records = [{"q": q, "a": a} for q, a in [("one:", "a"), ("two:", "bb"), ("two:", "b"), ("one:", "a\ntwo: bb")]]
    flags = ["--task=exact", f"--task_file={write_records('task.jsonl', records)}"]
    found = ok("eval", *flags, "--prompt_key=q", "--response_key=a").json
    assert (found["accuracy"], found["examples"]) == (3 / 4, 4)
    assert "needs a prompt and a response" in refused("eval", *flags, "--text_key=q")
