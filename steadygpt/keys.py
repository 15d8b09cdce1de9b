"""Every key of a training run, except those of GPTConfig in model.py and Recipe in train.py.

A key's comment is its --help text, and settings.py works out the keys that are AUTO. Once a run has started, changing
a key needs --init_from=resume, unless the key is marked Free or Fixed.
"""

import codecs
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from steadygpt.cli import keys_of

if TYPE_CHECKING:
    from model import GPTConfig
else:
    GPTConfig = Any

T = TypeVar("T")
Free = Annotated[T, "free"]  # may change whenever the run is restarted. The product of batch_size and gradient_accumulation_steps, and the max_iters that epochs gives, are still checked
Fixed = Annotated[T, "fixed"]  # can never change during a run

AUTO: Any = None  # a default that is worked out from the other settings
Count = Annotated[int, ">= 1"]
Natural = Annotated[int, ">= 0"]
Positive = Annotated[float, "> 0"]
NonNegative = Annotated[float, ">= 0"]
Fraction = Annotated[float, ">= 0", "< 1"]


@dataclass(frozen=True)
class RunSettings:
    """Run"""

    out_dir: Free[str] = AUTO  # the run's folder. Default: out/DATASET_NAME
    init_from: str = "scratch"  # scratch, resume, gpt2, a Hugging Face model's name or folder, another run, or a nanoGPT ckpt.pt
    checkpoint: str = AUTO  # with init_from=RUN: best or last starts a new run from those weights. A step number also loads the optimizer, and continues from that step. Default: best
    minutes: Fixed[Annotated[Positive, "<= 1000000"]] = AUTO  # the time budget for the whole run. It chooses the steps and, unless size or init_from is set, the model and tokenizer. Default: no budget


@dataclass(frozen=True)
class CommandSettings:
    """One-off flags"""

    overwrite: Free[bool] = False  # replace the run in out_dir. The old run is kept until the new one has finished successfully
    stop_at: Free[Count] = AUTO  # save and stop at this step, without changing the schedule. Default: don't stop early
    eval_only: Free[bool] = False  # evaluate, print the result and write nothing
    dry_run: Free[bool] = False  # print the run's parameters, FLOPs, memory and estimated time, and write nothing
    profile: Free[bool] = False  # write a profiler trace of a few steps to out_dir/trace.json

    @property
    def read_only(self) -> bool:
        return self.dry_run or self.eval_only


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    dataset: str = ""  # a name under data/, or a file, folder, glob, URL or hf://datasets/OWNER/NAME/FILES
    data_dir: Free[str] = "data"  # the folder of named datasets. Prepared tokens are cached in its prepared/ subfolder
    tokenizer: Fixed[str] = AUTO  # char, byte, bpe:N, gpt2, a tokenizer.json, or a Hugging Face model's name or folder. Default: char
    vocab_size: Fixed[Count] = AUTO  # the number of token ids, for .bin files that come with no vocabulary
    val_fraction: Annotated[Positive, "< 1"] = AUTO  # the fraction of the data that is held out for validation. Default: 0.1
    val_dataset: str = ""  # separate validation data, instead of val_fraction
    encoding: str = ""  # the encoding of files that aren't UTF-8 and have no byte-order mark, such as cp1252
    documents: Literal["file", "line", "paragraph"] = AUTO  # what counts as a document in plain text. Default: each file, but a single file is one continuous text
    text_key: str = ""  # the field of each record that holds its text or its chat messages
    prompt_key: str = ""  # the field that holds the prompt, which the loss ignores
    response_key: str = ""  # the field that holds the response
    special_tokens: bool = AUTO  # treat special tokens' names in the data as those tokens. Default: false

    def __post_init__(self) -> None:
        if bool(self.prompt_key) != bool(self.response_key) or (self.text_key and self.prompt_key):
            raise ValueError("Set text_key alone, or prompt_key and response_key together.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, UnicodeError):
            raise ValueError(f"encoding={self.encoding} is unknown. Try utf-8, cp1252, latin-1 or shift_jis.") from None


@dataclass(frozen=True)
class BatchSettings:
    """Batches"""

    batch_size: Free[Count] = AUTO  # sequences in one forward pass. Default: enough for about 2,048 tokens, and at least 4
    gradient_accumulation_steps: Free[Count] = 1  # micro-batches per optimizer step, in total across processes
    batching: Literal["stream", "packed", "bucketed", "padded"] = AUTO  # how text is cut into sequences. Default: packed for documents, otherwise stream

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps


@dataclass(frozen=True)
class TrainSettings:
    """Training"""

    seed: Natural = 1337  # seeds the initial weights, the data order and dropout
    compile: Free[bool] = AUTO  # use torch.compile. Default: true if the run is long enough to gain from it
    lora_rank: Fixed[Natural] = 0  # train LoRA adapters of this rank, and freeze the rest; 0 trains everything
    activation_checkpointing: Free[bool] = False  # recompute activations to save memory, for about a third more time
    parallel: Free[Literal["ddp", "fsdp"]] = "ddp"  # under torchrun, ddp copies the model to every process, and fsdp shards it
    backend: Free[Literal["nccl", "gloo"]] = AUTO  # the backend of torch.distributed. Default: nccl on CUDA, otherwise gloo


@dataclass(frozen=True)
class OptimizerSettings:
    """Optimizer"""

    optimizer: Fixed[str] = AUTO  # train.py lists the names
    learning_rate: Positive = AUTO  # the peak learning rate of the blocks' weight matrices. Default: 0.03 with muon and 0.002 with adamw, and less for wide models or when fine-tuning
    embedding_lr_scale: NonNegative = AUTO  # the learning rate of untied embeddings, as a multiple of learning_rate. Default: 8 with muon (head_lr_scale for arch=gpt2, 0.1 when fine-tuning), 1 with adamw
    head_lr_scale: NonNegative = AUTO  # the multiple of learning_rate for the LM head, a tied embedding, norm gains and biases. Default: 0.25 with muon (0.1 when fine-tuning), 1 with adamw
    ngram_lr_scale: NonNegative = AUTO  # the multiple of learning_rate for speedrun's n-gram table. Default: embedding_lr_scale / 4
    ngram_weight_decay: NonNegative = AUTO  # the n-gram table's weight decay. Default: enough to shrink it by a factor of e in half an epoch, or 0 when fine-tuning
    weight_decay: NonNegative = AUTO  # decoupled weight decay: on the blocks' matrices with muon, and on all matrices with adamw. Default: 0.1, or 0 when fine-tuning
    beta1: Fraction = AUTO  # AdamW's beta1. Default: 0.7 for a new model with muon, otherwise 0.9
    beta2: Fraction = 0.95  # AdamW's beta2
    grad_clip: NonNegative = 1.0  # clip the gradient norm to this; 0 turns clipping off


@dataclass(frozen=True)
class ScheduleSettings:
    """Schedule"""

    max_iters: Count = AUTO  # optimizer steps. Default: 15 epochs, clamped to 20-1,000 steps. When fine-tuning, 3 epochs, up to 1,000 steps
    epochs: Free[Positive] = AUTO  # the run's length in epochs, instead of max_iters. Default: not used
    schedule: Literal["linear", "cosine"] = "linear"  # the shape of the learning rate's decay
    decay_lr: bool = True  # false keeps the learning rate constant, with no warm-up
    warmup_iters: Natural = AUTO  # steps of linear warm-up. Default: 5% of max_iters, or 0 for a new modern or speedrun model with muon
    lr_decay_iters: Count = AUTO  # the step at which the learning rate reaches min_lr. Default: max_iters
    decay_fraction: Annotated[Positive, "<= 1"] = AUTO  # the fraction of steps over which the learning rate decays. Default: 0.7 for linear, 1 for cosine
    min_lr: NonNegative = AUTO  # the final learning rate. Default: 0 for linear, a tenth of the peak for cosine


@dataclass(frozen=True)
class DeviceSettings:
    """Device"""

    device: Free[str] = AUTO  # cpu, mps, cuda or cuda:N. Default: the fastest one available
    dtype: Literal["float32", "bfloat16", "float16"] = AUTO  # the precision of matmuls. Default: bfloat16 if the hardware has it, float16 on older GPUs, otherwise float32. eval.py, and sampling a small model on a CPU, use float32
    index_dtype: Free[Literal["int64", "int32"]] = "int64"  # the type of the token ids fed to the embedding. Both give identical results


@dataclass(frozen=True)
class ReportSettings:
    """Reporting"""

    eval_interval: Free[Count] = AUTO  # steps between evaluations. Default: max_iters / 20, clamped to 10-250
    eval_iters: Count = 10  # batches in an evaluation
    final_eval_tokens: Free[Count] = 1 << 20  # the last evaluation covers the whole split, up to this many tokens
    final_eval_from: Free[Literal["spread", "start"]] = "spread"  # if the split exceeds final_eval_tokens, spread scores evenly spaced windows, and start scores the first ones
    best_by: str = AUTO  # the metric that chooses the best checkpoint, as KEY:min or KEY:max. Default: val_loss:min, but if an evaluation has under 1,000 tokens, the last checkpoint counts as the best
    sample_interval: Free[Natural] = 0  # steps between short samples printed during training; 0 for none
    log_interval: Free[Count] = 10  # steps between log lines, on the console and in metrics.jsonl
    wandb_log: Free[bool] = False  # also log to Weights & Biases
    wandb_project: Free[str] = "steadygpt"  # the wandb project
    wandb_run_name: Free[str] = ""  # the run's name in wandb. Default: the name of out_dir


@dataclass(frozen=True)
class SaveSettings:
    """Checkpoints"""

    checkpoint_interval: Free[Natural] = AUTO  # also save every this many steps. Default: 0, which turns this off
    checkpoint_minutes: Free[NonNegative] = 15.0  # save at least this often; 0 turns this off
    always_save_checkpoint: Free[bool] = AUTO  # true: save at every evaluation. false: only at a new best. Default: at each evaluation, unless saving would take over 3% of the run's time
    keep_checkpoints: Free[Count] = 3  # how many recent checkpoints to keep, besides the best
    keep_every: Free[Natural] = 0  # save a permanent checkpoint every this many steps; 0 for none


@dataclass(frozen=True)
class Settings(
    RunSettings,
    CommandSettings,
    DataSettings,
    BatchSettings,
    TrainSettings,
    OptimizerSettings,
    ScheduleSettings,
    DeviceSettings,
    ReportSettings,
    SaveSettings,
):
    """All of a run's settings, as cfg.max_iters or cfg.model.n_layer. train.py's Recipe extends it."""

    model: GPTConfig = field(default=AUTO, metadata={"setting": False})

    def to_dict(self) -> dict[str, Any]:
        """The keys that a run records, in the order of --help."""
        values = vars(self.model) | vars(self)
        names = keys_of(*setting_groups(type(self.model), type(self)))
        return {name: values[name] for name in names if name not in keys_of(CommandSettings)}


def setting_groups(model_config: type, recipe: type[Settings]) -> list[type]:
    """The sections of --help. The two arguments are the classes that model.py and train.py define."""
    before = [RunSettings, CommandSettings, DataSettings, BatchSettings]
    after = [TrainSettings, ScheduleSettings, DeviceSettings, ReportSettings, SaveSettings]
    return [*before, model_config, *after, recipe]
