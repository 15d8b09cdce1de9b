"""A rough idea of how fast a run will be, before there is a model to time."""

import time

import torch
from torch.nn import functional as F

from steadygpt.device import Device, keep_freed_memory
from steadygpt.keys import Settings
from steadygpt.settings import Facts, step_flops

LAYER_SHAPES = {"cpu": (256, 128), "mps": (8192, 512), "cuda": (32768, 768)}  # tokens and width
MEASURING_SECONDS = 0.2
START_UP_SECONDS = 4  # imports and the ending, with data that is quick to open
THREAD_SCALING = 0.7  # two threads are 2 ** 0.7 times as fast as one
STEP_EFFICIENCY = 0.7  # a step's FLOP/s, as a share of the measured layer's
PYTHON_SECONDS = 0.002  # for each layer of a micro-batch. In a small model on a GPU, this is most of the time.
FORWARD_SHARE = 1 / 3  # evaluating a row costs this share of training on it


def measure_speed(device: Device) -> int:
    """In FLOP/s. A CPU is timed on one thread, because several are slowed by whatever else is running."""
    if device.device != "cpu":
        return round(layer_speed(device))
    threads = torch.get_num_threads()
    keep_freed_memory()  # as in training
    torch.set_num_threads(1)
    speed = layer_speed(device)
    torch.set_num_threads(threads)
    return round(speed * threads**THREAD_SCALING)


def layer_speed(device: Device) -> float:
    """The FLOP/s of a norm and a gated MLP, at the best of many short repetitions."""
    tokens, width = LAYER_SHAPES[device.where.type]
    x = torch.ones(tokens, width, device=device.where)
    matrix = torch.ones(width, width, device=device.where)

    def time_layer() -> float:
        start = time.perf_counter()
        with device.autocast():
            normed = F.rms_norm(x, (width,))
            x + F.linear(F.silu(F.linear(normed, matrix)) * F.linear(normed, matrix), matrix)
        if device.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    time_layer()  # the first call loads the kernels
    seconds: list[float] = []
    while sum(seconds) < MEASURING_SECONDS:
        seconds.append(time_layer())
    return 6 * tokens * width**2 / min(seconds)


def estimate_step_seconds(cfg: Settings, facts: Facts) -> float:
    micro_batches = max(1, cfg.gradient_accumulation_steps / facts.processes)
    in_python = PYTHON_SECONDS * (cfg.model.n_layer + 1) * micro_batches
    return in_python + step_flops(cfg) / (STEP_EFFICIENCY * facts.speed)


def ending_seconds(parameters: int) -> float:
    """For the last save, the sample and the exit."""
    return 1 + 4e-8 * parameters


def evaluation_steps(cfg: Settings, facts: Facts, final: bool = False) -> float:
    """What an evaluation costs, in training steps. The final one scores the usual windows too."""
    tokens = min(facts.val_tokens, cfg.eval_iters * cfg.batch_size * cfg.model.block_size)
    if final:
        tokens += min(facts.val_tokens, cfg.final_eval_tokens)
    return FORWARD_SHARE * tokens / (cfg.rows_per_step * cfg.model.block_size)


def estimate_seconds(cfg: Settings, facts: Facts, steps: int) -> float:
    evaluating = steps / cfg.eval_interval * evaluation_steps(cfg, facts) + evaluation_steps(cfg, facts, final=True)
    return START_UP_SECONDS + (steps + evaluating) * estimate_step_seconds(cfg, facts)
