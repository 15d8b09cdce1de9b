"""The rules by which --minutes chooses the keys that the user left unset.

They all follow from one number, the scale: the compute available, where 1 is 15 seconds on two CPU cores. The number of
steps is only estimated here, and clock.py adjusts it during training. With arch=modern, the rules give:

    time                      n_layer  n_embd  block_size  tokens per step  vocabulary
    15 s on two cores         1        128     64          1,536            2,048
    5 minutes on two cores    4        128     256         3,584            2,048
    an hour at 250 TFLOP/s    15       896     2,048       78,848           16,384

They were fitted by eye to about 400 single-seed runs of 5 s to a minute, on Tiny Shakespeare and Python's standard
library, and to six runs of five minutes. speedrun's were fitted to about 70 runs of 20 s to two minutes. Beyond that
they are extrapolated, with exponents chosen so that an hour on a large GPU gives about GPT-2's proportions.
"""

import math
from collections.abc import Mapping
from typing import Any

from steadygpt.cli import keys_of
from steadygpt.keys import Settings
from steadygpt.plan.estimates import FORWARD_SHARE, START_UP_SECONDS, estimate_step_seconds
from steadygpt.settings import Facts, count_steps_per_epoch, grow_to_fit_chats, resolve

UNIT_FLOPS = 1.8e12  # the FLOPs at a scale of 1. A run's FLOPs are its seconds times the measured speed.
BYTES_READ, READING_POWER = 1.8e6, 0.55  # a run reads about BYTES_READ × scale ** READING_POWER bytes of text
PLANNED_EPOCHS = 5  # the scale is capped where a run would read its text this many times
MAX_VOCABULARY, BYTES_PER_ID = 32768, 250  # a BPE has at most one id for that many bytes of text
BYTES_PER_NGRAM_ROW = 32  # speedrun's table has a row for that many bytes that the run reads
MAX_BATCH_TOKENS = 1 << 14  # in one forward pass, which bounds the memory
EVAL_SHARE, FINAL_EVAL_SHARE = 0.03, 0.1  # of the time
SECONDS_WORTH_COMPILING = {"cpu": 900, "cuda": 180}
DECAY_FRACTION = 0.2  # a shorter decay ends closer to the deadline, and a longer one lowers the loss a little


def plan(asked: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
    """Return the keys to add to `asked`. Like resolve(), this is a pure function."""
    unset = keys_of(*facts.groups).keys() - asked.keys()
    chosen: dict[str, Any] = {}

    def choose(**values: Any) -> Settings:
        chosen.update({key: value for key, value in values.items() if key in unset})
        return resolve(chosen | dict(asked), facts)

    if chooses_model(asked, facts):
        scale = find_scale(asked, facts, facts.text_bytes)
        shape = choose_shape(scale, asked, on_gpu=facts.device.device != "cpu")
        block_size = choose_block_size(5 * scale if is_speedrun(asked) else scale)
        cfg = choose(**shape, block_size=grow_to_fit_chats(block_size, facts))
        if is_speedrun(asked):
            choose(ngram_rows=power_of_two(clamp(bytes_read(scale) / BYTES_PER_NGRAM_ROW, 1 << 12, 1 << 18)))
        if "batch_size" in unset:
            accumulation = asked.get("gradient_accumulation_steps")
            choose(**choose_batch(batch_tokens(scale), cfg.model.block_size, facts.processes, accumulation))
    cfg = resolve(chosen | dict(asked), facts)
    choose(batch_size=cfg.batch_size)  # in fine-tuning, its default would change once max_iters is set

    step_seconds = estimate_step_seconds(cfg, facts)
    if plans_length(asked):
        in_time = int((60 * asked["minutes"] - START_UP_SECONDS) / step_seconds)
        cfg = choose(max_iters=min(max(4, in_time), max_steps(cfg, facts)))  # the clock needs a few steps to time
        # Pin the keys whose defaults depend on max_iters, because the clock will change it. A cosine schedule starts
        # to decay right after its warm-up, so the clock can time only the warm-up.
        decay_fraction = DECAY_FRACTION if cfg.schedule == "linear" else cfg.decay_fraction
        cfg = choose(warmup_iters=cfg.max_iters // 20, decay_fraction=decay_fraction)

    can_compile = math.isfinite(facts.flops_worth_compiling)
    is_long = cfg.max_iters * step_seconds >= SECONDS_WORTH_COMPILING.get(cfg.device.partition(":")[0], math.inf)
    choose(compile=can_compile and is_long, **choose_evaluation(cfg, facts))
    if chooses_model(asked, facts) and (cfg.optimizer, cfg.schedule) == ("muon", "linear"):
        epochs = cfg.max_iters / count_steps_per_epoch(cfg, facts)
        choose(**choose_recipe(cfg.max_iters, epochs))
        if is_speedrun(asked):
            choose(ngram_dropout=round(clamp(0.06 * epochs, 0.1, 0.5), 2))
    return chosen


def chooses_model(asked: Mapping[str, Any], facts: Facts) -> bool:
    return not (facts.base_model or "size" in asked)


def is_speedrun(asked: Mapping[str, Any]) -> bool:
    """speedrun gets a deeper, narrower model, a longer context and a smaller BPE, which did better on code."""
    return asked.get("arch") == "speedrun"


def plans_length(asked: Mapping[str, Any]) -> bool:
    return "minutes" in asked and not asked.keys() & {"max_iters", "epochs"}


def max_epochs(cfg: Settings, pretrained: bool) -> int:
    """The most epochs that --minutes trains for. More would only memorise the text."""
    if pretrained:
        return 3
    return 6 if cfg.model.arch == "speedrun" else 9


def max_steps(cfg: Settings, facts: Facts) -> int:
    steps = math.ceil(max_epochs(cfg, bool(facts.base_model)) * count_steps_per_epoch(cfg, facts))
    return steps if facts.base_model else max(20, steps)


def find_scale(asked: Mapping[str, Any], facts: Facts, text_bytes: float) -> float:
    """The scale grows with the time, up to the point where a larger model would only memorise the text."""
    by_time = 60 * asked["minutes"] * facts.speed / UNIT_FLOPS
    by_text = (PLANNED_EPOCHS * max(1, text_bytes) / BYTES_READ) ** (1 / READING_POWER)
    return min(by_time, by_text)


def bytes_read(scale: float) -> float:
    return BYTES_READ * scale**READING_POWER


def enough_text(asked: Mapping[str, Any], facts: Facts) -> float:
    """Any text of more bytes than this gets the same tokenizer, so the rest of it needn't be counted."""
    return max(bytes_read(find_scale(asked, facts, math.inf)), BYTES_PER_ID * MAX_VOCABULARY)


def choose_tokenizer(asked: Mapping[str, Any], facts: Facts, text_bytes: float) -> str:
    """This runs before plan(), which needs the tokenized data. A larger vocabulary covers more text in each step, but
    its rare tokens are only memorised."""
    scale = find_scale(asked, facts, text_bytes)
    size = min(16 * ideal_width(scale), text_bytes / BYTES_PER_ID)
    if is_speedrun(asked) or (bytes_read(scale) > text_bytes and depth(scale) > 2):
        size /= 2  # short tokens suit n-gram tables, and a deep model that has the time to read the text again
    return f"bpe:{power_of_two(clamp(size, 512, MAX_VOCABULARY))}"


def depth(scale: float) -> int:
    """A short run learns little more than bigram statistics, and one layer is enough for that."""
    return 1 + int(math.log(max(1, scale), 2.5))


def ideal_width(scale: float) -> float:
    """Until the model is a few layers deep, another layer gives more than width does."""
    return max(48 * scale**0.22, 128 * min(1, scale) ** 0.15)


def choose_shape(scale: float, asked: Mapping[str, Any], on_gpu: bool) -> dict[str, int]:
    """Any shape keys that were asked for are kept. Rotary positions need heads of an even width, and a
    GPU's fast attention kernels need a multiple of 8 and do best on a multiple of 32."""
    head_unit, group = 32 if on_gpu else 2, asked.get("n_kv_head", 1)
    n_layer, ideal = depth(scale), ideal_width(scale)
    if is_speedrun(asked):
        n_layer, ideal = n_layer + 1, 0.75 * ideal
    ideal_head = power_of_two(clamp(ideal / 6, 32, 128))
    width_unit = math.lcm(ideal_head, head_unit * asked.get("n_head", group))
    width = asked.get("n_embd", nearest_multiple(ideal, width_unit))

    def head_counts(unit: int) -> list[int]:
        return [count for count in range(group, width + 1, group) if width % (unit * count) == 0]

    counts = head_counts(head_unit) or head_counts(8) or head_counts(2) or [group]
    return {
        "n_layer": n_layer,
        "n_embd": width,
        "n_head": min(counts, key=lambda count: abs(width / count - ideal_head)),
        "mlp_width": nearest_multiple(width * clamp(scale**0.4, 1, 8 / 3), 32),
    }


def choose_block_size(scale: float) -> int:
    return power_of_two(clamp(min(64 * scale**0.42, 2 * ideal_width(scale)), 64, 2048))


def batch_tokens(scale: float) -> int:
    return min(1 << 20, nearest_multiple(1536 * scale**0.3, 512))


def choose_batch(tokens: int, block_size: int, processes: int, accumulation: int | None) -> dict[str, int]:
    """A step of about this many tokens, which the processes can share."""
    accumulation = accumulation or processes * math.ceil(tokens / processes / MAX_BATCH_TOKENS)
    unit = processes // math.gcd(processes, accumulation)
    return {
        "batch_size": nearest_multiple(tokens / block_size / accumulation, unit),
        "gradient_accumulation_steps": accumulation,
    }


def choose_evaluation(cfg: Settings, facts: Facts) -> dict[str, int]:
    """From 4 to 20 evaluations. A short run can't afford the usual number of batches in them."""
    # The evaluation batches that the run can afford for each training step.
    batches_per_step = EVAL_SHARE * cfg.gradient_accumulation_steps / FORWARD_SHARE
    interval = max(10, round(clamp(cfg.eval_iters / batches_per_step, cfg.max_iters / 20, cfg.max_iters / 4)))
    trained_tokens = cfg.max_iters * cfg.rows_per_step * cfg.model.block_size
    final_tokens = power_of_two(FINAL_EVAL_SHARE * trained_tokens / FORWARD_SHARE)
    can_afford_all = final_tokens >= min(facts.val_tokens, cfg.final_eval_tokens)
    return {
        "eval_interval": interval,
        "eval_iters": round(clamp(interval * batches_per_step, 1, cfg.eval_iters)),
        "final_eval_tokens": cfg.final_eval_tokens if can_afford_all else final_tokens,
    }


def choose_recipe(steps: int, epochs: float) -> dict[str, float]:
    """For Muon. The peak learning rate isn't chosen here: it depends on the width, as in any run."""
    return {
        "beta1": round(clamp(1 - 7 / math.sqrt(steps), 0.5, 0.9), 2),
        "beta2": 0.99,
        # These two work against memorising the text. Dropout did worse.
        "weight_decay": round(clamp(0.006 * epochs**2, 0.02, 0.5), 2),
        "head_lr_scale": round(0.3 / clamp(epochs, 1, 4), 3),
    }


def nearest_multiple(value: float, unit: int) -> int:
    return unit * max(1, round(value / unit))


def clamp(value: float, least: float, most: float) -> float:
    return min(most, max(least, value))


def power_of_two(value: float) -> int:
    return 2 ** round(math.log2(max(1, value)))
