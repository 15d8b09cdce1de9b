"""The Python API: a model and its tokenizer, for sampling, scoring and saving. docs/hacking.md describes it."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from steadygpt.chat import warn_if_too_long
from steadygpt.cli import HOME, build, convert_values, drop_auto
from steadygpt.convert.hf_folder import is_export, is_missing_or_empty
from steadygpt.convert.load import LoadSettings, SavedModel, source_of
from steadygpt.convert.to_hf import write_with_code
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.device import Device
from steadygpt.errors import BadInput, notice
from steadygpt.fast.checks import close, random_tokens, without_tf32
from steadygpt.fast.inference import SMALL, InferenceSettings, check_cache_and_head, count_weights
from steadygpt.fast.matmul import FastMatmuls, blas_is_slow
from steadygpt.likelihood import Likelihood, Pair, likelihoods
from steadygpt.optim.lora import merge_adapters
from steadygpt.prompts import as_list, encode_pair, encode_prompt, is_batch

SCRIPTS = ["model", "sample"]
OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop")


def load(
    name: str | os.PathLike[str] = "resume",
    *,
    device: Any = None,
    dtype: Any = "float32",
    checkpoint: str | int = "best",
) -> "LanguageModel":
    """Load anything that --init_from takes: a run, gpt2, a Hugging Face name or folder, or a nanoGPT ckpt.pt.

    The weights stay in fp32, and `dtype` is that of the matmuls. It defaults to fp32 because in half precision, a
    prompt's greedy output can depend on the rest of its batch. "auto" chooses as sample.py does. The model is in
    eval mode, so dropout and add_loss terms apply only after lm.model.train().
    """
    # This fails now, before a large model is loaded, if the device doesn't exist.
    settings = build_settings(InferenceSettings, device=device, dtype=dtype_name(dtype)).resolved()
    model, tokenizer = LoadSettings(init_from=os.fspath(name), checkpoint=str(checkpoint)).build(sample_script().GPT)
    return LanguageModel(model.to(settings.torch_device), tokenizer, dtype)


@dataclass(frozen=True)
class Sample:
    prompt_ids: list[int]
    completion_ids: list[int]  # as they were sampled, including any end token or stop string
    text: str  # the completion, without the end token or stop string. Encoding it again may give other ids.
    finish: str  # end_of_text, stop or length


class LanguageModel:
    """Each call runs `model` itself, so it sees your weight updates and fires your hooks. The first call also checks,
    on a copy, whether the model can use the KV cache. That is checked again after a module or a hook changes."""

    batch_tokens = 2048  # the tokens in one forward pass of log_probs and score

    def __init__(self, model: Any, tokenizer: Tokenizer, dtype: Any = "float32") -> None:
        self.model, self.tokenizer, self._dtype = model, tokenizer, dtype

    def sample(self, prompts: Any, *, seed: int | None = None, **options: Any) -> Any:
        """Return a Sample for each prompt. Without a seed, it draws from torch's global generator."""
        if not is_batch(prompts := as_list(prompts)):
            return self.sample([prompts], seed=seed, **options)[0]
        if unknown := sorted(options.keys() - OPTIONS):
            raise BadInput(f"Sampling has no option {unknown[0]}. It takes seed, {', '.join(OPTIONS)}.")
        script = sample_script()
        sampling = build_settings(script.Sampling, seed=seed, **options)
        ids = [encode_prompt(prompt, self.tokenizer) for prompt in prompts]
        if not ids:
            return []
        warn_if_too_long(max(ids, key=len), sampling.max_new_tokens, self.model.config.block_size)
        with eval_mode(self.model), self.running() as device:
            *_, completions = script.complete_batch(self.model, self.tokenizer, ids, sampling, device)
        return [
            Sample(prompt_ids, completion.tokens + completion.end_tokens, completion.text, completion.finish)
            for prompt_ids, completion in zip(ids, completions, strict=True)
        ]

    def generate(self, prompts: Any, *, seed: int | None = None, **options: Any) -> Any:
        """Like sample(), but return only the text."""
        samples = self.sample(prompts, seed=seed, **options)
        return [sample.text for sample in samples] if isinstance(samples, list) else samples.text

    def log_probs(self, prompts: Any, completions: Any) -> Tensor:
        """Return each completion's summed log-probability after its prompt, with gradients. These are the probabilities
        that sample() draws from at temperature=1 and top_k=0.

        A string is scored as its own tokens, with no end token. If the chat template puts a space before an answer, as
        Llama 2's does, you must too. An assistant's message is scored as in training, with its end token.
        """
        prompts, completions = as_list(prompts), as_list(completions)
        if not is_batch(prompts):
            return self.log_probs([prompts], [completions])[0]
        if not isinstance(completions, list) or len(completions) != len(prompts):
            raise BadInput(f"Pass a list with one completion for each of the {len(prompts)} prompts.")
        pairs = [encode_pair(*pair, self.tokenizer) for pair in zip(prompts, completions, strict=True)]
        sums = [found.log_probs.sum() for found in self.likelihoods(pairs)]
        return torch.stack(sums) if sums else torch.zeros(0)

    def score(self, texts: str | Iterable[str]) -> Any:
        """Return the log-probability of each token of each text, with no chat template. The first token is left out,
        unless the model starts its texts with a special token."""
        if isinstance(texts, str):
            return self.score([texts])[0]
        pairs = []
        for text in texts:
            if not isinstance(text, str):
                raise BadInput(f"Pass a list of strings, not of {type(text).__name__}.")
            ids = self.tokenizer.encode_opening(text)
            unscored = max(1, len(self.tokenizer.opening_for(self.tokenizer.encode_marked(text))))
            pairs.append((ids[:unscored], ids[unscored:]))
        with torch.inference_mode(), eval_mode(self.model):
            return [found.log_probs.tolist() for found in self.likelihoods(pairs)]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write what export.py --format=hf_code writes. It may replace an earlier export, but no other folder."""
        to = Path(folder).expanduser().absolute()
        if not (is_missing_or_empty(to) or is_export(to)):
            raise BadInput(f"{to} exists, and isn't a model that steadygpt saved. Choose another folder.")
        model = getattr(self.model, "_orig_mod", self.model)  # what torch.compile has wrapped
        weights = dict(model.state_dict())
        merge_adapters(weights)
        saved = SavedModel(asdict(model.config), weights, self.tokenizer)
        reopened = saved.build(sample_script().GPT)
        if not gives_same_logits(model, reopened):
            raise BadInput("The saved model would give different logits. Move your subclass or hooks into model.py.")
        write_with_code(to, saved.config, weights, self.tokenizer, "float32", source_of(reopened))

    def likelihoods(self, pairs: list[Pair]) -> list[Likelihood]:
        with self.running() as device:
            return likelihoods(self.model, pairs, self.batch_tokens, device)

    @contextlib.contextmanager
    def running(self) -> Iterator[Device]:
        """In this context, linear layers multiply in the chosen dtype, and still return fp32."""
        settings = build_settings(
            InferenceSettings, device=self.model.embed.weight.device, dtype=dtype_name(self._dtype)
        )
        device = settings.suited_to(self.model)
        check_cache_and_head(self.model, device.device)
        prefers_onednn = device.device == "cpu" and blas_is_slow() and count_weights(self.model) >= SMALL
        with contextlib.ExitStack() as stack:
            if device.is_low_precision or prefers_onednn:
                stack.enter_context(FastMatmuls(device.torch_dtype, self.model.head.weight))
            yield Device(device.device, "float32")


class PreparedModel(LanguageModel):
    """For eval.py, whose weights never change. It runs a frozen copy with sample.py's fast linear layers."""

    def __init__(self, model: Any, tokenizer: Tokenizer, device: InferenceSettings, batch_tokens: int) -> None:
        if not device.plain_path:
            check_cache_and_head(model, device.resolved().device)  # the copy inherits the results
        self.model, self.device = device.prepare(model)
        self.tokenizer, self.batch_tokens = tokenizer, batch_tokens

    @contextlib.contextmanager
    def running(self) -> Iterator[Device]:
        yield self.device


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    in_training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


def gives_same_logits(model: Any, on_cpu: Any) -> bool:
    tokens = random_tokens(model, 1, 16, Device("cpu"))
    with torch.no_grad(), eval_mode(model), without_tf32():
        return close(model(tokens.to(model.embed.weight.device)).cpu(), on_cpu(tokens), 1e-3)


def build_settings(group: Any, **arguments: Any) -> Any:
    """Build settings from Python values, and validate them like flags."""
    return build(group, drop_auto(convert_values(arguments, [group], "the call"), [group]))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def sample_script() -> ModuleType:
    """Import steadygpt's sample.py, which imports its model.py. They come from the clone, or from the wheel."""
    if all(is_ours(name) for name in SCRIPTS):
        return importlib.import_module("sample")
    return import_privately()


@functools.cache
def import_privately() -> ModuleType:
    """The caller may have its own `model` or `sample` module, so ours are in sys.modules only while they load."""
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
