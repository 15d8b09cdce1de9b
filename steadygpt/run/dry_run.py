"""--dry_run: a run's size, compute, memory and seconds. It writes nothing, and downloads only a model's config.json and
any hub tokenizer that --tokenizer names.

Data that is prepared already, or small, is opened as in a real run. Otherwise its tokens are estimated from the files'
sizes, as if it were English with no padding. The seconds come from the FLOPs and one layer's measured speed. They leave
out compiling and communication, and can be off by a factor of two.
"""

from __future__ import annotations

import contextlib
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from steadygpt.convert import from_hf
from steadygpt.convert.load import download_config, hub_repo
from steadygpt.data import sources
from steadygpt.data.dataset import Text, complete_settings, find_text, is_one_text
from steadygpt.data.hub import HubFiles
from steadygpt.data.opening import extension
from steadygpt.data.splits import find_splits
from steadygpt.data.token_files import Dataset, find_token_files, is_prepared
from steadygpt.data.vocabularies import is_built_in, named_tokenizer, needs_no_download
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice
from steadygpt.fast.flops import count_flops
from steadygpt.keys import DataSettings, Settings
from steadygpt.plan.estimates import check_state_fits, estimate_seconds, memory_per_device
from steadygpt.plan.time_budget import choose_tokenizer
from steadygpt.run import resume, start
from steadygpt.run.code_snapshot import CodeSnapshot
from steadygpt.run.resume import Mode, Origin
from steadygpt.run.run_data import data_settings, open_training_data
from steadygpt.settings import Facts, count_steps_per_epoch, step_flops
from steadygpt.urls import redact

if TYPE_CHECKING:
    from model import GPT

QUICK_BYTES = 1 << 25  # the most text that a dry run tokenizes
EXPANSION = {".parquet": 1.6, ".gz": 2.7, ".zst": 3.0, ".xz": 3.5, ".bz2": 3.5}  # bytes of text in a byte of a file
IDS = {"char": 100, "byte": 257, "gpt2": 50257, "r50k": 50257, "p50k": 50281, "cl100k": 100258, "o200k": 200000}


class DatasetSize(NamedTuple):
    """An estimate of a dataset, from only the names and sizes of its files."""

    bytes: float  # of text, or of tokens, in the training files
    held_out: float  # the fraction of that which goes to validation
    is_tokenized: bool
    has_documents: bool


def dry_run(command: dict[str, Any], script: start.Script[Any]) -> dict[str, Any]:
    world = World.from_environment()
    with (
        start.open_folder(command, world, script.groups) as (_, origin),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,  # Windows can't delete open files
    ):
        if origin.mode is Mode.FINE_TUNE:
            read_base_model(origin)
        _, facts = start.gather_facts(origin, world, script, measures_speed=True)
        world.close()
        facts, data = open_or_estimate(origin, facts, Path(scratch))
        cfg, pinned = start.work_out_settings(origin, facts)
        start.check_run(script, origin, cfg, facts, data)
        if checkpoint := origin.checkpoint:
            if data:
                fingerprint = data.fingerprint
            else:  # data that wasn't opened can only be known by its name
                is_same_dataset = redact(cfg.dataset) == checkpoint.manifest["settings"]["dataset"]
                fingerprint = checkpoint.manifest["data"] if is_same_dataset else "unknown"
            changes = resume.check_changes(origin, cfg, facts, fingerprint, CodeSnapshot(script.folder))
            resume.announce_changes(checkpoint, cfg, changes, script.get_lr)

        size = measure_size(start.make_model(script.model_class, origin, cfg, data, shapes_only=True), cfg, facts)
        steps_left = max(0, cfg.max_iters - (checkpoint.progress.step if checkpoint else 0))
        seconds = estimate_seconds(cfg, facts, steps_left)
        size["estimated_seconds"] = round(min(seconds, 60 * cfg.minutes) if origin.length_is_open else seconds, 1)
        if cfg.dataset and not data:
            size["estimated_tokens"] = facts.train_tokens
        if cfg.minutes:
            size["plan"] = checkpoint.manifest["plan"] if checkpoint else pinned
        return size


def measure_size(model: GPT, cfg: Settings, facts: Facts) -> dict[str, Any]:
    try:
        check_state_fits(model, cfg, facts.processes)
    except BadInput as error:
        notice(f"warning: this run would be refused here. {error}")
    return {
        "parameters": sum(p.numel() for p in model.parameters()),
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "steps": cfg.max_iters,
        "tokens_per_step": cfg.rows_per_step * cfg.model.block_size,
        "total_flops": float(cfg.max_iters * count_step_flops(model, cfg)),
        "passes": cfg.max_iters / count_steps_per_epoch(cfg, facts) if cfg.dataset else 0,
        "estimated_gb_per_device": round(memory_per_device(model, cfg, facts.processes) / 1e9, 3),
    }


def count_step_flops(model: GPT, cfg: Settings) -> int:
    """The model is on the meta device, so this fails if it branches on its values, as a mixture of experts does."""
    block_size = cfg.model.block_size
    tokens = torch.zeros(1, block_size, dtype=torch.int64, device="meta")
    try:
        return count_flops(model, (tokens, tokens)).per_token(block_size) * block_size * cfg.rows_per_step
    except Exception:
        notice("note: this model can't run without weights, so total_flops is that of the unedited model.")
        return step_flops(cfg)


def read_base_model(origin: Origin) -> None:
    repo = hub_repo(origin.asked["init_from"])
    if not repo:
        origin.load_weights(origin.asked["init_from"])
        return
    folder = download_config(repo)
    origin.base_model = from_hf.model_config(from_hf.read_config(folder))
    with contextlib.suppress(BadInput):  # the rest of it may not be in the cache
        origin.load_weights(str(folder))


def open_or_estimate(origin: Origin, facts: Facts, scratch: Path) -> tuple[Facts, Dataset | None]:
    """Add the data's size to the facts. Also return the data, if it was opened and not only estimated."""
    settings = data_settings(origin)
    if not settings.dataset:
        name = settings.tokenizer or "byte"
        data = open_training_data(origin, settings) if has_vocabulary(origin, name) else None
        return replace(facts, data=settings, vocab_size=vocabulary_size(origin, name)), data

    has_model = bool(origin.base_model or origin.checkpoint)
    settings = complete_settings(settings, has_model)
    commits = dict(origin.checkpoint.manifest["commits"]) if origin.checkpoint else {}
    names = [name for name in (settings.dataset, settings.val_dataset) if name]
    all_downloaded = all(is_downloaded(name, settings, commits) for name in names)
    size = estimate_size(settings, commits, all_downloaded)
    text = find_text(settings, commits) if all_downloaded else None
    if text:
        counted = text.count_bytes(text.files, limit=QUICK_BYTES)
        size = size._replace(bytes=counted if counted <= QUICK_BYTES else max(counted, size.bytes))
    if start.needs_tokenizer(origin, facts) and not size.is_tokenized:
        settings = replace(settings, tokenizer=choose_tokenizer(origin.asked, facts, size.bytes))

    name = settings.tokenizer or ("gpt2" if size.is_tokenized else "char")
    if all_downloaded and is_quick_to_open(origin, settings, name, text, size):
        data = open_training_data(origin, settings, scratch)
        return start.add_data_facts(facts, data), data
    settings = settings if has_model else replace(settings, tokenizer=name)
    return estimate_facts(replace(facts, data=settings, vocab_size=vocabulary_size(origin, name)), size), None


def is_quick_to_open(origin: Origin, settings: DataSettings, name: str, text: Text | None, size: DatasetSize) -> bool:
    """For data that is on this disk. `name` is the tokenizer's, unless a model brings its own."""
    if not text:
        folder = Path(settings.dataset)
        return (
            is_prepared(folder)
            or (folder / "meta.pkl").is_file()
            or bool(settings.vocab_size)
            or needs_no_download(name)
        )
    if has_vocabulary(origin, name) and size.bytes + text.count_bytes(text.val_files, QUICK_BYTES) <= QUICK_BYTES:
        return True
    tokenizer = origin.tokenizer() or (None if origin.base_model else name)
    return bool(tokenizer and text.find_in(Path(settings.data_dir, "prepared"), tokenizer, name))


def has_vocabulary(origin: Origin, name: str) -> bool:
    if origin.base_model or origin.checkpoint:
        return bool(origin.weights or origin.checkpoint)
    return needs_no_download(name)


def estimate_facts(facts: Facts, size: DatasetSize) -> Facts:
    """In English, a token is about 2 bytes with a vocabulary of 512, 3.1 with 4,096, and 4.4 with GPT-2's."""
    text_per_token = 1.0 if facts.vocab_size <= IDS["byte"] else 0.36 * math.log2(facts.vocab_size) - 1.2
    stored_per_token = 2 if facts.vocab_size <= 1 << 16 else 4
    all_tokens = size.bytes / (stored_per_token if size.is_tokenized else text_per_token)
    tokens = round(all_tokens * (1 - size.held_out))
    notice(
        f"note: a dry run downloads nothing and tokenizes little, so the data is estimated from its size: "
        f"{tokens:,} tokens to train on, with a vocabulary of {facts.vocab_size:,}."
    )
    return replace(
        facts,
        train_tokens=tokens,
        val_tokens=round(all_tokens * facts.data.val_fraction),
        text_bytes=round(tokens * text_per_token),
        has_documents=size.has_documents,
        rows_per_epoch=lambda batching, block_size, rows: max(1, math.ceil(tokens / block_size)),
    )


def vocabulary_size(origin: Origin, name: str) -> int:
    if origin.checkpoint:
        return origin.checkpoint.manifest["model"]["vocab_size"]
    if origin.base_model:
        return origin.base_model["vocab_size"]
    if not origin.asked.get("tokenizer") and (size := origin.asked.get("vocab_size")):
        return int(size)
    if not is_built_in(name):
        return named_tokenizer(name).vocab_size
    return int(name[4:]) if name.startswith("bpe:") else IDS.get(name.partition("_")[0], IDS["o200k"])


def is_downloaded(name: str, settings: DataSettings, commits: dict[str, str]) -> bool:
    source, checksum = sources.source_of(name, settings.data_dir)
    if source.startswith(sources.WEB):
        return sources.download_path(source, Path(settings.data_dir, "prepared"), checksum).exists()
    if source.startswith("hf://"):
        with contextlib.suppress(BadInput):  # without a network, a named dataset's stated size will do
            return HubFiles(source, commits).are_downloaded()
        return False
    return True


def file_sizes(settings: DataSettings, commits: dict[str, str], all_downloaded: bool) -> dict[Path, int]:
    source, _ = sources.source_of(settings.dataset, settings.data_dir)
    if all_downloaded or "://" not in source:
        return {path: path.stat().st_size for path in sources.find_files("dataset", settings, [], commits)}
    path = Path(sources.url_name(source) if source.startswith(sources.WEB) else source.rpartition("/")[2])
    if stated := sources.read_dataset_yaml(settings.dataset, settings.data_dir).get("bytes"):
        return {path: stated}
    if source.startswith("hf://"):
        return {Path(name): size for name, size in HubFiles(source, commits).sizes.items()}
    with sources.open_url(source, "HEAD") as response:
        if "Content-Length" not in response.headers:
            raise BadInput(f"{source} doesn't state its size, and a dry run downloads nothing. Run data/prepare.py.")
        return {path: int(response.headers["Content-Length"])}


def estimate_size(settings: DataSettings, commits: dict[str, str], all_downloaded: bool) -> DatasetSize:
    sizes = file_sizes(settings, commits, all_downloaded)
    tokens = find_token_files(list(sizes)) if all_downloaded else [path for path in sizes if extension(path) == ".bin"]
    splits = find_splits(tokens or list(sizes), [])
    return DatasetSize(
        bytes=sum(sizes[path] * EXPANSION.get(path.suffix.lower(), 1) for path in splits.train),
        held_out=0 if splits.val or settings.val_dataset else settings.val_fraction,
        is_tokenized=bool(tokens),
        has_documents=not tokens and bool(settings.documents or not is_one_text(splits)),
    )
