"""The launcher of an installed steadygpt: `steadygpt train ...` runs the bundled train.py."""

import runpy
import sys
from pathlib import Path

from steadygpt import __version__
from steadygpt.errors import before_imports, notice

SCRIPTS = {name: f"{name}.py" for name in ("train", "sample", "eval", "export", "compare", "sweep")}
SCRIPTS["prepare"] = "data/prepare.py"


def main() -> None:
    before_imports()
    from steadygpt.cli import HOME

    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in SCRIPTS:
        asked = command in ("-h", "--help", "--version")
        usage = f"steadygpt {__version__}\nusage: steadygpt {'|'.join(SCRIPTS)} [--help | ARGUMENTS]"
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    if Path("model.py").exists() and not Path("model.py").samefile(HOME / "model.py"):
        notice(f"note: this uses {HOME / 'model.py'}, not ./model.py. To use yours, run `python {SCRIPTS[command]}`.")
    sys.path.insert(0, str(HOME))
    del sys.argv[1]
    runpy.run_path(str(HOME / SCRIPTS[command]), run_name="__main__")


if __name__ == "__main__":
    main()
