"""A chat's ids are those that transformers gives, and the loss counts the responses."""

import copy
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from chat_models import INSTRUCT, KINDS, QWEN, chat, chat_folder
from helpers import ROOT, documents_of, ok, refused, write_records
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from steadygpt.convert.load import HUB_FILES, load_saved
from steadygpt.data.chat_template import BREAK, KEEP, render_template
from steadygpt.data.dataset import open_dataset
from steadygpt.data.hub import hub_folder
from steadygpt.data.model_tokenizer import folder_tokenizer
from steadygpt.data.template_process import render_within_limits, start_process
from steadygpt.keys import DataSettings

PARTS = ["the", " king", "é", "'s", " ", "  ", "\n", "\n\n", "42", ".", "<", "|>", "{{ 1 }}", "user", "{}", '"']
WORDS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=6).map("".join).filter(str.strip)
EXCHANGES = st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3)
CHATS = st.builds(lambda pairs, system: chat(*sum(pairs, ()), system=system), EXCHANGES, st.none() | WORDS)
NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m.content + eos_token }}{% endfor %}"
TOOL_CALLS = ROOT / "tests/fixtures/cases/tool_calls.jsonl"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")


@pytest.fixture(scope="module", params=[*KINDS, pytest.param("smol", marks=pytest.mark.hub)])
def pair(request, tmp_path_factory):
    """Our tokenizer and theirs."""
    if request.param == "smol":
        return both(hub_folder(INSTRUCT, HUB_FILES, "model", ""))
    return both(chat_folder(request.param, folder=tmp_path_factory.mktemp("chat")))


def both(folder):
    """Not by AutoTokenizer, which in transformers 5 drops the rule for digits in SmolLM2's tokenizer.json."""
    from transformers import PreTrainedTokenizerFast

    config = json.loads(Path(folder, "config.json").read_bytes())
    return folder_tokenizer(Path(folder), config), PreTrainedTokenizerFast.from_pretrained(folder)


def trained_on(records, tokenizer):
    data = open_dataset(DataSettings(write_records("a.jsonl", records)), tokenizer, whole=True)
    return documents_of(data.val)


def their_ids(theirs, messages, **options):
    return theirs.apply_chat_template(messages, **options)["input_ids"]


@settings(max_examples=4, phases=[Phase.generate])  # each is a whole file, and too slow to shrink
@given(st.lists(CHATS, min_size=15, max_size=15))
def test_chats_have_transformers_ids_and_only_the_responses_count(pair, chats):
    ours, theirs = pair
    chats = [*chats, chat("Hi", "Yo"), chat("Hi", "Yo", "Bye", "\n\nCiao "), chat("Hi", " Yo", system="Be brief")]
    rewrites, expected = ours.chat == QWEN, []
    for messages in chats:
        assert ours.encode_chat(messages[:-1]) == their_ids(theirs, messages[:-1], add_generation_prompt=True)
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for group in [[turn] for turn in turns] if rewrites else [turns]:
            thinking = "<think></think>" if rewrites else ""
            said = "".join(thinking + messages[turn]["content"] + theirs.eos_token for turn in group)
            expected.append((their_ids(theirs, messages[: group[-1] + 1]), said))
    found = trained_on([{"messages": messages} for messages in chats], ours)
    assert [ids for ids, _ in found] == [ids for ids, _ in expected]
    for (_, scored), (_, said) in zip(found, expected, strict=True):
        assert "".join(theirs.decode(scored).split()) == "".join(said.split())


@pytest.mark.parametrize("template", [None, NUMBERED])
def test_a_long_chat_is_rendered_in_linear_time_to_the_same_tokens(pair, template, monkeypatch):
    ours = copy.copy(pair[0])
    ours.chat = template or ours.chat
    messages = chat(*(f"{who} {i}" for i in range(16) for who in ("ask", " tell")), system="Be brief")
    messages[2]["weight"] = messages[20]["weight"] = 0
    with mock.patch("steadygpt.data.chat_template.render_template", wraps=render_template) as render:
        found = trained_on([{"messages": messages}], ours)
    is_linear = sum(len(call.args[2]) for call in render.call_args_list) < 8 * len(messages)
    assert is_linear == (ours.chat not in (QWEN, NUMBERED))
    shutil.rmtree("data")
    monkeypatch.setattr("steadygpt.data.chat_template.FEW_TURNS", 99)
    assert found == trained_on([{"messages": messages}], ours)


def test_what_is_scored_is_what_follows_the_prompt_in_sampling(pair):
    ours, theirs = pair
    ((ids, scored),) = trained_on([{"prompt": "the king", "response": "went to sea"}], ours)
    prompt = their_ids(theirs, chat("the king"), add_generation_prompt=True)
    assert ids[: len(prompt) + len(scored)] == prompt + scored and scored[-1] == theirs.eos_token_id


def test_a_users_text_never_becomes_a_special_token(pair):
    ours, _ = pair
    names = "".join(ours.specials) + (2 * BREAK + KEEP if ours.byte_level else "")
    found, plain = (trained_on([{"messages": chat(text, text, system=text)}], ours)[0][0] for text in (names, "a"))
    assert [i for i in found if i in ours.special_names] == [i for i in plain if i in ours.special_names]
    assert ours.decode(found).count(names) == 3
    with_names, without = (trained_on([{"prompt": text, "response": "the"}], ours)[0] for text in (names, "a"))
    assert with_names[1] == without[1] and with_names[0][-6:] == without[0][-6:]
    assert ours.encode_chat(chat(names, system=names))[:20] == found[:20]


@pytest.mark.parametrize("kind", ["llama", "qwen"])
def test_tool_calls_are_rendered_where_the_template_has_tools(kind):
    ours, theirs = both(chat_folder(kind))
    record = json.loads(TOOL_CALLS.read_text().partition("\n")[0])
    tools = [{"type": "function", "function": {"name": "LOCATE", "description": "<é>"}}]
    found = trained_on([record | {"tools": json.dumps(tools)}], ours)
    messages, call = record["messages"], record["messages"][1]["tool_calls"][0]["function"]
    call["arguments"], messages[1]["content"] = json.loads(call["arguments"]), ""
    assert found[-1][0] == their_ids(theirs, messages, tools=tools)
    scored = theirs.decode([i for _, targets in found for i in targets])
    assert scored.count(json.dumps(call)) == scored.count("The otter went to the mill.") == 1
    assert scored.count("mill") == 1 and ("<|eom_id|>" in scored) == (kind == "llama")


def test_a_call_that_the_template_drops_is_counted(capsys):
    record = json.loads(TOOL_CALLS.read_text().partition("\n")[0])
    record["messages"][1]["tool_calls"] *= 2
    trained_on([record], both(chat_folder("llama"))[0])
    assert "tool calls that the template leaves out: 1" in capsys.readouterr().err


def test_tool_calls_are_refused_with_their_line_where_it_has_none():
    for flags in ([], [f"--init_from={chat_folder('zephyr')}"]):
        said = refused("train", f"--dataset={TOOL_CALLS}", *flags)
        assert "tool_calls.jsonl, line 1" in said and "uses tools" in said


def test_each_turns_reasoning_is_learnt_though_later_turns_dont_see_it():
    ours, theirs = both(chat_folder("qwen"))
    messages = chat("one", "a", "two", "b")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "FIRST", "SECOND"
    first, second = trained_on([{"messages": messages}], ours)
    assert theirs.decode(first[1]) == "<think>\nFIRST\n</think>\n\na<|im_end|>"
    assert theirs.decode(second[1]) == "<think>\nSECOND\n</think>\n\nb<|im_end|>"
    assert second[0] == their_ids(theirs, messages) and "FIRST" not in theirs.decode(second[0])


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ messages | length }}{% for m in messages %}{{ m.content }}</s>{% endfor %}", "changes the prompt"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no end token"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ cycler.__init__.__globals__.os.mkdir('ran') }}", "unsafe"),
        ("{% if %}", "template fails"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 0.3 seconds"),
        ("{{ 9 ** (9 ** 9) }}", "limit of 0.3 seconds"),
        ("{{ 'a' * 10 ** 6 }}", "10 times as long"),
        pytest.param("{{ messages[0].role | center(10 ** 10) }}", "1 GB of memory", marks=needs_linux),
    ],
)
def test_a_template_that_cant_be_masked_or_run_is_refused(template, said, monkeypatch):
    if "seconds" in said:
        monkeypatch.setattr("steadygpt.data.template_process.MAX_SECONDS", 0.3)
    write_records("a.jsonl", [{"messages": chat(str(i), "b")} for i in range(9)])
    message = refused("train", "--dataset=a.jsonl", f"--init_from={chat_folder('zephyr', template)}")
    assert said in message and "a.jsonl, line 1" in message and not Path("ran").exists()


def test_a_template_runs_only_for_a_chat(text):
    model = f"--init_from={chat_folder('llama')}"
    with mock.patch("steadygpt.data.chat_template.render_template", side_effect=AssertionError):
        ok("sample", model, "--max_new_tokens=2")
        ok("train", model, text, "--documents=line", "--max_iters=1", "--block_size=32")
        ok("eval")
        ok("export", "--to=hf")
        with pytest.raises(AssertionError):
            ok("sample", "--chat", "--start=a")


def test_after_ctrl_c_in_a_template_the_next_chat_gets_its_own_text():
    process = start_process(os.getpid())
    with mock.patch.object(process, "stdout", **{"readline.side_effect": KeyboardInterrupt}):
        pytest.raises(KeyboardInterrupt, render_within_limits, "{{ a }}", {"a": "first"})
    assert render_within_limits("{{ a }}", {"a": "second"}) == "second"


def test_what_a_template_leaves_out_is_named():
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    messages = chat("a", "b", system="Be brief")
    messages[2]["train"] = False
    write_records("a.jsonl", [{"messages": messages}])
    said = ok("eval", "--dataset=a.jsonl", "--split=all", f"--init_from={chat_folder('zephyr', template)}").err
    assert "system messages whose content the template leaves out" in said and "whose train the" in said


def test_a_base_model_stops_at_its_templates_end_token_wherever_the_template_is_kept():
    folder = Path(chat_folder("qwen"))
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"eos_token_id": 0})
    )
    for template in (QWEN, [{"name": "rag", "template": "x"}, {"name": "default", "template": QWEN}]):
        names = {"eos_token": {"content": "<|endoftext|>"}, "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(names))
        tokenizer = load_saved("chat").tokenizer
        assert (tokenizer.chat, tokenizer.ends) == (QWEN, [0])
        tokenizer.encode_chat(chat("a"))
        assert tokenizer.ends == [0, 1]


def test_a_templated_text_gets_no_second_opening_or_end(pair):
    ours, theirs = pair
    text, expected = theirs.apply_chat_template(chat("a", "b"), tokenize=False), their_ids(theirs, chat("a", "b"))
    write_records("a.jsonl", [{"text": text}] * 2)
    data = open_dataset(DataSettings("a.jsonl", special_tokens=True), ours, whole=True)
    opening = [] if expected[0] in ours.special_names else data.tokenizer.opening
    assert documents_of(data.val)[0] == (opening + expected, expected if opening else expected[1:])
    assert data.tokenizer.encode_prompt(text) == opening + expected
