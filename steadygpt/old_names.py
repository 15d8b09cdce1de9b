"""The modules of release 0.1, under which the scripts in its runs' code/ folders import this package."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {  # an old module, and where to look for its names now
    "batching": ["datasets.batching"],
    "checkpoints": ["weights.checkpoints", "old_training"],
    "compiling": ["fast.compiling", "fast.recomputing"],
    "dataset": ["old_training", "datasets.opening"],
    "documents": ["text.documents", "text.layouts"],
    "estimates": ["training.estimates"],
    "evaluation": ["scoring.loss"],
    "extras": ["hub", "errors"],
    "importing": ["weights.from_hf", "weights.from_nanogpt"],
    "inference": ["fast.decoding"],
    "intervals": ["studies.intervals"],
    "linears": ["fast.linears"],
    "loading": ["weights.loading"],
    "lora": ["weights.adapters"],
    "metrics": ["runs.metrics"],
    "muon": ["training.orthogonal"],
    "optimizer": ["old_training"],
    "packing": ["datasets.packing"],
    "preparation": ["datasets.preparation"],
    "progress": ["bars"],
    "provenance": ["runs.provenance"],
    "records": ["text.records"],
    "results": ["studies.results"],
    "resuming": ["runs.resuming"],
    "run": ["old_training"],
    "saving": ["weights.saving", "weights.pruning"],
    "schedule": ["training.schedule"],
    "signals": ["runs.signals"],
    "sources": ["text.sources"],
    "speed": ["training.throughput"],
    "stock": ["weights.hf_classes"],
    "tasks": ["scoring.tasks"],
    "textfiles": ["text.encodings"],
    "to_gguf": ["weights.to_gguf"],
    "to_hf": ["weights.to_hf"],
    "tokenizer": ["text.tokenizer", "text.spelling"],
    "tokens": ["datasets.token_files", "datasets.disk_arrays"],
    "vocabularies": ["text.vocabularies", "text.pretrained"],
}
RENAMED = {"Source": "SavedModel", "SourceSettings": "LoadSettings", "load_source": "load_saved"}


class OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        name = RENAMED.get(name, name)
        if not name.startswith("_"):
            for place in MOVED[self.__name__.removeprefix("steadygpt.")]:
                module = importlib.import_module(f"steadygpt.{place}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


class OldNames:
    """A finder and loader for the import system, which asks it only about modules that don't exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "steadygpt" and module in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
