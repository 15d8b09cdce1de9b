"""The rules by which --minutes chooses a model. docs/minutes.md gives the sweeps behind them, and their limits.

One number drives them: the scale, which is 1 for a quarter of a minute on two CPU cores. Each size follows it.
"""

import math
from collections.abc import Mapping
from typing import Any

UNIT = 1.8e12  # FLOPs at a scale of 1: the seconds allowed, times the rate of timing.layer_flops
READING, READING_POWER = 1.8e6, 0.55  # a run gets through about READING × scale ** READING_POWER bytes
PLANNED_PASSES = 5  # a model is no larger than one that would have the time for this many
MAX_BATCH_TOKENS = 1 << 14  # in one forward pass, which bounds the memory
WORTH_COMPILING = {"cpu": 900, "cuda": 180}  # seconds of a run that wins the time back


def scale(flops: float, text_bytes: int) -> float:
    """Time sets it, until a larger model would only memorise the text."""
    by_text = (PLANNED_PASSES * max(1, text_bytes) / READING) ** (1 / READING_POWER)
    return min(flops / UNIT, by_text)


def nearest(value: float, unit: int) -> int:
    return unit * max(1, round(value / unit))


def within(value: float, least: float, most: float) -> float:
    return min(most, max(least, value))


def power_of_two(value: float) -> int:
    return 2 ** round(math.log2(value))


def depth(scale: float) -> int:
    """A short run learns little more than which token follows which, for which one layer will do."""
    return 1 + int(math.log(max(1, scale), 2.5))


def ideal_width(scale: float) -> float:
    """Until the model is a few layers deep, another layer gives more than width does."""
    return max(48 * scale**0.22, 128 * min(1, scale) ** 0.15)


def vocabulary(scale: float, text_bytes: int) -> int:
    """Longer tokens get through more text, but rare ones are only memorised."""
    size = min(16 * ideal_width(scale), text_bytes / 250)
    rereads = READING * scale**READING_POWER > text_bytes
    if rereads and depth(scale) > 2:  # it has the time for short tokens, and the depth to spell and copy with them
        size /= 2
    return power_of_two(within(size, 512, 32768))


def batch_tokens(scale: float) -> int:
    return min(1 << 20, nearest(1536 * scale**0.3, 512))


def batch(tokens: int, block_size: int, ranks: int, accumulation: int | None) -> dict[str, int]:
    """A step of about this many tokens, which the ranks can share."""
    accumulation = accumulation or ranks * math.ceil(tokens / ranks / MAX_BATCH_TOKENS)
    unit = ranks // math.gcd(ranks, accumulation)
    return {
        "batch_size": nearest(tokens / block_size / accumulation, unit),
        "gradient_accumulation_steps": accumulation,
    }


def model(scale: float, asked: Mapping[str, Any]) -> dict[str, Any]:
    """The shape is made to fit round any part of it that is `asked`."""
    group = asked.get("n_kv_head", 1)
    unit = math.lcm(32, 2 * asked.get("n_head", group))  # rotary positions need heads of an even width
    width = asked.get("n_embd", nearest(ideal_width(scale), unit))
    head_counts = [n for n in range(group, width + 1, group) if width % (2 * n) == 0] or [group]
    head_width = within(width / 6, 32, 128)
    return {
        "n_layer": depth(scale),
        "n_embd": width,
        "n_head": min(head_counts, key=lambda n: abs(width / n - head_width)),
        "mlp_width": nearest(width * within(scale**0.4, 1, 8 / 3), 32),
        "block_size": power_of_two(within(min(64 * scale**0.42, 2 * ideal_width(scale)), 64, 2048)),
    }


def max_epochs(pretrained: bool) -> float:
    return 3 if pretrained else 9


def recipe(steps: int, passes: float) -> dict[str, Any]:
    """For Muon, once the length is known. The peak rate follows the width, as it does in any run."""
    patience = round(within(1 - 7 / math.sqrt(steps), 0.5, 0.9), 2)
    return {
        "beta1": patience,
        "decay_fraction": patience,
        # Against memorising. Dropout did worse than these two.
        "weight_decay": round(within(0.006 * passes**2, 0.05, 0.5), 2),
        "head_lr_scale": round(0.3 / within(passes, 1, 4), 3),
    }


def limit(passes: float, tokens_a_parameter: float, is_sized_by_user: bool, pretrained: bool) -> str:
    """What holds a finished model back."""
    if passes >= 0.75 * max_epochs(pretrained):
        return f"The limit is the text, which it has read {passes:.1f} times. More text would help."
    if is_sized_by_user and tokens_a_parameter > 20:
        return f"The limit is the size, at {tokens_a_parameter:,.0f} tokens a parameter. A larger model would help."
    return f"The limit is the time: it has made {passes:.2g} passes over the text. More --minutes would help."
