"""Plot bits per byte against minutes, from the results of the minutes and grid cases.

python -m bench.curve out/bench.json [MORE.json ...]
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from steadygpt.atomic import read_json
from steadygpt.cli import HOME

STYLES = {
    "the grid": {"marker": ".", "linestyle": "", "color": "0.6"},
    "--minutes": {"marker": "o", "color": "C0"},
    "release 0.1, no config": {"marker": "X", "linestyle": "", "color": "C3"},
}


def main(paths: list[str]) -> None:
    points = [point for path in paths for row in read_json(Path(path))["rows"] for point in row["points"]]
    texts = list(dict.fromkeys(text for text, *_ in points))
    figure = Figure(figsize=(3.6 * len(texts), 3.2), layout="constrained")
    panels = figure.subplots(1, len(texts), squeeze=False)[0]
    for panel, text in zip(panels, texts, strict=True):
        for kind, style in STYLES.items():
            runs = sorted((seconds / 60, bpb) for *name, seconds, bpb in points if name == [text, kind])
            panel.plot([minutes for minutes, _ in runs], [bpb for _, bpb in runs], label=kind, **style)
        panel.set(title=text, xlabel="minutes, whole process", xlim=(0, None))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("bits per byte")
    panels[0].legend(frameon=False)
    figure.savefig(HOME / "docs/minutes.png", dpi=100)


if __name__ == "__main__":
    main(sys.argv[1:])
