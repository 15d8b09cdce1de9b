import ast
import json
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, TINY, run

import compare
import eval as evaluation
import export
import sample
import train
from bench.__main__ import main as bench
from steadygpt.settings import describe

SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imported(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def test_imports_run_one_way():
    assert imported(ROOT / "model.py") <= {"torch", *sys.stdlib_module_names}
    for path in ROOT.glob("steadygpt/*.py"):
        assert not imported(path) & {*SCRIPTS, "bench", "data", "transformers"}, path


@pytest.mark.parametrize("name", ["model.py", "train.py", "sample.py"])
def test_the_main_files_stay_short(name):
    assert (ROOT / name).read_bytes().count(b"\n") <= 350


def test_importing_does_nothing_and_loads_no_heavy_extra():
    heavy = {"wandb", "torch._dynamo", "tiktoken", "huggingface_hub", "matplotlib", "pyarrow", "tokenizers", "gguf"}
    result = run("-c", f"import sys, {', '.join(SCRIPTS)}; assert not {heavy} & set(sys.modules)")
    assert result == (0, "", "") and len(os.listdir()) == 1  # the log


def settings_tables():
    tables = ""
    for script in (train, sample, evaluation, export, compare):
        tables += f"\n## {Path(script.__file__).name}\n"
        for group in script.GROUPS:
            lines = [
                f"| `{key}` | {default} | {meaning.replace('|', ', ')} |\n" for key, default, meaning in describe(group)
            ]
            if "".join(lines) in tables:
                tables += f"\n{group.__doc__} keys: as above.\n"
            else:
                tables += f"\n| {group.__doc__} | Default | Meaning |\n|---|---|---|\n" + "".join(lines)
    return tables


def test_the_settings_page_matches_the_code():
    """UPDATE_DOCS=1 rewrites the page's tables."""
    page = ROOT / "docs/settings.md"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(page.read_text("utf-8").partition("\n## train.py")[0] + settings_tables(), "utf-8")
    assert page.read_text("utf-8").endswith(settings_tables())


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_docs_name_only_files_and_tests_that_exist(page):
    text, tests = page.read_text("utf-8"), "".join(path.read_text("utf-8") for path in ROOT.glob("tests/*.py"))
    assert [link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text) if not (page.parent / link).exists()] == []
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []


def test_the_wheel_adds_one_name_and_runs_in_an_empty_folder(tmp_path):
    assert run("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).status == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"steadygpt"}
        assert not [name for name in wheel.namelist() if "prepared/" in name]
        wheel.extractall("site")
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    trained = run("-m", "steadygpt", "train", "quickstart", *TINY, env=installed)
    assert trained.status == 0, trained.err
    Path("model.py").write_text("raise SystemExit('not this one')")
    sampled = run("-m", "steadygpt", "sample", "--start=def", "--max_new_tokens=5", env=installed)
    assert sampled.out.startswith("def") and "site/steadygpt/bundled/model.py, not ./model.py" in sampled.err


def test_the_gpu_benchmarks_run_at_toy_size_on_the_cpu(capsys):
    bench(["gpu", "--toy", "--device=cpu", "--json=bench.json"])
    found = json.loads(Path("bench.json").read_text())["rows"]
    assert len(found) == 4 and all(min(row["ours"]["seconds"]) > 0 for row in found)
    assert "a round trip to the host" in capsys.readouterr().out
