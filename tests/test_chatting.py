"""A chat model from fine-tuning to a conversation and to both exports."""

import io
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from chat_models import KINDS, chat, chat_folder
from helpers import ROOT, TINY, llama_server, needs_llama_cpp, ok, prose, state, write_records

import sample
import steadygpt
from steadygpt.convert.load import load_saved

# The answer depends on the question, on the turn and on the system prompt.
CHATS = [
    chat("king", "the sea", "again", "the boat"),
    chat("queen", "a café", "again", "crêpes"),
    chat("king", "42", system="count"),
]
GREEDY = ["--temperature=0", "--max_new_tokens=30"]
ASKED = [(messages[:i], messages[i]["content"]) for messages in CHATS for i in (-3, -1) if -i < len(messages)]


@pytest.fixture(scope="module", params=["llama", "qwen", "ours"])
def tuned(request, tmp_path_factory):
    """A run that has learnt those chats by heart, and what its answers start with."""
    folder = tmp_path_factory.mktemp("tuned")
    data = write_records(folder / "talk.jsonl", [{"messages": messages} for messages in CHATS])
    val = write_records(folder / "other.jsonl", [{"messages": chat("boat", "the king")}])
    flags = [f"--dataset={data}", f"--val_dataset={val}", f"--data_dir={folder}", f"--out_dir={folder}/run"]
    flags += ["--max_iters=150", "--eval_interval=150", "--dtype=float32", "--batch_size=5"]
    if request.param == "ours":
        flags += ["--tokenizer=bpe:290", "--n_layer=1", "--n_embd=32", "--n_head=2", "--block_size=128"]
    else:
        flags += [f"--init_from={chat_folder(request.param, folder=folder / 'chat')}", "--learning_rate=0.02"]
    ok("train", *flags)
    return folder / "run", "<think>\n\n</think>\n\n" if request.param == "qwen" else ""


def talk(lines, *flags):
    with mock.patch("sys.stdin", io.StringIO(lines)):
        return ok("sample", "--chat", *flags)


@pytest.mark.slow
def test_sample_py_and_the_api_answer(tuned):
    run, lead = tuned
    flags = [f"--out_dir={run}", *GREEDY]
    assert ok("sample", *flags, "--chat", "--start=queen").out == f"{lead}a café\n"
    Path("system.txt").write_text("count")
    assert ok("sample", *flags, "--chat", "--start=king", "--system=FILE:system.txt").out == f"{lead}42\n"
    plain = ok("sample", *flags, "--start=queen", "--num_samples=1", "--json")
    assert plain.json["completion"] == f"{lead}a café" and "--chat" in plain.err
    lm, options = steadygpt.load(run), {"temperature": 0, "max_new_tokens": 30}
    assert lm.generate([messages for messages, _ in ASKED], **options) == [lead + told for _, told in ASKED]
    assert lm.generate(chat("queen"), **options) == lm.generate(["queen"], **options)[0] == f"{lead}a café"
    with pytest.raises(steadygpt.BadInput, match="role of"):
        lm.generate([{"role": "pirate", "content": "a"}])


def test_the_exact_task_wants_the_whole_answer(tuned):
    records = [{"messages": messages} for messages in CHATS] + [{"prompt": "queen", "response": "a caf"}]
    flags = [f"--out_dir={tuned[0]}", "--task=exact", f"--task_file={write_records('task.jsonl', records)}"]
    assert ok("eval", *flags).json["accuracy"] == ok("eval", *flags, "--quantize=int8").json["accuracy"] == 3 / 4


def test_the_exports_answer_alike_and_keep_what_the_model_came_with(tuned):
    from transformers import AutoTokenizer, pipeline

    run, lead = tuned
    ok("export", f"--out_dir={run}", "--to=hf")
    write = pipeline("text-generation", "hf", device="cpu")
    found = write([messages for messages, _ in ASKED], batch_size=5, do_sample=False, max_new_tokens=30)
    assert [texts[0]["generated_text"][-1]["content"] for texts in found] == [lead + told for _, told in ASKED]
    if (first := run.with_name("chat")).exists():
        came = AutoTokenizer.from_pretrained(first)
        assert came.special_tokens_map.items() <= write.tokenizer.special_tokens_map.items()
        assert (came.chat_template, came("a b")) == (write.tokenizer.chat_template, write.tokenizer("a b"))
        ends = json.loads((first / "generation_config.json").read_bytes())["eos_token_id"]
        assert sorted(write.model.generation_config.eos_token_id) == sorted(ends)
        assert write.model.config.max_position_embeddings == 512


@needs_llama_cpp
def test_llama_cpp_answers_alike(tuned):
    run, _ = tuned
    ok("export", f"--out_dir={run}", "--to=my.gguf")
    with llama_server("my.gguf") as ask:
        for messages, told in ASKED:
            found = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)
            assert found["usage"]["prompt_tokens"] == len(load_saved(str(run)).tokenizer.encode_chat(messages))
            assert found["choices"][0]["message"]["content"].endswith(told)
            assert found["choices"][0]["finish_reason"] == "stop"


@pytest.mark.slow
@pytest.mark.parametrize("tuned", ["llama"], indirect=True)
def test_a_conversation_in_a_terminal(tuned):
    ours, theirs = pytest.importorskip("pty", exc_type=ImportError).openpty()
    command = [sys.executable, ROOT / "sample.py", f"--out_dir={tuned[0]}", "--chat", *GREEDY]
    environment = os.environ | {"PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, env=environment) as process:

        def until_prompt():
            shown = b""
            while not shown.endswith(b"> ") and select.select([ours], [], [], 120)[0]:
                shown += os.read(ours, 999)
            return shown.decode()

        try:
            until_prompt()
            for line, answer in [("queen", "a café"), ("again", "crêpes")]:
                os.write(ours, f"{line}\n".encode())
                assert answer in until_prompt()
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours), os.close(theirs)


@pytest.mark.parametrize("tuned", ["llama"], indirect=True)
def test_a_long_conversation_forgets_its_oldest_turns_and_ctrl_c_stops_one_reply(tuned):
    prompts, complete = [], sample.complete

    def watched(model, tokenizer, prompt, *rest, **named):
        prompts.append(tokenizer.decode(prompt))
        yield from complete(model, tokenizer, prompt, *rest, **named)
        if len(prompts) == 1:
            raise KeyboardInterrupt

    with mock.patch.object(sample, "complete", watched):
        result = talk("FIRST\n\n" + f"{'x' * 90}\n" * 5, f"--out_dir={tuned[0]}", "--system=RULE", *GREEDY)
    assert len(prompts) == 6 and "oldest exchange is forgotten" in result.err and "warning" not in result.err
    assert "FIRST" in prompts[1] and "FIRST" not in prompts[-1] and "RULE" in prompts[-1]


def test_a_plain_model_takes_a_prompt_at_a_time(trained):
    flags = [f"--out_dir={trained}", *GREEDY]
    result = talk("the king\n§\na boat\n", *flags, "--system=a")
    alone = [ok("sample", *flags, "--num_samples=1", f"--start={text}") for text in ("the king", "a boat")]
    assert result.out == alone[0].out + alone[1].out and "--chat" not in alone[0].err
    assert "not in the vocabulary" in result.err and "system has no effect" in result.err


def test_an_instruct_model_without_chat_continues_text_and_gives_a_hint():
    result = ok("sample", f"--init_from={chat_folder('llama')}", "--start=the", "--num_samples=1", *GREEDY)
    assert result.out.startswith("the") and "Add --chat" in result.err and "plain text" in result.err


def test_sampling_stops_at_every_end_token():
    tokenizer = load_saved(chat_folder("llama")).tokenizer
    for end in KINDS["llama"][2]:
        completion = sample.Completion(tokenizer, [])
        completion.add(end)
        assert completion.finish == "end_of_text"


@pytest.mark.slow
def test_a_template_outlives_training_on_plain_text_and_a_resume(tuned):
    Path("my.txt").write_text(prose(), encoding="utf-8")
    flags = [*TINY, "--dataset=my.txt", "--max_iters=2", f"--init_from={tuned[0]}"]
    ok("train", *flags, "--out_dir=whole")
    ok("train", *flags, "--stop_at=1")
    ok("train", *flags)
    ok("export", "--to=hf")
    before, after = load_saved(str(tuned[0])).tokenizer, load_saved("hf").tokenizer
    end_of_text = before.special_names[before.eot]
    named = before.named or {"bos_token": end_of_text, "eos_token": end_of_text}  # ours, which names none itself
    named = {"pad_token": end_of_text} | named
    assert (after.chat, after.named, after.ends) == (before.chat, named, before.ends)
    assert after.template is None and state("out/my") == state("whole")
