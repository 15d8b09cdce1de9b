"""Loading a config, weights and a tokenizer from a run, a Hugging Face model or a nanoGPT checkpoint."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from steadygpt.atomic import MARKER, code_hash, read_code
from steadygpt.convert import from_hf, from_nanogpt
from steadygpt.data.hub import REPO_NAME, hub_folder
from steadygpt.data.model_tokenizer import TOKENIZER_FILES
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.keys import AUTO
from steadygpt.optim.lora import merge_adapters
from steadygpt.run.checkpoint import MANIFEST, MODEL, TOKENIZER, Checkpoint, find_checkpoint, latest_run
from steadygpt.run.state import unflatten_state

if TYPE_CHECKING:
    from model import GPT

HUB_FILES = [*TOKENIZER_FILES, "model*.safetensors", "model.safetensors.index.json", "model.py"]
USE_ITS_CODE = "To use that file, read it first, and copy it over the model.py of your clone."
HUB_ADVICE = "Check the name; without a network, pass a local folder."


@dataclass(frozen=True)
class LoadSettings:
    """Model"""

    out_dir: str = AUTO  # a run, or one checkpoint's folder. Default: the most recent run under out/
    checkpoint: str = "best"  # which of the run's checkpoints: best, last or a step
    init_from: str = "resume"  # resume loads out_dir. Or gpt2, a Hugging Face name or folder, or a nanoGPT ckpt.pt

    def build(self, model_class: type[GPT]) -> tuple[GPT, Tokenizer]:
        """The model and its tokenizer. The loaded state dict isn't kept, which frees its memory."""
        saved = self.load()
        return saved.build(model_class), saved.tokenizer

    def load(self, dataset: Path | None = None) -> SavedModel:
        if self.init_from != "resume":
            if self.out_dir:
                notice("warning: out_dir has no effect with init_from.")
            return load_saved(self.init_from, self.checkpoint, dataset)
        run = Path(self.out_dir).expanduser() if self.out_dir else latest_run()
        if not run.exists():
            raise BadInput(f"There is no run at {run}. Check --out_dir, or leave it out to use the most recent run.")
        return load_saved(str(run), self.checkpoint, dataset)


class NoRandomWeights(TorchFunctionMode):
    """Skips the random initialisation of parameters, which are all about to be replaced. Buffers are still initialised,
    since they may not be in the saved weights."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        random_init = function in (nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)
        if random_init and isinstance(kwargs["tensor"], nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **kwargs)


@dataclass
class SavedModel:
    config: dict[str, Any]
    weights: dict[str, Tensor]
    tokenizer: Tokenizer
    checkpoint: Checkpoint | None = None  # if it came from a run
    code: Path | None = None  # the model.py that the weights were made with. It is compared and copied, and never run.

    def build(self, model_class: type[GPT], **changes: Any) -> GPT:
        """A trainable model in eval mode, with its own copy of the weights. `changes` override its config."""
        config, weights = self.config | changes, dict(self.weights)
        if "position.weight" in weights:
            weights["position.weight"] = weights["position.weight"][: config["block_size"]]
        if "embed.weight" in weights:
            weights.setdefault("head.weight", weights["embed.weight"])  # tied weights are stored once
        if config["vocab_size"] > self.config["vocab_size"]:
            for name in weights.keys() & {"embed.weight", "value_embed.weight", "head.weight"}:
                weights[name] = grow_table(weights[name][: self.config["vocab_size"]], config["vocab_size"])
        try:
            with NoRandomWeights():
                model = model_class.from_weights(config, weights)
        except (TypeError, ValueError, RuntimeError) as error:
            if "allocate" in str(error):
                raise
            if self.checkpoint:
                raise self.checkpoint.mismatch_error(error) from None
            advice = f"They were saved with {self.code}. {USE_ITS_CODE}" if self.code else "Undo any edit to either."
            raise BadInput(f"These weights don't fit model.py. {advice} {str(error)[:500]}") from None
        self.warn_if_edited(source_of(model))
        return model.train(False)

    def warn_if_edited(self, source: Path) -> None:
        """An edit to model.py can change the outputs even if the weights still load."""
        if self.checkpoint and source.is_file():
            if code_hash(read_code(source)) != self.checkpoint.manifest["code"]["hashes"]["model.py"]:
                notice(f"note: model.py has changed since this run, whose own scripts are in {self.checkpoint.code}.")
        elif self.code and read_code(source) != read_code(self.code):
            notice(f"warning: this model was saved with another model.py, {self.code}. {USE_ITS_CODE}")


def source_of(model: GPT) -> Path:
    """The path of the model.py that defines this model."""
    return Path(inspect.getfile(model.from_weights))


def file_or_none(path: Path) -> Path | None:
    return path if path.is_file() else None


def grow_table(table: Tensor, vocab_size: int) -> Tensor:
    """Each new row is the mean of the old ones, so a new token is never the most likely. Padding is as in model.py."""
    new_rows = table.mean(0).expand(vocab_size - len(table), -1)
    return F.pad(torch.cat([table, new_rows]), (0, 0, 0, -vocab_size % 64))


def load_saved(name: str, which: str = "best", dataset: Path | None = None) -> SavedModel:
    """`dataset` is a folder in which a nanoGPT checkpoint may find its meta.pkl."""
    if "://" in name:
        raise BadInput(f"init_from takes no URL. Download {name} first, or pass a hub name as OWNER/NAME.")
    path = Path(name).expanduser()
    if (path / "checkpoints").is_dir() or (path / MANIFEST).exists() or (path / MARKER).exists():
        return load_run(path, which)
    if which != "best":
        notice(f"warning: checkpoint has no effect: {name} is not a steadygpt run.")
    if path.is_file() or (path / "ckpt.pt").is_file():
        return SavedModel(*from_nanogpt.read_nanogpt(path if path.is_file() else path / "ckpt.pt", dataset))
    if repo := hub_repo(name):
        from_hf.read_config(download_config(repo))  # an unsupported model is refused before the large download
        path = hub_folder(repo, HUB_FILES, "model", HUB_ADVICE)
    if not path.is_dir():
        raise BadInput(
            f"There is nothing at {name}. Pass gpt2, a hub name as OWNER/NAME, a folder, a run or a ckpt.pt."
        )
    has_own_code = from_hf.read_config(path)["model_type"] == from_hf.OWN_TYPE
    return SavedModel(*from_hf.read_folder(path), code=file_or_none(path / "model.py") if has_own_code else None)


def hub_repo(name: str) -> str | None:
    """The repository on the hub that a model's name stands for. It is None for what looks like a local path."""
    repo = f"openai-community/{name}" if re.fullmatch(r"gpt2(-medium|-large|-xl)?", name) else name
    is_local = Path(name).expanduser().exists() or Path(repo).parent.is_dir() or repo.endswith(".pt")
    return repo if REPO_NAME.fullmatch(repo) and not is_local else None


def download_config(repo: str) -> Path:
    """Returns the model's folder in the cache, which holds its config.json and whatever was downloaded before."""
    return hub_folder(repo, ["config.json", "adapter_config.json"], "model", HUB_ADVICE)


def load_run(run: Path, which: str) -> SavedModel:
    while True:
        saved = find_checkpoint(run, which, (MODEL, TOKENIZER))
        try:
            with saved.open(MODEL) as file:
                weights = unflatten_state(file, file.get_tensor)
            tokenizer = saved.tokenizer()
            break
        except (OSError, SafetensorError, BadInput):
            if saved.folder.exists():  # otherwise a running trainer has just pruned it
                raise
    notice(f"using {saved.folder}")
    merge_adapters(weights)
    return SavedModel(saved.manifest["model"], weights, tokenizer, saved, file_or_none(saved.code / "model.py"))
