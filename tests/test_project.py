import ast
import json
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
import warm
from helpers import ROOT, TINY, run, saved_steps

import compare
import eval as evaluation
import export
import sample
import sweep
import train
from bench.__main__ import main as bench
from bench.training import save_stall
from steadygpt.cli import describe
from steadygpt.convert.hf_folder import WRAPPER

SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


FOLDERS = ["studies", "run", "plan", "convert", "fast", "optim", "data"]
# Each imports only later ones, and the modules that aren't listed. Loading a model reads the checkpoint format.
LAYERS = ["__init__", "__main__", "api", "studies", "run", "plan", "convert", "run.checkpoint", "run.state"]
LAYERS += [
    "run.progress",
    "tasks",
    "prompts",
    "likelihood",
    "evaluation",
    "chat",
    "completion",
    "fast",
    "optim",
    "data",
]


def imported(path):
    """Dotted names, with `from a import b` as a.b. Imports for type annotations alone don't count."""
    tree, names = ast.parse(path.read_bytes()), set()
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def layer(name):
    matching = [listed for listed in LAYERS if f"{name}.".startswith(f"{listed}.")]
    return LAYERS.index(max(matching, key=len)) if matching else len(LAYERS)


def wrong_way(package):
    for path in set(package.rglob("*.py")) - {package / "convert" / WRAPPER}:  # only an export imports that
        own = layer(".".join(path.relative_to(package).with_suffix("").parts))
        for name in imported(path):
            top, _, rest = name.partition(".")
            if (top == "steadygpt" and layer(rest) < own) or top in {*SCRIPTS, "bench", "data", "transformers"}:
                yield path.name, name


def test_imports_run_one_way():
    assert {name.partition(".")[0] for name in imported(ROOT / "model.py")} <= {"torch", *sys.stdlib_module_names}
    assert {path.parent.name for path in ROOT.glob("steadygpt/*/*.py")} == set(FOLDERS)
    assert list(wrong_way(ROOT / "steadygpt")) == []


@pytest.mark.parametrize("line", ["import model", "from steadygpt.run import run", "from steadygpt import api"])
def test_the_import_rule_sees_into_folders(line):
    Path("package/fast").mkdir(parents=True)
    Path("package/fast/new.py").write_text(line)
    assert len(list(wrong_way(Path("package")))) == 1


def test_importing_does_nothing_and_loads_no_heavy_extra():
    heavy = {"wandb", "torch._dynamo", "tiktoken", "huggingface_hub", "matplotlib", "pyarrow", "tokenizers", "gguf"}
    result = run("-c", f"import sys, {', '.join(SCRIPTS)}; assert not {heavy} & set(sys.modules)")
    assert result == (0, "", "") and len(os.listdir()) == 1  # the log


def settings_tables():
    tables = ""
    for script in (train, sample, evaluation, export, compare, sweep):
        tables += f"\n### {Path(script.__file__).name}\n"
        for title, keys in describe(script.GROUPS):
            lines = [f"| `{key}` | {default} | {meaning.replace('|', ', ')} |\n" for key, default, meaning in keys]
            if "".join(lines) in tables:
                tables += f"\n{title} keys: as above.\n"
            else:
                tables += f"\n| {title} | Default | Meaning |\n|---|---|---|\n" + "".join(lines)
    return tables


def test_the_reference_page_matches_the_code():
    """UPDATE_DOCS=1 rewrites the page's tables."""
    page = ROOT / "docs/reference.md"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(page.read_text("utf-8").partition("\n### train.py")[0] + settings_tables(), "utf-8")
    assert page.read_text("utf-8").endswith(settings_tables())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_docs_link_only_to_files_and_headings_that_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


@pytest.mark.slow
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
    # The API, in a program with a `model` module of its own; and the run's own code, with nothing installed.
    Path("model.py").write_text("MINE = True")
    program = "import model, steadygpt, sys; print(type(steadygpt.load().generate('def', max_new_tokens=5)))"
    program += "; assert sys.modules['model'].MINE and 'sample' not in sys.modules and 'site' in steadygpt.__file__"
    assert run("-c", program, env=installed)[:2] == (0, "<class 'str'>\n")
    (code,) = Path("out/quickstart/code").iterdir()
    assert run(code / "eval.py", "--limit=1", env={"PYTHONPATH": ""}).status == 0


@pytest.mark.slow
def test_the_gpu_benchmarks_run_at_toy_size_on_the_cpu(capsys, monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda method: warm.CONTEXT)
    bench(["gpu", "--toy", "--device=cpu", "--json=bench.json"])
    found = json.loads(Path("bench.json").read_text())["rows"]
    assert len(found) == 4 and all(min(row["ours"]["seconds"]) > 0 for row in found)
    assert "a round trip to the host" in capsys.readouterr().out


def test_the_save_benchmark_saves_and_prunes():
    work = save_stall(Path("run"), "tiny", blocking=False)
    assert work() > 0 and work() > 0 and saved_steps(Path("run")) == [2]
