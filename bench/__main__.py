"""Run the benchmarks behind docs/benchmarks.md. It prints a table, and writes every repetition to a JSON file.

python -m bench [CASE ...]

By default it runs shakespeare, step, decode, int8, top_k, int32, padding, prepare and save.
The other cases are shakespeare_long, minutes, fast_paths and gpu.
"""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

from bench import training
from bench.cases import CASES, DEFAULT_CASES
from bench.harness import Options, Row, Timing, alternate
from steadygpt.cli import build, convert_all, split_arguments
from steadygpt.device import Device
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.run.code_snapshot import describe_machine


def limits(device: Device, toy: bool) -> dict[str, float]:
    """The machine's best matmul rate in its default precision, and its best rate of reading memory."""
    size, length = (256, 1 << 20) if toy else (2048 if device.device == "cpu" else 8192, 1 << 30)
    rivals = {
        "matmul": partial(training.matmul, device.torch_dtype, size, device.device),
        "memory": partial(training.memory_read, length, device.device),
    }
    t = alternate(rivals, 2 if toy else 20)
    return {"flops": 2 * size**3 / min(t["matmul"].seconds), "bytes": length / min(t["memory"].seconds)}


def format_timing(timing: Timing, tokens: float) -> str:
    scale, unit = (1, "s") if timing.median >= 1 else (1000, "ms")
    spread = (max(timing.seconds) - min(timing.seconds)) / 2 / timing.median
    text = f"{timing.median * scale:.3g} {unit}"
    if len(timing.seconds) > 1:
        text += f" ±{spread:.0%}"
    if tokens:
        text += f", {tokens / timing.median:,.0f} tokens/s"
    if timing.peak_gb:
        text += f", {timing.peak_gb:.2f} GB"
    return text


def format_row(row: Row) -> str:
    peer = f"{row.peer_name}: {format_timing(row.peer, row.tokens)}" if row.peer else row.peer_name
    speed_up = f"{row.peer.median / row.ours.median:.2f}×" if row.peer else ""
    return f"| {row.work} | {format_timing(row.ours, row.tokens)} | {peer} | {speed_up} | {row.note} |"


def main(argv: Sequence[str] | None = None) -> None:
    names, flags = split_arguments(argv, [Options], __doc__)
    options = build(Options, convert_all(flags, [Options]))
    if unknown := set(names) - CASES.keys():
        raise BadInput(f"There is no case {unknown.pop()}. The cases are: {', '.join(CASES)}.")
    device = Device(options.device).resolved()
    machine = describe_machine(device.name(), 1)
    for found in metadata.distributions(name="transformers"):
        machine["packages"]["transformers"] = found.version
    peak = limits(device, options.toy)
    print(machine)
    print(f"{device.dtype} matmul: {peak['flops'] / 1e9:,.0f} GFLOP/s; memory: {peak['bytes'] / 1e9:.0f} GB/s\n")
    print("| Work | steadygpt | Peer | Speed-up | Note |\n" + "|---" * 5 + "|")
    results, path = [], Path(options.json)
    path.parent.mkdir(parents=True, exist_ok=True)
    for name in names or DEFAULT_CASES:
        with tempfile.TemporaryDirectory() as folder:
            for row in CASES[name](options, Path(folder)):
                print(format_row(row), flush=True)
                results.append({"case": name, **asdict(row)})
        path.write_text(json.dumps({"machine": machine, "limits": peak, "rows": results}, indent=1))
    notice(f"wrote {path}")


if __name__ == "__main__":
    run_script(main)
