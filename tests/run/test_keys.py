"""A key that is set takes effect or is refused, and the record says what ran."""

import json
import math
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from helpers import TINY, call, ok, prose, recorded, refused, rows, saved_steps, state

import train
from model import GPTConfig
from steadygpt.cli import build, keys_marked, keys_of
from steadygpt.device import Device
from steadygpt.keys import DataSettings
from steadygpt.optim import adamw as adamw_module
from steadygpt.run.resume import changed_settings
from steadygpt.run.run_dir import config_text
from steadygpt.settings import Facts, read_command, resolve

RUN = Path("out/my")


def table(text):
    return dict(pair.split("=") for pair in text.split())


# For each key a value other than the first run's, by where its effect shows.
LEARNING = table(
    """dataset=other.txt tokenizer=byte val_fraction=0.3 val_dataset=other.txt encoding=latin-1 documents=line
    batch_size=2 gradient_accumulation_steps=2 arch=gpt2 size=small n_layer=2 n_head=1 n_embd=16 block_size=16
    n_kv_head=1 head_dim=8 mlp_width=8 dropout=0.3 bias=true qk_norm=false embed_norm=false tie_embeddings=true
    rope_theta=10 norm_eps=0.1 seed=7 optimizer=adamw learning_rate=0.01 embedding_lr_scale=1 head_lr_scale=1
    weight_decay=2 beta1=0.1 beta2=0.5 grad_clip=0.01 max_iters=6 epochs=0.1 schedule=cosine decay_lr=false
    warmup_iters=3 lr_decay_iters=9 decay_fraction=0.2 min_lr=0.02 dtype=bfloat16"""
)
FILES = table(
    """data_dir=elsewhere eval_interval=1 eval_iters=1 final_eval_tokens=32 log_interval=4 checkpoint_interval=1
    checkpoint_minutes=1e-9 keep_checkpoints=1 keep_every=3"""
)
IDLE = table(  # in this run
    """text_key=a prompt_key=a response_key=a batching=packed exact_gelu=true lora_rank=2 parallel=fsdp backend=nccl
    wandb_project=a wandb_run_name=a special_tokens=true device=cuda:99 ngram=3 ngram_rows=64 ngram_dropout=0.1
    ngram_lr_scale=1 ngram_weight_decay=1"""
)
# These leave the same results, and tests of their own show that they act.
UNSEEN = table("index_dtype=int32 activation_checkpointing=true always_save_checkpoint=false plain_path=true")
ELSEWHERE = {"compile", "wandb_log", "out_dir", "init_from", "checkpoint", "overwrite", "stop_at", "eval_only"}
ELSEWHERE |= {"dry_run", "profile", "minutes", "final_eval_from", "best_by", "sample_interval", "vocab_size"}
CHANGES = LEARNING | FILES | IDLE | UNSEEN
END_TO_END = ["learning_rate", "n_embd", "dataset", "eval_interval", "wandb_project"]  # one of each kind
FIRST = dict(flag[2:].split("=") for flag in TINY) | {"n_layer": 1, "max_iters": 4, "eval_interval": 2}


def outcome(folder):
    return state(folder), rows(folder, "step"), saved_steps(folder), Path("elsewhere").exists()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run stopped half-way, and the same run finished."""
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("my.txt").write_text(prose(), encoding="utf-8")
        Path("other.txt").write_text(prose(seed=1), encoding="utf-8")
        Path("first.yaml").write_text(yaml.safe_dump(FIRST | {"dataset": str(folder / "my.txt")}))
        ok("train", "first.yaml", "--out_dir=stopped", "--stop_at=2")
        ok("train", "first.yaml", "--out_dir=finished")
    return folder


def copy_here(runs):
    """Without their code records, which are most of the files."""
    shutil.copytree(runs, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("steadygpt", "configs"))


def test_every_key_is_tried():
    assert CHANGES.keys() | ELSEWHERE == keys_of(*train.GROUPS).keys()


def resolved(*arguments):
    """What a command asks for, its settings and their facts, on made-up data of 200 rows."""
    asked = read_command(arguments, train.GROUPS, None)
    device, data = build(Device, asked), build(DataSettings, asked)
    facts = Facts(
        GPTConfig, train.Recipe, device, 1, math.inf, {}, data=data, vocab_size=30, rows_per_epoch=lambda *_: 200
    )
    return asked, resolve(asked, facts), facts


@pytest.mark.parametrize("key", sorted(CHANGES.keys() - {"prompt_key", "response_key"}))  # which go together
def test_a_key_is_resolved_counts_as_a_change_and_works_on_top_of_a_runs_config(key):
    Path("first.yaml").write_text(yaml.safe_dump(FIRST))
    first_asked, first_cfg, _ = resolved("first.yaml")
    flag = f"--{key}={CHANGES[key]}"
    asked, cfg, facts = resolved("first.yaml", flag)
    assert cfg.to_dict()[key] == asked[key] != first_cfg.to_dict()[key]

    changes = changed_settings(first_cfg.to_dict(), cfg, asked, facts)
    assert (key in changes) == (key not in keys_marked("free", train.GROUPS))
    assert changes or key not in LEARNING

    Path("config.yaml").write_text(config_text({"asked": first_asked, "pinned": {}, "settings": first_cfg.to_dict()}))
    assert resolved("config.yaml", flag)[1] == cfg


def assert_it_counted(key, result, folder):
    if result.status:
        words = (key, CHANGES[key], {"epochs": "max_iters", "encoding": "not in the vocabulary"}.get(key, key))
        assert result.status == 2 and any(word in result.err for word in words), result.err
    elif key in IDLE:
        assert f"{key} has no effect" in result.err
    else:
        assert recorded(folder)[key] == pytest.approx(
            yaml.safe_load(CHANGES[key].replace("1e-9", "1.0e-9"))
        ) or key.endswith("dataset")
        if key in LEARNING:
            assert state(folder)[0] != state("finished")[0]
        elif key in FILES:
            assert outcome(folder) != (*outcome("finished")[:3], False)


@pytest.mark.slow
@pytest.mark.parametrize("key", CHANGES)
def test_a_key_has_its_effect_on_a_resume_and_on_a_new_run(first, key):
    copy_here(first)
    flag = f"--{key}={CHANGES[key]}"
    assert_it_counted(key, call("train", "--init_from=resume", flag, "--out_dir=stopped"), "stopped")
    assert_it_counted(key, call("train", "finished/config.yaml", flag, "--out_dir=on_top"), "on_top")


@pytest.mark.parametrize("key", END_TO_END)
def test_a_key_counts_on_the_same_command_on_a_resume_and_on_a_runs_config(first, key):
    copy_here(first)
    flag = f"--{key}={CHANGES[key]}"
    shutil.copytree("stopped", "again")
    assert_it_counted(key, call("train", "first.yaml", flag, "--out_dir=again"), "again")
    assert_it_counted(key, call("train", "--init_from=resume", flag, "--out_dir=stopped"), "stopped")
    on_top = call("train", "finished/config.yaml", flag, "--out_dir=on_top")
    assert_it_counted(key, on_top, "on_top")
    if on_top.status == 0:  # it is the very run that the first command would have been
        ok("train", "first.yaml", flag, "--out_dir=direct", "--stop_at=1")
        assert recorded("on_top") | {"out_dir": "direct"} == recorded("direct")


@pytest.mark.parametrize("command", ["--init_from=resume --out_dir=stopped", "finished/config.yaml --out_dir=on_top"])
@pytest.mark.parametrize("plain", [False, True])
def test_plain_path_decides_which_adamw_runs(first, command, plain):
    """The weights can't tell: on some CPUs the two round alike."""
    copy_here(first)
    with mock.patch.object(adamw_module, "adamw", wraps=adamw_module.adamw) as adamw:
        ok("train", *command.split(), f"--plain_path={plain}")
    assert {used.kwargs["fused"] for used in adamw.call_args_list} == {not plain}


@pytest.mark.parametrize(("was", "now"), [("char", "bpe:300"), ("byte", None)])
def test_another_tokenizer_is_refused(text, was, now):
    ok("train", *TINY, text, f"--tokenizer={was}", "--stop_at=4")
    assert f"tokenizer: {was} -> " in refused("train", *TINY, text, *([f"--tokenizer={now}"] if now else []))
    assert recorded(RUN)["tokenizer"] == was


def test_a_pretrained_models_shape_and_tokenizer_stand_and_the_record_says_so(text, trained):
    flags = [text, f"--init_from={trained}", "--max_iters=3"]
    ok("train", *flags, "--stop_at=1")
    said = ok("train", *flags, "--tokenizer=byte", "--n_layer=5").err
    assert "tokenizer has no effect" in said and "n_layer has no effect" in said
    assert (recorded(RUN)["tokenizer"], recorded(RUN)["n_layer"]) == (None, 2)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["a flag", "an edit"])
def test_a_longer_run_from_a_config_follows_its_own_length(text, by):
    ok("train", *TINY, text)
    path = RUN / "config.yaml"
    if by == "an edit":
        path.write_text(path.read_text().replace("max_iters: 12", "max_iters: 20"), "utf-16", newline="\r\n")
    assert "warning" not in ok("train", path, *["--max_iters=20"] * (by == "a flag"), "--out_dir=longer").err
    ok("train", *TINY, text, "--max_iters=20", "--out_dir=direct")
    assert rows("longer")[-1]["lr"] > 0 and state("longer") == state("direct")
    larger = ["--size=small", "--batch_size=1", "--dry_run=true"]
    plan = ok("train", path, *larger, "--out_dir=larger").json
    assert plan["parameters"] == ok("train", text, *larger, "--out_dir=larger").json["parameters"]


def test_a_value_that_was_set_or_edited_stays_and_a_dead_schedule_is_named(text):
    ok("train", *TINY, text, "--lr_decay_iters=12")
    config = RUN / "config.yaml"
    config.write_text(config.read_text().replace("# weight_decay: 0.1", "weight_decay: 0.5"))
    assert "nothing is learnt after step 12" in ok("train", config, "--max_iters=14", "--out_dir=new").err
    assert recorded("new")["weight_decay"] == 0.5


def test_a_resumed_runs_config_gives_the_values_that_it_ended_with(text):
    ok("train", text, "--n_embd=16", "--max_iters=2", "--eval_iters=1", "--stop_at=1")
    (RUN / "run.json").write_text("")  # which is written again
    ok("train", "--init_from=resume", "--block_size=16", "--schedule=cosine")
    ok("train", RUN / "config.yaml", "--out_dir=again")
    assert recorded("again") == recorded(RUN) | {"out_dir": "again"}


def test_a_size_that_is_overruled_is_named(text):
    assert "size has no effect" in ok("train", *TINY, text, "--size=medium", "--dry_run=true").err


def test_changes_that_leave_no_step_to_take_are_refused(text):
    ok("train", *TINY, text, "--stop_at=8")
    assert "Set --max_iters above 8" in refused("train", "--init_from=resume", "--max_iters=5")
    ok("train", *TINY, text)
    assert "Set --max_iters above 12" in refused("train", "--init_from=resume", "--learning_rate=0.5")
    assert "Set --max_iters above 12" in refused("train", f"--init_from={RUN}", "--checkpoint=12", "--out_dir=new")
    ok("train", f"--init_from={RUN}", "--checkpoint=12", "--out_dir=new", "--max_iters=14")
    assert saved_steps("new") == [14]


def test_the_loss_scale_doesnt_outlive_float16(text):
    ok("train", *TINY, text, "--out_dir=whole")
    ok("train", *TINY, text, "--dtype=float16", "--stop_at=6")
    ok("train", "--init_from=resume", f"--out_dir={RUN}", "--dtype=float32")
    assert rows(RUN)[6]["grad_norm"] == pytest.approx(rows("whole")[6]["grad_norm"], rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("records", [4, 40, 400])
def test_fine_tuning_makes_at_most_three_passes(records):
    Path("qa.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{i}?", "response": f"it is {i}"}) + "\n" for i in range(records))
    )
    ok("train", *TINY, "--dataset=qa.jsonl", "--tokenizer=byte", "--stop_at=1", "--block_size=64", "--out_dir=base")
    assert 2 < ok("train", "--init_from=base", "--dataset=qa.jsonl", "--dry_run=true").json["passes"] <= 3
