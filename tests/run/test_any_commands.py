"""Run folders under random commands, each in a process of its own. The checks read the files, and use none of the
package's code. COMMANDS and SEED in the environment choose how many, and which."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import random
import re
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import pytest
import yaml
from helpers import TINY, merged, ok, prose, recorded

import model
import train
from steadygpt.errors import exit_status

BASE = [*TINY, "--dataset=my.txt", "--n_layer=1", "--max_iters=6", "--eval_interval=2"]
CHANGES = [
    {"learning_rate": 0.01},
    {"learning_rate": 0.3},
    {"eval_iters": 1},
    {"eval_iters": 3},
    {"block_size": 16},
    {"keep_checkpoints": 1},
    {"keep_checkpoints": 9},
    {"seed": 5},
    {"tokenizer": "byte"},
    {"val_fraction": 0.2},
]
# A mishap comes at the n-th change to the disk or, for a bug, at the n-th pass through the model.
MISHAPS = ["SIGKILL", "SIGKILL", "SIGHUP", "full disk", "bug"]
WRITES = {"os.rename", "os.remove", "os.rmdir", "os.truncate", "os.mkdir"}
BUG = 70  # the status after a traceback
seen = Counter()


def arrange(kind, when):
    count = itertools.count()

    def on_write(event, arguments):
        in_a_run = event in WRITES and str(arguments[0]).startswith(("a/", "b/")) and "/code/" not in str(arguments[0])
        if in_a_run and next(count) == when:
            if kind == "full disk":
                raise OSError(errno.ENOSPC, "No space left on device")
            os.kill(os.getpid(), getattr(signal, kind))

    def forward(self, *arguments, whole=model.GPT.forward):
        if len(arguments[0]) > 2 and next(count) == when:  # the check of the first batch takes two rows at most
            raise ZeroDivisionError("a planted bug")
        return whole(self, *arguments)

    if kind == "bug":
        model.GPT.forward = forward
    else:
        sys.addaudithook(on_write)


def in_a_process(flags, mishap):
    if not (child := os.fork()):
        status = BUG
        try:
            sys.stdout = sys.stderr = open("log", "w", buffering=1)  # noqa: SIM115
            os.dup2(sys.stderr.fileno(), 2)
            train.preview = lambda *_: None
            if mishap:
                arrange(*mishap)
            status = exit_status(lambda: train.main(merged(flags)))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), Path("log").read_text()


def manifests(run):
    """Oldest first."""
    found = [json.loads(path.read_bytes()) for path in Path(run).glob("checkpoints/step_*[0-9]/manifest.json")]
    return sorted(found, key=step_of)


def step_of(manifest):
    return manifest["progress"]["step"]


def is_final(manifest):
    return step_of(manifest) == manifest["settings"]["max_iters"]


def weights_of(manifest):
    return manifest["id"], manifest["files"]["model.safetensors"]


def windows_of(manifest):
    return manifest["data"], manifest["progress"]["eval_rows"], manifest["settings"]["block_size"]


def everything():
    return {run: manifests(run) for run in {path.parent for path in Path().rglob("checkpoints")}}


def newest(runs):
    """By the run's id, since a mishap can leave a run half moved aside."""
    return {saved["id"]: saved for saved in sorted(itertools.chain(*runs.values()), key=step_of)}


def check_nothing_went_unannounced(before, said):
    after = everything()
    newest_before, newest_after = newest(before), newest(after)
    survivors = {weights_of(manifest) for run in after.values() for manifest in run}
    for run, saved in before.items():
        for manifest in saved:
            then, now = newest_before[manifest["id"]], newest_after.get(manifest["id"])
            is_best = step_of(manifest) == then["progress"]["best_step"]
            if weights_of(manifest) in survivors or not (is_best or is_final(manifest)):
                continue
            home = Path(run.parts[0])
            if after.get(home) and after[home][-1] is now:  # the run goes on, so a better one must have come
                assert not is_final(manifest) and windows_of(now) == windows_of(then)
                assert now["progress"]["best_value"] < then["progress"]["best_value"]
                seen["bests beaten"] += 1
                continue
            assert f"deleting {run if run != home else home / 'replaced'}" in said
            successor, losses = after[home][-1], [row["val_loss"] for row in rows_of(home) if "val_loss" in row]
            assert is_final(successor) and successor["id"] != manifest["id"] and losses[-1] < losses[0] + 0.5
            seen["results deleted, and announced"] += 1


def rows_of(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def check_the_record(run, ended_well):
    saved = manifests(run)
    for manifest in saved:
        for name, digest in manifest["files"].items():
            content = Path(run, f"checkpoints/step_{step_of(manifest)}", name).read_bytes()
            assert hashlib.sha256(content).hexdigest() == digest
    if not saved:
        return
    last, summary, config = saved[-1], json.loads(Path(run, "run.json").read_bytes()), read_config(run)
    # A mishap may come between a save and its records, and another may then leave the run half moved aside.
    moved = [m for place in Path(run).glob("replaced/*") for m in manifests(place) if m["id"] == last["id"]]
    described = saved[-1:] if ended_well else saved + moved
    assert any(shaping(config) == shaping(manifest["settings"]) for manifest in described)
    assert any(
        (summary["id"], summary["data"], summary["settings"]) == (m["id"], m["data"], m["settings"]) for m in described
    )
    trained = [row for row in rows_of(run) if "loss" in row]
    assert [row["step"] for row in trained] == list(range(1, len(trained) + 1))
    assert len(trained) == step_of(last) if ended_well else len(trained) >= step_of(last)
    rate, length = last["settings"]["learning_rate"], last["settings"]["max_iters"]
    assert trained[step_of(last) - 1]["lr"] == pytest.approx(rate * min(1, (length - step_of(last) + 1) / length / 0.7))
    if ended_well and is_final(last):
        assert [row["step"] for row in rows_of(run) if "val_loss" in row].count(step_of(last)) == 1


def read_config(run):
    """With the values that stand in it as comments."""
    return yaml.safe_load(re.sub(r"(?m)^# (?=\w+: )", "", Path(run, "config.yaml").read_text()))


def shaping(values):
    return {key: values[key] for key in ("learning_rate", "max_iters", "eval_iters", "block_size", "seed", "tokenizer")}


def any_command(chance):
    """Its kind, its folder, its fixed flags and the values that it sets."""
    run, other = chance.sample(["a", "b"], 2)
    kinds = ["start", "stop", "resume", "extend", "extend on more data", "branch", "overwrite"]
    (kind,) = chance.choices(kinds, [1, 1, 2, 3, 1, 2, 2]) if manifests(run) else [chance.choice(["stop", "overwrite"])]
    values, flags = dict(chance.choice(CHANGES)) if chance.random() < 0.6 else {}, ["--init_from=resume"]
    if kind in ("start", "stop", "overwrite"):
        flags = BASE
    if kind == "stop" or chance.random() < 0.3:
        values["stop_at"] = chance.randint(1, 4) + (0 if flags == BASE else step_of(manifests(run)[-1]))
    if kind.startswith("extend"):
        values["max_iters"] = manifests(run)[-1]["settings"]["max_iters"] + chance.randint(1, 8)
    if kind == "extend on more data":
        with open("my.txt", "a", encoding="utf-8") as file:
            file.write("the queen went to sea.\n")
    if kind == "branch":
        flags, step = [f"--init_from={other}"], chance.choice([step_of(saved) for saved in manifests(other)] or [1])
        values |= {"checkpoint": step, "max_iters": step + chance.randint(0, 5), "overwrite": True}
    if kind == "overwrite":
        values |= {"overwrite": True} | ({"learning_rate": 3e4} if chance.random() < 0.25 else {})
    return kind, run, flags, values


def check_command(kind, run, flags, values, mishap):
    before = everything()
    command = [*flags, *(f"--{key}={value}" for key, value in values.items()), f"--out_dir={run}"]
    status, said = in_a_process(command, mishap)
    print(*command[len(BASE) * (flags == BASE) :], mishap, status, said, sep=" ", file=sys.stderr)
    seen.update(["commands", kind, f"status {status}"])
    assert status in (0, 2) or mishap or "diverged" in said
    assert said.count("Traceback") == said.count("ZeroDivisionError: a planted bug")
    check_nothing_went_unannounced(before, said)
    for folder in "ab":
        check_the_record(folder, ended_well=folder == run and status == 0)
    earlier, saved = before.get(Path(run), []), manifests(run)
    if status == 2 and not mishap:
        assert everything() == before
    if status == 0 and saved != earlier:
        lasting = {key: value for key, value in values.items() if key not in ("stop_at", "overwrite", "checkpoint")}
        assert recorded(run).items() >= lasting.items()
    if status in (128 + signal.SIGHUP, BUG) and saved and ("continuing" in said or "val_loss" in said):
        assert step_of(saved[-1]) == rows_of(run)[-1]["step"]
    if earlier and not values.get("overwrite") and "keep_checkpoints is now" not in said:
        assert len(saved) >= min(len(earlier), earlier[-1]["settings"]["keep_checkpoints"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_no_commands_lose_a_result_or_falsify_the_record(text, tmp_path, capsys):
    ok("train", *BASE, "--out_dir=first")  # imports what each command would
    chance = random.Random(int(os.environ.get("SEED", 0)))
    for number in range(int(os.environ.get("COMMANDS", 40))):
        if number % 40 == 0:  # fresh folders
            os.chdir(tempfile.mkdtemp(dir=tmp_path))
            Path("my.txt").write_text(prose(100), encoding="utf-8")
        mishap = (chance.choice(MISHAPS), chance.randrange(chance.choice([8, 30]))) if chance.random() < 0.5 else None
        check_command(*any_command(chance), mishap)
    with capsys.disabled() if "COMMANDS" in os.environ else contextlib.nullcontext():
        print(dict(sorted(seen.items())))
    assert all(seen[what] for what in ("status 0", "status 2", "status -9", "results deleted, and announced"))
