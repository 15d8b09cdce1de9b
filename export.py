"""Write a model for transformers or for llama.cpp.

python export.py [--out_dir=RUN] --format=hf|gguf --to=PATH [--dtype=bfloat16]
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError

from model import GPT
from steadygpt.atomic import commit
from steadygpt.cli import build, parse
from steadygpt.convert.load import LoadSettings
from steadygpt.convert.to_gguf import write_gguf
from steadygpt.convert.to_hf import stock_model, write_folder
from steadygpt.data.model_tokenizer import EXPORTED
from steadygpt.errors import BadInput, RunFailed, run_script
from steadygpt.keys import AUTO


@dataclass
class ExportSettings:
    """Export"""

    to: str = ""  # the folder (hf) or the file (gguf) to write
    format: Literal["hf", "gguf"] = AUTO  # gguf if the path ends so, else hf
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] = "float32"  # of the weights; q8_0 is for gguf alone
    overwrite: bool = False  # replace an earlier export at that path


GROUPS = [LoadSettings, ExportSettings]


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)
    s = build(ExportSettings, asked)
    if not s.to:
        raise BadInput("Name where to write: --to=FOLDER, or --to=FILE.gguf.")
    to = Path(s.to).expanduser().absolute()
    s = replace(s, format=s.format or ("gguf" if to.suffix.lower() == ".gguf" else "hf"))
    if s.dtype == "q8_0" and s.format != "gguf":
        raise BadInput("dtype=q8_0 is llama.cpp's. Add --format=gguf, or use --dtype=bfloat16.")
    if to.exists() and not (s.format == "hf" and to.is_dir() and not any(to.iterdir())):
        earlier_export = (to / EXPORTED).exists() if s.format == "hf" else to.is_file() and to.suffix.lower() == ".gguf"
        if not (earlier_export and s.overwrite):
            advice = ", or add --overwrite=true" if earlier_export else ""
            raise BadInput(f"{to} exists. Choose another --to{advice}.")
    model, tokenizer = build(LoadSettings, asked).build(GPT)
    config, weights = stock_model(model, tokenizer)
    to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".export") as temporary:
        try:
            if s.format == "gguf":
                write_gguf(Path(temporary) / to.name, config, weights, tokenizer, s.dtype)
            else:
                write_folder(Path(temporary), config, weights, tokenizer, s.dtype)
                to.mkdir(exist_ok=True)
        except (OSError, SafetensorError) as error:
            raise RunFailed(f"Can't write {to} ({error}). Free some disk space, or choose another --to.") from None
        for file in sorted(Path(temporary).iterdir(), key=lambda path: path.name == "config.json"):  # that one last
            commit(file, to if s.format == "gguf" else to / file.name)
    print(to)


if __name__ == "__main__":
    run_script(main)
