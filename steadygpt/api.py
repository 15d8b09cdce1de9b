"""The Python API: a model, its tokenizer, and generating and scoring with them. docs/api.md describes it."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from steadygpt.chat import encode_start, warn_if_too_long
from steadygpt.cli import HOME, build, convert_values, drop_auto
from steadygpt.convert.load import LoadSettings
from steadygpt.data.chat_records import is_chat, message_of
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.evaluation import text_log_probabilities
from steadygpt.fast.inference import InferenceSettings

SCRIPTS = ["model", "sample"]
OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop")


def load(
    name: str | os.PathLike[str] = "resume",
    *,
    device: Any = None,
    dtype: Any = "float32",
    checkpoint: str | int = "best",
) -> "LanguageModel":
    """Anything that --init_from takes: a run, gpt2, a hub name, a model's folder or a nanoGPT ckpt.pt."""
    settings = typed(
        InferenceSettings, device=device, dtype=dtype_name(dtype)
    ).resolved()  # before a large model is read
    model, tokenizer = LoadSettings(init_from=os.fspath(name), checkpoint=str(checkpoint)).build(sample_script().GPT)
    return LanguageModel(model.to(settings.where), tokenizer, dtype)


class LanguageModel:
    """Each call works with `model` as it is at that moment, on the device that it is on, and changes nothing in it."""

    def __init__(self, model: Any, tokenizer: Tokenizer, dtype: Any = "float32") -> None:
        self.model, self.tokenizer, self._dtype = model, tokenizer, dtype

    def generate(self, prompts: str | Iterable[Any], *, seed: int | None = None, **options: Any) -> Any:
        """A completion for each prompt, a text or a list of messages. With no seed, each call draws afresh."""
        prompts = prompts if isinstance(prompts, str) else list(prompts)
        if isinstance(prompts, str) or is_chat(prompts):
            return self.generate([prompts], seed=seed, **options)[0]
        if unknown := sorted(options.keys() - OPTIONS):
            raise BadInput(f"generate has no option {unknown[0]}. It takes seed, {', '.join(OPTIONS)}.")
        script = sample_script()
        sampling = typed(script.Sampling, seed=seed, **options)
        ids = [self._encode(prompt) for prompt in prompts]
        if not ids:
            return []
        warn_if_too_long(max(ids, key=len), self.model.config.block_size)
        ragged = len(set(map(len, ids))) > 1
        model, device = self._device().prepare(self.model, decodes=True, ragged=ragged, one_row=len(ids) == 1)
        *_, samples = script.complete_each(model, self.tokenizer, ids, sampling, device)
        return [sample.text for sample in samples]

    def score(self, texts: str | Iterable[str]) -> Any:
        """For each text, the log-probability of each of its tokens that has something before it."""
        if isinstance(texts, str):
            return self.score([texts])[0]
        texts = texts_of(texts)
        ids = [self.tokenizer.encode_opening(text) for text in texts]
        device = self._device()
        device = replace(
            device, plain_path=device.dtype == "float32"
        )  # whole texts gain nothing from decoding's layers
        model, device = device.prepare(self.model)
        found = text_log_probabilities(model, ids, device)
        # What opens a document is no part of the text, and only its first token is unscored already.
        openings = [self.tokenizer.opening_for(self.tokenizer.encode_marked(text)) for text in texts]
        return [scores[max(0, len(opening) - 1) :] for scores, opening in zip(found, openings, strict=True)]

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return encode_start(prompt, self.tokenizer)[1]
        if not isinstance(prompt, list) or not is_chat(prompt):
            raise BadInput(f"Pass a list of strings or of chats, each a list of messages, not {str(prompt)[:80]}.")
        try:
            return self.tokenizer.encode_chat([message_of(message) for message in prompt])
        except ValueError as error:
            raise BadInput(str(error)) from None

    def _device(self) -> InferenceSettings:
        return typed(InferenceSettings, device=next(self.model.parameters()).device, dtype=dtype_name(self._dtype))


def typed(group: Any, **arguments: Any) -> Any:
    """Settings from Python values, which are checked as the same flags would be."""
    return build(group, drop_auto(convert_values(arguments, [group], "the call"), [group]))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def texts_of(texts: Iterable[str]) -> list[str]:
    texts = list(texts)
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise BadInput(f"Pass a list of strings, not of {type(wrong[0]).__name__}.")
    return texts


def sample_script() -> ModuleType:
    """steadygpt's sample.py, and through it its model.py: a clone's own, or those inside the wheel."""
    if all(is_ours(name) for name in SCRIPTS):
        return importlib.import_module("sample")
    return import_privately()


@functools.cache
def import_privately() -> ModuleType:
    """The program may have a `model` or a `sample` of its own, so ours borrow those names only while they load."""
    if Path("model.py").exists() and not Path("model.py").samefile(HOME / "model.py"):
        notice(f"note: steadygpt.load uses {HOME / 'model.py'}, not ./model.py.")
    theirs = {name: sys.modules.pop(name) for name in SCRIPTS if name in sys.modules}
    sys.path.insert(0, str(HOME))
    try:
        return importlib.import_module("sample")
    finally:
        sys.path.remove(str(HOME))
        for name in SCRIPTS:
            sys.modules.pop(name, None)
        sys.modules.update(theirs)


def is_ours(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin and Path(spec.origin).resolve() == (HOME / f"{name}.py").resolve())
