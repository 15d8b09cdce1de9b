"""Tokenize a dataset ahead of training, and print where the tokens are. train.py does this on first use.

python data/prepare.py --dataset=NAME_OR_PATH [--tokenizer=...]
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that this works without installing the package
    from steadygpt.errors import before_imports

    before_imports()

from steadygpt.cli import build, parse, warn_unused
from steadygpt.data.dataset import open_dataset
from steadygpt.errors import run_script
from steadygpt.keys import DataSettings

GROUPS = [DataSettings]


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)
    data = open_dataset(build(DataSettings, asked))
    warn_unused(asked, GROUPS, data.unused)
    counts = {"train_tokens": data.train.length, "val_tokens": data.val.length, "vocab_size": data.tokenizer.vocab_size}
    print(json.dumps({"folder": str(data.folder), **counts}))


if __name__ == "__main__":
    run_script(main)
