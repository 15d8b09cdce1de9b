"""Write a model for transformers or for llama.cpp.

python export.py --out_dir=out/quickstart --to=exports/hf
python export.py --out_dir=out/quickstart --to=exports/model.gguf --dtype=q8_0
python export.py --out_dir=out/quickstart --to=exports/fork --format=hf_code    # includes model.py, for an edited model
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from model import GPT
from steadygpt.cli import build, parse
from steadygpt.convert.hf_folder import is_export, is_missing_or_empty
from steadygpt.convert.load import LoadSettings, SavedModel, source_of
from steadygpt.convert.to_gguf import write_gguf
from steadygpt.convert.to_hf import refuse_own_imports, stock_model, write_stock, write_with_code
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.keys import AUTO


@dataclass
class ExportSettings:
    """Export"""

    to: str = ""  # the folder to write, or for gguf the file
    format: Literal["hf", "hf_code", "gguf"] = AUTO  # hf_code adds model.py. Default: gguf for .gguf, else hf
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] = "float32"  # the weights' type; q8_0 is only for gguf
    overwrite: bool = False  # replace an earlier export at that path


GROUPS = [LoadSettings, ExportSettings]


def check_destination(to: Path, s: ExportSettings) -> None:
    if s.format == "gguf":
        is_free, is_earlier_export = not to.exists(), to.is_file() and to.suffix.lower() == ".gguf"
    else:
        is_free, is_earlier_export = is_missing_or_empty(to), is_export(to)
    if not (is_free or (is_earlier_export and s.overwrite)):
        advice = ", or add --overwrite=true" if is_earlier_export else ""
        raise BadInput(f"{to} exists. Choose another --to{advice}.")


def export_with_code(to: Path, saved: SavedModel, dtype: str) -> None:
    """Copy the model.py that the run was trained with. A model that isn't a run gets the current model.py."""
    source, weights = saved.code, saved.weights
    if not source:
        model = saved.build(GPT)
        source, weights = source_of(model), model.state_dict()
    refuse_own_imports(source)
    notice(f"copying {source}")
    write_with_code(to, saved.config, weights, saved.tokenizer, dtype, source)


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)
    s, origin = build(ExportSettings, asked), build(LoadSettings, asked)
    if not s.to:
        raise BadInput("Say where to write the export: --to=FOLDER, or --to=FILE.gguf.")
    to = Path(s.to).expanduser().absolute()
    s = replace(s, format=s.format or ("gguf" if to.suffix.lower() == ".gguf" else "hf"))
    if s.dtype == "q8_0" and s.format != "gguf":
        raise BadInput("dtype=q8_0 is only for llama.cpp. Add --format=gguf, or use --dtype=bfloat16.")
    check_destination(to, s)
    if s.format == "hf_code":
        export_with_code(to, origin.load(), s.dtype)
    else:
        model, tokenizer = origin.build(GPT)
        config, weights = stock_model(model)
        write = write_gguf if s.format == "gguf" else write_stock
        write(to, config, weights, tokenizer, s.dtype)
    print(to)


if __name__ == "__main__":
    run_script(main)
