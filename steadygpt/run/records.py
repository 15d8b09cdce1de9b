"""A run's config.yaml and run.json, kept in step with its checkpoints."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from steadygpt.atomic import fingerprint, read_json, write_text
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput
from steadygpt.run import code_snapshot
from steadygpt.run.checkpoint import Checkpoint
from steadygpt.run.configs import config_text
from steadygpt.run.progress import changes_in
from steadygpt.run.run_dir import RunFolder


class Records:
    """They describe the newest checkpoint or, before there is one, the command."""

    def __init__(self, folder: RunFolder, groups: Sequence[type], tokenizer: Tokenizer, device_name: str) -> None:
        self.folder, self.groups, self.tokenizer, self.device_name = folder, groups, tokenizer, device_name
        self.path = folder.path / "run.json"
        self.up_to_date = False  # with this command

    def write_once(self, record: Mapping[str, Any]) -> None:
        """A command's changes become part of a run with its first checkpoint."""
        if not self.up_to_date:
            self.write(record)
            self.up_to_date = True

    def agree_with(self, checkpoint: Checkpoint) -> None:
        """After a kill between a save and its records, or a fall back on an earlier checkpoint."""
        wanted, found = subject(checkpoint.manifest), self.read()
        if not found or found.get("subject", wanted) != wanted:
            self.write(checkpoint.manifest)

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(BadInput):  # a checkpoint has all that it takes to write it again
            return read_json(self.path)
        return {}

    def write(self, record: Mapping[str, Any]) -> None:
        before = self.read()
        copied = ("id", "code", "data", "commits", "given", "plan", "free", "parameters", "flops_per_token")
        summary = {key: record[key] for key in copied if key in record} | {
            "subject": subject(record),
            "changes": changes_in(record),
            "vocabulary": hashlib.sha256(b"\0".join(self.tokenizer.pieces)).hexdigest(),
            "steps": record["settings"]["max_iters"],
            "started": before["started"] if before.get("id") == record["id"] else datetime.now(UTC).isoformat(),
        }
        machine = code_snapshot.describe_machine(self.device_name, self.folder.world.size)
        write_text(self.path.with_name("config.yaml"), config_text(record, self.groups))
        write_text(self.path, json.dumps(summary | machine, indent=1))


def subject(record: Mapping[str, Any]) -> str:
    """Tells whether the records are those of this manifest."""
    return fingerprint([changes_in(record), *(record[key] for key in ("id", "settings", "given", "data", "code"))])[:12]
