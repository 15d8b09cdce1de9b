"""A run's settings: configs and flags -> asked -> resolve(asked, facts) -> frozen settings.

`asked` is a dict of what the user set. resolve() works out the rest, from top to bottom. It is a pure function.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from steadygpt import nanogpt_config
from steadygpt.cli import (
    build,
    convert_all,
    drop_auto,
    find_config,
    keys_marked,
    keys_of,
    read_yaml,
    split_arguments,
    warn_unused,
)
from steadygpt.errors import BadInput, notice
from steadygpt.keys import AUTO, DataSettings, DeviceSettings, Settings, setting_groups

SHAPE_KEYS = ("n_layer", "n_head", "n_embd", "block_size", "n_kv_head", "head_dim", "mlp_width")
NGRAM_KEYS = "ngram ngram_rows ngram_dropout ngram_lr_scale ngram_weight_decay"
MAX_DEFAULT_CONTEXT = 8192  # tokens, for a new model whose block_size is fitted to its chats
MAX_ROWS_PER_STEP = 1 << 24


def read_command(argv: Sequence[str] | None, groups: Sequence[type], usage: str | None) -> dict[str, Any]:
    """What a command sets: config files from left to right, then flags. A key that is set to auto is None."""
    files, flags = split_arguments(argv, groups, usage)
    python_files = [name for name in files if name.lower().endswith(".py")]
    asked: dict[str, Any] = {}
    for name in files:
        if name in python_files:
            asked = overlay(asked, nanogpt_config.read_config(name, drop_auto(asked, groups), groups))
        else:
            asked = overlay(asked, read_yaml(find_config(name), groups))
    asked = overlay(asked, convert_all(flags, groups))
    return nanogpt_config.add_defaults(asked, python_files[-1]) if python_files else asked


def overlay(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Later keys win. A later epochs or max_iters replaces both, and a later `size` replaces the earlier n_layer,
    n_embd and other SHAPE_KEYS."""
    if later.get("epochs") and later.get("max_iters"):
        raise BadInput("epochs and max_iters are both set in one place. Keep one.")
    replaced = []
    has_shape = earlier.get("n_layer") and earlier.get("n_embd")
    if has_shape and later.get("size") not in (None, earlier.get("size")):
        replaced = [key for key in SHAPE_KEYS if key in earlier and key not in later]
        notice(f"size={later['size']} replaces the earlier shape")
    if later.get("epochs") or later.get("max_iters"):
        replaced += ["epochs", "max_iters"]
    return {key: value for key, value in earlier.items() if key not in replaced} | dict(later)


@dataclass(frozen=True)
class Facts:
    """What resolve() needs besides the user's keys: the hardware, the base model and the data."""

    model_config: type  # GPTConfig, from model.py
    recipe: type[Settings]  # Recipe, from train.py
    device: DeviceSettings  # as chosen on this machine
    processes: int
    flops_worth_compiling: float  # a run with more FLOPs than this saves more time than compiling costs
    base_model: Mapping[str, Any]  # the config of the weights that are fine-tuned, or empty
    speed: float = 0  # FLOP/s of all processes together. It is measured only to plan a run.

    # Facts about the data. The defaults are for a run with no dataset.
    data: DataSettings = DataSettings()  # as the dataset was opened, with the keys of its dataset.yaml
    vocab_size: int = 0
    train_tokens: int = 0
    val_tokens: int = 0
    text_bytes: int = 0  # the size of the training text. It is measured only to plan a run.
    has_documents: bool = False
    chat_length: int = 0  # a block_size that holds the chats, or 0 if there are none
    rows_per_epoch: Callable[[str, int, int], int] = lambda batching, block_size, rows_per_step: sys.maxsize

    @property
    def groups(self) -> list[type]:
        return setting_groups(self.model_config, self.recipe)


class Draft(SimpleNamespace):
    """The settings while resolve() works on them."""

    def default(self, **values: Any) -> None:
        """Set those of the keys that are still AUTO."""
        for key, value in values.items():
            if getattr(self, key) is AUTO:
                setattr(self, key, value)


def resolve(asked: Mapping[str, Any], facts: Facts) -> Settings:
    defaults = {name: key.default for name, key in keys_of(facts.recipe).items()}
    cfg = Draft(**defaults | dict(asked) | vars(facts.device) | vars(facts.data))
    cfg.model = resolve_model(asked, facts)
    resolve_batches(cfg, facts)
    resolve_optimizer(cfg, facts)
    resolve_schedule(cfg, facts)
    if cfg.model.arch == "speedrun":
        resolve_ngram_table(cfg, facts)
    cfg.default(eval_interval=min(250, max(10, cfg.max_iters // 20)), checkpoint_interval=0)
    cfg.default(backend=default_backend(cfg.device))
    cfg.default(compile=cfg.max_iters * step_flops(cfg) > facts.flops_worth_compiling)
    return build(facts.recipe, vars(cfg))


def resolve_model(asked: Mapping[str, Any], facts: Facts) -> Any:
    """GPTConfig works out the shape from `size`, unless a base model has decided it."""
    values, base = dict(asked), facts.base_model
    if base:
        adjustable = keys_marked("adjustable", [facts.model_config])
        values |= {key: value for key, value in base.items() if key not in adjustable}
        values.pop("size", None)
        values.setdefault("block_size", min(facts.chat_length or 512, base["block_size"]))
        if base["arch"] == "gpt2" and values["block_size"] > base["block_size"]:
            raise BadInput(f"The model has only {base['block_size']} positions. Lower block_size to that.")
    model: Any = build(facts.model_config, values | {"vocab_size": facts.vocab_size})
    if facts.chat_length and "block_size" not in values:
        return replace(model, block_size=grow_to_fit_chats(model.block_size, facts))
    return model


def grow_to_fit_chats(block_size: int, facts: Facts) -> int:
    """Short chats never lower a new model's block_size, because that is also its context length for sampling."""
    return max(block_size, min(facts.chat_length, MAX_DEFAULT_CONTEXT))


def resolve_batches(cfg: Draft, facts: Facts) -> None:
    cfg.default(batching="packed" if facts.has_documents else "stream")
    if facts.chat_length and cfg.batching == "stream":  # stream would cut responses off from their prompts
        cfg.batching = "packed"
    batch_size = max(4, 2048 // cfg.model.block_size)
    if facts.base_model and not (cfg.batch_size or cfg.max_iters or cfg.epochs):
        # Otherwise a single step could be many epochs over a few records.
        rows = max(1, facts.rows_per_epoch(cfg.batching, cfg.model.block_size, 1))
        batch_size = min(batch_size, math.ceil(rows / facts.processes) * facts.processes)
    cfg.default(batch_size=batch_size)


def resolve_optimizer(cfg: Draft, facts: Facts) -> None:
    fine_tuning, width = bool(facts.base_model), cfg.model.n_embd
    cfg.default(optimizer="adamw" if fine_tuning else "muon")
    if cfg.optimizer == "muon" and fine_tuning:
        cfg.default(learning_rate=muon_learning_rate(width, fine_tuning), embedding_lr_scale=0.1, head_lr_scale=0.1)
    elif cfg.optimizer == "muon":
        cfg.default(learning_rate=muon_learning_rate(width, fine_tuning), head_lr_scale=0.25, beta1=0.7)
        # A high learning rate suits modern's embedding, which has unit scale, and not gpt2's small one.
        cfg.default(embedding_lr_scale=cfg.head_lr_scale if cfg.model.arch == "gpt2" else 8.0)
    elif cfg.optimizer == "adamw" and fine_tuning:
        cfg.default(learning_rate=5e-4 if cfg.lora_rank else 5e-5)
    elif cfg.optimizer == "adamw":
        cfg.default(learning_rate=min(2e-3, 0.5 / width))
    elif cfg.learning_rate is AUTO:
        raise BadInput(f"optimizer={cfg.optimizer} has no default learning rate. Add --learning_rate.")
    else:  # many optimizers add their decay to the gradient, where AdamW's 0.1 would be far too much
        cfg.default(weight_decay=0.0)
    cfg.default(embedding_lr_scale=1.0, head_lr_scale=1.0, beta1=0.9, weight_decay=0.0 if fine_tuning else 0.1)


def resolve_ngram_table(cfg: Draft, facts: Facts) -> None:
    """The table quickly memorises the text. So by default, weight decay shrinks each row by a factor of e in half an
    epoch, before the same text comes around again."""
    cfg.default(ngram_lr_scale=cfg.embedding_lr_scale / 4)
    rate, steps = cfg.learning_rate * cfg.ngram_lr_scale, count_steps_per_epoch(cfg, facts) / 2
    decay = 1 / max(2, rate * steps)  # at most 0.5, for a text of only a few steps
    cfg.default(ngram_weight_decay=0.0 if facts.base_model else round(decay, 3))


def muon_learning_rate(width: int, fine_tuning: bool) -> float:
    return 5e-4 if fine_tuning else round(0.03 * min(1, 192 / width) ** 0.5, 4)


def resolve_schedule(cfg: Draft, facts: Facts) -> None:
    if cfg.max_iters is AUTO:
        cfg.max_iters = choose_length(cfg, facts)
    needs_warm_up = facts.base_model or cfg.model.arch == "gpt2" or cfg.optimizer != "muon"
    cfg.default(warmup_iters=cfg.max_iters // 20 if needs_warm_up else 0, lr_decay_iters=cfg.max_iters)
    if cfg.schedule == "cosine":
        cfg.default(decay_fraction=1.0, min_lr=cfg.learning_rate / 10)
    else:
        cfg.default(decay_fraction=0.7, min_lr=0.0)


def count_steps_per_epoch(cfg: Draft | Settings, facts: Facts) -> float:
    rows = cfg.batch_size * cfg.gradient_accumulation_steps
    return facts.rows_per_epoch(cfg.batching, cfg.model.block_size, rows) / rows


def choose_length(cfg: Draft, facts: Facts) -> int:
    steps_per_epoch = count_steps_per_epoch(cfg, facts)
    if cfg.epochs:
        if cfg.epochs * steps_per_epoch >= 2**63:
            raise BadInput(f"epochs={cfg.epochs:g} is more steps than an int64 holds. Lower it.")
        return max(1, math.ceil(round(cfg.epochs * steps_per_epoch, 6)))
    if facts.base_model:
        return min(1000, max(1, math.floor(round(3 * steps_per_epoch, 6))))
    return min(1000, max(20, math.ceil(15 * steps_per_epoch)))


def default_backend(device: str) -> str:
    return "nccl" if device.startswith("cuda") else "gloo"


def count_matmul_weights(model: Any) -> int:
    """The number of matmul weights in the unedited model. This is for estimates made before a model is built."""
    attention = 2 * model.head_dim * (model.n_head + model.n_kv_head)
    mlp = (2 if model.arch == "gpt2" else 3) * model.mlp_width
    return model.n_embd * (model.n_layer * (attention + mlp) + model.vocab_size)


def count_table_weights(model: Any) -> int:
    """The number of weights in speedrun's lookup tables."""
    if model.arch != "speedrun":
        return 0
    return model.ngram_rows * model.n_embd + model.vocab_size * model.n_kv_head * model.head_dim


def step_flops(cfg: Draft | Settings) -> int:
    """The FLOPs of one step of the unedited model, with no padding."""
    model = cfg.model
    per_token = 6 * count_matmul_weights(model) + 12 * model.n_layer * model.n_head * model.head_dim * model.block_size
    return per_token * model.block_size * cfg.batch_size * cfg.gradient_accumulation_steps


def has_adamw_learning_rate(cfg: Settings, facts: Facts) -> bool:
    """Muon learns almost nothing at a learning rate that was meant for AdamW."""
    usual = muon_learning_rate(cfg.model.n_embd, bool(facts.base_model))
    return cfg.optimizer == "muon" and cfg.learning_rate < usual / 8


def check_learning_rate(cfg: Settings, asked: Mapping[str, Any], facts: Facts) -> None:
    """This is only for new runs. On a resume the optimizer can't change, so a low learning rate is deliberate."""
    if not has_adamw_learning_rate(cfg, facts):
        return
    usual = muon_learning_rate(cfg.model.n_embd, bool(facts.base_model))
    problem = (
        f"learning_rate={cfg.learning_rate:g} suits AdamW, but is far too low for Muon, which this run uses. "
        f"Add --optimizer=adamw, or use Muon's default with --learning_rate=auto, which is {usual:g} here."
    )
    if "optimizer" not in asked:
        raise BadInput(f"{problem} If you do mean Muon at this learning rate, add --optimizer=muon.")
    notice(f"warning: {problem}")


def check_settings(cfg: Settings, facts: Facts) -> None:
    """Refuse settings that can't run on this data, or with this many processes."""
    rows = cfg.rows_per_step
    if cfg.lora_rank and not facts.base_model:
        raise BadInput("lora_rank adapts a trained model. Add --init_from, or leave it out.")
    if cfg.batching != "stream" and not facts.has_documents:
        raise BadInput(f"batching={cfg.batching} needs documents. Add --documents=line or paragraph, or use stream.")
    if rows > MAX_ROWS_PER_STEP:
        raise BadInput(f"batch_size × gradient_accumulation_steps is {rows:,} rows. Keep it to {MAX_ROWS_PER_STEP:,}.")
    if rows % facts.processes:
        unit = facts.processes // math.gcd(facts.processes, cfg.batch_size)
        raise BadInput(
            f"batch_size × gradient_accumulation_steps is {rows} rows, which {facts.processes} processes can't share. "
            f"With this batch_size, set gradient_accumulation_steps to {unit}, {2 * unit}, {3 * unit}, ..."
        )


def warn_about_settings(cfg: Settings, asked: Mapping[str, Any], facts: Facts) -> None:
    """Warn about keys that were set but have no effect, and about a schedule that wastes steps."""
    model = cfg.model
    preset = facts.model_config(size=model.size)
    sets_the_shape = asked.keys() >= {"n_layer", "n_head", "n_embd", "block_size"}
    size_is_overruled = sets_the_shape and (preset.n_layer, preset.n_embd) != (model.n_layer, model.n_embd)
    from_base = [key for key in facts.base_model if key in asked and asked[key] != getattr(model, key)]
    rules = [
        (facts.base_model, " ".join(["tokenizer", *from_base]), f"here: it comes from {cfg.init_from}"),
        (size_is_overruled and not facts.base_model, "size", "when n_layer, n_head, n_embd and block_size are set"),
        (model.arch == "gpt2", "n_kv_head head_dim qk_norm embed_norm rope_theta", "with arch=gpt2"),
        (model.arch != "gpt2", "exact_gelu", f"with arch={model.arch}"),
        (model.arch != "speedrun", NGRAM_KEYS, f"with arch={model.arch}"),
        (model.tie_embeddings, "embedding_lr_scale", "on a tied embedding, which follows head_lr_scale"),
        (asked.get("batching") != cfg.batching, "batching", "here: stream would split chats, so packed is used"),
        (cfg.lora_rank, "embedding_lr_scale", "with lora_rank"),
        (cfg.lora_rank and not (facts.chat_length or cfg.special_tokens), "head_lr_scale", "with lora_rank"),
        (not cfg.decay_lr, "schedule warmup_iters lr_decay_iters decay_fraction min_lr", "with decay_lr=false"),
        (not cfg.wandb_log, "wandb_project wandb_run_name", "without wandb_log"),
        (cfg.init_from == "scratch", "checkpoint", "without init_from"),
        (facts.processes == 1, "parallel backend", "on one process"),
        (facts.processes > 1 and cfg.parallel == "fsdp", "sample_interval", "under FSDP"),
    ]
    warn_unused(asked, facts.groups, rules)
    if cfg.decay_lr and cfg.min_lr == 0 and max(cfg.warmup_iters, cfg.lr_decay_iters) < cfg.max_iters:
        notice(
            f"warning: nothing is learnt after step {cfg.lr_decay_iters}, where the learning rate reaches 0. "
            "Raise lr_decay_iters, or set it to auto."
        )
    epochs_per_step = 1 / count_steps_per_epoch(cfg, facts)
    if facts.base_model and epochs_per_step > 3:
        notice(f"warning: one step is {epochs_per_step:.1f} epochs over the data. Lower batch_size.")
